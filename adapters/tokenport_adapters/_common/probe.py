"""A trial request for newly loaded weights, since a load can succeed and leave a broken model."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from msgspec.structs import replace

from tokenport_adapters.errors import EngineError, LoadError
from tokenport_adapters.protocol import EngineInfo, Job, Pooling, Sampling, Speech, Step, Task


async def probe(
    generate: Callable[[Job], AsyncGenerator[Step, None]],
    info: EngineInfo,
    task: Task,
    lora: str = "",
) -> None:
    """Run one tiny job through `generate`, and raise `LoadError` if it fails."""
    job = Job([0, 1, 2], 2, sampling=Sampling(temperature=0), lora=lora)
    if info.decoder_start is not None:
        job = replace(job, encoder=tuple(job.prompt), prompt=[info.decoder_start])
    if info.speech_features:
        job = replace(job, speech=Speech(bytes(4 * info.speech_features), "", 0, 0))
    if task == "embed":
        job = Job(job.prompt, 0, pooling=Pooling("mean", is_own=True))
    try:
        async with aclosing(generate(job)) as steps:
            async for _ in steps:
                pass
    except EngineError as error:
        raise LoadError(f"it failed a trial request: {error}") from error

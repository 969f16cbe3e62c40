"""Jobs with images, through vLLM's `/inference/v1/generate`, its one route for ids and images."""

from base64 import b64encode
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from msgspec import Struct

from tokenport_adapters.errors import EngineError, EngineUnavailable
from tokenport_adapters.protocol import Job, Logprob, Step
from tokenport_adapters.remote.http import HttpClient, StatusError
from tokenport_adapters.remote.vllm import sampling

_PATH = "/inference/v1/generate"


class _Candidate(Struct):
    token_id: int
    logprob: float
    rank: int
    """Null for NaN, which therefore fails to decode."""


class _Position(_Candidate):
    top_logprobs: list[_Candidate]


class _Logprobs(Struct):
    content: list[_Position]


class _Choice(Struct):
    token_ids: tuple[int, ...] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Frame(Struct):
    choices: list[_Choice]
    prompt_token_ids: list[int] | None = None


async def has_route(http: HttpClient, model: str) -> bool:
    """Only a server that was started with --enable-scale-out has."""
    try:
        body = {"model": model, "token_ids": [0], "sampling_params": {"max_tokens": 1}}
        await http.call(_PATH, _Frame, body)
    except StatusError:
        return False
    return True


async def sample(http: HttpClient, model: str, job: Job) -> AsyncGenerator[Step, None]:
    confirmed = False
    async with aclosing(http.events(_PATH, _body(model, job))) as batches:
        async for events in batches:
            for frame in (http.decode(data, _Frame) for data in events if data != b"[DONE]"):
                confirmed = confirmed or frame.prompt_token_ids == [*job.prompt, *job.output]
                for choice in frame.choices:
                    if not confirmed:
                        raise EngineError(
                            "it makes other tokens of the images than the gateway does; start it "
                            "with the model's processor_options as --mm-processor-kwargs"
                        )
                    yield _step(choice, job.logprobs)
                    if choice.finish_reason:
                        return
    raise EngineUnavailable("its stream ended early")


def _body(model: str, job: Job) -> dict[str, Any]:
    ids, parts = [*job.prompt, *job.output], []
    # It puts each image's tokens in by itself.
    for each in reversed(job.media):
        ids[each.start : each.end] = [each.placeholder]
    for each in job.media:
        url = f"data:{each.content_type};base64,{b64encode(each.data).decode()}"
        parts.append({"type": "image_url", "url": url})
    values = sampling.parameters(job)
    if job.logprobs is not None:
        # One more, because this route counts the sampled token among them.
        values["logprobs"] = job.logprobs + 1
    body = {"model": model, "token_ids": ids, "content_parts": parts, "sampling_params": values}
    return body | {"stream": True, "return_token_ids": True, **sampling.salt(job)}


def _step(choice: _Choice, count: int | None) -> Step:
    if choice.finish_reason not in (None, "stop", "length"):
        raise EngineUnavailable("it aborted the request")
    entries = []
    for position in choice.logprobs.content if choice.logprobs else ():
        values = {each.token_id: each.logprob for each in position.top_logprobs}
        top = sampling.likeliest(values.items(), count or 0)
        entries.append(Logprob(position.logprob, position.rank, top))
    return Step(choice.token_ids or (), tuple(entries))

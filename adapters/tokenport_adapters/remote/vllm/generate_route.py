"""vLLM's `/inference/v1/generate`, for the jobs that `/v1/completions` cannot take.

Those are jobs with images, and jobs with a grammar on a server that has a reasoning parser.
"""

from base64 import b64encode
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tokenport_adapters.errors import EngineError, EngineUnavailable
from tokenport_adapters.protocol import Job, Logprob, Sampling, Step
from tokenport_adapters.remote.http import HttpClient, StatusError
from tokenport_adapters.remote.vllm import sampling, wire
from tokenport_adapters.remote.vllm.scores import ScoreReader

_PATH = "/inference/v1/generate"
_OTHER_TOKENS = (
    "it makes other tokens of the images than the gateway does; start it with the model's "
    "processor_options as --mm-processor-kwargs"
)


class _GenerateLogprob(Struct):
    token_id: int
    logprob: float
    rank: int
    """The rank. vLLM sends null for a NaN logprob, which therefore fails to decode."""


class _GeneratePosition(_GenerateLogprob):
    top_logprobs: list[_GenerateLogprob]


class _GenerateLogprobs(Struct):
    content: list[_GeneratePosition]


class _GenerateChoice(Struct):
    token_ids: tuple[int, ...] | None = None
    logprobs: _GenerateLogprobs | None = None
    finish_reason: str | None = None


class _GenerateChunk(Struct):
    choices: list[_GenerateChoice]
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: wire.PromptLogprobRows | None = None
    usage: wire.VllmUsage | None = None


async def is_offered(http: HttpClient, model: str) -> bool:
    """Return whether the server has the route, which needs --enable-scale-out."""
    try:
        body = {"model": model, "token_ids": [0], "sampling_params": {"max_tokens": 1}}
        http.decode(await http.fetch(_PATH, body, is_optional=True), _GenerateChunk)
    except StatusError:
        return False
    return True


def out_of_range(job: Job, max_logprobs: int) -> dict[str, str]:
    """Return what the route cannot do for a job with images."""
    counts = {"top_logprobs": job.logprobs or 0, "next": job.scoring.next if job.scoring else 0}
    most = f"takes at most {max_logprobs - 1} with an image"
    reasons = {name: most for name, count in counts.items() if count >= max_logprobs}
    images = [each for each in job.media if each.kind == "image"]
    if any(each.options for each in images):
        reasons["image_url"] = "would cut an image into tiles even with detail: low"
    if any(each.adds_text for each in images):
        reasons["image_url"] = "cannot be given the text that this model puts around an image"
    return reasons


async def score(http: HttpClient, model: str, job: Job) -> AsyncGenerator[Step, None]:
    scoring, prompt = job.scoring, job.prompt
    assert scoring
    one = Job(prompt, 1, sampling=Sampling(temperature=0), media=job.media)
    body = _body(model, replace(one, logprobs=scoring.next or None, cache_salt=job.cache_salt))
    if scoring.start < len(prompt):
        body["sampling_params"]["prompt_logprobs"] = scoring.top
    # The scores are held back, since only the reply's end shows which tokens they are for.
    reader, held, fault = ScoreReader(prompt, scoring, http.decode), [], None
    with await http.open(_PATH, body) as reply:
        while chunk := await reply.read_some():
            try:
                held.append(reader.feed(chunk))
            except EngineError as error:
                fault = fault or error
    rest: _GenerateChunk = reader.decode_rest(_GenerateChunk)
    if rest.prompt_token_ids != prompt:
        raise EngineError(_OTHER_TOKENS)
    if fault:
        raise fault
    for scores in filter(None, held):
        yield Step(scores=scores)
    first = [each for choice in rest.choices for each in _step(choice, scoring.next).logprobs]
    yield Step(
        scores=reader.last_scores(rest.prompt_logprobs), next=first[0].top if first else None
    )


async def sample(http: HttpClient, model: str, job: Job) -> AsyncGenerator[Step, None]:
    confirmed, counter = not job.media, wire.TokenCounter()
    body = _body(model, job) | {"stream": True, "stream_options": wire.STREAM_OPTIONS}
    async with aclosing(http.events(_PATH, body)) as batches:
        async for events in batches:
            for frame in (
                http.decode(data, _GenerateChunk) for data in events if data != b"[DONE]"
            ):
                confirmed = confirmed or frame.prompt_token_ids == [*job.prompt, *job.output]
                counter.add(sum(len(each.token_ids or ()) for each in frame.choices), frame.usage)
                for choice in frame.choices:
                    if not confirmed:
                        raise EngineError(_OTHER_TOKENS)
                    if (step := _step(choice, job.logprobs)).ids:
                        counter.release()
                        yield step
                    if choice.finish_reason:
                        return
    raise EngineUnavailable("its stream ended early")


def _body(model: str, job: Job) -> dict[str, Any]:
    ids, parts = [*job.prompt, *job.output], []
    # vLLM expands each image's placeholder by itself.
    for each in reversed(job.media):
        ids[each.start : each.end] = [each.placeholder]
    for each in job.media:
        url = f"data:{each.content_type};base64,{b64encode(each.data).decode()}"
        parts.append({"type": "image_url", "url": url})
    values = sampling.parameters(job)
    if job.logprobs is not None:
        # This route counts the sampled token among the alternatives.
        values["logprobs"] = job.logprobs + 1
    body: dict[str, Any] = {"model": model, "token_ids": ids, "sampling_params": values}
    body |= sampling.salt(job)
    body |= {"content_parts": parts} if parts else {}
    # The gateway's grammars cover the reasoning too, so they must hold from the first token.
    body |= {"reasoning_ended": True} if job.grammar else {}
    return body | {"return_token_ids": True}


def _step(choice: _GenerateChoice, count: int | None) -> Step:
    if choice.finish_reason not in (None, "stop", "length"):
        raise EngineUnavailable("it aborted the request")
    entries = []
    for position in choice.logprobs.content if choice.logprobs else ():
        values = {each.token_id: each.logprob for each in position.top_logprobs}
        top = sampling.likeliest(values.items(), count or 0)
        entries.append(Logprob(position.logprob, position.rank, top))
    return Step(choice.token_ids or (), tuple(entries))

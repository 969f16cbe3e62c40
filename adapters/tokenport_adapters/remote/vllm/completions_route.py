"""Sampling and scoring through vLLM's `/v1/completions`, with token ids in and out."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from msgspec.structs import replace

from tokenport_adapters.errors import EngineUnavailable
from tokenport_adapters.protocol import Alternatives, Job, Sampling, Step
from tokenport_adapters.remote.http import HttpClient
from tokenport_adapters.remote.vllm import sampling, wire
from tokenport_adapters.remote.vllm.scores import ScoreReader

_PATH = "/v1/completions"


async def sample(http: HttpClient, model: str, job: Job) -> AsyncGenerator[Step, None]:
    counter = wire.TokenCounter()
    # vLLM's streams have no experts.
    if job.at_once or job.experts_from is not None:
        reply = await http.call(_PATH, wire.VllmCompletion, _body(model, job))
        counter.add(len(reply.only_choice.token_ids), reply.usage)
        step = wire.to_step(reply.choices, job, reply.cached)
        if job.experts_from is not None:
            step = replace(step, experts=wire.routed_experts(reply.only_choice, job.experts_from))
        yield step
        return
    choices: list[wire.VllmChoice] = []
    is_finished, cached = False, None
    body = _body(model, job, stream=True, stream_options=wire.STREAM_OPTIONS)
    batches = http.events(_PATH, body, lambda: 0.0 if is_finished else job.max_delay)
    # It has a copy of the prompt, which the stream should not keep.
    del body
    async with aclosing(batches):
        async for events in batches:
            for data in events:
                if data == b"[DONE]":
                    continue
                frame, tokens = http.decode(data, wire.VllmCompletion), 0
                for choice in frame.choices:
                    tokens += len(choice.token_ids)
                    is_finished = is_finished or bool(choice.finish_reason)
                counter.add(tokens, frame.usage)
                choices += frame.choices
                cached = frame.cached if is_finished else None
            # The last tokens wait for the stream's end, so that its connection can be reused.
            if not is_finished:
                step, choices = wire.to_step(choices, job), []
                if step.ids:
                    counter.release()
                    yield step
    if not is_finished:
        raise EngineUnavailable("its stream ended early")
    yield wire.to_step(choices, job, cached)


async def score(http: HttpClient, model: str, job: Job) -> AsyncGenerator[Step, None]:
    scoring, prompt = job.scoring, job.prompt
    assert scoring
    # vLLM must sample a token, and that token's alternatives are the likeliest next ones.
    one = Job(prompt, 1, sampling=Sampling(temperature=0), cache_salt=job.cache_salt)
    one = replace(one, logprobs=scoring.next or None)
    top = scoring.top if scoring.start < len(prompt) else None
    reader = ScoreReader(prompt, scoring, http.decode)
    with await http.open(_PATH, _body(model, one, prompt_logprobs=top)) as reply:
        while chunk := await reply.read_some():
            if scores := reader.feed(chunk):
                yield Step(scores=scores)
    yield reader.finish()


async def first_alternatives(http: HttpClient, model: str, job: Job) -> Alternatives:
    reply = await http.call(_PATH, wire.VllmCompletion, _body(model, job))
    return wire.first_alternatives(reply.only_choice, job.logprobs or 0)


def _body(model: str, job: Job, **more: Any) -> dict[str, Any]:
    body = {"model": model, "prompt": [*job.prompt, *job.output], **sampling.parameters(job)}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True, **more}
    if job.logprobs is not None:
        body["logprobs"] = job.logprobs
    if job.chosen_ids:
        body["logprob_token_ids"] = sorted(set(job.chosen_ids))
    if job.experts_from:
        body["routed_experts_prompt_start"] = job.experts_from
    return body | sampling.salt(job)

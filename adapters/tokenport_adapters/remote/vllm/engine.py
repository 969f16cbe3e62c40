"""A running vLLM server, through `/v1/completions` with ids in and out."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from tokenport_adapters.embedding import embedded
from tokenport_adapters.errors import EngineError, EngineUnavailable, LoadError
from tokenport_adapters.protocol import (
    Alternatives,
    EngineInfo,
    Grammar,
    Job,
    Logprob,
    Sampling,
    Scoring,
    Step,
)
from tokenport_adapters.registry import ReplicaSpec
from tokenport_adapters.remote import vocabulary
from tokenport_adapters.remote.engine import RemoteEngine
from tokenport_adapters.remote.http import HttpClient, StatusError
from tokenport_adapters.remote.vllm import grammars, media, sampling

log = logging.getLogger(__name__)

_ALWAYS = (
    sampling.SAMPLING_CAPABILITIES
    | sampling.ID_CAPABILITIES
    | {"cache_salt", "resume", "structured_outputs", "image_url", "embeddings"}
)
_PATH = "/v1/completions"


def capabilities(mode: sampling.ServerMode) -> frozenset[str]:
    scoring = () if mode == "logits" else ("prompt_logprobs", "next")
    return _ALWAYS.union(sampling.logprob_capabilities(mode), scoring)


class _Logprobs(Struct, gc=False):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]


class _Choice(Struct, gc=False):
    token_ids: tuple[int, ...]
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    prompt_logprobs: list[dict[int, sampling.Ranked] | None] | None = None


class _PromptDetails(Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens_details: _PromptDetails | None = None


class _Completion(Struct, gc=False):
    choices: list[_Choice]
    usage: _Usage | None = None

    @property
    def only_choice(self) -> _Choice:
        if len(self.choices) != 1:
            raise EngineError(f"it sent {len(self.choices)} choices in place of one")
        return self.choices[0]

    @property
    def cached(self) -> int | None:
        """Told only by a server that was started with --enable-prompt-tokens-details."""
        details = self.usage.prompt_tokens_details if self.usage else None
        return details.cached_tokens if details else None


class _Vector(Struct):
    embedding: bytes


class _Vectors(Struct):
    data: list[_Vector]


class _Card(Struct):
    id: str
    max_model_len: int | None = None
    root: str | None = None
    parent: str | None = None


class _Cards(Struct):
    data: list[_Card]


class VllmEngine(RemoteEngine):
    def __init__(self, spec: ReplicaSpec, max_logprobs: int, precision: str = "unknown") -> None:
        super().__init__(spec, capabilities("processed"))
        self._http = HttpClient(spec)
        self._max_logprobs, self._precision = max_logprobs, precision
        self._mode: sampling.ServerMode = "raw"
        self._model = ""

    async def close(self) -> None:
        await super().close()
        await self._http.close()

    async def identify(self) -> _Card:
        async with self._http.open("/health", None) as response:
            await response.read()
        cards = (await self._http.call("/v1/models", _Cards)).data
        bases = [card for card in cards if not card.parent]
        if not self.spec.model and len(bases) == 1:
            return bases[0]
        names = [self.spec.model] if self.spec.model else [self.spec.public_name, self.spec.source]
        if card := next((card for card in cards if card.id in names), None):
            return card
        log.warning("%s serves: %s", self.spec.name, ", ".join(card.id for card in cards))
        raise LoadError(f"it has no model '{names[0]}'; set model to its name there")

    async def attach(self) -> EngineInfo:
        card = await self.identify()
        self._model = card.id
        await vocabulary.check_pieces(self._detokenize, self.codec)
        if self.spec.task == "embed":
            await self.embed(Job([0], 0))
            self.capabilities = frozenset({"embeddings"})
        else:
            self.capabilities = await self._probe_generation()
        context_length = card.max_model_len or self.assumed_context_length()
        return EngineInfo(context_length, self.codec.vocab_size, self._precision)

    async def embed(self, job: Job) -> Step:
        body = {"model": self._model, "input": job.prompt, "encoding_format": "base64"}
        reply = await self._http.call("/v1/embeddings", _Vectors, body | {"use_activation": False})
        if len(reply.data) != 1 or len(vector := reply.data[0].embedding) % 4:
            raise EngineError("it did not send one embedding")
        return embedded(np.frombuffer(vector, "<f4"))

    def out_of_range(self, job: Job) -> dict[str, str]:
        reasons = sampling.out_of_range(job, self._mode, self._max_logprobs)
        if job.scoring and self.info and len(job.prompt) >= self.info.context_length:
            reasons["prompt"] = "scores only a prompt that is shorter than its context"
        if job.media and (job.logprobs or 0) >= self._max_logprobs:
            reasons["top_logprobs"] = f"takes at most {self._max_logprobs - 1} with an image"
        if job.grammar and (reason := grammars.limit(job, job.grammar)):
            reasons["structured_outputs"] = reason
        return reasons

    def sample(self, job: Job) -> AsyncGenerator[Step, None]:
        return self._sample_guided(job) if job.grammar else self._sample(job)

    async def _sample_guided(self, job: Job) -> AsyncGenerator[Step, None]:
        assert job.grammar
        # The two libraries spell JSON a little differently, so only other output can be checked.
        guide = await self.guide(job) if job.grammar.schemas == () else None
        rescores = grammars.needs_rescoring(job)
        ids: list[int] = []
        async with aclosing(
            self._sample(replace(job, logprobs=None) if rescores else job)
        ) as steps:
            async for step in steps:
                if guide and not guide.accepts(step.ids):
                    raise EngineError("its output does not fit the grammar")
                ids += step.ids
                yield Step(cached=step.cached) if rescores else step
        if rescores:
            scoring = Scoring(len(job.prompt), job.logprobs or 0)
            async for step in self.score(replace(job, prompt=job.prompt + ids, scoring=scoring)):
                yield Step(tuple(ids), step.scores)

    def _sample(self, job: Job) -> AsyncGenerator[Step, None]:
        return media.sample(self._http, self._model, job) if job.media else self._sample_text(job)

    async def _sample_text(self, job: Job) -> AsyncGenerator[Step, None]:
        if job.at_once:
            reply = await self._complete(job)
            yield _step([reply.only_choice], job.logprobs, reply.cached)
            return
        last: list[_Choice] = []
        cached = None
        body = self._body(job, stream=True, stream_options={"include_usage": True})
        async with aclosing(self._http.events(_PATH, body)) as batches:
            async for events in batches:
                frames = [
                    self._http.decode(data, _Completion) for data in events if data != b"[DONE]"
                ]
                choices = [choice for frame in frames for choice in frame.choices]
                # The last tokens wait for the stream's end, so that its connection can be reused.
                if last or any(choice.finish_reason for choice in choices):
                    last += choices
                    cached = frames[-1].cached if frames else cached
                elif choices:
                    yield _step(choices, job.logprobs)
        if not last:
            raise EngineUnavailable("its stream ended early")
        yield _step(last, job.logprobs, cached)

    async def score(self, job: Job) -> AsyncGenerator[Step, None]:
        scoring, prompt = job.scoring, job.prompt
        assert scoring
        # It must sample a token, and that token's alternatives are the likeliest next ones.
        greedy = Sampling(temperature=0)
        one = Job(
            prompt, 1, sampling=greedy, logprobs=scoring.next or None, cache_salt=job.cache_salt
        )
        scored = prompt[scoring.start :]
        reply = await self._complete(one, prompt_logprobs=scoring.top if scored else None)
        choice = reply.only_choice
        rows = (choice.prompt_logprobs or [])[scoring.start :]
        if len(rows) != len(scored):
            raise EngineError("it did not score the whole prompt")
        pairs = zip(scored, rows, strict=True)
        scores = tuple(
            sampling.ranked_logprob(token, row or {}, scoring.top) for token, row in pairs
        )
        yield Step(
            scores=scores, next=_alternatives(choice, scoring.next) if scoring.next else None
        )

    def _body(self, job: Job, **more: Any) -> dict[str, Any]:
        body = {
            "model": self._model,
            "prompt": [*job.prompt, *job.output],
            **sampling.parameters(job),
        }
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True, **more}
        if job.logprobs is not None:
            body["logprobs"] = job.logprobs
        return body | sampling.salt(job)

    async def _complete(self, job: Job, **more: Any) -> _Completion:
        return await self._http.call(_PATH, _Completion, self._body(job, **more))

    async def _first_alternatives(self, job: Job) -> Alternatives:
        return _alternatives((await self._complete(job)).only_choice, job.logprobs or 0)

    async def _probe_generation(self) -> frozenset[str]:
        self._mode = await sampling.probe_mode(self.codec, self._first_alternatives)
        found = {
            "structured_outputs": await self._follows_grammars(),
            "image_url": self.codec.has_vision and await media.has_route(self._http, self._model),
            "embeddings": False,
        }
        return capabilities(self._mode) - {name for name, has in found.items() if not has}

    async def _follows_grammars(self) -> bool:
        """An older server ignores the field, and some of its grammar libraries take no Lark."""
        grammar = Grammar('start: "zq" it\nit: %json {"enum": [7]}', "")
        job = Job(self.codec.encode("The capital of France is"), 1, grammar=grammar)
        try:
            ids = (await self._complete(job)).only_choice.token_ids
        except StatusError:
            return False
        return b"".join(map(self.codec.piece, ids)) in (b"z", b"zq")

    async def _detokenize(self, ids: list[int]) -> str:
        body = {"model": self._model, "tokens": ids}
        reply = await self._http.call("/detokenize", dict[str, Any], body)
        if "prompt" not in reply:
            raise LoadError("it does not answer as vLLM does; check the replica's engine")
        return str(reply["prompt"])


def _step(choices: list[_Choice], count: int | None, cached: int | None = None) -> Step:
    ids: list[int] = []
    entries: list[Logprob] = []
    for choice in choices:
        if choice.finish_reason not in (None, "stop", "length"):
            raise EngineUnavailable("it aborted the request")
        ids += choice.token_ids
        if count is not None and choice.logprobs:
            rows = zip(choice.logprobs.token_logprobs, choice.logprobs.top_logprobs, strict=False)
            entries += [
                Logprob(value, 0, sampling.likeliest(_by_id(top), count)) for value, top in rows
            ]
    return Step(tuple(ids), tuple(entries), cached=cached)


def _alternatives(choice: _Choice, count: int) -> Alternatives:
    if not (entries := _step([choice], count).logprobs):
        raise EngineError("it left out the logprobs")
    return entries[0].top


def _by_id(top: dict[str, float]) -> dict[int, float]:
    try:
        return {int(name.split("token_id:")[1]): value for name, value in top.items()}
    except (IndexError, ValueError):
        raise EngineError("it names alternatives by their text, and not by their ids") from None

"""The engine for a running vLLM server: what it can do, and which route each job takes."""

import logging
from collections.abc import AsyncGenerator, Hashable
from contextlib import aclosing
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace
from pydantic import BaseModel, ConfigDict, PositiveInt

from tokenport_adapters._common.pooling import embedded
from tokenport_adapters.capabilities import needs
from tokenport_adapters.errors import EngineError, LoadError
from tokenport_adapters.protocol import EngineInfo, Job, Scoring, Step
from tokenport_adapters.registry import ReplicaSpec
from tokenport_adapters.remote import vocabulary_check
from tokenport_adapters.remote.batch_isolation import BatchIsolator
from tokenport_adapters.remote.engine import RemoteEngine
from tokenport_adapters.remote.http import HttpClient
from tokenport_adapters.remote.vllm import (
    completions_route,
    forcing,
    generate_route,
    grammars,
    sampling,
    trial_jobs,
    wire,
)
from tokenport_adapters.remote.vllm.embedding_batches import EmbeddingBatcher
from tokenport_adapters.remote.vllm.loras import VllmLoras
from tokenport_adapters.remote.vllm.release import VllmRelease
from tokenport_adapters.remote.vllm.versions import VllmWeightVersions
from tokenport_adapters.updates import Files

log = logging.getLogger(__name__)

_MOST_CHOSEN_IDS = 128
_ALWAYS = (
    sampling.SAMPLING_CAPABILITIES
    | sampling.ID_CAPABILITIES
    | {
        "cache_salt",
        "resume",
        "structured_outputs",
        "image_url",
        "embeddings",
        "lora",
        "eos_token_id",
        "return_routed_experts",
    }
    | forcing.CAPABILITIES
)


def capabilities(mode: sampling.ServerMode) -> frozenset[str]:
    """Return the most that a vLLM server in this logprobs mode can do."""
    scoring = () if mode == "logits" else ("prompt_logprobs", "next", "logprob_token_ids")
    return _ALWAYS.union(sampling.logprob_capabilities(mode), scoring)


def _trainer_limits(job: Job) -> dict[str, str]:
    reasons = {}
    if len(set(job.chosen_ids)) > _MOST_CHOSEN_IDS or (job.chosen_ids and job.logprobs):
        reasons["logprob_token_ids"] = f"takes {_MOST_CHOSEN_IDS} such ids, and no alternatives"
    # These jobs take another route, or several calls.
    if job.media or job.grammar or needs(job) & forcing.CAPABILITIES:
        for name in needs(job) & {"logprob_token_ids", "return_routed_experts"}:
            reasons[name] = f"cannot give {name} with images, a grammar or forced tokens"
    return reasons


class VllmOptions(BaseModel):
    """The options of a vLLM replica with a `url`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    max_logprobs: PositiveInt = 20
    mix_loras: bool = False
    trust_grammars: bool = False
    """Whether to send grammars to a release that a grammar can crash."""


class VllmEngine(RemoteEngine):
    def __init__(self, spec: ReplicaSpec, options: VllmOptions, precision: str = "unknown") -> None:
        super().__init__(spec, capabilities("processed"))
        self._http = HttpClient(spec, use_proxy=not self.local)
        self._embeddings = EmbeddingBatcher(self._http)
        self._max_logprobs, self._precision = options.max_logprobs, precision
        self.isolator = None if options.mix_loras else BatchIsolator("base")
        self._mode: sampling.ServerMode = "raw"
        self._model = ""
        # No other client can have chosen the grammar library of a server that the gateway owns.
        self._trusts_grammars = options.trust_grammars or self.local
        self._grammars_by_generate = False
        self._missing: dict[str, str] = {}
        """The fields that the probes found it to lack, each with the reason."""
        self.versions, self._loras = (
            VllmWeightVersions(self._http),
            VllmLoras(self._http, options.mix_loras, workers=spec.worker[1]),
        )

    async def close(self) -> None:
        await super().close()
        await self._http.close()

    async def identify(self) -> object:
        await self._http.fetch("/health")
        cards = await self._loras.list_models()
        if self.status.state != "ready":
            await self.versions.probe()
        return self._choose_model(cards), await self.versions.read(), self._loras.loss_count

    def _choose_model(self, cards: list[wire.VllmModelCard]) -> wire.VllmModelCard:
        bases = [card for card in cards if not card.parent]
        if not self.spec.model and len(bases) == 1:
            return bases[0]
        names = [self.spec.model] if self.spec.model else [self.spec.public_name, self.spec.source]
        if card := next((card for card in cards if card.id in names), None):
            return card
        log.warning("%s serves: %s", self.spec.name, ", ".join(card.id for card in cards))
        raise LoadError(f"it has no model '{names[0]}'; set model to its name there")

    async def attach(self) -> EngineInfo:
        release = await VllmRelease.of(self._http)
        card = self._choose_model(await self._loras.list_models())
        self._model, version = card.id, await self.versions.read()
        await vocabulary_check.check_pieces(self._detokenize, self.codec)
        if self.spec.task == "embed":
            await self.embed(Job([0], 0))
            self.capabilities = frozenset({"embeddings"})
        else:
            self.capabilities = await self._probe_generation(release)
        context_length = card.max_model_len or self.assumed_context_length()
        return EngineInfo(context_length, self.codec.vocab_size, self._precision, version)

    def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        assert self.info
        steps = super().generate(job)
        if not (job.lora or self.versions.is_supported):
            return steps
        on_change = partial(self.notice_change, self.info)
        if job.lora:
            steps = self._loras.check_steps(steps, on_change)
        if self.versions.is_supported:
            steps = self.versions.check_steps(steps, self.info.weight_version, on_change)
        return steps

    def batch_kind(self, job: Job) -> Hashable:
        """Return a kind that keeps the job clear of two LoRA faults in vLLM's CPU build.

        An adapter is applied to the base sequences beside it too, and scoring a prompt beside any
        other sequence kills the server. No route tells that build from the others.
        """
        if self._loras.are_enabled:
            scores = job.scoring and job.scoring.start < len(job.prompt)
            if scores or (job.grammar and grammars.needs_rescoring(job)):
                return object()
        return "adapters" if job.lora else "base"

    async def inspect_weights(self, source: str) -> Files:
        return await self.versions.inspect(source, self.spec, is_known=self.status.state == "ready")

    async def load_weights(self, files: Files, version: str) -> None:
        await self.versions.check_can_reload()
        async with self.updating_weights():
            await self.versions.reload(files, version)
            await self.check()

    async def refresh_weight_version(self) -> None:
        await self.run_health_check()

    async def inspect_lora(self, source: str) -> Files:
        return await self._loras.inspect(source)

    async def add_lora(self, key: str, files: Files) -> None:
        await self._loras.add(key, files)

    async def remove_lora(self, key: str) -> None:
        await self._loras.remove(key)

    async def embed(self, job: Job) -> Step:
        vector = await self._embeddings.embed(self._model, job.prompt)
        return embedded(np.frombuffer(vector, "<f4"))

    def out_of_range(self, job: Job) -> dict[str, str]:
        reasons = sampling.out_of_range(job, self._mode, self._max_logprobs)
        if job.scoring and self.info and len(job.prompt) >= self.info.context_length:
            reasons["prompt"] = "scores only a prompt that is shorter than its context"
        if job.media:
            reasons |= generate_route.out_of_range(job, self._max_logprobs)
        if job.sampling.min_tokens and not job.has_own_eos:
            reasons["eos_token_id"] = "would keep its own end token out under min_tokens"
        reasons |= forcing.out_of_range(job)
        if job.grammar and (reason := grammars.limit(job, job.grammar)):
            reasons["structured_outputs"] = reason
        if job.chosen_ids or job.experts_from is not None:
            reasons |= _trainer_limits(job)
        if self._missing:
            reasons |= {name: self._missing[name] for name in needs(job) & self._missing.keys()}
        return reasons

    def sample(self, job: Job) -> AsyncGenerator[Step, None]:
        return (
            self._sample_with_grammar(job) if job.grammar else self._sample(forcing.next_call(job))
        )

    async def _sample_with_grammar(self, job: Job) -> AsyncGenerator[Step, None]:
        """Sample under a grammar, check the output, and rescore it if raw logprobs are wanted."""
        assert job.grammar
        # The two libraries spell JSON a little differently, so only other output can be checked.
        matcher = await self.grammar_matcher(job) if job.grammar.schemas == () else None
        rescores = grammars.needs_rescoring(job)
        ids: list[int] = []
        async with aclosing(
            self._sample(replace(job, logprobs=None) if rescores else job)
        ) as steps:
            async for step in steps:
                if matcher and not matcher.accepts(step.ids):
                    raise EngineError("its output does not fit the grammar")
                ids += step.ids
                yield Step(cached=step.cached) if rescores else step
        if rescores:
            scoring = Scoring(len(job.prompt), job.logprobs or 0)
            parts = self.score(replace(job, prompt=job.prompt + ids, scoring=scoring))
            yield Step(tuple(ids), tuple([each async for part in parts for each in part.scores]))

    def _sample(self, job: Job) -> AsyncGenerator[Step, None]:
        by_generate = job.media or (job.grammar and self._grammars_by_generate)
        sample = generate_route.sample if by_generate else completions_route.sample
        return sample(self._http, job.lora or self._model, job)

    def score(self, job: Job) -> AsyncGenerator[Step, None]:
        score = generate_route.score if job.media else completions_route.score
        return score(self._http, job.lora or self._model, job)

    async def _probe_generation(self, release: VllmRelease) -> frozenset[str]:
        """Probe the logprobs mode, samplers, grammars and images, and return the capabilities."""
        http, model, codec = self._http, self._model, self.codec
        ask = partial(completions_route.first_alternatives, http, model)
        self._mode = await sampling.probe_mode(codec, ask)
        sample = partial(completions_route.sample, http, model)
        missing = await trial_jobs.missing_samplers(codec, sample, release.may_ignore_parameters)
        if reason := await self._probe_grammars(release):
            missing["structured_outputs"] = reason
        for name, reason in missing.items():
            log.info("%s is not used for %s: it %s", self.spec.name, name, reason)
        self._missing = missing = missing | await trial_jobs.missing_outputs(codec, sample)
        has_images = codec.has_vision and await generate_route.is_offered(http, model)
        found = capabilities(self._mode) - {*missing, "embeddings"}
        return found if has_images else found - {"image_url"}

    async def _probe_grammars(self, release: VllmRelease) -> str | None:
        """Find a route on which the server enforces grammars, or return why there is none."""
        if (risk := release.grammar_risk) and not self._trusts_grammars:
            return risk
        http, model = self._http, self._model
        for sample in (completions_route.sample, generate_route.sample):
            by_generate = sample is generate_route.sample
            if by_generate and not await generate_route.is_offered(http, model):
                break
            if await trial_jobs.enforces_grammars(self.codec, partial(sample, http, model)):
                self._grammars_by_generate = by_generate
                return None
        return (
            "did not enforce a trial grammar. With a reasoning parser, it needs --enable-scale-out "
            "or --structured-outputs-config.enable_in_reasoning=true"
        )

    async def _detokenize(self, ids: list[int]) -> str:
        body = {"model": self._model, "tokens": ids}
        reply = await self._http.call("/detokenize", dict[str, Any], body)
        if "prompt" not in reply:
            raise LoadError("it does not answer as vLLM does; check the replica's engine")
        return str(reply["prompt"])

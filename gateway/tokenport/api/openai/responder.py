"""What completions and chat share: running a plan, and sending it whole or as a stream."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Generic, TypeVar

from msgspec import UNSET, UnsetType

from tokenport.api.common.replies import CompletionTokensDetails, PromptTokensDetails, Usage
from tokenport.api.common.trainer_fields import trainer_outputs
from tokenport.api.common.version_spans import last_version, spans_if_several
from tokenport.api.http.json_writer import lazy_list
from tokenport.api.http.responses import EventStream
from tokenport.api.openai import replies
from tokenport.api.openai.logprob_shapes import LogprobFormatter
from tokenport.api.openai.requests import GenerationRequest
from tokenport.generation.delta import Delta
from tokenport.generation.generate import collect, generate
from tokenport.generation.inputs.prompts import Prompt
from tokenport.generation.plan import Plan
from tokenport.models.target import Target
from tokenport.routing.lease import Lease

Reply = TypeVar("Reply", bound=replies.Envelope)


class Responder(ABC, Generic[Reply]):
    """Renders one request's deltas in OpenAI's shape, as a whole reply or as chunks."""

    id_prefix: ClassVar[str]

    def __init__(
        self, target: Target, request: GenerationRequest, plan: Plan, lease: Lease
    ) -> None:
        # The request itself is not kept, since a stream would hold all its messages.
        self.plan, self.streams, self.returns_ids = plan, request.stream, request.return_token_ids
        self._returns_prompt_text = request.return_prompt_text
        self._prompt_logprobs = request.prompt_logprobs
        self._ends_with_usage = request.stream_options.include_usage
        self.formatter = LogprobFormatter(
            target.model.vocabulary, request.return_tokens_as_token_ids
        )
        self.header: dict[str, Any] = {
            "id": f"{self.id_prefix}-{os.urandom(16).hex()}",
            "created": int(time.time()),
            "model": target.name,
        }
        self.model, self._lease = target.model, lease
        self._completion_tokens = self._reasoning_tokens = 0
        self._cached: dict[int, int] = {}
        self._reports_each_token = (
            request.return_token_ids or plan.output.logprobs is not None or plan.output.masks
        )
        self._usage_in_each_chunk = request.stream_options.continuous_usage_stats
        self._no_usage: UnsetType | None = None if request.stream_options.include_usage else UNSET

    @abstractmethod
    def choice(self, delta: Delta) -> replies.Choice: ...

    @abstractmethod
    def envelope(self, choices: list[Any], first: Delta | None = None) -> Reply:
        """Wrap choices in a reply or a chunk. Given a `first` delta, describe the prompt too."""

    def opening(self, delta: Delta) -> Iterator[Reply]:
        """Yield any chunks that go before a choice's first."""
        return iter(())

    async def respond(self) -> Reply | EventStream:
        if self.streams:
            deltas = generate(self.model, self.plan, self._lease)
            return EventStream(deltas, self._chunks, self._usage_chunk)
        outputs = await collect(self.model, self.plan, self._lease)
        reply = self.envelope(lazy_list(self.choice, outputs), outputs[0])
        for output in outputs:
            self._count(output)
        reply.usage = self._usage()
        return reply

    def prompt_of(self, delta: Delta) -> Prompt:
        return self.plan.prompts[delta.index // self.plan.fields.n]

    def shared_fields(self, delta: Delta) -> dict[str, Any]:
        fields: dict[str, Any] = {"index": delta.index}
        if self.returns_ids:
            fields["token_ids"] = delta.ids
        if delta.finish_reason:
            fields["finish_reason"], fields["stop_reason"] = delta.finish_reason, delta.stop_reason
            fields["replica"], fields["schema_error"] = delta.replica, delta.schema_error or UNSET
            fields |= delta.tensors or {}
            if len(delta.replicas) > 1:
                fields["replicas"] = list(delta.replicas)
            fields["weight_version"] = last_version(delta, self._lease)
            fields["weight_versions"] = spans_if_several(delta.versions)
        if self.plan.output.masks or delta.experts:
            fields |= trainer_outputs(self.plan.output, delta)
        if delta.score is not None:
            fields["score"] = delta.score
        return fields

    def prompt_fields(self, first: Delta) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        ids, count = self.prompt_of(first).ids, self._prompt_logprobs
        if self.returns_ids:
            fields["prompt_token_ids"] = ids
        if self._returns_prompt_text:
            fields["prompt_text"] = self.prompt_of(first).text
        if count is not None:
            fields["prompt_logprobs"] = self.formatter.prompt_logprobs(
                ids, first.prompt_scores, count
            )
        return fields

    def _chunks(self, deltas: list[Delta]) -> list[Reply]:
        chunks: list[Reply] = []
        for delta in deltas:
            self._count(delta)
            new = list(self.opening(delta)) if delta.first else []
            has_content = delta.text or delta.reasoning or delta.calls
            if self._reports_each_token or has_content or delta.first or delta.finish_reason:
                new.append(self.envelope([self.choice(delta)]))
            for chunk in new:
                chunk.usage = self._usage() if self._usage_in_each_chunk else self._no_usage
            chunks += new
        return chunks

    async def _usage_chunk(self) -> list[Reply]:
        if not self._ends_with_usage:
            return []
        last = self.envelope([])
        last.usage = self._usage()
        return [last]

    def _count(self, delta: Delta) -> None:
        self._completion_tokens += delta.count
        self._reasoning_tokens += delta.reasoning_count
        if delta.cached_tokens is not None:
            # A prompt's other choices find it cached by its first, which is no saving to report.
            prompt = delta.index // self.plan.fields.n
            most = self._cached.get(prompt, len(self.plan.prompts[prompt].ids))
            self._cached[prompt] = min(most, delta.cached_tokens)

    def _usage(self) -> Usage:
        prompt = self._lease.requirements.prompt_tokens
        usage = Usage(prompt, self._completion_tokens, prompt + self._completion_tokens)
        usage.prompt_tokens_details = PromptTokensDetails(sum(self._cached.values()))
        if (reply := self.plan.output.reply) and reply.reasoning:
            usage.completion_tokens_details = CompletionTokensDetails(self._reasoning_tokens)
        return usage

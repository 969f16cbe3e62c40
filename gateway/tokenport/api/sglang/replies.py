"""What /generate returns. In a stream, each event holds all of a sequence's output so far."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType

from tokenport.api.common.logprob_format import json_logprob, json_value_of
from tokenport.api.common.replies import WithTensors
from tokenport.api.common.trainer_fields import mask_ids
from tokenport.api.common.version_spans import VersionSpan, spans_if_several
from tokenport.api.http.json_writer import lazy_list
from tokenport.generation.delta import Delta
from tokenport.generation.plan import Plan
from tokenport.routing.lease import Lease
from tokenport.text.tokenizer.vocabulary import Vocabulary
from tokenport_adapters.protocol import Alternatives, Logprob

T = TypeVar("T")
Entry = tuple[float | None, int, str | None]
"""A logprob, the token's id, and its text."""


class Finish(Struct):
    type: Literal["stop", "length", "abort"]
    matched: int | str | UnsetType | None = UNSET
    length: int | UnsetType = UNSET
    message: str | UnsetType = UNSET


class MetaInfo(WithTensors):
    id: str
    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int | UnsetType = UNSET
    finish_reason: Finish | None = None
    weight_version: str | None = None
    replica: str | UnsetType | None = UNSET
    score: float | UnsetType = UNSET
    input_token_logprobs: list[Entry] | UnsetType = UNSET
    output_token_logprobs: list[Entry] | UnsetType = UNSET
    input_top_logprobs: list[list[Entry] | None] | UnsetType = UNSET
    output_top_logprobs: list[list[Entry]] | UnsetType = UNSET
    input_token_ids_logprobs: list[list[Entry] | None] | UnsetType = UNSET
    output_token_ids_logprobs: list[list[Entry]] | UnsetType = UNSET
    output_token_sampling_mask: list[list[int]] | UnsetType = UNSET
    routed_experts: bytes | UnsetType = UNSET
    """Little-endian int32, shaped (tokens - 1, layers, experts)."""
    weight_versions: list[VersionSpan] | UnsetType = UNSET


class Generated(Struct):
    """One sequence's output. For several prompts, or `n` above 1, the reply is a list of these."""

    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: int | UnsetType = UNSET


class Aborted(Struct):
    aborted: int
    """How many sequences were still running."""


class ReplyBuilder:
    """Accumulates one sequence's deltas into its reply."""

    def __init__(self, plan: Plan, rid: str, vocabulary: Vocabulary, with_text: bool) -> None:
        self._output, self._prompt = plan.output, plan.prompts[0].ids
        self._token_string = vocabulary.token_string if with_text else lambda _: None
        self._meta = MetaInfo(rid, len(self._prompt))
        self.reply = Generated("", [], self._meta)
        if self._output.logprobs is not None:
            self._meta.input_token_logprobs = []
        if self._output.logprobs:
            self._meta.input_top_logprobs = []

    def add(self, delta: Delta, lease: Lease) -> Generated:
        reply, meta = self.reply, self._meta
        reply.text += delta.text
        reply.output_ids += delta.ids
        meta.completion_tokens += delta.count
        if self._output.logprobs is not None:
            so_far = meta.output_token_logprobs
            meta.output_token_logprobs = self._extended(
                so_far, self._entry, delta.ids, delta.logprobs
            )
        if self._output.logprobs:
            meta.output_top_logprobs = self._extended(
                meta.output_top_logprobs, self._top, delta.logprobs
            )
        if self._output.chosen_ids:
            meta.output_token_ids_logprobs = self._extended(
                meta.output_token_ids_logprobs, self._chosen, delta.logprobs
            )
        if self._output.masks:
            meta.output_token_sampling_mask = self._extended(
                meta.output_token_sampling_mask, mask_ids, delta.masks
            )
        if delta.first and self._output.prompt_logprobs is not None:
            self._add_prompt(delta.prompt_scores)
        meta.weight_version = lease.requirements.weight_version
        if delta.versions:
            meta.weight_version = delta.versions[-1][0]
            meta.weight_versions = spans_if_several(delta.versions)
        if delta.finish_reason:
            for name, tensor in (delta.tensors or {}).items():
                setattr(meta, name, tensor)
            meta.routed_experts = delta.experts.data if delta.experts else UNSET
            meta.finish_reason, meta.replica = self._finish(delta), delta.replica or None
            meta.score = UNSET if delta.score is None else delta.score
            meta.cached_tokens = UNSET if delta.cached_tokens is None else delta.cached_tokens
        return reply

    def _add_prompt(self, scores: list[Logprob]) -> None:
        """Add the prompt's logprobs. As in SGLang, the first token that is listed has none."""
        ids, entries = self._prompt[self._output.score_from - 1 :], [None, *scores]
        if len(entries) < len(ids):
            return
        self._meta.input_token_logprobs = self._extended(UNSET, self._entry, ids, entries)
        if self._output.logprobs:
            self._meta.input_top_logprobs = self._extended(
                UNSET, lambda entry: self._top(entry) if entry else None, entries
            )
        if self._output.chosen_ids:
            self._meta.input_token_ids_logprobs = self._extended(
                UNSET, lambda entry: self._chosen(entry) if entry else None, entries
            )

    def _extended(
        self, so_far: list[T] | UnsetType, make: Callable[..., T], *columns: Sequence[Any]
    ) -> list[T]:
        """Extend a list. A stream keeps the items, since every event writes them again."""
        if self._output.stream:
            return [*(so_far or ()), *map(make, *columns)]
        return lazy_list(make, *columns)

    def _entry(self, token: int, entry: Logprob | None) -> Entry:
        return json_value_of(entry), token, self._token_string(token)

    def _top(self, entry: Logprob) -> list[Entry]:
        return self._entries(entry.top)

    def _chosen(self, entry: Logprob) -> list[Entry]:
        return self._entries(entry.chosen)

    def _entries(self, pairs: Alternatives) -> list[Entry]:
        return [(json_logprob(value), token, self._token_string(token)) for token, value in pairs]

    def _finish(self, delta: Delta) -> Finish:
        if delta.finish_reason == "abort":
            return Finish("abort")
        if delta.schema_error:
            return Finish("abort", message=delta.schema_error)
        if delta.finish_reason == "length":
            return Finish("length", length=self._meta.completion_tokens)
        is_end_token = delta.stop_reason is None and self.reply.output_ids
        return Finish("stop", self.reply.output_ids[-1] if is_end_token else delta.stop_reason)

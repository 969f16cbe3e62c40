"""What /generate returns. In a stream, each event holds all of a sequence's output so far."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from tokenport.api.spelling import writable
from tokenport.generation.output import Delta
from tokenport.generation.prepare import Plan
from tokenport.routing.lease import Lease
from tokenport.text.vocabulary import Vocabulary
from tokenport_adapters.protocol import Logprob

Entry = tuple[float | None, int, str | None]
"""A logprob, the token's id, and its text."""


class Finish(Struct):
    type: Literal["stop", "length", "abort"]
    matched: int | str | UnsetType | None = UNSET
    length: int | UnsetType = UNSET


class MetaInfo(Struct):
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


class Generated(Struct):
    """For a list of prompts, or `n` above 1, the reply is a list of these."""

    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: int | UnsetType = UNSET


class Aborted(Struct):
    aborted: int
    """How many sequences were still running."""


class Builder:
    """Adds one sequence's deltas up."""

    def __init__(self, plan: Plan, rid: str, vocabulary: Vocabulary, with_text: bool) -> None:
        self._wanted, self._prompt = plan.wanted, plan.prompts[0].ids
        self._spell = vocabulary.spell if with_text else lambda _: None
        self._meta = MetaInfo(rid, len(self._prompt))
        self.reply = Generated("", [], self._meta)
        self._entries: list[Entry] = []
        self._tops: list[list[Entry]] = []
        if self._wanted.logprobs is not None:
            self._meta.input_token_logprobs, self._meta.output_token_logprobs = [], self._entries
        if self._wanted.logprobs:
            self._meta.input_top_logprobs, self._meta.output_top_logprobs = [], self._tops

    def add(self, delta: Delta, lease: Lease) -> Generated:
        reply, meta = self.reply, self._meta
        reply.text += delta.text
        reply.output_ids += delta.ids
        meta.completion_tokens += delta.count
        if self._wanted.logprobs is not None:
            self._entries += map(self._entry, delta.ids, (each.value for each in delta.logprobs))
            self._tops += map(self._alternatives, delta.logprobs)
        if delta.first and self._wanted.prompt_logprobs is not None:
            self._add_prompt(delta.prompt_scores)
        meta.weight_version = lease.demand.weight_version
        if delta.finish_reason:
            meta.finish_reason, meta.replica = self._finish(delta), delta.replica or None
            meta.score = UNSET if delta.score is None else delta.score
            meta.cached_tokens = UNSET if delta.cached is None else delta.cached
        return reply

    def _add_prompt(self, scores: list[Logprob]) -> None:
        """As in SGLang, the first token that is listed has no logprob."""
        first, *scored = self._prompt[self._wanted.score_from - 1 :]
        if len(scores) < len(scored):
            return
        values = (each.value for each in scores)
        opening: Entry = (None, first, self._spell(first))
        self._meta.input_token_logprobs = [opening, *map(self._entry, scored, values)]
        if self._wanted.logprobs:
            self._meta.input_top_logprobs = [None, *map(self._alternatives, scores)]

    def _entry(self, token: int, value: float) -> Entry:
        return writable(value), token, self._spell(token)

    def _alternatives(self, entry: Logprob) -> list[Entry]:
        return [self._entry(*pair) for pair in entry.top]

    def _finish(self, delta: Delta) -> Finish:
        if delta.finish_reason == "abort":
            return Finish("abort")
        if delta.finish_reason == "length":
            return Finish("length", length=self._meta.completion_tokens)
        is_end_token = delta.stop_reason is None and self.reply.output_ids
        return Finish("stop", self.reply.output_ids[-1] if is_end_token else delta.stop_reason)

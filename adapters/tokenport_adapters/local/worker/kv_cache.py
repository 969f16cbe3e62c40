"""The KV cache's slots and the prefix cache: a freed slot keeps its tokens until it is evicted."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import cast

from tokenport_adapters.local.runner import RecurrentRunner, Runner
from tokenport_adapters.local.worker.prompt_logprob_cache import PromptLogprobCache, common_prefix
from tokenport_adapters.local.worker.sequence import Sequence
from tokenport_adapters.local.worker.snapshots import (
    Snapshot,
    SnapshotPlan,
    evict_least_used,
    thin_out,
)


@dataclass(eq=False, slots=True)
class Slot:
    """One sequence's place in the runner's KV cache, with the tokens that it holds."""

    index: int
    tokens: list[int] = field(default_factory=list)
    cache_key: str = ""
    logprob_cache: PromptLogprobCache | None = None
    """The prompt logprobs of the latest sequence in this slot."""
    snapshots: dict[int, Snapshot] = field(default_factory=dict)
    """The recurrent states after some of the tokens, by how many those are."""
    plan: SnapshotPlan = field(default_factory=SnapshotPlan)

    def shared_with(self, tokens: list[int], cache_key: str) -> int:
        return common_prefix(self.tokens, tokens) if self.cache_key == cache_key else 0

    @property
    def size(self) -> int:
        return max(len(self.tokens), len(self.logprob_cache.entries) if self.logprob_cache else 0)


class KVCacheManager:
    """The allocator of KV cache slots, which also does prefix caching and eviction."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._clock = runner, count()
        self._all = [Slot(index) for index in range(runner.capacity.slots)]
        self.idle = list(self._all)
        """The idle slots in eviction order: empty ones, then the least recently used."""

    @property
    def logprob_caches(self) -> list[PromptLogprobCache]:
        return [
            slot.logprob_cache
            for slot in self._all
            if slot.logprob_cache and slot.logprob_cache.entries
        ]

    def room_beside(self, running: Iterable[Sequence]) -> int:
        """Return the room for tokens after these sequences' needs. It can be negative."""
        return self._runner.capacity.cache_tokens - sum(each.num_tokens_needed for each in running)

    def longest_cached_prefix(self, tokens: list[int], cache_key: str) -> tuple[int, Slot]:
        """Look the tokens up in the prefix cache. Return the longest hit's length and its slot."""

        def match(slot: Slot) -> int:
            shared = slot.shared_with(tokens, cache_key)
            if self._runner.capacity.can_truncate or shared == len(slot.tokens):
                return shared
            return max((each for each in slot.snapshots if each <= shared), default=0)

        best = max(self._all, key=lambda slot: (match(slot), slot in self.idle))
        return match(best), best

    def upcoming_prefix(self, slot: Slot, shared: int) -> int:
        """Return how many of its sequence's first `shared` tokens a running slot will offer."""
        if self._runner.capacity.can_truncate:
            return shared
        ahead = (each for each in slot.plan.positions if len(slot.tokens) <= each <= shared)
        return max(ahead, default=0)

    def allocate(self, tokens: list[int], cache_key: str, usable: list[Slot]) -> Slot:
        """Take one of these idle slots, and fill it with the longest cached prefix of the tokens.

        Unless the prefix is reused in place, this evicts the first of them.
        """
        length, source = self.longest_cached_prefix(tokens, cache_key)
        # Truncating the source itself is cheapest, unless that loses most of what it holds.
        in_place = source in usable and length > 0 and 2 * length >= len(source.tokens)
        slot = source if in_place else usable[0]
        self.idle.remove(slot)
        kept = self._fill(slot, source, length)
        slot.plan = SnapshotPlan(kept)
        if self._runner.capacity.snapshots:
            # A prefix that is seen for the second time will probably come again.
            seen = max(each.shared_with(tokens, cache_key) for each in self._all)
            slot.plan.add_branches([seen] if seen > kept else [])
        slot.snapshots = {at: each for at, each in source.snapshots.items() if at <= kept}
        slot.tokens, slot.cache_key = tokens[:kept], cache_key
        return slot

    def _fill(self, slot: Slot, source: Slot, length: int) -> int:
        """Give the slot the source's first `length` tokens, and return how many it got."""
        if slot is not source:
            self._runner.truncate(slot.index, 0)
        if snapshot := source.snapshots.get(length):
            snapshot.last_used = next(self._clock)
            runner = cast(RecurrentRunner, self._runner)
            return runner.restore(source.index, slot.index, length, snapshot.state)
        if slot is source:
            return self._runner.truncate(slot.index, length)
        return self._runner.copy_prefix(source.index, slot.index, length) if length else 0

    def take_snapshots(self, slots: Iterable[Slot]) -> None:
        """Take the snapshots that are planned where these slots now end, before they move on."""
        for slot in slots:
            length = len(slot.tokens)
            if length in slot.plan.positions and length not in slot.snapshots:
                state = cast(RecurrentRunner, self._runner).snapshot(slot.index)
                slot.snapshots[length] = Snapshot(state, next(self._clock))
                thin_out(slot.snapshots)
                held = [each.snapshots for each in self._all]
                evict_least_used(held, self._runner.capacity.snapshots)

    def cut_back(self, slot: Slot, length: int) -> None:
        """Remove the slot's tokens after the first `length`, or all if the runner cannot."""
        if length < len(slot.tokens):
            del slot.tokens[self._runner.truncate(slot.index, length) :]

    def free(self, slot: Slot) -> None:
        """Make the slot idle. Its tokens stay in the prefix cache."""
        self.idle.append(slot)

    def clear(self, slot: Slot) -> None:
        """Drop the slot's KV cache, its snapshots and its prompt logprobs."""
        self._runner.truncate(slot.index, 0)
        slot.tokens, slot.snapshots, slot.logprob_cache = [], {}, None

    def clear_all(self) -> None:
        for slot in self._all:
            self.clear(slot)

    def evict(self, tokens: int, last: Collection[Slot]) -> None:
        """Evict idle slots, least recently used first, until they hold at most `tokens` tokens."""
        held = sum(slot.size for slot in self.idle)
        for slot in sorted(self.idle, key=last.__contains__):
            if held <= tokens:
                return
            held -= slot.size
            self.clear(slot)

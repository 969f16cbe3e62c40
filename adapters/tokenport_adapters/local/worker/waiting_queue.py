"""The sequences that wait for a slot, and the rules by which they are admitted."""

from bisect import insort
from collections.abc import Iterator, Mapping

from tokenport_adapters.local.worker.beam_slots import BeamSlots
from tokenport_adapters.local.worker.kv_cache import KVCacheManager, Slot
from tokenport_adapters.local.worker.sequence import Sequence

# A shared prefix at least this long is worth a step's wait, so that it is computed only once.
_MIN_SHARED_PREFIX = 16
# Each sequence that waits for a prefix is compared with every slot at every step.
_MAX_SKIPPED = 16
# A prefill leaves snapshots for this many of the sequences that wait behind it.
_LOOKAHEAD = 64


class WaitingQueue:
    """A queue by priority, and then by arrival."""

    def __init__(
        self, kv_cache: KVCacheManager, beam_slots: BeamSlots, running: Mapping[Sequence, Slot]
    ) -> None:
        self._kv_cache, self._beam_slots, self._running = kv_cache, beam_slots, running
        self._waiting: list[Sequence] = []
        self._newly_queued: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence) -> None:
        insort(self._waiting, sequence, key=lambda waiting: waiting.priority_key)
        self._newly_queued.append(sequence)

    def discard(self, sequence: Sequence) -> None:
        if sequence in self._waiting:
            self._waiting.remove(sequence)

    def take_newly_queued(self) -> list[Sequence]:
        """Return those that were added since the last call, whether or not they still wait."""
        added, self._newly_queued = self._newly_queued, []
        return added

    def admissible(self, most_running: int) -> Iterator[tuple[Sequence, list[Slot]]]:
        """Take sequences out in order, while they fit. Yield each with the slots it may have.

        One that waits for a shared prefix is skipped, and its room in the KV cache is reserved.
        """
        skipped = reserved = 0
        idle, running = self._kv_cache.idle, self._running
        while skipped < min(len(self._waiting), _MAX_SKIPPED) and len(running) < most_running:
            sequence = self._waiting[skipped]
            slots = self._beam_slots.usable_by(sequence, idle, running)
            is_alone = self._beam_slots.runs_alone(sequence, running)
            held = 0 if is_alone else sum(slot.size for slot in set(idle).difference(slots))
            # Each running sequence needs room for one more token at the very next step.
            needed = reserved + held + sequence.num_tokens_needed + len(running)
            if len(slots) <= skipped or needed > self._kv_cache.room_beside(running):
                return
            if self._should_wait_for_prefix(sequence):
                skipped, reserved = skipped + 1, reserved + sequence.num_tokens_needed + 1
            else:
                yield self._waiting.pop(skipped), slots

    def plan_snapshots(self, sequence: Sequence, slot: Slot) -> None:
        """Plan snapshots where waiting sequences branch off from what this one has yet to read."""
        if len(slot.tokens) < len(sequence.job.prompt):
            waiting = self._waiting[:_LOOKAHEAD]
            shared = {each.tokens_shared_with(sequence, each.logprob_cache.end) for each in waiting}
            slot.plan.add_branches(each for each in shared if each >= len(slot.tokens))

    def _should_wait_for_prefix(self, sequence: Sequence) -> bool:
        """Return whether running sequences are about to prefill much of this one's prompt."""
        scored, upcoming = sequence.logprob_cache.available_end(self._kv_cache.logprob_caches), 0
        for other, slot in self._running.items():
            shared = sequence.tokens_shared_with(other, scored)
            upcoming = max(upcoming, self._kv_cache.upcoming_prefix(slot, shared))
        if upcoming < _MIN_SHARED_PREFIX:
            return False
        reusable = sequence.tokens[: sequence.max_cached_tokens(scored)]
        saved = upcoming - self._kv_cache.longest_cached_prefix(reusable, sequence.job.cache_key)[0]
        return saved > 0 and saved >= min(_MIN_SHARED_PREFIX, sequence.num_tokens_needed - upcoming)

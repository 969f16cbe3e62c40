"""Keeps a beam search's slots, and its place in the queue, from one of its steps to the next.

The search runs in the gateway, and sends one call for each beam at each step. Nothing tells of its
end, so its claim lapses once the calls stop.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from time import monotonic

from tokenport_adapters.local.worker.kv_cache import Slot
from tokenport_adapters.local.worker.sequence import Sequence

# Far longer than the gateway takes to choose the next beams.
_KEPT_SECONDS = 0.25


@dataclass(eq=False, slots=True)
class _Search:
    priority_key: tuple[int, int]
    calls: dict[Sequence, int] = field(default_factory=dict)
    """The open calls, each with the hash of the beam that it extends."""
    kept_until: float = 0.0


class BeamSlots:
    def __init__(self) -> None:
        self._searches: dict[int, _Search] = {}
        self._holders: dict[Slot, _Search] = {}
        self._beams: dict[Slot, int] = {}
        """The hash of the beam that each held slot has."""

    @property
    def held(self) -> Collection[Slot]:
        return self._holders.keys()

    def add_call(self, sequence: Sequence) -> None:
        """Give a search's call the place in the queue that the search's first call had."""
        if number := _search_id(sequence):
            search = self._searches.setdefault(number, _Search(sequence.priority_key))
            sequence.priority_key = search.priority_key
            search.calls[sequence] = hash(tuple(sequence.tokens[:-1]))

    def remove_call(self, sequence: Sequence) -> None:
        if search := self._search_of(sequence):
            search.calls.pop(sequence, None)
            search.kept_until = monotonic() + _KEPT_SECONDS

    def assign(self, slot: Slot, sequence: Sequence) -> None:
        if search := self._search_of(sequence):
            self._holders[slot], self._beams[slot] = search, hash(tuple(sequence.tokens))
        else:
            self._holders.pop(slot, None)

    def drop_ended_searches(self) -> None:
        for number, search in list(self._searches.items()):
            if not search.calls and search.kept_until < monotonic():
                del self._searches[number]
                self._holders = {x: own for x, own in self._holders.items() if own is not search}

    def runs_alone(self, sequence: Sequence, running: Collection[Sequence]) -> bool:
        """Return whether it is a call with nothing to wait for, and so may take any idle slot."""
        own = self._search_of(sequence)
        return own is not None and all(each in own.calls for each in running)

    def usable_by(
        self, sequence: Sequence, idle: list[Slot], running: Collection[Sequence]
    ) -> list[Slot]:
        """Return the idle slots that the sequence may take, those that are missed least first."""
        if not self._holders:
            return idle
        own = self._search_of(sequence)

        def loss(slot: Slot) -> tuple[bool, int]:
            """Return whether the slot is kept from the sequence, and what its loss would cost.

            That is least for a beam that was dropped, and most for one of the current step.
            """
            if not (holder := self._holders.get(slot)):
                return False, 1
            if holder is not own:
                return holder.priority_key < sequence.priority_key, 3
            if len(slot.tokens) >= len(sequence.tokens):
                return True, 4
            return False, 2 * (self._beams[slot] in holder.calls.values())

        losses = {slot: loss(slot) for slot in idle}
        usable = [slot for slot in idle if not losses[slot][0]]
        if not usable and self.runs_alone(sequence, running):
            usable = idle
        return sorted(usable, key=losses.__getitem__)

    def _search_of(self, sequence: Sequence) -> _Search | None:
        return self._searches.get(_search_id(sequence))


def _search_id(sequence: Sequence) -> int:
    return sequence.job.scoring.search_id if sequence.job.scoring else 0

"""Decides how many tokens to draft for each sequence, by the load and by its earlier drafts.

The sampler is a pure function of logits, seed and position. So a drafted token is accepted exactly
when it is the one that is then sampled, and no draft can change an output.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from tokenport_adapters.local.worker.sequence import Sequence
from tokenport_adapters.protocol import Step

log = logging.getLogger(__name__)

# In a wider pass, a token that may be rejected costs as much as one that is needed.
_CHEAP_PASS_TOKENS = 32
TILE_TOKENS = 4
"""A CPU's matrix kernels take this many tokens at once, so a pass of five costs as one of eight."""
_FIRST_LENGTH = TILE_TOKENS - 1
_POOR_HIT_RATE, _WEIGHT_OF_LATEST = 0.4, 0.2
_FIRST_PAUSE, _LONGEST_PAUSE = 8, 128


class DraftRequest(NamedTuple):
    sequence: Sequence
    slot: int
    length: int


class Drafter(Protocol):
    def draft(self, requests: list[DraftRequest]) -> list[list[int]]:
        """Return a guess at each sequence's next tokens, which may be shorter than asked."""

    def reset(self) -> None:
        """Forget all that is kept of any sequence."""


@dataclass(slots=True)
class _DraftRecord:
    """How one sequence's drafts have fared."""

    length: int = _FIRST_LENGTH
    hit_rate: float = 0.7
    """A running mean of whether a draft's first token was accepted."""
    pause: int = _FIRST_PAUSE
    resumes_at: int = 0
    """The length of the output from which it is drafted for again."""


class Speculator:
    def __init__(self, drafter: Drafter, longest: int) -> None:
        self._drafter, self._longest = drafter, longest
        self._records: WeakKeyDictionary[Sequence, _DraftRecord] = WeakKeyDictionary()

    def drafts(self, decoding: dict[Sequence, int], room: int) -> dict[Sequence, list[int]]:
        """Return drafts of at most `room` tokens in all, for sequences with their slots."""
        share = min(room, _CHEAP_PASS_TOKENS - len(decoding)) // len(decoding)
        requests = []
        for sequence, slot in decoding.items():
            record = self._records.setdefault(sequence, _DraftRecord())
            length = min(share, self._longest, record.length, sequence.draft_room)
            if length > 0 and len(sequence.output) >= record.resumes_at:
                requests.append(DraftRequest(sequence, slot, length))
        try:
            drafts = self._drafter.draft(requests) if requests else []
        except Exception:
            log.exception("drafting failed, so these sequences go on without")
            self._drafter.reset()
            for request in requests:
                self._records[request.sequence].length = 0
            return {}
        return {each.sequence: draft for each, draft in zip(requests, drafts, strict=True) if draft}

    def verify(self, sequence: Sequence, draft: list[int], steps: Iterable[Step]) -> Iterator[Step]:
        """Yield the sequence's next steps, for as long as those before were as drafted."""
        accepted = 0
        for guess, step in zip([*draft, None], steps, strict=True):
            accepted += step.ids[0] == guess
            if step.finish or step.ids[0] != guess:
                break
            yield step
        self._record(sequence, len(draft), accepted)
        yield replace(step, drafted=len(draft), accepted=accepted)

    def _record(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        record = self._records[sequence]
        record.hit_rate += _WEIGHT_OF_LATEST * (bool(accepted) - record.hit_rate)
        if accepted == drafted:
            record.length = max(record.length, 2 * drafted + 1)
        elif accepted < record.length // 2:
            record.length = max(_FIRST_LENGTH, record.length // 2)
        if accepted:
            record.pause = _FIRST_PAUSE
        elif record.hit_rate < _POOR_HIT_RATE:
            record.resumes_at = len(sequence.output) + record.pause
            record.pause = min(2 * record.pause, _LONGEST_PAUSE)

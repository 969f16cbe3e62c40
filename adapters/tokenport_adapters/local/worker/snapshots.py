"""Snapshots of recurrent states: where they are taken, and which are kept.

A recurrent state cannot be cut back to an earlier token, so a prefix can be reused only where a
slot ends or has a snapshot.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

from tokenport_adapters.local.options import SNAPSHOTS_PER_SLOT
from tokenport_adapters.protocol import Job

# A chat's next turn can differ this near the prompt's end, where a template rewrites its last line.
_GENERATION_PROMPT_TOKENS = 8
# A snapshot ends a chunk, and the further pass costs about as much as this many tokens.
_MIN_DISTANCE = 8


@dataclass(eq=False, slots=True)
class Snapshot:
    """A runner's recurrent state after some prefix. Slots that have the prefix can share it."""

    state: object
    last_used: int


@dataclass(slots=True)
class SnapshotPlan:
    """The lengths at which a running sequence leaves snapshots. Its chunks end at each."""

    start: int = 0
    """How many tokens the sequence found in the prefix cache."""
    positions: set[int] = field(default_factory=set)
    _branches: set[int] = field(default_factory=set)

    def add_prompt_end(self, job: Job) -> None:
        """Plan for other choices, other continuations and a chat's next turn.

        They compute the last token that they share again, for its logits.
        """
        length = len(job.prompt)
        wanted = [length - 1]
        if job.scoring and job.scoring.start < length:
            wanted.append(job.scoring.start - 1)
        elif job.max_tokens:
            wanted.append(max(length - _GENERATION_PROMPT_TOKENS, self.start))
        self.positions.update(each for each in wanted if each >= max(self.start, 1))

    def add_branches(self, lengths: Iterable[int]) -> None:
        """Plan for prompts that share these many tokens, unless a snapshot just before will do."""
        for length in sorted(lengths):
            before = max(each for each in (self.start, *self._branches) if each <= length)
            if length == self.start > 0 or length - before >= _MIN_DISTANCE:
                self._branches.add(length)
                self.positions.add(length)

    def chunk_end(self, start: int, end: int) -> int:
        """Return where a chunk from `start` to at most `end` must stop."""
        return min((each for each in self.positions if start < each < end), default=end)


def thin_out(snapshots: dict[int, Snapshot]) -> None:
    """Keep a slot within its share, by dropping the snapshots that save the fewest tokens.

    The last two stay, since they are those of the latest prompt.
    """
    while len(snapshots) > SNAPSHOTS_PER_SLOT:
        gaps = pairwise([0, *sorted(snapshots)[:-2]])
        _, closest = min(gaps, key=lambda gap: gap[1] - gap[0])
        del snapshots[closest]


def evict_least_used(slots: list[dict[int, Snapshot]], limit: int) -> None:
    """Drop the least recently used snapshots from all slots, until at most `limit` are left."""
    held = {snapshot for snapshots in slots for snapshot in snapshots.values()}
    evicted = set(sorted(held, key=lambda each: each.last_used, reverse=True)[limit:])
    for snapshots in slots:
        for length in [at for at, each in snapshots.items() if each in evicted]:
            del snapshots[length]

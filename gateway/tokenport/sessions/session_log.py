"""A session's traces, which form a tree since each extends at most one earlier trace."""

import struct
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tokenport.sessions.records import NONE, SessionSettings, Trace


def pack_ids(ids: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(ids)}I", *ids)


def unpack_ids(data: bytes) -> list[int]:
    ids: list[int] = np.frombuffer(data, "<u4").tolist()
    return ids


class SessionLog:
    """It only grows, so a thread may read it while the event loop adds to it."""

    def __init__(self, owner: str | None, settings: SessionSettings) -> None:
        self.owner, self.settings = owner, settings
        self.traces: list[Trace] = []
        self.size = 0
        """The tokens that it holds, with an allowance for each trace."""
        self.by_mark: dict[bytes, list[int]] = {}
        self.extended: set[int] = set()
        """The traces that are the parent of some other."""

    def add(self, traces: Iterable[Trace]) -> None:
        for trace in traces:
            self.traces.append(trace)
            self.size += trace.size
            self.extended.add(trace.parent)
            if trace.mark:
                self.by_mark.setdefault(trace.mark.key, []).append(len(self.traces) - 1)

    def lineage(self, index: int) -> list[int]:
        """Return a trace's ancestors from the first on, and then the trace itself."""
        return [*self._upwards(index)][::-1]

    def prompt_of(self, index: int) -> list[int]:
        traces = map(self.traces.__getitem__, self.lineage(index))
        *parts, _ = (part for trace in traces for part in (trace.added, trace.completion))
        return unpack_ids(b"".join(parts))

    def preferring_leaves(self, index: int) -> tuple[bool, int]:
        """Return a sort key by which equal replies are each continued once, the latest first."""
        return index not in self.extended, index

    def _upwards(self, index: int) -> Iterator[int]:
        while index != NONE:
            yield index
            index = self.traces[index].parent

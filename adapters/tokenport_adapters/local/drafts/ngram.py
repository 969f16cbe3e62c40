"""Drafts by prompt lookup: what followed a sequence's last tokens before may follow them again."""

from array import array
from weakref import WeakKeyDictionary

from tokenport_adapters.local.drafts.speculator import DraftRequest
from tokenport_adapters.local.worker.sequence import Sequence

# The longer the match, the more of what followed it is worth checking.
_MOST_AFTER_MATCH = {10: 15, 6: 7, 3: 3}
_ID_BYTES = array("I").itemsize


class NgramDrafter:
    def __init__(self) -> None:
        self._packed: WeakKeyDictionary[Sequence, bytearray] = WeakKeyDictionary()

    def draft(self, requests: list[DraftRequest]) -> list[list[int]]:
        return [_continuation(self._pack(each.sequence))[: each.length] for each in requests]

    def reset(self) -> None:
        self._packed.clear()

    def _pack(self, sequence: Sequence) -> bytearray:
        """Return the ids as bytes, in which a search takes microseconds and needs no index."""
        if (packed := self._packed.get(sequence)) is None:
            packed = self._packed[sequence] = bytearray(array("I", sequence.job.encoder))
        known = len(packed) // _ID_BYTES - len(sequence.job.encoder)
        packed += array("I", sequence.tokens[known:])
        return packed


def _continuation(packed: bytearray) -> list[int]:
    for matched, most in _MOST_AFTER_MATCH.items():
        tail = packed[-matched * _ID_BYTES :]
        at = packed.rfind(tail, 0, len(packed) - _ID_BYTES)
        while at > 0 and at % _ID_BYTES:
            at = packed.rfind(tail, 0, at + len(tail) - 1)
        if at >= 0:
            start = at + len(tail)
            return array("I", packed[start : start + most * _ID_BYTES]).tolist()
    return []

"""Holds a prompt's logprobs compactly until its reply is written.

As objects, 20 alternatives take 2.5 kB a token, and freeing a long prompt's stalls every stream.
"""

import struct
from collections.abc import Iterator
from itertools import starmap
from typing import Any, cast

from msgspec import Struct

from tokenport_adapters.protocol import Alternatives, Logprob

_PAIR = struct.Struct("<qd")


class _Pairs(Struct, frozen=True, gc=False):
    data: bytes

    def __len__(self) -> int:
        return len(self.data) // _PAIR.size

    def __iter__(self) -> Iterator[tuple[int, float]]:
        return _PAIR.iter_unpack(self.data)

    def __getitem__(self, index: Any) -> Any:
        return [*iter(self)][index]


def packed(entry: Logprob) -> Logprob:
    return Logprob(entry.value, entry.rank, _packed(entry.top), _packed(entry.chosen))


def _packed(pairs: Alternatives) -> Alternatives:
    return cast(Alternatives, _Pairs(b"".join(starmap(_PAIR.pack, pairs)))) if pairs else ()

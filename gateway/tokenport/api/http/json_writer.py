"""Writes a large reply as JSON a slice at a time, so that it holds no other request up.

A thread would not do: encoding keeps the interpreter's lock from start to end.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, starmap
from time import monotonic
from typing import Any, TypeVar, cast

import msgspec

T = TypeVar("T")

# JSON never holds this byte, not even in a string.
PLACEHOLDER = b"\0"
_ITEMS_AT_ONCE = 16
_SLICE_SECONDS = 0.002


class _LazyList:
    def __init__(self, make: Callable[..., Any], columns: tuple[Sequence[Any], ...]) -> None:
        self.make, self.columns = make, columns


def lazy_list(make: Callable[..., T], *columns: Sequence[Any]) -> list[T]:
    """Return a stand-in for `list(map(make, *columns))`, which only `JsonWriter` can use.

    If it is long, its items are made as they are written, and never all stand in memory.
    """
    if len(columns[0]) <= _ITEMS_AT_ONCE:
        return list(starmap(make, zip(*columns, strict=True)))
    return cast(list[T], _LazyList(make, columns))


class JsonWriter:
    """A JSON encoder in two passes: `outline` leaves long lazy lists out, and `fill` adds them."""

    def __init__(self) -> None:
        left_out: list[_LazyList] = []

        def leave_out(value: object) -> msgspec.Raw:
            if not isinstance(value, _LazyList):
                raise NotImplementedError(f"{type(value).__name__} has no JSON form")
            left_out.append(value)
            return msgspec.Raw(PLACEHOLDER)

        self._left_out = left_out
        self.outline = msgspec.json.Encoder(enc_hook=leave_out).encode

    async def fill(self, outline: bytes) -> deque[bytes]:
        """Return the latest outline's whole JSON in parts, yielding to other tasks after each."""
        if PLACEHOLDER not in outline:
            return deque([outline])
        parts: deque[bytes] = deque()
        pieces, deadline = [], monotonic() + _SLICE_SECONDS
        for piece in self._pieces(outline):
            pieces.append(piece)
            if monotonic() > deadline:
                parts.append(b"".join(pieces))
                await asyncio.sleep(0)
                pieces, deadline = [], monotonic() + _SLICE_SECONDS
        parts.append(b"".join(pieces))
        return parts

    def _pieces(self, outline: bytes) -> Iterator[bytes]:
        first, *rest = outline.split(PLACEHOLDER)
        lists = self._left_out[: len(rest)]
        del self._left_out[: len(rest)]
        yield first
        for each, after in zip(lists, rest, strict=True):
            items, lead = starmap(each.make, zip(*each.columns, strict=True)), b"["
            while some := list(islice(items, _ITEMS_AT_ONCE)):
                yield from self._pieces(lead + self.outline(some)[1:-1])
                lead = b","
            yield b"]" + after

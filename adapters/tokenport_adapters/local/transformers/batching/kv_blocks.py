"""The KV cache and the recurrent states of a batch.

They have spare room, so that a step or a new sequence copies only its own tokens.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

from tokenport_adapters.local.transformers.cache_layers import CacheLayout


@dataclass(eq=False, slots=True, weakref_slot=True)
class RecurrentState:
    """A sequence's recurrent state after some token: one row of each of the tensors.

    While the tensors are a block's, the next pass overwrites it, so it must be detached first if it
    is still wanted.
    """

    tensors: list[Any]
    index: int
    is_detached: bool = False

    def detach(self) -> None:
        if not self.is_detached:
            self.tensors = [each[self.index, None].clone() for each in self.tensors]
            self.index, self.is_detached = 0, True


@dataclass(eq=False, slots=True)
class KVBlock:
    """The cache of a whole batch, with a row for each sequence and a column for each token.

    It is not a page of fixed size, as a block is in vLLM.
    """

    layout: CacheLayout
    tensors: list[Any]
    """Each layer's keys and then its values, as rows by heads by columns by width."""
    states: list[Any]
    """The recurrent layers' states after each row's last token."""
    rows: int
    columns: int
    end: int
    """The first unused column."""

    @classmethod
    def of(cls, layout: CacheLayout, cache: Any, rows: int, columns: int) -> Self:
        """Return a block over the tensors of a transformers cache, without copying them."""
        return cls(layout, *layout.tensors(cache), rows, columns, columns)

    @classmethod
    def blank(cls, layout: CacheLayout, rows: int, end: int, spare: int) -> Self:
        """Return a new block. Each row holds garbage until `put` fills it."""
        tensors = [t.new_empty((rows, t.shape[1], end + spare, t.shape[3])) for t in layout.kv]
        states = [t.new_empty((rows, *t.shape[1:])) for t in layout.states]
        return cls(layout, tensors, states, rows, end + spare, end)

    def has_room(self, rows: int, past: int, new: int) -> bool:
        return rows <= self.rows and past <= self.end <= self.columns - new

    def put(self, index: int, row: "BlockRow | None") -> None:
        """Copy `row` into row `index`, padded on the left so that it ends where the block does."""
        start = self.end - (row.length if row else 0)
        for number, tensor in enumerate(self.tensors):
            if start:
                # A mask does not hide NaN.
                tensor[index, :, :start] = 0
            if row:
                source = row.block.tensors[number][row.index, :, row.start : row.end]
                tensor[index, :, start : self.end] = source

    def put_state(self, index: int, state: RecurrentState) -> None:
        if state.tensors is not self.states or state.index != index:
            for target, source in zip(self.states, state.tensors, strict=True):
                target[index] = source[state.index]


class BlockCache:
    """A block's first `rows` rows and last `past` columns, as the cache of one forward pass."""

    def __init__(self, block: KVBlock, rows: int, past: int, new: int, in_place: bool) -> None:
        self._block, self._shape, self._in_place = block, (rows, past, new), in_place
        columns = slice(block.end - past, block.end + new * in_place)
        kv = [each[:rows, :, columns] for each in block.tensors]
        states = [each[:rows] if in_place else each[:rows].clone() for each in block.states]
        self.cache, self._views = block.layout.cache(kv, states, past, in_place), kv + states

    def grown_block(self, cache: Any) -> KVBlock:
        """Return the block that has the new tokens too, given the cache as the pass left it."""
        rows, past, new = self._shape
        grown = KVBlock.of(self._block.layout, cache, rows, past + new)
        if not self._in_place:
            return grown
        for view, result in zip(self._views, grown.tensors + grown.states, strict=True):
            # A model may replace a tensor of its cache instead of writing into it.
            if result is not view:
                view.copy_(result)
        self._block.end += new
        return self._block


@dataclass(frozen=True, slots=True)
class BlockRow:
    """The place of one slot's cache in a block. Slots that share a prefix can share a place."""

    block: KVBlock
    index: int
    start: int
    length: int
    state: RecurrentState
    position_shift: int = 0
    """How far a new token's position is from its index, as after an image in Qwen2-VL."""

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def can_grow(self) -> bool:
        """Whether the row ends where its block does, so that a token can be appended in place."""
        return self.end == self.block.end

    def copied_out(self) -> "BlockRow":
        """Return a copy of the row that keeps no other row's memory alive."""
        self.state.detach()
        tensors = [
            each[self.index, None, :, self.start : self.end].clone() for each in self.block.tensors
        ]
        # It has no room for states, and no spare column, so it is never used in place.
        block = KVBlock(self.block.layout, tensors, [], 1, self.length, self.length)
        return replace(self, block=block, index=0, start=0)

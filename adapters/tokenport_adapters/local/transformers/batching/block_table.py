"""Where each slot's cache is, and how a batch's slots are brought into one block.

Sequences that decode together stay where they are in one `KVBlock`, and a new sequence takes the
row of one that has left.
"""

from collections import Counter, defaultdict
from dataclasses import replace

from tokenport_adapters.local.runner import TokenChunk
from tokenport_adapters.local.transformers.batching.kv_blocks import (
    BlockRow,
    KVBlock,
    RecurrentState,
)
from tokenport_adapters.local.transformers.cache_layers import CacheLayout

# A decode batch's KV cache is copied once in this many steps.
_SPARE_COLUMNS = 64
# A token with its draft is no wider than this.
_WIDEST_DECODE = 17


class BlockTable:
    def __init__(self, layout: CacheLayout, slots: int) -> None:
        self._layout, self._slots = layout, slots
        self.rows: dict[int, BlockRow] = {}

    def share(self, source: int, target: int, length: int) -> None:
        """Let `target` begin with the first `length` tokens of `source`, without a copy."""
        self.rows[target] = replace(self.rows[source], length=length)

    def truncate(self, slot: int, length: int) -> None:
        if not length:
            self.rows.pop(slot, None)
        elif length < self.rows[slot].length:
            self.share(slot, slot, length)
            # After a rejected draft, the row can then go on in place.
            block = self.rows[slot].block
            block.end = max(row.end for row in self.rows.values() if row.block is block)

    def gather(
        self, batch: list[TokenChunk], past: int, new: int
    ) -> tuple[KVBlock, list[TokenChunk]]:
        """Move the chunks' caches to the first rows of a block that has room for `new` columns.

        Return the block, and the chunks in the order of its rows.
        """
        block = self._block_for(batch, past, new)
        by_row: dict[int, TokenChunk] = {}
        for chunk in batch:
            row = self.rows.get(chunk.slot)
            if row and row.block is block and row.can_grow and row.index < len(batch):
                by_row[row.index] = chunk
        placed = {chunk.slot for chunk in by_row.values()}
        free = [index for index in range(len(batch)) if index not in by_row]
        for slot, row in self.rows.items():
            if row.block is block and row.index in free:
                self.rows[slot] = row.copied_out()
        for index, chunk in zip(free, (f for f in batch if f.slot not in placed), strict=True):
            block.put(index, self.rows.get(chunk.slot))
            by_row[index] = chunk
        for index, chunk in by_row.items():
            if chunk.start:
                block.put_state(index, self.rows[chunk.slot].state)
        return block, [by_row[index] for index in range(len(batch))]

    def record(
        self, chunk: TokenChunk, block: KVBlock, index: int, end: int, position_shift: int = 0
    ) -> None:
        """Note that the chunk's slot is in this row of the block, up to the column `end`."""
        length, state = chunk.start + len(chunk.tokens), RecurrentState(block.states, index)
        self.rows[chunk.slot] = BlockRow(block, index, end - length, length, state, position_shift)

    def release_sparse_blocks(self) -> None:
        """Copy out rows that keep a far larger block alive, so that its memory is freed."""
        in_use: dict[KVBlock, set[int]] = defaultdict(set)
        for row in self.rows.values():
            in_use[row.block].add(row.index)
        for slot, row in self.rows.items():
            if 2 * len(in_use[row.block]) <= row.block.rows:
                self.rows[slot] = row.copied_out()

    def _block_for(self, batch: list[TokenChunk], past: int, new: int) -> KVBlock:
        """Return the block that most of the batch can grow in, or else a new one."""
        rows = [self.rows[chunk.slot] for chunk in batch if chunk.start]
        for block, _ in Counter(row.block for row in rows if row.can_grow).most_common(1):
            has_states = len(block.states) == len(self._layout.states)
            if has_states and block.has_room(len(batch), past, new):
                return block
        if not 0 < new <= _WIDEST_DECODE:
            return KVBlock.blank(self._layout, len(batch), past, new)
        num_rows = max(len(batch), min(len(batch) + len(batch) // 4, self._slots))
        return KVBlock.blank(self._layout, num_rows, past, _SPARE_COLUMNS)

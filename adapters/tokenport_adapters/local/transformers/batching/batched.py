"""The runner that batches a causal model, whether its layers attend, slide or are recurrent.

Sequences that decode together stay where they are in one `KVBlock`, and a new sequence takes the
row of one that has left.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import numpy as np

from tokenport_adapters.local.runner import Capacity, RunnerLoras, TokenChunk
from tokenport_adapters.local.sampling.arrays import Array, array_module
from tokenport_adapters.local.transformers.batching.kv_blocks import (
    BlockRow,
    KVBlock,
    RecurrentState,
)
from tokenport_adapters.local.transformers.batching.padding import BatchRules
from tokenport_adapters.local.transformers.cache_layers import CacheLayout, can_update_in_place
from tokenport_adapters.local.transformers.causal_lm import CausalLM, for_sampler
from tokenport_adapters.protocol import EngineInfo, TensorPart

# A decode batch's KV cache is copied once in this many steps.
_SPARE_COLUMNS = 64
# A token with its draft is no wider than this.
_WIDEST_DECODE = 17
_Parts = defaultdict[int, list[Array]]


class BatchedRunner:
    """A `RecurrentRunner` that pads several sequences into each forward pass."""

    def __init__(
        self,
        model: CausalLM,
        layout: CacheLayout,
        rules: BatchRules,
        info: EngineInfo,
        capacity: Capacity,
    ) -> None:
        self.info, self.capacity = info, capacity
        self._model, self._layout, self._rules = model, layout, rules
        self.loras: RunnerLoras = model.loras
        self.states: dict[int, Array] = {}
        self.experts: dict[int, Array] = {}
        self.parts: dict[int, list[TensorPart]] = {}
        self._rows: dict[int, BlockRow] = {}
        self._shared_states: WeakSet[RecurrentState] = WeakSet()
        self._updates_in_place = can_update_in_place()

    def forward(self, chunks: list[TokenChunk]) -> list[Array]:
        # States are copied only here, where the scheduler can recover if memory runs out.
        while self._shared_states:
            self._shared_states.pop().detach()
        logits, states, experts = (_Parts(list) for _ in range(3))
        self.parts = defaultdict(list)
        for part in [chunks] if self._rules.extends_in_chunks else _token_by_token(chunks):
            for batch in self._rules.batches(part):
                with self._model.layers.watching([chunk.layers for chunk in batch]):
                    self._run(batch, logits, states, experts)
        self._release_sparse_blocks()
        self.states = {slot: _joined(parts) for slot, parts in states.items()}
        self.experts = {slot: _joined(parts) for slot, parts in experts.items()}
        return [_joined(logits[chunk.slot]) for chunk in chunks]

    def copy_prefix(self, source: int, target: int, length: int) -> int:
        row = self._rows[source]
        if self._rules.is_recurrent and length != row.length:
            self._rows.pop(target, None)
            return 0
        return self.restore(source, target, length, self.snapshot(source))

    def truncate(self, slot: int, length: int) -> int:
        if length == 0:
            self._rows.pop(slot, None)
            return 0
        if length == self._rows[slot].length:
            return length
        if kept := self.copy_prefix(slot, slot, length):
            # After a rejected draft, the row can then go on in place.
            block = self._rows[slot].block
            block.end = max(row.end for row in self._rows.values() if row.block is block)
        return kept

    def snapshot(self, slot: int) -> RecurrentState:
        self._shared_states.add(state := self._rows[slot].state)
        return state

    def restore(self, source: int, target: int, length: int, snapshot: object) -> int:
        assert isinstance(snapshot, RecurrentState)
        self._rows[target] = replace(self._rows[source], length=length, state=snapshot)
        return length

    def _run(
        self, batch: list[TokenChunk], logits: _Parts, states: _Parts, experts: _Parts
    ) -> None:
        """Run one padded forward pass, and add what it gives to each slot's parts."""
        past, width = max(chunk.start for chunk in batch), max(len(chunk.tokens) for chunk in batch)
        # A compiled model would be compiled again for views, so it gets a cache that copies.
        in_place = width if self._updates_in_place and not self._model.is_compiled else 0
        if block := self._block_for(batch, past, in_place):
            batch = self._assign_rows(batch, block)
        ends = [self._rules.indent(chunk, width) + len(chunk.tokens) for chunk in batch]
        wanted = [end - c.num_logits for c, end in zip(batch, ends, strict=True) if c.num_logits]
        first = min(wanted, default=width)
        output, block = self._pass(batch, block, past, width, in_place, width - first)
        for index, (chunk, end) in enumerate(zip(batch, ends, strict=True)):
            length, state = chunk.start + len(chunk.tokens), RecurrentState(block.states, index)
            start = block.end - width + end - length
            shift = self._model.position_shift if chunk.media else self._position_shift(chunk)
            self._rows[chunk.slot] = BlockRow(block, index, start, length, state, shift)
            logits[chunk.slot].append(output[index, end - chunk.num_logits - first : end - first])
            own = slice(end - len(chunk.tokens), end)
            if chunk.wants_states:
                states[chunk.slot].append(self._model.states[index, own])
            if chunk.wants_experts:
                experts[chunk.slot].append(self._model.experts[index, own])
            if chunk.layers:
                self.parts[chunk.slot] += self._model.layers.parts(chunk, index, own)

    def _pass(
        self,
        batch: list[TokenChunk],
        block: KVBlock | None,
        past: int,
        width: int,
        in_place: int,
        last: int,
    ) -> tuple[Array, KVBlock]:
        """Return the logits of the batch's `last` columns, and the block that now has its cache."""
        cache, given = None, []
        if block:
            kv, states = block.views(len(batch), past, in_place)
            states = states if in_place else [each.clone() for each in states]
            cache, given = self._layout.cache(kv, states, past, bool(in_place)), kv + states
        ids, positions, mask = self._rules.lay_out(batch, past, width)
        inputs = {"attention_mask": mask}
        if self._model.takes_positions:
            shifts = np.array([self._position_shift(chunk) for chunk in batch])
            inputs["position_ids"] = positions + shifts[:, None]
        wants = any(each.wants_states for each in batch), any(each.wants_experts for each in batch)
        logits, cache = self._model.forward(ids, cache, last, batch[0].media, *wants, **inputs)
        grown = KVBlock.of(self._layout, cache, len(batch), past + width)
        if not (block and in_place):
            return for_sampler(logits), grown
        for view, result in zip(given, grown.tensors + grown.states, strict=True):
            # A model may replace a tensor of its cache instead of writing into it.
            if result is not view:
                view.copy_(result)
        block.end += width
        return for_sampler(logits), block

    def _position_shift(self, chunk: TokenChunk) -> int:
        return self._rows[chunk.slot].position_shift if chunk.start else 0

    def _block_for(self, batch: list[TokenChunk], past: int, new: int) -> KVBlock | None:
        """Return the block that most of the batch can grow in, or else a new one.

        Return None if the model can start the cache itself.
        """
        rows = [self._rows[chunk.slot] for chunk in batch if chunk.start]
        for block, _ in Counter(row.block for row in rows if row.can_grow).most_common(1):
            has_states = len(block.states) == len(self._layout.states)
            if has_states and block.has_room(len(batch), past, new):
                return block
        if not rows and self._layout.is_plain:
            return None
        if not 0 < new <= _WIDEST_DECODE:
            return KVBlock.blank(self._layout, len(batch), past, new)
        num_rows = max(len(batch), min(len(batch) + len(batch) // 4, self.capacity.slots))
        return KVBlock.blank(self._layout, num_rows, past, _SPARE_COLUMNS)

    def _assign_rows(self, batch: list[TokenChunk], block: KVBlock) -> list[TokenChunk]:
        """Move the chunks' caches to the block's first rows. Return the chunks in row order."""
        by_row: dict[int, TokenChunk] = {}
        for chunk in batch:
            row = self._rows.get(chunk.slot)
            if row and row.block is block and row.can_grow and row.index < len(batch):
                by_row[row.index] = chunk
        placed = {chunk.slot for chunk in by_row.values()}
        free = [index for index in range(len(batch)) if index not in by_row]
        for slot, row in self._rows.items():
            if row.block is block and row.index in free:
                self._rows[slot] = row.copied_out()
        for index, chunk in zip(free, (f for f in batch if f.slot not in placed), strict=True):
            block.put(index, self._rows.get(chunk.slot))
            by_row[index] = chunk
        for index, chunk in by_row.items():
            if chunk.start:
                block.put_state(index, self._rows[chunk.slot].state)
        return [by_row[index] for index in range(len(batch))]

    def _release_sparse_blocks(self) -> None:
        """Copy out rows that keep a far larger block alive, so that its memory is freed."""
        in_use: dict[KVBlock, set[int]] = defaultdict(set)
        for row in self._rows.values():
            in_use[row.block].add(row.index)
        for slot, row in self._rows.items():
            if 2 * len(in_use[row.block]) <= row.block.rows:
                self._rows[slot] = row.copied_out()


def _token_by_token(chunks: list[TokenChunk]) -> list[list[TokenChunk]]:
    """Split the chunks into rounds, in which only a new sequence has more than one token."""
    rounds: dict[int, list[TokenChunk]] = defaultdict(list)
    for chunk in chunks:
        if not chunk.start:
            rounds[0].append(chunk)
            continue
        unwanted = len(chunk.tokens) - chunk.num_logits
        for at, token in enumerate(chunk.tokens):
            start, num_logits = chunk.start + at, int(at >= unwanted)
            rounds[at].append(replace(chunk, start=start, tokens=[token], num_logits=num_logits))
    return list(rounds.values())


def _joined(parts: list[Any]) -> Array:
    return parts[0] if len(parts) == 1 else array_module(parts[0]).concatenate(parts)

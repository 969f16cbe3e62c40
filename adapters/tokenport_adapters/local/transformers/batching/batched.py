"""The runner that batches a causal model, whether its layers attend, slide or are recurrent."""

from collections import defaultdict
from dataclasses import replace
from itertools import chain
from typing import Any
from weakref import WeakSet

import numpy as np

from tokenport_adapters.local.runner import Capacity, RunnerLoras, TokenChunk
from tokenport_adapters.local.sampling.arrays import Array, array_module
from tokenport_adapters.local.transformers.batching.block_table import BlockTable
from tokenport_adapters.local.transformers.batching.kv_blocks import (
    BlockCache,
    KVBlock,
    RecurrentState,
)
from tokenport_adapters.local.transformers.batching.packing import PackedBatch, packed_attention
from tokenport_adapters.local.transformers.batching.padding import BatchRules, extent
from tokenport_adapters.local.transformers.cache_layers import CacheLayout, can_update_in_place
from tokenport_adapters.local.transformers.causal_lm import CausalLM, for_sampler
from tokenport_adapters.protocol import EngineInfo, TensorPart


class _Outputs:
    """What a step's passes have given for each slot, in the order of its tokens."""

    def __init__(self) -> None:
        self.logits: dict[int, list[Array]] = defaultdict(list)
        self.states: dict[int, list[Array]] = defaultdict(list)
        self.experts: dict[int, list[Array]] = defaultdict(list)
        self.parts: dict[int, list[TensorPart]] = defaultdict(list)

    def add(self, model: CausalLM, chunk: TokenChunk, logits: Array, row: int, end: int) -> None:
        """Take a chunk's share of the latest pass, in whose `row` it came before column `end`."""
        own = slice(end - len(chunk.tokens), end)
        self.logits[chunk.slot].append(logits)
        if chunk.wants_states:
            self.states[chunk.slot].append(model.states[row, own])
        if chunk.wants_experts:
            self.experts[chunk.slot].append(model.experts[row, own])
        if chunk.layers:
            self.parts[chunk.slot] += model.layers.parts(chunk, row, own)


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
        self._table = BlockTable(layout, capacity.slots)
        self._shared_states: WeakSet[RecurrentState] = WeakSet()
        self._can_update_in_place = can_update_in_place()

    def forward(self, chunks: list[TokenChunk]) -> list[Array]:
        # States are copied only here, where the scheduler can recover if memory runs out.
        while self._shared_states:
            self._shared_states.pop().detach()
        outputs = _Outputs()
        for part in [chunks] if self._rules.extends_in_chunks else _token_by_token(chunks):
            for batches in self._rules.passes(part, self._updates_in_place):
                with self._model.layers.watching([each.layers for each in chain(*batches)]):
                    if len(batches) == 1:
                        self._run(batches[0], outputs)
                    else:
                        self._run_packed(batches, outputs)
        self._table.release_sparse_blocks()
        self.states = {slot: _joined(parts) for slot, parts in outputs.states.items()}
        self.experts = {slot: _joined(parts) for slot, parts in outputs.experts.items()}
        self.parts = outputs.parts
        return [_joined(outputs.logits[chunk.slot]) for chunk in chunks]

    def copy_prefix(self, source: int, target: int, length: int) -> int:
        if not self._can_go_on_from(source, length):
            self._table.truncate(target, 0)
            return 0
        return self.restore(source, target, length, self.snapshot(source))

    def truncate(self, slot: int, length: int) -> int:
        kept = length if length and self._can_go_on_from(slot, length) else 0
        self._table.truncate(slot, kept)
        return kept

    def snapshot(self, slot: int) -> RecurrentState:
        self._shared_states.add(state := self._table.rows[slot].state)
        return state

    def restore(self, source: int, target: int, length: int, snapshot: object) -> int:
        assert isinstance(snapshot, RecurrentState)
        rows = self._table.rows
        rows[target] = replace(rows[source], length=length, state=snapshot)
        return length

    @property
    def _updates_in_place(self) -> bool:
        # A compiled model would be compiled again for views, so it gets a cache that copies.
        return self._can_update_in_place and not self._model.is_compiled

    def _can_go_on_from(self, slot: int, length: int) -> bool:
        return not self._rules.is_recurrent or length == self._table.rows[slot].length

    def _run(self, batch: list[TokenChunk], outputs: _Outputs) -> None:
        """Run one padded forward pass."""
        (past, width), block = extent(batch), None
        # A plain model can start the cache itself.
        if past or not self._layout.is_plain:
            block, batch = self._table.gather(batch, past, width * self._updates_in_place)
        ends = [self._rules.indent(chunk, width) + len(chunk.tokens) for chunk in batch]
        wanted = [end - c.num_logits for c, end in zip(batch, ends, strict=True) if c.num_logits]
        first = min(wanted, default=width)
        logits, block = self._pass(batch, block, width - first)
        for index, (chunk, end) in enumerate(zip(batch, ends, strict=True)):
            shift = self._model.position_shift if chunk.media else self._position_shift(chunk)
            self._table.record(chunk, block, index, block.end - width + end, shift)
            own = logits[index, end - chunk.num_logits - first : end - first]
            outputs.add(self._model, chunk, own, index, end)

    def _pass(
        self, batch: list[TokenChunk], block: KVBlock | None, last: int
    ) -> tuple[Array, KVBlock]:
        """Return the logits of the batch's `last` columns, and the block that now has its cache."""
        past, width = extent(batch)
        own = block and BlockCache(block, len(batch), past, width, self._updates_in_place)
        ids, positions, mask = self._lay_out(batch)
        inputs = {"attention_mask": mask}
        if self._model.takes_positions:
            inputs["position_ids"] = positions
        given = ids, own and own.cache, last, batch[0].media, *_wants(batch)
        logits, cache = self._model.forward(*given, **inputs)
        if own:
            return for_sampler(logits), own.grown_block(cache)
        return for_sampler(logits), KVBlock.of(self._layout, cache, len(batch), width)

    def _run_packed(self, batches: list[list[TokenChunk]], outputs: _Outputs) -> None:
        """Run one forward pass for several padded batches."""
        packed: list[PackedBatch] = []
        inputs, ends = [], []
        for batch in batches:
            (past, width), offset = extent(batch), sum(each.size for each in packed)
            block, batch = self._table.gather(batch, past, width)
            cache = BlockCache(block, len(batch), past, width, in_place=True).cache
            ids, positions, mask = self._lay_out(batch)
            packed.append(PackedBatch(cache, mask, width))
            inputs.append(np.stack([ids, positions]).reshape(2, 1, -1))
            # The columns are taken at once, so that no later batch can be put in this block.
            for index, chunk in enumerate(batch):
                count, shift = len(chunk.tokens), self._position_shift(chunk)
                self._table.record(chunk, block, index, block.end + count, shift)
                ends.append((chunk, offset + index * width + count))
            block.end += width
        ids, positions = np.concatenate(inputs, axis=2)
        wanted = [at for chunk, end in ends for at in range(end - chunk.num_logits, end)]
        wants = _wants([chunk for chunk, _ in ends])
        with packed_attention(self._model.config, self._layout, packed):
            logits = for_sampler(self._model.logits_at(ids, positions, wanted, *wants))
        for chunk, end in ends:
            outputs.add(self._model, chunk, logits[: chunk.num_logits], 0, end)
            logits = logits[chunk.num_logits :]

    def _lay_out(self, batch: list[TokenChunk]) -> tuple[Array, Array, Array]:
        ids, positions, mask = self._rules.lay_out(batch)
        shifts = np.array([self._position_shift(chunk) for chunk in batch])
        return ids, positions + shifts[:, None], mask

    def _position_shift(self, chunk: TokenChunk) -> int:
        return self._table.rows[chunk.slot].position_shift if chunk.start else 0


def _wants(chunks: list[TokenChunk]) -> tuple[bool, bool]:
    return any(each.wants_states for each in chunks), any(each.wants_experts for each in chunks)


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

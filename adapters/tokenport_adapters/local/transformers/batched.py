"""The runner for models with plain attention, whose caches can be joined, shared and cut.

A batch is laid out as `padding, cached tokens, new tokens, padding`, so that each row's tokens stay
side by side. While the same sequences decode together, their joined cache is used again as it is.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers.cache_utils import DynamicCache, DynamicLayer

from tokenport_adapters.local.arrays import Array
from tokenport_adapters.local.runner import Capacity, Feed, Loras
from tokenport_adapters.local.transformers.model import Model, for_sampler
from tokenport_adapters.protocol import EngineInfo

# Padding that always costs less than a further forward pass would.
_FREE_CACHE_PADDING = 2048
_FREE_TOKEN_PADDING = 16


@dataclass(frozen=True, slots=True)
class _Row:
    """Where a slot's keys and values lie in a cache."""

    cache: Any
    index: int
    start: int
    length: int

    def tensors(self, layer: int) -> tuple[Any, Any]:
        held, span = self.cache.layers[layer], slice(self.start, self.start + self.length)
        return held.keys[self.index, :, span], held.values[self.index, :, span]


class BatchedRunner:
    def __init__(self, model: Model, info: EngineInfo, capacity: Capacity) -> None:
        self.info, self.capacity = info, capacity
        self._model = model
        self.loras: Loras = model.loras
        self.states: dict[int, Array] = {}
        self._rows: dict[int, _Row] = {}

    @staticmethod
    def can_join(cache: Any, length: int) -> bool:
        return type(cache) is DynamicCache and all(
            type(layer) is DynamicLayer and layer.get_seq_length() == length
            for layer in cache.layers
        )

    def forward(self, feeds: list[Feed]) -> list[Array]:
        logits: dict[int, Array] = {}
        self.states = {}
        for batch in self._batches(feeds):
            logits.update(zip([feed.slot for feed in batch], self._run(batch), strict=True))
        self._release_broken_batches()
        return [logits[feed.slot] for feed in feeds]

    def share(self, source: int, target: int, length: int) -> int:
        row = self._rows[source]
        self._rows[target] = _Row(row.cache, row.index, row.start, length)
        return length

    def cut(self, slot: int, length: int) -> int:
        if length == 0:
            self._rows.pop(slot, None)
            return 0
        return self.share(slot, slot, length)

    def _batches(self, feeds: list[Feed]) -> list[list[Feed]]:
        """Groups feeds of like size, since padding costs as much as tokens do."""
        batches: list[list[Feed]] = []
        plain = [feed for feed in feeds if not feed.media]
        for feed in sorted(plain, key=lambda feed: (len(feed.tokens), feed.start)):
            if batches and self._pads_little([*batches[-1], feed]):
                batches[-1].append(feed)
            else:
                batches.append([feed])
        return batches + [[feed] for feed in feeds if feed.media]

    def _pads_little(self, batch: list[Feed]) -> bool:
        cached, new = [feed.start for feed in batch], [len(feed.tokens) for feed in batch]
        return (
            max(cached) + max(new) <= self.info.context_length
            and max(cached) * len(batch) <= 1.5 * sum(cached) + _FREE_CACHE_PADDING
            and max(new) * len(batch) <= 1.1 * sum(new) + _FREE_TOKEN_PADDING
        )

    def _run(self, batch: list[Feed]) -> list[Array]:
        past, width = max(feed.start for feed in batch), max(len(feed.tokens) for feed in batch)
        ids, positions = np.zeros((2, len(batch), width), dtype=np.int64)
        mask = np.zeros((len(batch), past + width), dtype=np.int64)
        for index, feed in enumerate(batch):
            count = len(feed.tokens)
            ids[index, :count] = feed.tokens
            positions[index, :count] = np.arange(feed.start, feed.start + count)
            mask[index, past - feed.start : past + count] = 1
        wanted = [len(feed.tokens) - feed.outputs for feed in batch if feed.outputs]
        first = min(wanted, default=width)
        rows = [self._rows.get(feed.slot) for feed in batch]
        logits, cache = self._model.forward(
            ids,
            _join(rows, past),
            width - first,
            batch[0].media,
            any(feed.wants_states for feed in batch),
            attention_mask=mask,
            position_ids=positions,
        )
        logits, outputs = for_sampler(logits), []
        for index, feed in enumerate(batch):
            count = len(feed.tokens)
            self._rows[feed.slot] = _Row(cache, index, past - feed.start, feed.start + count)
            outputs.append(logits[index, count - feed.outputs - first : count - first])
            if feed.wants_states:
                self.states[feed.slot] = self._model.states[index, :count]
        return outputs

    def _release_broken_batches(self) -> None:
        """Copies out rows that alone keep a larger cache alive, so that memory follows tokens."""
        in_use: dict[int, set[int]] = {}
        for row in self._rows.values():
            in_use.setdefault(id(row.cache), set()).add(row.index)
        for slot, row in self._rows.items():
            if len(in_use[id(row.cache)]) < len(row.cache.layers[0].keys):
                self._rows[slot] = _Row(_copy([row], row.length), 0, 0, row.length)


def _join(rows: list[_Row | None], past: int) -> Any:
    """A cache of `past` columns with each row's tokens at its right end; None if all are empty."""
    if past == 0:
        return None
    if (first := rows[0]) and first.cache.layers[0].keys.shape[:3:2] == (len(rows), past):
        in_place = (
            row and row.cache is first.cache and (row.index, row.start + row.length) == (at, past)
            for at, row in enumerate(rows)
        )
        if all(in_place):
            # The model appends to the cache object, but leaves the columns before as they are.
            return first.cache
    return _copy(rows, past)


def _copy(rows: list[_Row | None], past: int) -> Any:
    present = [(index, row) for index, row in enumerate(rows) if row]
    cache = DynamicCache()
    for number, layer in enumerate(present[0][1].cache.layers):
        keys, values = (
            like.new_zeros((len(rows), like.shape[1], past, like.shape[3]))
            for like in (layer.keys, layer.values)
        )
        for index, row in present:
            span = slice(past - row.length, past)
            keys[index, :, span], values[index, :, span] = row.tensors(number)
        cache.update(keys, values, number)
    return cache

"""Which chunks can share a forward pass, and how they are padded for it.

A row is laid out as `padding, cached tokens, new tokens, padding`, so that its tokens stay side by
side and a sliding window covers the right ones. A recurrent layer would take the last padding into
its state, so its rows have none: they get equally many new tokens, or are new and padded before.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import filterfalse

import numpy as np

from tokenport_adapters.local.runner import TokenChunk
from tokenport_adapters.local.sampling.arrays import Array

# This much padding always costs less than a further forward pass would.
_FREE_CACHE_PADDING = 2048
_FREE_TOKEN_PADDING = 16


@dataclass(frozen=True, slots=True)
class BatchRules:
    """What a model allows in one forward pass."""

    context_length: int
    attends: bool = True
    is_recurrent: bool = False
    pads_prompts: bool = True
    """Whether its recurrent layers ignore padding before a sequence's first token."""
    extends_in_chunks: bool = True
    """Whether its recurrent layers heed their state when they get several tokens at once."""
    position_band: Callable[[int], int] | None = None
    """For a model that takes a token's column for its position: a number that is equal for all
    positions which it treats alike."""
    packs: bool = False
    """Whether several padded batches can share a pass, by `packed_attention`."""

    def passes(self, chunks: list[TokenChunk], may_pack: bool) -> list[list[list[TokenChunk]]]:
        """Return the padded batches of each forward pass."""
        batches = self._batches(list(filterfalse(_runs_alone, chunks)))
        shared = [batches] if batches and self.packs and may_pack else [[x] for x in batches]
        return shared + [[[chunk]] for chunk in chunks if _runs_alone(chunk)]

    def _batches(self, chunks: list[TokenChunk]) -> list[list[TokenChunk]]:
        """Group chunks of similar size into batches, since padding costs as much as tokens do."""

        def size(chunk: TokenChunk) -> tuple[bool, int, int]:
            return self.is_recurrent and not chunk.start, len(chunk.tokens), chunk.start

        batches: list[list[TokenChunk]] = []
        for chunk in sorted(chunks, key=size):
            joined = [*batches[-1], chunk] if batches else []
            if joined and self._pads_little(joined) and self._is_exact(joined):
                batches[-1] = joined
            else:
                batches.append([chunk])
        return batches

    def _pads_little(self, batch: list[TokenChunk]) -> bool:
        cached = [chunk.start * self.attends for chunk in batch]
        new = [len(chunk.tokens) for chunk in batch]
        return (
            max(cached) + max(new) <= self.context_length
            and max(cached) * len(batch) <= 1.5 * sum(cached) + _FREE_CACHE_PADDING
            and max(new) * len(batch) <= 1.1 * sum(new) + _FREE_TOKEN_PADDING
        )

    def _is_exact(self, batch: list[TokenChunk]) -> bool:
        first, last = batch[0], batch[-1]
        if self.is_recurrent:
            is_even = len(first.tokens) == len(last.tokens)
            can_pad = self.pads_prompts and not first.start
            if bool(first.start) != bool(last.start) or not (is_even or can_pad):
                return False
        if not (band := self.position_band):
            return True
        past, width = extent(batch)
        columns = (past + self.indent(chunk, width) for chunk in batch)
        return all(
            column == chunk.start or band(chunk.start) == band(column + len(chunk.tokens) - 1)
            for chunk, column in zip(batch, columns, strict=True)
        )

    def indent(self, chunk: TokenChunk, width: int) -> int:
        """Return how many of a batch's `width` new columns come before the chunk's tokens."""
        return width - len(chunk.tokens) if self.is_recurrent else 0

    def lay_out(self, batch: list[TokenChunk]) -> tuple[Array, Array, Array]:
        """Return the batch's padded input ids, position ids and attention mask."""
        past, width = extent(batch)
        ids, positions = np.zeros((2, len(batch), width), dtype=np.int64)
        mask = np.zeros((len(batch), past + width), dtype=np.int64)
        for index, chunk in enumerate(batch):
            first, count = self.indent(chunk, width), len(chunk.tokens)
            ids[index, first : first + count] = chunk.tokens
            positions[index, first : first + count] = np.arange(chunk.start, chunk.start + count)
            # No token sees the padding after it. Masked, that could have an empty window, and NaN.
            mask[index, past + first - chunk.start :] = 1
        return ids, positions, mask if self.attends else mask[:, past:]


def extent(batch: list[TokenChunk]) -> tuple[int, int]:
    """Return how many cached columns a padded batch has, and how many new ones."""
    return max(chunk.start for chunk in batch), max(len(chunk.tokens) for chunk in batch)


def _runs_alone(chunk: TokenChunk) -> bool:
    return bool(chunk.media) or chunk.wants_attentions

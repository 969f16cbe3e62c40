"""The decoder of an encoder-decoder model, with the KV cache of its own tokens."""

import inspect
from typing import Any

import torch
from transformers import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from tokenport_adapters.local.runner import TokenChunk
from tokenport_adapters.local.transformers.batching.block_table import BlockTable
from tokenport_adapters.local.transformers.batching.kv_blocks import BlockCache, KVBlock
from tokenport_adapters.local.transformers.batching.padding import extent
from tokenport_adapters.local.transformers.cache_layers import (
    CacheLayout,
    LayerTensors,
    can_update_in_place,
    copying_cache,
    keys_and_values,
)
from tokenport_adapters.local.transformers.causal_lm import cache_name, input_device


class JoinedInputs:
    """A batch's encoder outputs and cross-attention cache, padded on the right.

    It serves every step for which the batch's inputs stay the same.
    """

    def __init__(self, encoded: list[Any], cross_attention: list[LayerTensors]) -> None:
        """Without cross-attention tensors, the model's next pass fills the cache."""
        self.lengths, self.encoded = [len(each) for each in encoded], _stack(encoded)
        self.cache = copying_cache(
            (_stack([keys for keys, _ in layer]), _stack([values for _, values in layer]))
            for layer in zip(*cross_attention, strict=True)
        )

    def cross_attention(self, row: int) -> LayerTensors:
        """Return views of one row's tensors, which are heads by tokens by width."""
        own = row, slice(None), slice(self.lengths[row])
        return [(keys[own], values[own]) for keys, values in keys_and_values(self.cache)]


class BatchedDecoder:
    """Runs chunks of one length in one pass. Their self-attention caches grow in place."""

    def __init__(self, module: Any, slots: int, sample: Any) -> None:
        """`sample` is the encoder's output for some input, as tokens by width."""
        self._module, self._device = module, input_device(module)
        self._cache_name = str(cache_name(inspect.signature(module.forward).parameters))
        self._in_place = can_update_in_place()
        output = self._call(sample[None], None, decoder_input_ids=[[0, 1, 2]])
        own = keys_and_values(output[self._cache_name].self_attention_cache)
        self.table = BlockTable(CacheLayout(copying_cache(own), 3, has_window=False), slots)

    def gather(self, batch: list[TokenChunk]) -> tuple[KVBlock, list[TokenChunk]]:
        past, width = extent(batch)
        return self.table.gather(batch, past, width * self._in_place)

    def run(
        self, block: KVBlock, batch: list[TokenChunk], joined: JoinedInputs, **inputs: Any
    ) -> Any:
        """Run a batch that `gather` has put in order, and return the model's output."""
        past, width = extent(batch)
        own = BlockCache(block, len(batch), past, width, self._in_place)
        output = self._call(
            joined.encoded,
            EncoderDecoderCache(own.cache, joined.cache),
            with_states=any(chunk.wants_states for chunk in batch),
            decoder_input_ids=[chunk.tokens for chunk in batch],
            decoder_attention_mask=[
                [0] * (past - chunk.start) + [1] * (chunk.start + width) for chunk in batch
            ],
            **inputs,
        )
        block = own.grown_block(own.cache)
        for index, chunk in enumerate(batch):
            self.table.record(chunk, block, index, block.end)
        return output

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _call(self, encoded: Any, cache: Any, with_states: bool = False, **inputs: Any) -> Any:
        return self._module(
            **{name: torch.tensor(value, device=self._device) for name, value in inputs.items()},
            **{self._cache_name: cache},
            encoder_outputs=BaseModelOutput(last_hidden_state=encoded),
            use_cache=True,
            output_hidden_states=with_states,
        )


def _stack(rows: list[Any]) -> Any:
    """Stack tensors, padding their tokens (the last dimension but one) on the right."""
    longest = max(row.shape[-2] for row in rows)
    stacked = rows[0].new_zeros(len(rows), *rows[0].shape[:-2], longest, rows[0].shape[-1])
    for index, row in enumerate(rows):
        stacked[index, ..., : row.shape[-2], :] = row
    return stacked

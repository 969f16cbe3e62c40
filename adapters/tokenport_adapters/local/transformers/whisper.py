"""The runner for Whisper. A slot holds the decoder's tokens for one window of a recording."""

import inspect
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

import torch
from transformers import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from tokenport_adapters.local.runner import Capacity, RunnerLoras, TokenChunk
from tokenport_adapters.local.sampling.arrays import Array
from tokenport_adapters.local.transformers.cache_layers import (
    LayerTensors,
    copying_cache,
    keys_and_values,
)
from tokenport_adapters.local.transformers.causal_lm import cache_name, for_sampler, input_device
from tokenport_adapters.local.transformers.loras import PeftLoras
from tokenport_adapters.protocol import EngineInfo, Speech


@dataclass(frozen=True, slots=True)
class _WindowCache:
    """One slot's encoder output, and its self-attention tensors: heads by tokens by width."""

    encoded: Any
    self_attention: LayerTensors


class WhisperRunner:
    """A `Runner` that prefills each sequence alone, and decodes all of them in one pass.

    A window's cross-attention cache is far larger than all else of a sequence: half a gigabyte for
    the largest model. So only the latest step's sequences keep theirs, and those of a batch are
    joined again only when its members change.
    """

    def __init__(self, module: Any, info: EngineInfo, capacity: Capacity) -> None:
        self.info, self.capacity = info, capacity
        self.loras: RunnerLoras = PeftLoras(module)
        self.states: dict[int, Array] = {}
        self._module, self._device = module, input_device(module)
        self._cache_name = str(cache_name(inspect.signature(module.forward).parameters))
        self._slots: dict[int, _WindowCache] = {}
        self._encoded: WeakValueDictionary[tuple[str, int], Any] = WeakValueDictionary()
        """The encoder's output for each window that a slot holds, whatever its prompt."""
        self._cross_rows: dict[int, LayerTensors] = {}
        self._joined: dict[tuple[int, ...], Any] = {}
        """The cross-attention cache of each of the latest step's passes, by its slots."""

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def forward(self, chunks: list[TokenChunk]) -> list[Array]:
        rows, joined = self._cross_rows, self._joined
        self._cross_rows, self._joined = {}, {}
        decodes = {
            each.slot: each for each in chunks if len(each.tokens) == 1 and each.slot in rows
        }
        logits: dict[int, Array] = {}
        if slots := tuple(sorted(decodes)):
            cross = joined[slots] if slots in joined else _join([rows[slot] for slot in slots])
            logits |= self._run([decodes[slot] for slot in slots], cross)
        for chunk in chunks:
            if not chunk.start:
                assert chunk.speech
                self._slots[chunk.slot] = _WindowCache(self._encode(chunk.speech), [])
            if chunk.slot not in decodes:
                logits |= self._run([chunk], _join([rows.get(chunk.slot, [])]))
        return [logits[chunk.slot] for chunk in chunks]

    def copy_prefix(self, source: int, target: int, length: int) -> int:
        cached = self._slots[source]
        kept = [(keys[:, :length], values[:, :length]) for keys, values in cached.self_attention]
        self._slots[target] = replace(cached, self_attention=kept)
        return length

    def truncate(self, slot: int, length: int) -> int:
        if length:
            return self.copy_prefix(slot, slot, length)
        self._slots.pop(slot, None)
        self._cross_rows.pop(slot, None)
        self._joined = {slots: each for slots, each in self._joined.items() if slot not in slots}
        return 0

    def _encode(self, speech: Speech) -> Any:
        if (encoded := self._encoded.get(key := (speech.digest, speech.start))) is None:
            features = torch.frombuffer(bytearray(speech.features), dtype=torch.float32)
            features = features.view(1, self._module.config.num_mel_bins, -1)
            output = self._module.get_encoder()(features.to(self._device, self._module.dtype))
            encoded = self._encoded[key] = output.last_hidden_state[0]
        return encoded

    def _run(self, batch: list[TokenChunk], cross: Any) -> dict[int, Array]:
        """Run chunks of one length. The model fills the cross-attention cache if it is empty."""
        cached = [self._slots[chunk.slot] for chunk in batch]
        past, new = max(chunk.start for chunk in batch), len(batch[0].tokens)
        inputs = {
            "decoder_input_ids": [chunk.tokens for chunk in batch],
            "decoder_position_ids": [list(range(each.start, each.start + new)) for each in batch],
            "decoder_attention_mask": [
                [0] * (past - chunk.start) + [1] * (chunk.start + new) for chunk in batch
            ],
        }
        own = _join([each.self_attention for each in cached])
        output = self._module(
            **{name: torch.tensor(value, device=self._device) for name, value in inputs.items()},
            **{self._cache_name: EncoderDecoderCache(own, cross)},
            encoder_outputs=BaseModelOutput(torch.stack([each.encoded for each in cached])),
            use_cache=True,
        )
        self._joined[tuple(chunk.slot for chunk in batch)], logits = cross, {}
        for row, (chunk, before) in enumerate(zip(batch, cached, strict=True)):
            first = past - chunk.start
            # A copy, so that an idle slot keeps no whole batch in memory.
            kept = [
                (keys[row, :, first:].clone(), values[row, :, first:].clone())
                for keys, values in keys_and_values(own)
            ]
            self._slots[chunk.slot] = replace(before, self_attention=kept)
            self._cross_rows[chunk.slot] = [(k[row], v[row]) for k, v in keys_and_values(cross)]
            logits[chunk.slot] = for_sampler(output.logits[row, new - chunk.num_logits :])
        return logits


def _join(rows: list[LayerTensors]) -> Any:
    """Return one transformers cache for these rows, with the shorter ones padded on the left."""

    def stack(tensors: list[Any]) -> Any:
        heads, _, width = tensors[0].shape
        longest = max(each.shape[1] for each in tensors)
        stacked = tensors[0].new_zeros(len(tensors), heads, longest, width)
        for row, each in enumerate(tensors):
            stacked[row, :, longest - each.shape[1] :] = each
        return stacked

    return copying_cache(
        (stack([keys for keys, _ in layer]), stack([values for _, values in layer]))
        for layer in zip(*rows, strict=True)
    )

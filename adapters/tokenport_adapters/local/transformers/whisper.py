"""The runner for Whisper. A slot holds the decoder's tokens for one window of a recording."""

from typing import Any
from weakref import WeakValueDictionary

import torch

from tokenport_adapters.local.runner import Capacity, RunnerLoras, TokenChunk
from tokenport_adapters.local.sampling.arrays import Array
from tokenport_adapters.local.transformers.cache_layers import LayerTensors
from tokenport_adapters.local.transformers.causal_lm import for_sampler, input_device
from tokenport_adapters.local.transformers.decoder import BatchedDecoder, JoinedInputs
from tokenport_adapters.local.transformers.loras import PeftLoras
from tokenport_adapters.protocol import EngineInfo, Speech

_Joined = dict[tuple[int, ...], JoinedInputs]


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
        sample = torch.zeros(1, module.config.d_model, dtype=module.dtype, device=self._device)
        self._decoder = BatchedDecoder(module, capacity.slots, sample)
        self._windows: dict[int, Any] = {}
        """The encoder's output for each slot."""
        self._encoded: WeakValueDictionary[tuple[str, int], Any] = WeakValueDictionary()
        """The same outputs by their window, whatever its prompt."""
        self._cross_rows: dict[int, LayerTensors] = {}
        self._joined: _Joined = {}
        """The inputs of each of the latest step's passes, by its slots."""

    def forward(self, chunks: list[TokenChunk]) -> list[Array]:
        rows, joined = self._cross_rows, self._joined
        self._cross_rows, self._joined = {}, {}
        decodes = [each for each in chunks if len(each.tokens) == 1 and each.slot in rows]
        logits = self._run(decodes, rows, joined) if decodes else {}
        for chunk in chunks:
            if not chunk.start:
                assert chunk.speech
                self._windows[chunk.slot] = self._encode(chunk.speech)
            if chunk.slot not in logits:
                logits |= self._run([chunk], rows, joined)
        self._decoder.table.release_sparse_blocks()
        return [logits[chunk.slot] for chunk in chunks]

    def copy_prefix(self, source: int, target: int, length: int) -> int:
        self._decoder.table.share(source, target, length)
        self._windows[target] = self._windows[source]
        return length

    def truncate(self, slot: int, length: int) -> int:
        self._decoder.table.truncate(slot, length)
        if not length:
            self._windows.pop(slot, None)
            self._cross_rows.pop(slot, None)
            self._joined = {x: each for x, each in self._joined.items() if slot not in x}
        return length

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _encode(self, speech: Speech) -> Any:
        if (encoded := self._encoded.get(key := (speech.digest, speech.start))) is None:
            features = torch.frombuffer(bytearray(speech.features), dtype=torch.float32)
            features = features.view(1, self._module.config.num_mel_bins, -1)
            output = self._module.get_encoder()(features.to(self._device, self._module.dtype))
            encoded = self._encoded[key] = output.last_hidden_state[0]
        return encoded

    def _run(
        self, batch: list[TokenChunk], rows: dict[int, LayerTensors], earlier: _Joined
    ) -> dict[int, Array]:
        """Run chunks of one length, with what the previous step left of their cross-attention."""
        block, batch = self._decoder.gather(batch)
        slots, width = tuple(chunk.slot for chunk in batch), len(batch[0].tokens)
        joined = self._joined[slots] = earlier.get(slots) or JoinedInputs(
            [self._windows[slot] for slot in slots], [rows.get(slot, []) for slot in slots]
        )
        positions = [list(range(each.start, each.start + width)) for each in batch]
        output = self._decoder.run(block, batch, joined, decoder_position_ids=positions)
        self._cross_rows |= {slot: joined.cross_attention(row) for row, slot in enumerate(slots)}
        return {
            chunk.slot: for_sampler(output.logits[row, width - chunk.num_logits :])
            for row, chunk in enumerate(batch)
        }

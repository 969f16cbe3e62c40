"""The runner for encoder-decoder models. A slot holds a decoder's tokens, for one input."""

import inspect
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch

from tokenport_adapters.local.runner import Capacity, RunnerLoras, TokenChunk
from tokenport_adapters.local.sampling.arrays import Array
from tokenport_adapters.local.transformers.cache_layers import LayerTensors
from tokenport_adapters.local.transformers.causal_lm import cache_name, for_sampler, input_device
from tokenport_adapters.local.transformers.decoder import BatchedDecoder, JoinedInputs
from tokenport_adapters.local.transformers.loras import PeftLoras
from tokenport_adapters.protocol import EngineInfo


@dataclass(eq=False, slots=True)
class _EncodedInput:
    """What the slots that decode one input share."""

    states: Any
    cross_attention: LayerTensors = field(default_factory=list)


_Joined = dict[tuple[_EncodedInput, ...], JoinedInputs]


class Seq2SeqRunner:
    """A `Runner` that runs the encoder once for a sequence, and batches the decoder's passes."""

    def __init__(self, module: Any, info: EngineInfo, capacity: Capacity) -> None:
        self.info, self.capacity = info, capacity
        self.loras: RunnerLoras = PeftLoras(module)
        self.states: dict[int, Array] = {}
        self._module = module
        self._decoder = BatchedDecoder(module, capacity.slots, self._encode((3, 4, 5)).states)
        self._inputs: dict[int, _EncodedInput] = {}
        self._joined: _Joined = {}
        """The inputs of each of the latest step's passes."""
        self._can_pad_cache = self._padding_is_harmless()

    def forward(self, chunks: list[TokenChunk]) -> list[Array]:
        def shape(chunk: TokenChunk) -> tuple[int, int]:
            return len(chunk.tokens), min(chunk.start, 1) if self._can_pad_cache else chunk.start

        # Inputs are encoded singly: padding would cost more than it saves, and choices share one.
        starting = [chunk for chunk in chunks if not chunk.start]
        encoded = {ids: self._encode(ids) for ids in {chunk.encoder for chunk in starting}}
        self._inputs |= {chunk.slot: encoded[chunk.encoder] for chunk in starting}
        logits: dict[int, Array] = {}
        earlier, self._joined, self.states = self._joined, {}, {}
        for _, alike in groupby(sorted(chunks, key=shape), shape):
            logits |= self._run(list(alike), earlier)
        self._decoder.table.release_sparse_blocks()
        return [logits[chunk.slot] for chunk in chunks]

    def copy_prefix(self, source: int, target: int, length: int) -> int:
        self._decoder.table.share(source, target, length)
        self._inputs[target] = self._inputs[source]
        return length

    def truncate(self, slot: int, length: int) -> int:
        self._decoder.table.truncate(slot, length)
        if not length and slot in self._inputs:
            del self._inputs[slot]
            held = set(self._inputs.values())
            self._joined = {x: each for x, each in self._joined.items() if held.issuperset(x)}
        return length

    def _run(self, batch: list[TokenChunk], earlier: _Joined) -> dict[int, Array]:
        block, batch = self._decoder.gather(batch)
        inputs = tuple(self._inputs[chunk.slot] for chunk in batch)
        joined = self._joined[inputs] = earlier.get(inputs) or JoinedInputs(
            [each.states for each in inputs], [each.cross_attention for each in inputs]
        )
        longest = max(joined.lengths)
        mask = [[1] * length + [0] * (longest - length) for length in joined.lengths]
        output, logits = self._decoder.run(block, batch, joined, attention_mask=mask), {}
        for row, (chunk, own) in enumerate(zip(batch, inputs, strict=True)):
            # A copy, so that an idle slot keeps no whole batch in memory.
            own.cross_attention = own.cross_attention or [
                (keys.clone(), values.clone()) for keys, values in joined.cross_attention(row)
            ]
            first = len(chunk.tokens) - chunk.num_logits
            logits[chunk.slot] = for_sampler(output.logits[row, first:])
            if chunk.wants_states:
                self.states[chunk.slot] = for_sampler(output.decoder_hidden_states[-1][row])
        return logits

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _encode(self, ids: tuple[int, ...]) -> _EncodedInput:
        batch = torch.tensor([ids], device=input_device(self._module))
        return _EncodedInput(self._module.get_encoder()(input_ids=batch).last_hidden_state[0])

    def _padding_is_harmless(self) -> bool:
        """Return whether a left-padded KV cache gives the same logits, by trying one.

        It does with relative positions, as in T5. Sequences of all lengths can then share a pass.
        """
        if hasattr(self._module.config, "max_position_embeddings"):
            return False
        self._can_pad_cache, encoder = True, (3, 4, 5)
        self.forward(
            [
                TokenChunk(0, 0, [3, 4], 0, encoder=encoder),
                TokenChunk(1, 0, [3] * 9, 0, encoder=encoder),
            ]
        )
        self.copy_prefix(0, 2, 2)
        (alone,) = self.forward([TokenChunk(2, 2, [5], 1)])
        padded, _ = self.forward([TokenChunk(0, 2, [5], 1), TokenChunk(1, 9, [5], 1)])
        for slot in range(3):
            self.truncate(slot, 0)
        return float(abs(alone - padded).max()) < 0.01 * float(abs(alone).max())


def trial_cache(module: Any, ids: list[int]) -> Any:
    """Return the KV cache of a pass that has these ids in both the encoder and the decoder."""
    batch = torch.tensor([ids], device=input_device(module))
    with torch.no_grad():
        output = module(input_ids=batch, decoder_input_ids=batch, use_cache=True)
    return output[cache_name(inspect.signature(module.forward).parameters)]

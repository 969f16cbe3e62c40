"""The fallback runner, for a model whose cache is of an unknown kind, or that has none.

Each sequence has a cache of its own that only ever grows, and a forward pass of its own.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from tokenport_adapters.local.runner import Capacity, RunnerLoras, TokenChunk
from tokenport_adapters.local.sampling.arrays import Array, array_module
from tokenport_adapters.local.transformers.causal_lm import CausalLM, for_sampler
from tokenport_adapters.protocol import EngineInfo, TensorPart, TensorRequest


@dataclass(slots=True)
class _History:
    """One slot's tokens, and the model's cache for them."""

    tokens: list[int] = field(default_factory=list)
    cache: Any = None
    states: list[Array] | None = None
    """The hidden states of the latest chunk's tokens, if the chunk wants them."""
    experts: list[Array] | None = None
    layers: TensorRequest | None = None
    parts: list[TensorPart] = field(default_factory=list)


class UnbatchedRunner:
    def __init__(self, model: CausalLM, info: EngineInfo, capacity: Capacity) -> None:
        self.info, self.capacity = info, capacity
        self._model = model
        self.loras: RunnerLoras = model.loras
        self.states: dict[int, Array] = {}
        self.experts: dict[int, Array] = {}
        self.parts: dict[int, list[TensorPart]] = {}
        self._histories: dict[int, _History] = {}
        self._extends_in_chunks = self._chunks_match_single_steps()

    def forward(self, chunks: list[TokenChunk]) -> list[Array]:
        outputs, self.states, self.experts, self.parts = [], {}, {}, {}
        for chunk in chunks:
            history = self._histories.setdefault(chunk.slot, _History())
            history.states = [] if chunk.wants_states else None
            history.experts = [] if chunk.wants_experts else None
            history.layers, history.parts = chunk.layers, self.parts.setdefault(chunk.slot, [])
            at_once = self._extends_in_chunks or history.cache is None
            extend = self._extend if at_once else self._extend_singly
            outputs.append(for_sampler(extend(history, chunk.tokens, chunk.num_logits)))
            if history.states:
                self.states[chunk.slot] = array_module(outputs[-1]).concatenate(history.states)
            if history.experts:
                self.experts[chunk.slot] = np.concatenate(history.experts)
        return outputs

    def copy_prefix(self, source: int, target: int, length: int) -> int:
        return 0

    def truncate(self, slot: int, length: int) -> int:
        if slot in self._histories and len(self._histories[slot].tokens) == length:
            return length
        self._histories.pop(slot, None)
        return 0

    def _extend(self, history: _History, tokens: list[int], num_logits: int) -> Any:
        history.tokens += tokens
        uncomputed = history.tokens if history.cache is None else tokens
        inputs = {}
        if self._model.takes_positions:
            end = len(history.tokens)
            inputs["position_ids"] = torch.arange(end - len(uncomputed), end)[None]
        wants = history.states is not None, history.experts is not None
        with self._model.layers.watching([history.layers]):
            logits, history.cache = self._model.forward(
                [uncomputed], history.cache, num_logits, (), *wants, **inputs
            )
            if history.layers:
                new = TokenChunk(0, len(history.tokens) - len(tokens), tokens, 0)
                new = replace(new, layers=history.layers)
                history.parts += self._model.layers.parts(new, 0, slice(-len(tokens), None))
        if history.states is not None:
            history.states.append(self._model.states[0, -len(tokens) :])
        if history.experts is not None:
            history.experts.append(self._model.experts[0, -len(tokens) :])
        return logits[0]

    def _extend_singly(self, history: _History, tokens: list[int], num_logits: int) -> Any:
        unwanted = len(tokens) - num_logits
        rows = [self._extend(history, [t], int(at >= unwanted)) for at, t in enumerate(tokens)]
        return torch.cat(rows)

    def _chunks_match_single_steps(self) -> bool:
        """Return whether chunked prefill gives the same logits as one token at a time.

        Some recurrent models ignore their state when they are given several tokens at once.
        """
        tokens = list(range(1, 13))
        whole = self._extend(_History(), tokens, 6).float()

        def error(extend: Any) -> float:
            history = _History()
            self._extend(history, tokens[:6], 0)
            return float((extend(history, tokens[6:], 6).float() - whole).abs().max())

        rounding = error(self._extend_singly)
        try:
            return error(self._extend) <= 4 * rounding + 1e-5
        except (RuntimeError, ValueError, AssertionError):
            return False

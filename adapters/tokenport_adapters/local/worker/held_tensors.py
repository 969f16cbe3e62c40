"""The tensors that a sequence has asked for, held until a step takes them to the gateway."""

import math

from tokenport_adapters.local.sampling.arrays import Array, array_module, as_part
from tokenport_adapters.protocol import TensorPart, TensorRequest


class HeldTensors:
    def __init__(self, request: TensorRequest) -> None:
        self.request = request
        self.layers_end = 0
        """The position up to which hidden states and attentions are known."""
        self._parts: list[TensorPart] = []

    def add_layers(self, parts: list[TensorPart]) -> None:
        """Keep a chunk's parts, unless they were known before a preemption."""
        self._parts += [part for part in parts if part.end > self.layers_end]
        self.layers_end = max(self.layers_end, parts[-1].end)

    def add_prompt(self, start: int, logits: Array, temperature: float) -> None:
        if self.request.logits:
            self._parts.append(as_part("logits", start, logits))
        if self.request.scores:
            self._parts.append(as_part("scores", start, logits / temperature))

    def add_sampled(
        self, position: int, logits: Array, adjusted: Array, filtered: Array, temperature: float
    ) -> None:
        """`adjusted` are the scores before the temperature, and `filtered` after the sampler."""
        if self.request.logits:
            self._parts.append(as_part("logits", position, logits[None]))
        if self.request.scores:
            is_left, scaled = filtered > -math.inf, adjusted / (temperature or 1)
            scores = array_module(scaled).where(is_left, scaled, -math.inf)
            self._parts.append(as_part("scores", position, scores[None]))

    def take(self) -> tuple[TensorPart, ...]:
        parts, self._parts = self._parts, []
        return tuple(parts)

"""Reads a causal model's hidden states and attention weights from one forward pass."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from msgspec.structs import replace

from tokenport_adapters.local.runner import TokenChunk
from tokenport_adapters.local.sampling.arrays import as_part
from tokenport_adapters.protocol import EngineInfo, TensorPart, TensorRequest

log = logging.getLogger(__name__)


class LayerReader:
    def __init__(self, module: Any) -> None:
        self._module, self._config = module, module.config.get_text_config(decoder=True)
        self._output: Any = None

    def described(self, info: EngineInfo, run_three_tokens: Callable[[], object]) -> EngineInfo:
        """Return the info with the shapes of what the model shows, as found by a trial."""
        hidden = self._trial(TensorRequest(hidden_layers=(0,)), "hidden_states", run_three_tokens)
        weights = self._trial(TensorRequest(attention_layers=(0,)), "attentions", run_three_tokens)
        if len(hidden) == 4 and hidden[1:3] == (1, 3):
            info = replace(info, hidden_shape=(hidden[0], hidden[3]))
        if len(weights) == 5 and weights[3:] == (3, 3):
            info = replace(info, attention_shape=(weights[0], weights[2]))
        return info

    @contextmanager
    def watching(self, requests: Sequence[TensorRequest | None]) -> Iterator[None]:
        """Keep what these ask for of the passes inside the block, until it ends."""
        wanted = {
            "output_hidden_states": any(each.hidden_layers for each in requests if each),
            "output_attentions": any(each.attention_layers for each in requests if each),
        }
        with ExitStack() as undo:
            if switches := {name: True for name, is_wanted in wanted.items() if is_wanted}:
                ask = self._module.register_forward_pre_hook(
                    lambda _, given, named: (given, named | switches), with_kwargs=True
                )
                undo.enter_context(ask)
                undo.enter_context(self._module.register_forward_hook(self._keep))
                undo.callback(self._keep, None, None, None)
            if wanted["output_attentions"]:
                # Fused kernels never form the weights.
                name = "_attn_implementation"
                undo.callback(setattr, self._config, name, getattr(self._config, name))
                setattr(self._config, name, "eager")
            yield

    def parts(self, chunk: TokenChunk, row: int, columns: slice) -> list[TensorPart]:
        """Return a chunk's share of the pass. One that wants attentions must have been alone."""
        assert chunk.layers
        parts, end = [], chunk.start + len(chunk.tokens)
        if layers := chunk.layers.hidden_layers:
            states = [self._output.hidden_states[at][row, columns].float().cpu() for at in layers]
            parts.append(as_part("hidden_states", chunk.start, torch.stack(states)))
        if layers := chunk.layers.attention_layers:
            weights = [self._output.attentions[at][row, :, columns].float().cpu() for at in layers]
            # A layer with a window sees only the latest keys.
            whole = [torch.nn.functional.pad(x, (end - x.shape[-1], 0)) for x in weights]
            parts.append(as_part("attentions", chunk.start, torch.stack(whole)))
        return parts

    def _keep(self, _module: object, _arguments: object, output: Any) -> None:
        self._output = output

    def _trial(
        self, request: TensorRequest, name: str, run: Callable[[], object]
    ) -> tuple[int, ...]:
        """Return the number of layers and their common shape, or nothing if they have none."""
        try:
            with self.watching([request]):
                run()
                layers = self._output.get(name) or ()
                shapes = {tuple(each.shape) for each in layers}
        except Exception as error:
            log.warning("the model's %s cannot be read: %r", name, error)
            return ()
        return (len(layers), *shapes.pop()) if len(shapes) == 1 else ()

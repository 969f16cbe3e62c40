"""One way to call any causal model, whatever its `forward` names its arguments."""

import inspect
from collections.abc import Container
from contextlib import nullcontext
from typing import Any

import torch

from tokenport_adapters.local.sampling.arrays import Array
from tokenport_adapters.local.transformers.experts import ExpertReader
from tokenport_adapters.local.transformers.layer_outputs import LayerReader
from tokenport_adapters.local.transformers.loras import PeftLoras
from tokenport_adapters.local.transformers.multimodal import MediaReader
from tokenport_adapters.protocol import Media

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class CausalLM:
    """A wrapper of a transformers model that hides how it takes its KV cache and other inputs."""

    def __init__(self, module: Any, read_media: MediaReader | None = None) -> None:
        self.read_media, self.loras = read_media, PeftLoras(module)
        parameters = inspect.signature(module.forward).parameters
        self.takes_positions = "position_ids" in parameters
        self._cache_name = cache_name(parameters)
        self.slices_logits = "logits_to_keep" in parameters
        self.config = module.config.get_text_config(decoder=True)
        self._device, self.dtype = input_device(module), module.dtype
        self.states: Any = None
        """The last hidden states of the latest pass, if it was asked for them."""
        self.experts: Any = None
        """Likewise each token's experts, unless the model has none or does not show them."""
        self.position_shift = 0
        """How far positions are from indices after the latest pass's media, if it had any."""
        self._expert_reader = ExpertReader(module)
        self.layers = LayerReader(module)
        self._call, self.is_compiled = module, False

    def compile(self, settings: dict[str, Any]) -> None:
        self._call = torch.compile(self._call, **{"dynamic": True, **settings})
        self.is_compiled = True

    def forward(
        self,
        ids: Any,
        cache: Any,
        last: int,
        media: tuple[Media, ...] = (),
        with_states: bool = False,
        with_experts: bool = False,
        **inputs: Any,
    ) -> tuple[Any, Any]:
        """Return the logits of the `last` columns of `ids`, and the grown KV cache, if any."""
        if media:
            assert self.read_media
            further, self.position_shift = self.read_media(media, list(map(int, ids[0])))
            inputs |= further
        arguments = self._on_device(input_ids=ids, **inputs)
        if self._cache_name:
            arguments |= {self._cache_name: cache, "use_cache": True}
        if self.slices_logits:
            arguments["logits_to_keep"] = max(last, 1)
        output = self._run(arguments, with_states, with_experts)
        return output.logits[:, output.logits.shape[1] - last :], output.get(self._cache_name)

    def logits_at(
        self, ids: Any, positions: Any, columns: list[int], with_states: bool, with_experts: bool
    ) -> Any:
        """Return the logits of some columns of one row of ids, from a pass without a cache."""
        arguments = self._on_device(input_ids=ids, position_ids=positions)
        # An index on the host suits whichever device has the last layer.
        arguments |= {"logits_to_keep": torch.tensor(columns or [0]), "use_cache": False}
        return self._run(arguments, with_states, with_experts).logits[0, : len(columns)]

    def _on_device(self, **inputs: Any) -> dict[str, Any]:
        return {name: torch.as_tensor(each, device=self._device) for name, each in inputs.items()}

    def _run(self, arguments: dict[str, Any], with_states: bool, with_experts: bool) -> Any:
        if with_states:
            arguments["output_hidden_states"] = True
        reader = self._expert_reader
        with torch.no_grad(), reader.watching() if with_experts else nullcontext():
            output = self._call(**arguments)
        self.experts = reader.take(*arguments["input_ids"].shape) if with_experts else None
        self.states = for_sampler(output.hidden_states[-1]) if with_states else None
        return output


def cache_name(parameters: Container[str]) -> str | None:
    """Return the name under which a model's `forward` takes its KV cache, if it takes one."""
    return next((name for name in _CACHE_NAMES if name in parameters), None)


def input_device(module: Any) -> Any:
    # Offloaded weights are on "meta"; accelerate moves the inputs to where they are needed.
    return "cpu" if module.device.type == "meta" else module.device


def for_sampler(logits: Any) -> Array:
    """Return float32 logits: a tensor on a GPU, and on a CPU a NumPy view, which is faster."""
    logits = logits.float()
    # Apple's GPU has no float64, which the sampler needs.
    return logits.cpu().numpy() if logits.device.type in ("cpu", "mps") else logits

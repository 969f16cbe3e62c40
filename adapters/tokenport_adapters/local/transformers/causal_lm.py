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
        self._slices_logits = "logits_to_keep" in parameters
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
        arguments = {
            name: torch.as_tensor(value, device=self._device)
            for name, value in {"input_ids": ids, **inputs}.items()
        }
        if self._cache_name:
            arguments |= {self._cache_name: cache, "use_cache": True}
        if self._slices_logits:
            arguments["logits_to_keep"] = max(last, 1)
        if with_states:
            arguments["output_hidden_states"] = True
        reader = self._expert_reader
        with torch.no_grad(), reader.watching() if with_experts else nullcontext():
            output = self._call(**arguments)
        self.experts = reader.take(*arguments["input_ids"].shape) if with_experts else None
        self.states = for_sampler(output.hidden_states[-1]) if with_states else None
        logits = output.logits[:, output.logits.shape[1] - last :]
        return logits, output.get(self._cache_name)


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

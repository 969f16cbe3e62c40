"""Runs float32 linear layers through oneDNN where torch's own choice, MKL, is slower.

MKL takes about 1.4 times as long on an AMD processor. On an Intel one it is the faster for up to
three tokens, and takes up to three times as long for a small batch or a draft.

torch's oneDNN operator is private, so it is tried at load, and a model keeps its plain `Linear`
layers if the operator is missing or gives other numbers.
"""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch

log = logging.getLogger(__name__)

_FASTER_FOR = {"AuthenticAMD": range(2**62), "GenuineIntel": range(4, 65)}


def prefer_onednn(module: Any) -> None:
    """Switch the model's float32 CPU linear layers to oneDNN, where that is faster and works."""
    if not (torch.backends.mkldnn.is_available() and (counts := _token_counts())):
        return
    layers = list(filter(_is_plain_linear, module.modules()))
    if layers and _operator_works():
        for layer in layers:
            layer.forward = partial(_forward, layer, counts)


def _token_counts() -> range | None:
    """Return the numbers of tokens in a pass for which oneDNN is faster on this processor."""
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    return next((counts for vendor, counts in _FASTER_FOR.items() if vendor in text), None)


def _is_plain_linear(layer: Any) -> bool:
    # accelerate gives a layer that it offloads a `forward` of its own.
    if type(layer) is not torch.nn.Linear or "forward" in vars(layer):
        return False
    weight = layer.weight
    return type(weight) is torch.nn.Parameter and weight.is_cpu and weight.dtype == torch.float32


def _operator_works() -> bool:
    """Return whether the operator agrees with torch's public `linear`, with a bias and without."""
    values = torch.arange(96, dtype=torch.float32, device="cpu").sin()
    inputs, weight = values[:48].reshape(2, 3, 8), values[48:88].reshape(5, 8)
    try:
        for bias in (values[88:93], None):
            expected = torch.nn.functional.linear(inputs, weight, bias)
            actual = _linear(inputs, weight, bias)
            if actual.shape != expected.shape or not torch.allclose(actual, expected, atol=1e-5):
                raise ValueError("it gives other numbers")
    except Exception as error:
        log.warning("oneDNN failed a trial (%r), so linear layers are slower", error)
        return False
    return True


def _forward(layer: Any, counts: range, inputs: Any) -> Any:
    is_faster = inputs.numel() // layer.in_features in counts
    return (_linear if is_faster else torch.nn.functional.linear)(inputs, layer.weight, layer.bias)


def _linear(inputs: Any, weight: Any, bias: Any) -> Any:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")

"""Where a transformers model's weights are, how much memory is left there, and its health."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch

# A padded batch, and the copy that is made when it grows, take a multiple of the tokens' own size.
CACHE_OVERHEAD = 3
_TRIAL_TOKENS = 16


def keep_float32() -> None:
    """Turn TF32 off. cuDNN uses it by default, and in NVIDIA's images so do matrix products."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


def copy_out_of_files(module: Any) -> bool:
    """Clone the CPU tensors, which can be views of their files and would change with them.

    Return whether that was all of them. Offloaded layers are read from the files at every pass,
    and a quantised layer keeps its tensors in a form of its own.
    """
    tensors = list(chain(module.parameters(), module.buffers()))
    # accelerate knows a tied weight by its address, which an offloaded one could get once freed.
    if any(tensor.is_meta for tensor in tensors):
        return False
    is_all = not (hasattr(module, "hf_quantizer") and torch.device("cpu") in _devices(module))
    for tensor in tensors:
        if tensor.is_cpu and type(tensor) in (torch.Tensor, torch.nn.Parameter):
            tensor.data = tensor.data.clone()
        elif tensor.is_cpu:
            is_all = False
    return is_all


def describe_devices(module: Any) -> str:
    """Return the places of the model's layers, such as "cuda:0 (NVIDIA L4), cpu"."""
    names = [_describe(device) for device in _devices(module)]
    offloaded = getattr(module, "hf_device_map", {}).values()
    return ", ".join(dict.fromkeys([*names, *(p for p in ("cpu", "disk") if p in offloaded)]))


def check_devices(module: Any) -> None:
    """Raise if a GPU has had a fault, after which CUDA fails every call of this process."""
    for device in _devices(module):
        if device.type != "cpu":
            torch.accelerator.synchronize(device)


def free_memory(module: Any) -> dict[Any, int]:
    """Return the free bytes of each CUDA device that has some of the model."""
    if gpus := [device for device in _devices(module) if device.type == "cuda"]:
        torch.cuda.empty_cache()
    return {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in gpus}


def tokens_in_free_memory(
    module: Any, prefill: Callable[[list[int]], Any], free: dict[Any, int] | None = None
) -> int | None:
    """Return how many tokens of KV cache the CUDA devices have room for, or None if none has any.

    `prefill` returns the cache of some ids. Caches come in many kinds, so this weighs two of them.
    `free` is each device's bytes, if not all that it has free are for this.
    """
    free = free_memory(module) if free is None else free
    if not (gpus := list(free)):
        return None

    def weigh(tokens: int) -> list[int]:
        cache = prefill([0] * tokens)
        held = list(map(torch.cuda.memory_allocated, gpus))
        del cache
        return [size - torch.cuda.memory_allocated(g) for g, size in zip(gpus, held, strict=True)]

    sizes = zip(gpus, weigh(_TRIAL_TOKENS), weigh(2 * _TRIAL_TOKENS), strict=True)
    room = [
        free[gpu] * _TRIAL_TOKENS // (CACHE_OVERHEAD * (long - short))
        for gpu, short, long in sizes
        if long > short
    ]
    return min(room, default=None)


def _devices(module: Any) -> list[Any]:
    return sorted({each.device for each in module.parameters() if not each.is_meta}, key=str)


def _describe(device: Any) -> str:
    return (
        f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
    )

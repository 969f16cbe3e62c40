"""How many tokens and snapshots a causal model may cache."""

from collections import Counter
from typing import Any

from tokenport_adapters.local.options import SHARE_OF_FREE_MEMORY
from tokenport_adapters.local.runner import Capacity
from tokenport_adapters.local.transformers import torch_devices
from tokenport_adapters.local.transformers.adapter import TransformersOptions
from tokenport_adapters.local.transformers.cache_layers import CacheLayout
from tokenport_adapters.local.transformers.causal_lm import CausalLM

# On a GPU, snapshots take by default at most this much of the memory that is for caches.
_SNAPSHOTS_SHARE = 0.25


def causal_capacity(
    module: Any,
    model: CausalLM,
    layout: CacheLayout | None,
    context_length: int,
    options: TransformersOptions,
) -> Capacity:
    """Return the runner's limits. On a GPU, the KV cache gets what recurrent states leave."""
    state_bytes: Counter[Any] = Counter()
    for state in layout.states if layout else ():
        state_bytes[state.device] += state.nbytes
    free = torch_devices.free_memory(module)
    snapshots = options.snapshot_limit(_snapshots_in(free, state_bytes)) if state_bytes else 0
    states = torch_devices.CACHE_OVERHEAD * options.max_sequences + snapshots
    # `cache_size` takes only a share of what is left, and the states must come out of that share.
    left = {
        gpu: max(size - int(states * state_bytes[gpu] / SHARE_OF_FREE_MEMORY), 0)
        for gpu, size in free.items()
    }
    room = torch_devices.tokens_in_free_memory(
        module, lambda ids: model.forward([ids], None, 1)[1], left
    )
    return Capacity(
        options.max_sequences,
        options.cache_size(context_length, room),
        options.batch_tokens,
        can_truncate=layout is not None and not state_bytes,
        snapshots=snapshots,
        snapshot_bytes=state_bytes.total(),
    )


def _snapshots_in(free: dict[Any, int], state_bytes: Counter[Any]) -> int | None:
    share = SHARE_OF_FREE_MEMORY * _SNAPSHOTS_SHARE
    fitting = (int(share * free[gpu] / size) for gpu, size in state_bytes.items() if gpu in free)
    return min(fitting, default=None)

"""Runs several padded batches in one forward pass, laid end to end as a single row of tokens.

All but attention treats each token alone, so the weights are read once for them all. Attention is
done batch by batch, each over its own KV cache, by a function that the model is switched to.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from tokenport_adapters.local.sampling.arrays import Array
from tokenport_adapters.local.transformers.cache_layers import CacheLayout

_NAME, _OWN = "tokenport_packed", "sdpa"


class PackedBatch:
    """One padded batch in a packed pass."""

    def __init__(self, cache: Any, unmasked: Array, width: int) -> None:
        """`unmasked` is the batch's attention mask, whose last `width` columns are the new ones."""
        self._cache, self._unmasked, self._width = cache, unmasked.astype(bool), width
        self.size = len(unmasked) * width
        self._masks: dict[tuple[int | None, Any], Any] = {}

    def attend(self, module: Any, states: list[Any], options: dict[str, Any]) -> Any:
        """Attend with this batch's queries, keys and values, and cache the latter two."""
        query, key, value = (
            each[0].unflatten(1, (-1, self._width)).transpose(0, 1) for each in states
        )
        key, value = self._cache.update(key, value, module.layer_idx)
        if (kind := (options.get("sliding_window"), key.device)) not in self._masks:
            self._masks[kind] = self._mask(*kind, seen=key.shape[2])
        output, _ = _attend_as_usual(module, query, key, value, self._masks[kind], **options)
        return output.flatten(0, 1)

    def _mask(self, window: int | None, device: Any, seen: int) -> Any:
        """Return which of the last `seen` columns each new token attends to."""
        total = self._unmasked.shape[1]
        # Without a mask, attention is causal, and can take its fastest kernel.
        if total <= (window or total) and self._width in (1, total) and self._unmasked.all():
            return None
        age = np.arange(total - self._width, total)[:, None] - np.arange(total - seen, total)
        visible = (age >= 0) & (age < (window or total)) & self._unmasked[:, None, None, -seen:]
        return torch.as_tensor(visible, device=device)


class _PackedPass:
    def __init__(self, layout: CacheLayout, batches: list[PackedBatch]) -> None:
        self._batches = batches
        self.windows = layout.windows
        """The window of each layer that has yet to attend."""

    def attend(self, module: Any, states: list[Any], mask: Any, options: dict[str, Any]) -> Any:
        window = self.windows.pop(module.layer_idx)
        if mask is not None or window != options.get("sliding_window"):
            raise ValueError("the model masks its attention in a way of its own")
        sizes = [batch.size for batch in self._batches]
        shares = zip(self._batches, *(each.split(sizes, 2) for each in states), strict=True)
        return torch.cat([batch.attend(module, own, options) for batch, *own in shares])[None]


def can_be_packed(config: Any) -> bool:
    return bool(config._attn_implementation == _OWN)


@contextmanager
def packed_attention(
    config: Any, layout: CacheLayout, batches: list[PackedBatch]
) -> Iterator[None]:
    """Make the one forward pass inside the block take its tokens for these batches."""
    token = _running.set(current := _PackedPass(layout, batches))
    config._attn_implementation = _NAME
    try:
        yield
    finally:
        config._attn_implementation = _OWN
        _running.reset(token)
    if current.windows:
        raise ValueError("some layers attend in a way of their own")


def _attend(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[Any, None]:
    return _running.get().attend(module, [query, key, value], attention_mask, options), None


_running: ContextVar[_PackedPass] = ContextVar("packed_pass")
_attend_as_usual = AttentionInterface()[_OWN]
AttentionInterface.register(_NAME, _attend)

"""The only module that looks inside transformers' cache objects.

transformers does not promise to keep `Cache.layers` or the attributes of a layer, so each use has a
fallback. A model whose cache has no `CacheLayout` runs unbatched. If `can_update_in_place` is
false, each step copies the KV cache.
"""

import logging
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer, cache_utils

log = logging.getLogger(__name__)

LayerTensors = list[tuple[Any, Any]]
"""The keys and the values of each layer."""

# A subclass may hold more than its base does, so only these very classes are known.
_KNOWN_LAYERS = (
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
)
_STATE_ATTRIBUTES = ("conv_states", "recurrent_states")
_RecurrentLayer: Any = getattr(cache_utils, "LinearAttentionLayer", object)


class CannotBatch(Exception):
    """The reason why a model must run one sequence a pass."""


@dataclass(frozen=True, slots=True)
class _LayerKind:
    sample: Any
    """The layer as the model left it after a short prompt."""
    attends: bool
    window: int | None
    """How many of the latest tokens it attends to at most, if that is not all."""
    states: tuple[tuple[str, int], ...]
    """The attribute and the key of each of its recurrent states."""


class CacheLayout:
    """What each layer of a model caches, and the way from such tensors to a cache and back.

    Keys and values are rows by heads by columns by width. A sliding-window layer has all their
    columns too, so that it can be cut back to any token. A recurrent state has only rows.
    """

    def __init__(self, cache: Any, length: int, has_window: bool) -> None:
        """Read the layout off the model's own cache of `length` tokens, or raise `CannotBatch`.

        Without `has_window`, every layer is shown all tokens, whatever window its cache has.
        """
        if type(cache) is not DynamicCache or not getattr(cache, "layers", None):
            kind = "no cache" if cache is None else f"a cache of the type {type(cache).__name__}"
            raise CannotBatch(f"it has {kind}")
        self._layers = [_kind_of(layer, length, has_window) for layer in cache.layers]
        self.kv, self.states = self.tensors(cache)
        """Samples, for the shapes, types and devices of all tensors."""
        self.is_plain = all(
            type(each.sample) is DynamicLayer and each.attends for each in self._layers
        )
        if not (self.kv or self.states):
            raise CannotBatch("it leaves its cache empty")

    @property
    def windows(self) -> dict[int, int | None]:
        """The window of each layer that attends, by the layer's index."""
        return {at: each.window for at, each in enumerate(self._layers) if each.attends}

    def tensors(self, cache: Any) -> tuple[list[Any], list[Any]]:
        """Return each layer's keys and values, and all recurrent states, without copying them."""
        kv: list[Any] = []
        states: list[Any] = []
        for kind, layer in zip(self._layers, cache.layers, strict=True):
            kv += (layer.keys, layer.values) if kind.attends else ()
            states += [getattr(layer, name)[key] for name, key in kind.states]
        return kv, states

    def cache(self, kv: list[Any], states: list[Any], past: int, in_place: bool) -> Any:
        """Return a cache of `past` tokens, with these tensors.

        The model updates the states in place. With `in_place`, it also fills the further columns of
        the keys and values; without, they have none.
        """
        pairs, remaining = zip(kv[::2], kv[1::2], strict=True), iter(states)
        if self.is_plain and not in_place:
            return copying_cache(pairs)
        classes = (_InPlaceLayer, _InPlaceHybrid) if in_place else (_CopyingLayer, _CopyingHybrid)
        cache = DynamicCache()
        for kind in self._layers:
            if kind.attends:
                layer = classes[bool(kind.states)](*next(pairs), past, kind.window)
            else:
                layer = copy(kind.sample)
            if kind.states:
                _give_states(layer, kind, remaining, past)
            cache.layers.append(layer)
        return cache


def _kind_of(layer: Any, length: int, has_window: bool) -> _LayerKind:
    name = type(layer).__name__
    if name not in _KNOWN_LAYERS or type(layer) is not getattr(cache_utils, name, None):
        raise CannotBatch(f"its cache has a layer of the type {name}")
    attends = getattr(layer, "keys", None) is not None
    if attends and layer.get_seq_length() != length:
        raise CannotBatch("its cache does not have one entry for each token")
    window = getattr(layer, "sliding_window", None) if attends and has_window else None
    states = tuple(
        (attribute, key)
        for attribute in _STATE_ATTRIBUTES
        for key, tensor in getattr(layer, attribute, {}).items()
        if tensor is not None
    )
    return _LayerKind(layer, attends, window, states)


def _give_states(layer: Any, kind: _LayerKind, tensors: Iterator[Any], past: int) -> None:
    """Make the layer recurrent as its sample is, with the next of the tensors as its states."""
    for name, value in vars(kind.sample).items():
        if isinstance(value, dict):
            setattr(layer, name, dict(value))
        elif name == "cumulative_length_linear":
            setattr(layer, name, torch.full_like(value, past))
        else:
            vars(layer).setdefault(name, value)
    for name, key in kind.states:
        getattr(layer, name)[key] = next(tensors)
    if not past:
        _RecurrentLayer.reset(layer)


def disturb_recurrent_states(cache: Any) -> bool:
    """Change the states that are not a convolution's, and return whether the cache has any."""
    layers = (getattr(layer, "recurrent_states", {}).values() for layer in cache.layers)
    states = [state for each in layers for state in each if state is not None]
    for state in states:
        state += 100
    return bool(states)


def keys_and_values(cache: Any) -> LayerTensors:
    """Return the tensors of each layer that has any, without copying them."""
    return [(keys, values) for keys, values, *_ in cache if keys is not None]


def copying_cache(layers: Iterable[tuple[Any, Any]]) -> Any:
    """Return an ordinary `DynamicCache`, which copies its tensors whenever it grows."""
    cache = DynamicCache()
    for number, (keys, values) in enumerate(layers):
        cache.update(keys, values, number)
    return cache


def can_update_in_place() -> bool:
    """Return whether a cache can be filled in place with this transformers, by one tiny update."""
    expected = torch.arange(1.0, 13.0).reshape(2, 1, 1, 3, 2)
    stored = expected.clone()
    stored[..., 2:, :] = 0
    try:
        cache = DynamicCache()
        cache.layers.append(_InPlaceLayer(stored[0], stored[1], past=2, window=None))
        length_before = cache.get_seq_length()
        returned = cache.update(*expected[..., 2:, :], 0)
        if (
            (length_before, cache.get_seq_length()) == (2, 3)
            and torch.equal(stored, expected)
            and torch.equal(torch.stack(returned), expected)
        ):
            return True
        cause = "a trial update went wrong"
    except Exception as error:
        cause = repr(error)
    log.warning("the KV cache cannot be updated in place (%s), so decoding is slower", cause)
    return False


class _CopyingLayer(DynamicLayer):  # type: ignore[misc]
    """One layer's KV cache for one forward pass. It keeps every token, and shows its window."""

    def __init__(self, keys: Any, values: Any, past: int, window: int | None) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self.keys, self.values, self._window = keys, values, window
        self.is_sliding = window is not None

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        hidden = self._num_hidden()
        return self.keys.shape[2] - hidden + query_length, hidden

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        hidden = self._num_hidden()
        self._append(key_states, value_states)
        if self._window is None:
            return self.keys, self.values
        return self.keys[:, :, hidden:], self.values[:, :, hidden:]

    def _num_hidden(self) -> int:
        """Return how many cached columns are outside the next token's window."""
        return max(int(self.keys.shape[2]) - self._window + 1, 0) if self._window else 0

    def _append(self, keys: Any, values: Any) -> None:
        super().update(keys, values)


class _InPlaceLayer(_CopyingLayer):
    """A layer that writes the new tokens into the last columns of the tensors that it was given."""

    def __init__(self, keys: Any, values: Any, past: int, window: int | None) -> None:
        super().__init__(keys[:, :, :past], values[:, :, :past], past, window)
        self._whole, self._past = (keys, values), past

    def _append(self, keys: Any, values: Any) -> None:
        self.keys, self.values = self._whole
        self.keys[:, :, self._past :], self.values[:, :, self._past :] = keys, values


class _CopyingHybrid(_CopyingLayer, _RecurrentLayer):  # type: ignore[misc]
    """A layer that has both attention and a recurrent state, as in Falcon-H1."""


class _InPlaceHybrid(_InPlaceLayer, _RecurrentLayer):  # type: ignore[misc]
    pass

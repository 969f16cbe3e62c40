"""The model runner's interface: all that a library must provide is a forward pass and a KV cache.

The KV cache is divided into numbered slots, each of which holds the tokens of one sequence.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from tokenport_adapters.local.sampling.arrays import Array
from tokenport_adapters.protocol import EngineInfo, Media, Speech, TensorPart, TensorRequest
from tokenport_adapters.registry import ReplicaSpec


@dataclass(frozen=True, slots=True)
class TokenChunk:
    """One sequence's share of a forward pass: a chunk of its prefill, or one token to decode.

    The `tokens` are appended to the `start` tokens that the slot already holds.
    """

    slot: int
    start: int
    tokens: list[int]
    num_logits: int
    """For how many of the chunk's last tokens logits are wanted."""
    media: tuple[Media, ...] = ()
    """The prompt's media. Only a chunk that starts at 0 and holds all their tokens has them."""
    encoder: tuple[int, ...] = ()
    wants_states: bool = False
    """Whether the runner must leave the tokens' last hidden states in `Runner.states`."""
    wants_experts: bool = False
    """Whether the runner, a `MoeRunner`, must leave the tokens' experts in its `experts`."""
    layers: TensorRequest | None = None
    """The hidden states and attentions that the runner, a `LayerRunner`, must leave in `parts`."""
    speech: Speech | None = None

    @property
    def wants_attentions(self) -> bool:
        return bool(self.layers and self.layers.attention_layers)


@dataclass(frozen=True, slots=True)
class Capacity:
    """The limits within which the scheduler keeps a runner."""

    slots: int
    """The number of KV cache slots, and so of running sequences (vLLM's `max_num_seqs`)."""
    cache_tokens: int
    """The most tokens that the KV cache holds, over all slots."""
    batch_tokens: int
    """The token budget of one forward pass (vLLM's `max_num_batched_tokens`)."""
    can_truncate: bool = True
    """Whether a slot can be continued from any of its tokens. A recurrent state cannot."""
    snapshots: int = 0
    """The most snapshots that may be held at once. Only a `RecurrentRunner` has any."""
    snapshot_bytes: int = 0


class RunnerLoras(Protocol):
    """A runner's LoRA adapters. They are added and removed only while none is active."""

    def add(self, key: str, path: str) -> None: ...

    def remove(self, key: str) -> None: ...

    def use(self, key: str) -> None:
        """Activate an adapter for all later forward passes. The empty key is the base model."""


class Runner(Protocol):
    """A model runner: a generative model's forward pass and its KV cache."""

    info: EngineInfo
    capacity: Capacity
    loras: RunnerLoras
    states: dict[int, Array]
    """The last hidden states of the latest chunks that wanted them, by slot."""

    def forward(self, chunks: list[TokenChunk]) -> list[Array]:
        """Run a forward pass, and return each chunk's float32 logits, valid until the next call.

        Each array has `num_logits` rows, as wide as the vocabulary.
        """

    def copy_prefix(self, source: int, target: int, length: int) -> int:
        """Give the empty slot `target` the KV cache of the first `length` tokens of `source`.

        Return how many tokens it got, which is 0 if the model's cache cannot be shared.
        """

    def truncate(self, slot: int, length: int) -> int:
        """Keep at most the slot's first `length` tokens, and return how many. 0 empties it."""


class RecurrentRunner(Runner, Protocol):
    """A runner whose slots can go back to a snapshot of their recurrent state."""

    def snapshot(self, slot: int) -> object:
        """Return the slot's recurrent state, which never changes and is freed when dropped."""

    def restore(self, source: int, target: int, length: int, snapshot: object) -> int:
        """Make `target` hold the first `length` tokens of `source`, whose state is `snapshot`.

        The target is empty, or is the source itself. Return `length`, or 0 if it is left empty.
        """


class MoeRunner(Runner, Protocol):
    """A runner whose info has `routes_experts`."""

    experts: dict[int, Array]
    """For the latest chunks that wanted them, NumPy's (tokens, layers, experts), by slot."""


class LayerRunner(Runner, Protocol):
    """A runner whose info has `hidden_shape` or `attention_shape`."""

    parts: dict[int, list[TensorPart]]
    """The hidden states and attentions of the latest chunks that wanted them, by slot."""


class Encoder(Protocol):
    """The runner of an embedding model, which keeps no KV cache."""

    info: EngineInfo
    capacity: Capacity

    def encode(self, inputs: list[list[int]]) -> list[Array]:
        """Return each input's last hidden states as NumPy rows, valid until the next call."""


R = TypeVar("R", bound=Runner | Encoder, covariant=True)


@dataclass(frozen=True, slots=True)
class LoadedModel(Generic[R]):
    """A runner, with what the worker must know to tell whether its numbers can still be trusted."""

    runner: R
    reads_files: bool
    """Whether some weights are still read from their files, and would change with them."""
    check_device: Callable[[], None]
    """A function that raises if the device has had a fault that lasts as long as the process."""


class Loader(Protocol):
    """The module through which a worker loads one library's models."""

    def locate(self, spec: ReplicaSpec) -> tuple[ReplicaSpec, list[Path]]:
        """Return a spec that will always name the same files, and those that could be changed."""

    def load(self, spec: ReplicaSpec) -> LoadedModel[Runner | Encoder]: ...

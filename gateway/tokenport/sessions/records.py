"""What is kept of a session. Redis or Valkey holds these, so later releases must read them."""

from typing import Any

from msgspec import Struct

SESSION_FORMAT = 1
NONE = -1
ID_BYTES = 4
# What a trace takes besides its tokens, counted in tokens.
TRACE_OVERHEAD = 100


class SessionSettings(Struct, frozen=True):
    id: str
    sampling: dict[str, Any]
    metadata: dict[str, Any]
    ttl: float
    created: float
    nonce: str
    """Tells the session from an earlier one with its id."""
    format: int = SESSION_FORMAT


class HistoryMark(Struct, frozen=True, array_like=True, gc=False):
    """How to recognise a reply when it comes back in a later prompt."""

    key: bytes
    """A hash of the conversation or text up to the reply's end."""
    position: int
    """The reply's index among the messages, or the length of the text in bytes."""
    follows: int = NONE
    """The trace that was recognised in this one's own prompt."""
    thoughts: tuple[tuple[int, bytes], ...] = ()
    """The index of each assistant message since that one, with a hash of its reasoning."""
    call_ids: tuple[str, ...] = ()


class Trace(Struct, frozen=True, array_like=True, gc=False):
    """One choice of one call. Of its prompt, it holds only what follows its parent's tokens."""

    parent: int
    """The index of the trace whose prompt and completion begin this one's prompt, or `NONE`."""
    added: bytes
    completion: bytes
    """Token ids, each as 4 bytes with the lowest first, like those of `added`."""
    logprobs: bytes
    """A little-endian float64 for each token of the completion."""
    length: int
    digest: bytes
    """The count and a hash of all its tokens, with the model and the images."""
    images: tuple[tuple[int, int, int], ...]
    """The start, the end and the placeholder of each image in the whole prompt."""
    finish_reason: str
    versions: tuple[tuple[str, int], ...]
    """Each weight version that made a part of the completion, with where that part ends."""
    model: str
    """The name that the call went to, with any adapter."""
    base_model: str
    replica: str
    created: float
    mark: HistoryMark | None

    @property
    def size(self) -> int:
        return TRACE_OVERHEAD + (len(self.added) + len(self.completion)) // ID_BYTES

"""The messages between the gateway and a worker. An integer key names one sequence."""

import logging
from typing import NamedTuple

from msgspec import Struct

from tokenport_adapters._common.grammar_matcher import VocabularyPieces
from tokenport_adapters.errors import EngineError, JobRefused
from tokenport_adapters.protocol import EngineInfo, Job, Step
from tokenport_adapters.registry import ReplicaSpec


class Load(Struct, tag=True):
    """A command to load a model, in place of any that the worker has."""

    loader: str
    """The import path of a `Loader`."""
    spec: ReplicaSpec
    version: str = "0"
    fingerprint: str | None = None
    """The fingerprint that the files must have, if this version has been loaded before."""


class AddLora(Struct, tag=True):
    key: str
    path: str


class RemoveLora(Struct, tag=True):
    key: str


class Submit(Struct, tag=True):
    key: int
    job: Job
    shared: dict[str, int]
    """The number in `SharedFields` of some fields' values. A value that it has is left out."""


class ClearShared(Struct, tag=True):
    """A command to empty the worker's `SharedFields`."""


class Cancel(Struct, tag=True):
    key: int


class Done(Struct, tag=True):
    """The reply to a control command that succeeded."""


class Loaded(Struct, tag=True):
    """The reply to a `Load` that succeeded."""

    info: EngineInfo
    cache_tokens: int
    reload: Load
    """The command that loads exactly these weights again, or fails."""
    snapshots: int = 0
    snapshot_bytes: int = 0


class Refused(Struct, tag=True):
    """The reply to a control command that failed."""

    message: str


class SequenceError(NamedTuple):
    """The failure of one sequence.

    It is a tuple, which the decoder can tell from a `Step` without a tag on every token.
    """

    message: str
    refused: bool = False
    """Whether the job is at fault, and not the engine."""

    @classmethod
    def of(cls, error: Exception) -> "SequenceError":
        if isinstance(error, EngineError):
            return cls(str(error), refused=isinstance(error, JobRefused))
        logging.getLogger(__name__).error("sampling failed", exc_info=error)
        return cls(f"sampling raised {type(error).__name__}")


ControlCommand = Load | AddLora | RemoveLora
"""A command that is answered, in order, with an `Answer`. `Load` comes only between jobs."""
Answer = Done | Loaded | Refused

Command = Submit | Cancel | ClearShared | VocabularyPieces | ControlCommand
"""Any message to a worker. The vocabulary comes before the first job that has a grammar."""
Report = list[tuple[int, Step | SequenceError]]
"""A batch of the scheduler's outputs, each with its sequence's key."""

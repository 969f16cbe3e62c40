"""What the gateway and a worker say to each other. A key names one sequence."""

from typing import NamedTuple

from msgspec import Struct

from tokenport_adapters.guide import Pieces
from tokenport_adapters.protocol import EngineInfo, Job, Step
from tokenport_adapters.registry import ReplicaSpec


class Load(Struct):
    loader: str
    """The import path of a function from a `ReplicaSpec` to a `Runner` or an `Encoder`."""
    spec: ReplicaSpec


class Submit(Struct, tag=True):
    key: int
    job: Job


class Cancel(Struct, tag=True):
    key: int


class Loaded(Struct, tag=True):
    info: EngineInfo


class LoadFailed(Struct, tag=True):
    message: str


class Failure(NamedTuple):
    """A tuple, which the decoder can tell from a `Step` without a tag on every token."""

    message: str
    refused: bool = False
    """The job is at fault, not the engine."""


Command = Submit | Cancel | Pieces
"""The vocabulary comes before the first job that has a grammar."""
Report = list[tuple[int, Step | Failure]]

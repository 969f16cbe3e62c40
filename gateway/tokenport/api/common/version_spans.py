"""The parts of an output that each version of the weights made."""

from collections.abc import Sequence
from itertools import pairwise

from msgspec import UNSET, Struct, UnsetType

from tokenport.generation.delta import Delta
from tokenport.routing.lease import Lease


class VersionSpan(Struct):
    """The sampled tokens from `start` up to `end`."""

    version: str
    start: int
    end: int


def version_spans(versions: Sequence[tuple[str, int]]) -> list[VersionSpan]:
    """Return the spans of an output, given each version with its end."""
    pairs = pairwise([("", 0), *versions])
    return [VersionSpan(version, start, end) for (_, start), (version, end) in pairs]


def spans_if_several(versions: Sequence[tuple[str, int]]) -> list[VersionSpan] | UnsetType:
    return version_spans(versions) if len(versions) > 1 else UNSET


def last_version(last: Delta, lease: Lease) -> str:
    return last.versions[-1][0] if last.versions else lease.weight_version

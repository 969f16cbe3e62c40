"""A row of the input, how its columns are named, and how it is written as JSON."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from tokenport.batch.settings import BatchError
from tokenport.errors import shorten

USUAL_COLUMNS = ("prompt", "messages", "text", "input")


@dataclass(frozen=True, slots=True)
class Row:
    value: Any
    problem: str | None = None
    """Why it could not be read. The value is then what the file holds there."""


class BadRow(Exception):
    """No request can be made of a row. Becomes its recorded error."""


class NonFinite:
    """NaN or an infinity. JSON has none, so it is written by name; but it is never a prompt."""

    def __init__(self, name: str) -> None:
        self.name = name


def _by_name(value: object) -> str:
    if isinstance(value, NonFinite):
        return value.name
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


encode = msgspec.json.Encoder(enc_hook=_by_name, decimal_format="number").encode


def fold(name: str) -> str:
    return name.strip().casefold()


def cell(row: dict[str, Any], column: str) -> Any:
    """By the exact name if it is there, else in any letter case."""
    if column in row:
        return row[column]
    names = [name for name in row if fold(name) == fold(column)]
    if not names:
        raise BadRow(f"The row has no column '{column}'. It has: {listed(row)}.")
    if len(names) > 1:
        raise BadRow(f"'{column}' could be any of the columns {listed(names)}.")
    return row[names[0]]


def usual_column(names: Iterable[str]) -> str | None:
    found = [name for name in names if fold(name) in USUAL_COLUMNS]
    if len(found) > 1:
        raise BatchError(f"the input has the columns {listed(found)}. Choose one with --column.")
    return fold(found[0]) if found else None


def listed(names: Iterable[str]) -> str:
    return shorten(", ".join(map(repr, names)), 200) or "none"

"""The journal's lines as the rows of a table, which CSV and Parquet output share."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Self

from tokenport.batch.input.rows import encode

_GROUPS = ("index", "input", "output", "error")
_SPREAD = ("input", "output", "error", "output.usage", "output.choices")
# Rows that each have keys of their own would make the table grow in both directions.
_MOST_COLUMNS = 1000


@dataclass(frozen=True, slots=True)
class JournalTable:
    """A journal read as a table. Its rows are read from the file each time, and never held."""

    journal: Path
    columns: list[str]
    is_spread: bool
    """Whether each key has a column of its own. If not, `input` and `output` are one each."""

    @classmethod
    def of(cls, journal: Path) -> Self:
        names: dict[str, None] = {}
        for cells, _ in cls(journal, [], is_spread=True).rows():
            names |= dict.fromkeys(cells)
            if len(names) > _MOST_COLUMNS:
                return cls(journal, list(_GROUPS), is_spread=False)
        # Code that reads the table can then look for errors whether or not there are any.
        names |= dict.fromkeys(("error.code", "error.message", "error.param"))
        columns = sorted(names, key=lambda name: _GROUPS.index(name.partition(".")[0]))
        return cls(journal, columns, is_spread=True)

    def rows(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Yield each row's cells by column, with the size of its line in bytes."""
        with self.journal.open("rb") as file:
            for text in file:
                line = json.loads(text, parse_float=Decimal)
                yield (dict(_spread("", line)) if self.is_spread else line), len(text)


def as_text(value: Any) -> str:
    """Return a string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else encode(value).decode()


def _spread(prefix: str, members: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in members.items():
        name = prefix + key
        if name == "output.choices":
            value = {str(number): choice for number, choice in enumerate(value)}
        if isinstance(value, dict) and (name in _SPREAD or prefix == "output.choices."):
            yield from _spread(f"{name}.", value)
        else:
            yield name, value

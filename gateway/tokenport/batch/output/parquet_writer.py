"""Parquet output, in which each column has the narrowest type that holds all its values exactly."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from tokenport.batch.output.table_cells import JournalTable, as_text

_GROUP_BYTES = 2**22


@dataclass(frozen=True, slots=True)
class _ColumnType:
    arrow: Any
    holds: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value

    def cell(self, value: Any) -> Any:
        return None if value is None else self.convert(value)


def _is_float(value: Any) -> bool:
    if type(value) is int:
        return abs(value) <= 2**53
    return type(value) is Decimal and Decimal(repr(float(value))) == value


def _list_of(item: _ColumnType) -> _ColumnType:
    def holds(value: Any) -> bool:
        return type(value) is list and all(each is None or item.holds(each) for each in value)

    return _ColumnType(pyarrow.list_(item.arrow), holds, lambda value: list(map(item.cell, value)))


_STRING = _ColumnType(pyarrow.string(), lambda value: type(value) is str)
_SCALARS = (
    _STRING,
    _ColumnType(pyarrow.bool_(), lambda value: type(value) is bool),
    _ColumnType(pyarrow.int64(), lambda value: type(value) is int and -(2**63) <= value < 2**63),
    _ColumnType(pyarrow.float64(), _is_float, float),
)
_TYPES = (*_SCALARS, *map(_list_of, _SCALARS), _ColumnType(_STRING.arrow, lambda _: True, as_text))


def write_parquet(table: JournalTable, path: Path) -> None:
    types = _column_types(table)
    schema = pyarrow.schema({name: kind.arrow for name, kind in types.items()})
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for rows in _row_groups(table):
            columns = [[kind.cell(row.get(name)) for row in rows] for name, kind in types.items()]
            writer.write_table(pyarrow.table(columns, schema=schema))


def _column_types(table: JournalTable) -> dict[str, _ColumnType]:
    possible = {name: list(_TYPES) for name in table.columns}
    for cells, _ in table.rows():
        for name, value in cells.items():
            if value is not None:
                possible[name] = [kind for kind in possible[name] if kind.holds(value)]
    return {name: kinds[0] for name, kinds in possible.items()}


def _row_groups(table: JournalTable) -> Iterator[list[dict[str, Any]]]:
    rows, held = [], 0
    for cells, size in table.rows():
        rows.append(cells)
        if (held := held + size) >= _GROUP_BYTES:
            yield rows
            rows, held = [], 0
    if rows:
        yield rows

"""A reader for CSV and TSV. It finds the header by a column's name, and the delimiter from that."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from tokenport.batch.input.readers.code_fences import between_fences, is_fence
from tokenport.batch.input.readers.plain_text import nonblank_lines, open_text
from tokenport.batch.input.rows import DEFAULT_COLUMNS, InputRow, fold, listed
from tokenport.batch.settings import BatchError
from tokenport.errors import shorten

_DELIMITERS = ",;\t|"
_STATED_DELIMITER = re.compile(f"sep=([{_DELIMITERS}])")
_EVERYDAY_WORDS = {"text", "input"}
"""The default column names that could just as well be a cell's value."""
_MARKDOWN_RULE = re.compile(r"\s*:?-+:?\s*")
_ROWS_TO_SEARCH = 30
_LONGEST_CELL = 2**26


@dataclass(frozen=True, slots=True)
class _TableRecord:
    """One record of a table as parsed with one delimiter, and the line where it starts."""

    line: int
    cells: list[str]
    delimiter: str
    first_text: str = ""
    """Its first line as the file has it."""

    @property
    def width(self) -> int:
        """The number of cells that are not blank."""
        return sum(bool(cell.strip()) for cell in self.cells)

    def names(self, column: str | None) -> set[str]:
        """Return the cells that name `column`, or any default column if that is None."""
        return set(map(fold, self.cells)) & ({fold(column)} if column else set(DEFAULT_COLUMNS))


def read_table(
    path: Path, column: str | None, note: Callable[[str], None], as_typed: bool = True
) -> Iterator[InputRow]:
    """Yield a table's rows. `as_typed` allows for fences, Markdown and a lone column's commas."""
    return between_fences(path, _numbered_rows(path, column, note, as_typed))


def _numbered_rows(
    path: Path, column: str | None, note: Callable[[str], None], as_typed: bool
) -> Iterator[tuple[int, InputRow | None]]:
    csv.field_size_limit(_LONGEST_CELL)
    if not any(line.strip(f"{_DELIMITERS} ") for line in nonblank_lines(path, as_typed)):
        return
    header = _find_header(path, column, as_typed)
    names = _without_empty_end([name.strip() for name in header.cells])
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise BatchError(f"{path}:{header.line}: the header has {listed(twice)} more than once")
    is_spaced = len(names) > 1 and all(cell[:1] == " " for cell in header.cells[1 : len(names)])
    whole_below = header.line if as_typed and len(header.cells) == 1 else None
    is_markdown = False
    for record in _records(path, header.delimiter, is_spaced, whole_below=whole_below):
        if as_typed and is_fence(record.first_text):
            yield record.line, None
        elif as_typed and record.line == header.line + 1 and _is_markdown_rule(record):
            is_markdown = True
        elif record.line < header.line:
            note(f"{path}:{record.line}: skipped, as it is above the header")
        elif record.line > header.line:
            if whole_below and header.delimiter in record.first_text.partition('"')[0]:
                note(f"{path}: the header has one column, so each line is read as one cell")
            cells = [cell.strip() for cell in record.cells] if is_markdown else record.cells
            yield record.line, _row(names, cells)


def _is_markdown_rule(record: _TableRecord) -> bool:
    """Return whether a record is the `|---|---|` under the header of a Markdown table."""
    is_piped = record.delimiter == "|" and len(record.cells) > 1
    return is_piped and all(_MARKDOWN_RULE.fullmatch(cell) for cell in record.cells if cell.strip())


def has_tabbed_header(path: Path, column: str | None) -> bool:
    """Return whether a .txt file is a tab-separated table, as spreadsheets save them."""
    lines = islice(nonblank_lines(path), _ROWS_TO_SEARCH)
    first = next((line for line in lines if "\t" in line.strip()), "")
    return bool(
        _TableRecord(0, [cell.strip('"') for cell in first.split("\t")], "\t").names(column)
    )


def _row(names: list[str], cells: list[str]) -> InputRow:
    if len(cells) < len(names) or len(_without_empty_end(cells)) > len(names):
        counts = f"The row has {len(cells)} cells, and the header {len(names)}."
        return InputRow(cells, f"{counts} A cell with a delimiter or a line break needs quotes.")
    if len(names) > 1 and [cell.strip("\ufeff ") for cell in cells[: len(names)]] == names:
        return InputRow(cells, "The row repeats the header.")
    pairs = enumerate(zip(names, cells, strict=False), 1)
    return InputRow({name or f"(column {at})": cell for at, (name, cell) in pairs if name or cell})


def _without_empty_end(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _records(
    path: Path,
    delimiter: str,
    is_spaced: bool = False,
    strict: bool = True,
    whole_below: int | None = None,
) -> Iterator[_TableRecord]:
    """Yield the records. Below the line `whole_below`, a line without quotes is one cell."""
    line, first_text = 1, ""

    def lines(file: TextIO) -> Iterator[str]:
        nonlocal first_text
        for number, text in enumerate(file, 1):
            # Any other line goes on with a quoted cell.
            if number == line:
                first_text = text
                if whole_below and number > whole_below:
                    text = _as_one_cell(text, delimiter)
            yield text

    with open_text(path) as file:
        # Parse strictly, or a stray quote would swallow the rows after it unnoticed.
        reader = csv.reader(
            lines(file), delimiter=delimiter, skipinitialspace=is_spaced, strict=strict
        )
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield _TableRecord(line, cells, delimiter, first_text)
                line = reader.line_num + 1
        except csv.Error as error:
            raise BatchError(
                f"{path}:{line}: the quotes of this row do not pair up ({shorten(str(error))}). "
                "A cell that begins with a quote must end with one, and double those inside it."
            ) from None


def _as_one_cell(line: str, delimiter: str) -> str:
    text = line.removesuffix("\n")
    if text.startswith('"') or not text.strip(f"{delimiter} "):
        return line
    return '"' + text.replace('"', '""') + '"\n'


def _first_records(path: Path, delimiter: str, as_typed: bool) -> list[_TableRecord]:
    records: list[_TableRecord] = []
    # Under the wrong delimiter, a quote may never close.
    with suppress(BatchError):
        records.extend(islice(_records(path, delimiter, strict=False), _ROWS_TO_SEARCH))
    return [record for record in records if not (as_typed and is_fence(record.first_text))]


def _find_header(path: Path, column: str | None, as_typed: bool) -> _TableRecord:
    # A header of one cell shows no delimiter, and then the file's name decides.
    delimiters = _DELIMITERS if path.suffix.lower() == ".csv" else f"\t{_DELIMITERS}"
    if stated := _STATED_DELIMITER.fullmatch(next(nonblank_lines(path, as_typed))):
        delimiters = stated[1]
    heads = {delimiter: _first_records(path, delimiter, as_typed) for delimiter in delimiters}
    records = [record for head in heads.values() for record in head]
    named = [record for record in records if record.names(column)]
    if not named:
        raise _no_header(path, column, records)
    header = min(named, key=lambda record: (record.line, -record.width))
    above = [record for record in heads[header.delimiter] if record.line < header.line]
    # A title is narrower than the table. Anything else may be data, or the true header.
    is_sure = column or not header.names(None) & _EVERYDAY_WORDS
    widest_title = max(header.width - 1, 1 if is_sure else 0)
    rivals = [record for record in above if record.width > widest_title]
    if header.width == 1:
        wider = (record for record in named if record.width > 1)
        rivals += [record for record in wider if record.names(column) & header.names(column)]
    if rivals:
        first, second = sorted((rivals[0].line, header.line))
        raise BatchError(
            f"{path}: the header could be line {first} or line {second}. Remove the lines above "
            "it, or name a column that only the header has with --column."
        )
    return header


def _no_header(path: Path, column: str | None, records: list[_TableRecord]) -> BatchError:
    sought = repr(column) if column else f"called any of {listed(DEFAULT_COLUMNS)}"
    likeliest = max(
        records, key=lambda each: (each.width > 1, -each.line, each.width), default=None
    )
    seen = f" Line {likeliest.line} has: {listed(likeliest.cells)}." if likeliest else ""
    # A lone column's header is narrower than a row with a comma, just as a title is.
    first = min(records, key=lambda each: each.line, default=None)
    if first and likeliest and first.line < likeliest.line:
        seen = f" Line {first.line} has: {listed(first.cells)}.{seen}"
    return BatchError(f"{path} has no column {sought}.{seen} Name one with --column.")

"""CSV output, written so that a spreadsheet neither runs nor changes its text."""

import csv
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

from tokenport.batch.output.table_cells import JournalTable, as_text

# A spreadsheet keeps 15 digits of a number, and drops the zeros before it.
_PLAIN_NUMBER = re.compile(r" *-?(0|[1-9][0-9]{0,14})(\.[0-9]+)? *")
# An apostrophe gets another, so that removing the first always gives the text back.
_FORMULA = re.compile(r"['\t\r]|\s*[-=+@＝＋－＠]")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}+"
_NUMBER_OR_DATE = re.compile(rf"(?=\D*\d)(?:[-+\d\s.,/:%$€£()e]|{_MONTH}|[ap]m)++", re.IGNORECASE)


def write_csv(table: JournalTable, path: Path) -> None:
    # Without the byte-order mark, Excel reads the file in an older encoding.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(table.columns)
        for cells, _ in table.rows():
            writer.writerow([_cell(cells.get(name)) for name in table.columns])


def _cell(value: Any) -> Any:
    if value is None or type(value) in (int, Decimal):
        return value
    text = as_text(value)
    is_changed = _FORMULA.match(text) or _NUMBER_OR_DATE.fullmatch(text)
    return f"'{text}" if is_changed and not _PLAIN_NUMBER.fullmatch(text) else text

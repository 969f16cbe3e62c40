"""The file that the user asked for: the journal itself, or a table that is made from it."""

import filecmp
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tokenport.batch.output.csv_writer import write_csv
from tokenport.batch.output.table_cells import JournalTable
from tokenport.batch.settings import BatchError, BatchFormat
from tokenport_adapters.errors import LoadError
from tokenport_adapters.registry import require_extra

_FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson"), BatchFormat.JSONL),
    **dict.fromkeys((".parquet", ".pq"), BatchFormat.PARQUET),
    ".csv": BatchFormat.CSV,
    # These names promise a format that is never written.
    **dict.fromkeys((".json", ".tsv", ".xls", ".xlsx", ".ods", ".arrow", ".gz", ".zip", ".zst")),
}
_TITLES = {BatchFormat.JSONL: "JSON Lines", BatchFormat.CSV: "CSV"}


def table_journal_path(table: Path) -> Path:
    return table.with_name(f"{table.name}.journal")


@dataclass(frozen=True, slots=True)
class OutputFile:
    """A job's output. A table is written whole at the end, since its columns depend on all rows."""

    path: Path
    format: BatchFormat

    def __post_init__(self) -> None:
        if self.path.exists() and not self.path.is_file():
            raise BatchError(
                f"{self.path} must be a plain file, as the job reads it again to resume"
            )
        if self.format is BatchFormat.PARQUET:
            require_parquet(self.path)

    @property
    def is_table(self) -> bool:
        return self.format is not BatchFormat.JSONL

    @property
    def journal_path(self) -> Path:
        return table_journal_path(self.path) if self.is_table else self.path

    def name_warning(self) -> str | None:
        """Return a warning if the file's name promises another format."""
        promised = _FORMAT_BY_SUFFIX.get(self.path.suffix.lower(), self.format)
        if promised is self.format:
            return None
        title = _TITLES.get(self.format, "Parquet")
        fix = f"Give --format {promised}, or end" if promised else "End"
        return f"warning: {self.path} will hold {title}. {fix} its name in .{self.format}."

    def check_table(self) -> None:
        """Raise `BatchError` if a file is in the table's place that the journal did not give."""
        if not (self.is_table and self._has_content()):
            return
        try:
            with self._draft() as draft:
                is_ours = filecmp.cmp(draft, self.path, shallow=False)
        except (ValueError, TypeError, AttributeError):
            # The journal is cut short or edited, so no table was made from it.
            is_ours = False
        if not is_ours:
            raise BatchError(
                f"{self.path} exists, and is not this job's {self.format} as it was written. "
                "Choose another OUTPUT, or delete it to have it written again."
            )

    def remove_table(self) -> None:
        """Remove the table of an earlier run, which would pass for the result of this one."""
        if self.is_table:
            self.path.resolve().unlink(missing_ok=True)

    def write_table(self) -> None:
        """Write the table from the finished journal, unless it is there already."""
        if self.is_table and not self._has_content():
            with self._draft() as draft, draft.open("rb") as file:
                os.fsync(file.fileno())
                draft.replace(self.path.resolve())

    def _has_content(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    @contextmanager
    def _draft(self) -> Iterator[Path]:
        target, table = self.path.resolve(), JournalTable.of(self.journal_path)
        draft = target.with_name(f".{target.name}.draft")
        try:
            if self.format is BatchFormat.CSV:
                write_csv(table, draft)
            else:
                from tokenport.batch.output.parquet_writer import write_parquet

                write_parquet(table, draft)
            yield draft
        finally:
            draft.unlink(missing_ok=True)


def require_parquet(file: Path) -> None:
    try:
        require_extra("parquet", "pyarrow")
    except LoadError as error:
        raise BatchError(f"{file}: {error}") from None

"""The discovery and reading of a batch job's input files."""

import os
from collections.abc import Callable, Iterator
from hashlib import file_digest, sha256
from pathlib import Path

from tokenport.batch.input.readers.json_rows import read_json, read_json_lines
from tokenport.batch.input.readers.plain_text import check_text, read_lines
from tokenport.batch.input.readers.table import has_tabbed_header, read_table
from tokenport.batch.input.rows import InputRow
from tokenport.batch.output.output_file import require_parquet, table_journal_path
from tokenport.batch.output.resume_state import state_path
from tokenport.batch.settings import BatchError

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")


class InputFiles:
    """One input file or a folder of them, read as one stream of rows."""

    def __init__(
        self, root: Path, output: Path, column: str | None, note: Callable[[str], None]
    ) -> None:
        self.root, self._output, self._column, self._note = root, output, column, note
        self.as_typed = True
        """Whether to allow for what people type and paste, which the first release did not."""
        self.files = list(self._walk(root)) if root.is_dir() else [self._single()]
        if not self.files:
            raise BatchError(f"{root} holds no file that ends in {', '.join(_SUFFIXES)}")
        self._stamps = {file: _stamp(file) for file in self.files}
        for file in self.files:
            if file.suffix.lower() != ".parquet":
                check_text(file)

    def digest(self) -> str:
        """Return the SHA-256 of the files' contents in order, ignoring their names and times."""
        total = sha256()
        for path in self.files:
            with path.open("rb") as file:
                total.update(file_digest(file, "sha256").digest())
        return total.hexdigest()

    def rows(self) -> Iterator[InputRow]:
        for file in self.files:
            yield from self.rows_of(file)

    def rows_of(self, file: Path) -> Iterator[InputRow]:
        try:
            for row in self._read(file):
                self._check_unchanged(file)
                yield row
        except (BatchError, UnicodeError):
            self._check_unchanged(file)
            raise
        self._check_unchanged(file)

    def _check_unchanged(self, file: Path) -> None:
        if _stamp(file) != self._stamps[file]:
            raise BatchError(f"{file} changed while it was being read")

    def _read(self, file: Path) -> Iterator[InputRow]:
        match file.suffix.lower():
            case ".jsonl" | ".ndjson":
                return read_json_lines(file, self.as_typed)
            case ".json":
                return read_json(file)
            case ".parquet":
                return _read_parquet(file)
            case ".txt" if not has_tabbed_header(file, self._column):
                return read_lines(file, self.as_typed)
            case _:
                return read_table(file, self._column, self._note, self.as_typed)

    def _single(self) -> Path:
        self.root.stat()
        if not self.root.is_file():
            raise BatchError(
                f"{self.root} must be a file or a folder, as it is read more than once"
            )
        if self._is_output(self.root):
            raise BatchError(f"{self.root} is both the input and the output")
        if self.root.suffix.lower() not in _SUFFIXES:
            raise BatchError(f"{self.root}: its name must end in one of {', '.join(_SUFFIXES)}")
        return self.root

    def _walk(self, folder: Path) -> Iterator[Path]:
        for path in sorted(folder.iterdir(), key=os.fsencode):
            stem = path.with_suffix("")
            is_state = path in (state_path(stem), table_journal_path(stem))
            if path.name.startswith((".", "~$", "__MACOSX")) or is_state or self._is_output(path):
                continue
            if path.is_dir() and not path.is_symlink():
                yield from self._walk(path)
            elif state_path(path).exists() or state_path(table_journal_path(path)).exists():
                self._note(f"{path}: skipped, as it is the output of another job")
            elif path.is_file() and path.suffix.lower() in _SUFFIXES:
                yield path
            else:
                self._note(f"{path}: skipped, as it is not a kind of file that is read")

    def _is_output(self, path: Path) -> bool:
        return path.exists() and self._output.exists() and path.samefile(self._output)


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _read_parquet(file: Path) -> Iterator[InputRow]:
    require_parquet(file)
    from tokenport.batch.input.readers.parquet import read_parquet

    return read_parquet(file)

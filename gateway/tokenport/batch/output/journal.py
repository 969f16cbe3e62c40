"""A batch job's output file."""

import fcntl
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from time import monotonic

import msgspec

from tokenport.batch.input.rows import InputRow, encode
from tokenport.batch.output.results import Output, RowError
from tokenport.batch.output.resume_state import ResumeState, read_state, state_path, write_state
from tokenport.batch.settings import BatchError

_SYNC_SECONDS = 5
_ELSEWHERE = "Choose another OUTPUT, or delete it to start again."


class _OutputLine(msgspec.Struct):
    index: int
    input: msgspec.Raw
    output: msgspec.Raw = msgspec.Raw()
    error: RowError | None = None


_decode_line = msgspec.json.Decoder(_OutputLine).decode


class Journal:
    """The output file, which grows by whole lines in order and so records the job's progress."""

    def __init__(self, path: Path, file: FileIO) -> None:
        self.path, self._file = path, file
        self.rows = 0
        self.errors: Counter[str] = Counter()
        self.first_errors: dict[str, tuple[int, str]] = {}
        """The index and message of the first row with each error code."""
        self.is_claimed = False
        """Whether the file is known to be this job's, so that the job may empty it."""
        self._synced = monotonic()

    @property
    def has_results(self) -> bool:
        return self.rows > self.errors.total()

    def resume(self, state: ResumeState, rows: Iterator[InputRow]) -> None:
        """Continue the file or start it afresh, and consume from `rows` those that it has.

        Raise `BatchError` if the file holds another job's results.
        """
        earlier, size = read_state(state_path(self.path)), os.fstat(self._file.fileno()).st_size
        if size and earlier is None:
            raise BatchError(
                f"{self.path} exists, and has no {state_path(self.path).name} beside it to show "
                f"that it is this job's. {_ELSEWHERE}"
            )
        difference = earlier and earlier.difference(state)
        if size and not difference:
            if (end := self._replay(rows)) < size:
                self._file.truncate(end)
        elif size and not self._holds_only_errors():
            raise BatchError(f"{self.path} was written {difference}. {_ELSEWHERE}")
        else:
            self._file.truncate(0)
            write_state(state_path(self.path), state)
        self.is_claimed = True

    def append(self, row: InputRow, answer: Output | RowError) -> None:
        failure = answer if isinstance(answer, RowError) else None
        name = b'"error":' if failure else b'"output":'
        rest = memoryview(_line_prefix(self.rows, row) + name + encode(answer) + b"}\n")
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
            if monotonic() - self._synced > _SYNC_SECONDS:
                self.sync()
        except OSError as error:
            raise BatchError(f"{self.path}: {error.strerror}") from None
        self._count(failure)

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced = monotonic()

    def _count(self, failure: RowError | None) -> None:
        if failure:
            self.errors[failure.code] += 1
            self.first_errors.setdefault(failure.code, (self.rows, failure.message))
        self.rows += 1

    def _replay(self, rows: Iterator[InputRow]) -> int:
        """Check and count each line against its row, and return where the last whole one ends."""
        end = 0
        for text in self._lines():
            row = next(rows, None) if text.endswith(b"\n") else None
            if row is None and _is_torn(text, self.rows):
                break
            line = _parse(text)
            if not (row and line and line.index == self.rows and _is_same(line.input, row)):
                raise BatchError(
                    f"{self.path}:{self.rows + 1}: this job did not write that line. {_ELSEWHERE}"
                )
            self._count(line.error)
            end += len(text)
        return end

    def _holds_only_errors(self) -> bool:
        """Return whether the file has no results, so that starting again loses nothing."""
        for index, text in enumerate(self._lines()):
            line = _parse(text)
            if not (line.error and line.index == index if line else _is_torn(text, index)):
                return False
        return True

    def _lines(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            yield from file


def _line_prefix(index: int, row: InputRow) -> bytes:
    return b'{"index":%d,"input":%b,' % (index, encode(row.value))


def _is_torn(text: bytes, index: int) -> bool:
    """Return whether `text` is a partly written line for row `index`.

    A power cut can leave zeros after it.
    """
    start, written = b'{"index":%d,"input":' % index, text.rstrip(b"\0")
    return not text.endswith(b"\n") and (start.startswith(written) or written.startswith(start))


def _parse(text: bytes) -> _OutputLine | None:
    try:
        line = _decode_line(text)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return line if bool(line.output) != bool(line.error) else None


def _is_same(written: msgspec.Raw, row: InputRow) -> bool:
    # Another release may spell the same JSON in another way.
    ours, decode = encode(row.value), msgspec.json.Decoder(float_hook=float).decode
    return bytes(written) == ours or bool(decode(written) == decode(ours))


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """Open and lock the output file. A job that stops before its first result leaves no files."""
    existed = path.exists()
    if existed and not path.is_file():
        raise BatchError(f"{path} must be a plain file, as the job reads it again to resume")
    with FileIO(path, "a") as file:
        _lock(file, path)
        journal = Journal(path, file)
        try:
            yield journal
        except BaseException:
            if journal.is_claimed and not journal.has_results:
                file.truncate(0)
                state_path(path).unlink(missing_ok=True)
            if not existed and not os.fstat(file.fileno()).st_size:
                path.resolve().unlink(missing_ok=True)
            raise


def _lock(file: FileIO, path: Path) -> None:
    """Lock the file with flock, which the system releases however the process ends."""
    busy = BatchError(f"another run is writing {path}")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise busy from None
    # The run that held it may have removed the file since it was opened here.
    if not os.fstat(file.fileno()).st_nlink:
        raise busy

"""The decoding of text files, and a reader for files with one prompt on each line."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from tokenport.batch.input.readers.code_fences import between_fences, is_fence
from tokenport.batch.input.rows import InputRow
from tokenport.batch.settings import BatchError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_PIECE = 2**16


def open_text(path: Path, errors: str = "strict") -> TextIO:
    """Open a file as UTF-8, or as its byte-order mark says, with universal newlines."""
    with path.open("rb") as file:
        head = file.read(4)
    encoding = next(
        (name for marks, name in _BYTE_ORDER_MARKS.items() if head.startswith(marks)), "utf-8-sig"
    )
    return path.open(encoding=encoding, errors=errors)


def check_text(path: Path) -> None:
    """Raise `BatchError` if the file is not valid Unicode text.

    Legacy encodings cannot be told apart for certain, so they are reported and not guessed.
    """
    line = 1
    with open_text(path, errors="surrogateescape") as file:
        try:
            while piece := file.read(_PIECE):
                if line == 1 and "\0" in piece.partition("\n")[0] + piece[:2]:
                    problem = "it is binary, or UTF-16 without a byte-order mark"
                    raise BatchError(f"{path}: {problem}. Save it as UTF-8.")
                if found := _ESCAPED_BYTE.search(piece):
                    line += piece.count("\n", 0, found.start())
                    raise BatchError(
                        f"{path}:{line}: byte 0x{ord(found[0]) & 0xFF:02X} is not valid "
                        f"{file.encoding.removesuffix('-sig').upper()}. The file is damaged, or "
                        "in an older encoding such as Windows-1252. Save it as UTF-8."
                    )
                line += piece.count("\n")
        except UnicodeDecodeError as error:
            problem = f"not valid {file.encoding.upper()} ({error.reason})"
            raise BatchError(f"{path}: {problem}. Save it as UTF-8.") from None


def nonblank_lines(path: Path, as_typed: bool = False) -> Iterator[str]:
    """Yield the lines that are not blank. With `as_typed`, code fences are left out too."""
    return (text for _, text in _numbered_lines(path) if not (as_typed and is_fence(text)))


def _numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            # Concatenated files keep their byte-order marks.
            if (text := line.removeprefix("\ufeff").removesuffix("\n")).strip():
                yield number, text


def read_lines(path: Path, as_typed: bool = True) -> Iterator[InputRow]:
    rows = (
        (number, None if as_typed and is_fence(text) else InputRow(text))
        for number, text in _numbered_lines(path)
    )
    return between_fences(path, rows)

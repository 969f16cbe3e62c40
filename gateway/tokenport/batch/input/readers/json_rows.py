"""Readers for JSON Lines and for JSON arrays of any length, which keep numbers as written."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, TextIO

from tokenport.batch.input.readers.code_fences import FENCE
from tokenport.batch.input.readers.plain_text import nonblank_lines, open_text
from tokenport.batch.input.rows import InputRow, NonFinite, encode
from tokenport.batch.settings import BatchError

_UNREADABLE = (ValueError, ArithmeticError, RecursionError)
_SPACE = re.compile(r"[ \t\n]*")
_PIECE = 2**16
# A number or a literal that the buffer's end cuts in two seems to end, or to fail, this near it.
_EDGE = 16


class _JsonRowParser:
    """Parses one JSON value into a row, and notes repeated keys and lone surrogates."""

    def __init__(self) -> None:
        self._repeated: str | None = None
        self._decoder = json.JSONDecoder(
            parse_float=Decimal, parse_constant=NonFinite, object_pairs_hook=self._object
        )

    def parse(self, text: str, start: int = 0) -> tuple[InputRow, int]:
        """Return the row that begins at `start`, and the position where it ends."""
        self._repeated = None
        value, end = self._decoder.raw_decode(text, start)
        if self._repeated is not None:
            return InputRow(text[start:end], f"The row has the key {self._repeated!r} twice."), end
        try:
            encode(value)
        except UnicodeEncodeError:
            return InputRow(
                text[start:end], "The row holds half a character (a lone surrogate)."
            ), end
        return InputRow(value), end

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            self._repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        return members


def read_json_lines(path: Path, as_typed: bool = True) -> Iterator[InputRow]:
    if next(nonblank_lines(path, as_typed), "").strip() in ("[", "{", "[{"):
        # This is indented JSON with the wrong suffix, in which no single line is a row.
        yield from read_json(path)
        return
    parser = _JsonRowParser()
    for line in nonblank_lines(path, as_typed):
        text = line.strip()
        try:
            row, end = parser.parse(text)
        except _UNREADABLE as error:
            yield InputRow(text, f"The line is not valid JSON: {_cause(error)}.")
        else:
            yield (
                row
                if end == len(text)
                else InputRow(text, "The line goes on after its JSON value.")
            )


def read_json(path: Path) -> Iterator[InputRow]:
    """Yield the items of a JSON array, or else the file's values one after another."""
    with open_text(path) as file:
        values = _JsonValueStream(file, path)
        if not values.skip("["):
            while values.peek():
                yield values.take()
            return
        if not values.skip("]"):
            yield values.take()
            while values.skip(","):
                yield values.take()
            if not values.skip("]"):
                raise values.error_here("expecting ',' or ']'")
        if values.peek():
            raise values.error_here("it goes on after its array. Name JSON Lines .jsonl")


class _JsonValueStream:
    """Reads JSON values from a file, with little more than one value in memory."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path, self._parser = file, path, _JsonRowParser()
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._at = space.end()
            if self._text.startswith(("`", "~"), self._at) and self._skip_fence():
                continue
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, sign: str) -> bool:
        if found := self.peek() == sign:
            self._at += 1
        return found

    def take(self) -> InputRow:
        self.peek()
        while True:
            try:
                row, end = self._parser.parse(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or self._near_the_edge(error.pos)
                if not (is_cut and self._read_more()):
                    self._at = error.pos
                    raise self.error_here(_cause(error)) from None
            except _UNREADABLE as error:
                raise self.error_here(_cause(error)) from None
            else:
                if not (self._near_the_edge(end) and self._read_more()):
                    self._at = end
                    return row

    def error_here(self, cause: str) -> BatchError:
        line = self._line + self._text.count("\n", 0, self._at)
        return BatchError(f"{self._path}:{line}: not valid JSON: {cause}.")

    def _skip_fence(self) -> bool:
        while self._text.find("\n", self._at) < 0 and self._read_more():
            pass
        if fence := FENCE.match(self._text, self._at):
            self._at = fence.end()
        return fence is not None

    def _near_the_edge(self, position: int) -> bool:
        return len(self._text) - position < _EDGE

    def _read_more(self) -> bool:
        # Double the buffer, so that a long value is parsed only a few times.
        if more := self._file.read(max(_PIECE, len(self._text) - self._at)):
            self._line += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
        if rest.startswith(("//", "/*", "#")):
            return "JSON has no comments"
        if before.endswith(",") and rest.startswith(("]", "}")):
            return f"remove the comma before '{rest[0]}'"
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        return cause[0].lower() + cause[1:]
    return (
        "it is nested too deeply" if isinstance(error, RecursionError) else "a number is too long"
    )

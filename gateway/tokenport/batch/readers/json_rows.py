"""Reads JSON Lines, and JSON arrays of any length, with every number as it was written."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, TextIO

from tokenport.batch.readers.text import filled_lines, open_text
from tokenport.batch.rows import NonFinite, Row, encode
from tokenport.batch.settings import BatchError

_UNREADABLE = (ValueError, ArithmeticError, RecursionError)
_SPACE = re.compile(r"[ \t\n]*")
_PIECE = 2**16
# A number or a literal that the buffer's end cuts in two seems to end, or to fail, this near it.
_EDGE = 16


class _Parser:
    def __init__(self) -> None:
        self._repeated: str | None = None
        self._decoder = json.JSONDecoder(
            parse_float=Decimal, parse_constant=NonFinite, object_pairs_hook=self._object
        )

    def parse(self, text: str, start: int = 0) -> tuple[Row, int]:
        """The row that begins there, and where it ends."""
        self._repeated = None
        value, end = self._decoder.raw_decode(text, start)
        if self._repeated is not None:
            return Row(text[start:end], f"The row has the key {self._repeated!r} twice."), end
        try:
            encode(value)
        except UnicodeEncodeError:
            return Row(text[start:end], "The row holds half a character (a lone surrogate)."), end
        return Row(value), end

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            self._repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        return members


def read_json_lines(path: Path) -> Iterator[Row]:
    if next(filled_lines(path), "").strip() in ("[", "{", "[{"):
        # Indented JSON under the wrong name, of which no single line is a row.
        yield from read_json(path)
        return
    parser = _Parser()
    for line in filled_lines(path):
        text = line.strip()
        try:
            row, end = parser.parse(text)
        except _UNREADABLE as error:
            yield Row(text, f"The line is not valid JSON: {_cause(error)}.")
        else:
            yield row if end == len(text) else Row(text, "The line goes on after its JSON value.")


def read_json(path: Path) -> Iterator[Row]:
    """The items of an array, or else values one after another."""
    with open_text(path) as file:
        values = _Values(file, path)
        if not values.skip("["):
            while values.peek():
                yield values.take()
            return
        if not values.skip("]"):
            yield values.take()
            while values.skip(","):
                yield values.take()
            if not values.skip("]"):
                raise values.mistake("expecting ',' or ']'")
        if values.peek():
            raise values.mistake("it goes on after its array. Name JSON Lines .jsonl")


class _Values:
    """Takes values from the front of a file, and holds little more of it than one of them."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path, self._parser = file, path, _Parser()
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._at = space.end()
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def skip(self, sign: str) -> bool:
        if found := self.peek() == sign:
            self._at += 1
        return found

    def take(self) -> Row:
        self.peek()
        while True:
            try:
                row, end = self._parser.parse(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or self._near_the_edge(error.pos)
                if not (is_cut and self._read_on()):
                    self._at = error.pos
                    raise self.mistake(_cause(error)) from None
            except _UNREADABLE as error:
                raise self.mistake(_cause(error)) from None
            else:
                if not (self._near_the_edge(end) and self._read_on()):
                    self._at = end
                    return row

    def mistake(self, cause: str) -> BatchError:
        line = self._line + self._text.count("\n", 0, self._at)
        return BatchError(f"{self._path}:{line}: not valid JSON: {cause}.")

    def _near_the_edge(self, position: int) -> bool:
        return len(self._text) - position < _EDGE

    def _read_on(self) -> bool:
        # Doubles what it holds, so that a long value is parsed only a few times.
        if more := self._file.read(max(_PIECE, len(self._text) - self._at)):
            self._line += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        return cause[0].lower() + cause[1:]
    return (
        "it is nested too deeply" if isinstance(error, RecursionError) else "a number is too long"
    )

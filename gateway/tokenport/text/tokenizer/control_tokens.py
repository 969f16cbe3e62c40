"""Escaping that keeps a control token in a user's text from acting as one.

A random mark is put inside each such token before the chat template runs, and removed afterwards.
Any control token that is intact in the rendered text was written by the template.
"""

import os
import re
from itertools import pairwise
from typing import Any

from tokenport.text.tokenizer.base import Text
from tokenport.text.tokenizer.vocabulary import Vocabulary


def new_mark() -> str:
    """Return an unguessable string to mark a position in a chat template's input.

    It is all digits, which `tojson`, `trim` and changes of case leave alone.
    """
    return str(10**24 + int.from_bytes(os.urandom(10)))


class ControlTokenEscaper:
    """Escapes control tokens before a chat template runs, and unescapes them afterwards."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._ids = vocabulary.control_named
        names, self._any = self._ids.keys(), vocabulary.any_control
        initials = {re.escape(name[0]) for name in names}
        self._any_initial = re.compile("|".join(initials) or "(?!)")
        self._beginnings = {name[:end] for name in names for end in range(1, len(name))}
        self._longest = max(map(len, names), default=0)

    def escape(self, value: Any, mark: str) -> Any:
        """Insert `mark` into each control token, in every string of JSON-like data."""
        if isinstance(value, str):
            escaped = self._escape_string(value, mark) if self._any_initial.search(value) else value
            # A string that needs no escape keeps its class.
            return value if len(escaped) == len(value) else escaped
        if isinstance(value, list):
            return [self.escape(item, mark) for item in value]
        if isinstance(value, dict):
            return {self.escape(key, mark): self.escape(item, mark) for key, item in value.items()}
        return value

    def unescape(self, marked: str, mark: str) -> Text:
        """Remove the marks, and record where the template's own control tokens are."""
        if mark not in marked:
            return Text(marked)
        controls, removed, position = [], 0, 0
        for match in self._any.finditer(marked):
            removed += marked.count(mark, position, match.start()) * len(mark)
            position = match.start()
            # An escaped token of one character still matches, but its mark follows it.
            if not marked.startswith(mark, position + 1):
                controls.append((position - removed, match.end() - removed, self._ids[match[0]]))
        return Text(marked.replace(mark, ""), tuple(controls))

    def _escape_string(self, string: str, mark: str) -> str:
        starts, position = set(), 0
        while match := self._any.search(string, position):
            starts.add(match.start())
            position = match.start() + 1
        # What the template writes next could complete a token that the string only begins.
        end = len(string.rstrip())
        tail = range(max(0, end - self._longest), end)
        starts.update(start for start in tail if string[start:end] in self._beginnings)
        cuts = [0, *(start + 1 for start in sorted(starts)), len(string)]
        return mark.join(string[start:end] for start, end in pairwise(cuts))

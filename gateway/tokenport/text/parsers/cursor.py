"""A position in a text that is still being written.

Its readers are generators, which yield when they need more text. So a parser reads from top to
bottom as if it had the whole reply, and its result does not depend on where the chunks are cut.
No text is read twice, but for the short tail that may be the start of a marker.
"""

import re
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

from tokenport.text.parsers.patterns import Pattern, any_of

T = TypeVar("T")
Reader = Generator[None, None, T]
Emit = Callable[[str], object]

SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """The text at the cursor is not what the format requires."""


class Found(NamedTuple):
    pattern: Pattern
    match: re.Match[str]


class Recording:
    """The text that a cursor has passed since some point."""

    def __init__(self, start: int) -> None:
        self.start = start
        self.parts: list[str] = []


class Cursor:
    def __init__(self) -> None:
        self.text, self.at = "", 0
        self.is_last = False
        """Whether no more text will come."""
        self.is_cut = False
        """Whether the text ends by a limit or a stop string, and not by the model's choice."""
        self._recordings: list[Recording] = []

    @classmethod
    def over(cls, whole_text: str) -> "Cursor":
        cursor = cls()
        cursor.feed(whole_text, is_last=True)
        return cursor

    def feed(self, text: str, is_last: bool = False, is_cut: bool = False) -> None:
        for recording in self._recordings:
            recording.parts.append(self.text[recording.start : self.at])
            recording.start = 0
        self.text, self.at = self.text[self.at :] + text, 0
        self.is_last, self.is_cut = is_last, is_cut

    def record(self) -> Recording:
        self._recordings.append(recording := Recording(self.at))
        return recording

    def stop(self, recording: Recording) -> str:
        self._recordings.remove(recording)
        return "".join(recording.parts) + self.text[recording.start : self.at]

    def skip(self, found: Found) -> str:
        self.at += len(text := found.match[0])
        return text

    def look(self, count: int = 1) -> Reader[str]:
        """Return the next characters without passing them. There are fewer only at the end."""
        while len(self.text) - self.at < count and not self.is_last:
            yield
        return self.text[self.at : self.at + count]

    def take(self, text: str) -> Reader[bool]:
        """Pass this very text if it comes next, and return whether it did."""
        while text.startswith(rest := self.text[self.at : self.at + len(text)]):
            if rest == text:
                self.at += len(text)
                return True
            if self.is_last:
                break
            yield
        return False

    def run(self, characters: re.Pattern[str]) -> Reader[str]:
        """Pass and return the longest run that a regex of the form `[...]*` matches."""
        parts = []
        while True:
            found = characters.match(self.text, self.at)
            assert found
            parts.append(found[0])
            self.at = found.end()
            if self.at < len(self.text) or self.is_last:
                return "".join(parts)
            yield

    def peek(self, patterns: tuple[Pattern, ...]) -> Reader[Found | None]:
        """Return the first of the patterns that matches here, without passing it."""
        if patterns:
            yield from self.look()
        for each in patterns:
            while not (match := each.whole.match(self.text, self.at)):
                if self.is_last or not each.possible.match(self.text, self.at):
                    break
                yield
            else:
                return Found(each, match)
        return None

    def until(self, patterns: tuple[Pattern, ...], emit: Emit) -> Reader[Found | None]:
        """Emit the text up to the first match of a pattern, and return that. None is the end."""
        search = any_of(patterns).search
        while True:
            candidate = search(self.text, self.at)
            stop = candidate.start() if candidate else len(self.text)
            if stop > self.at:
                text, self.at = self.text[self.at : stop], stop
                emit(text)
            if not candidate:
                if self.is_last:
                    return None
                yield
            elif found := (yield from self.peek(patterns)):
                return found
            else:
                self.at += 1
                emit(self.text[self.at - 1])

    def ends_inside(self, pattern: Pattern) -> bool:
        """Return whether the whole text has come, and all that is left of it begins the pattern."""
        match = self.is_last and pattern.possible.match(self.text, self.at)
        return self.is_last and (self.at == len(self.text) or _reaches_the_end(match or None))

    def take_rest(self) -> str:
        rest, self.at = self.text[self.at :], len(self.text)
        return rest


def _reaches_the_end(match: re.Match[str] | None) -> bool:
    return match is not None and match.end() == len(match.string)


def finish(reader: Reader[T]) -> T:
    """Run a reader whose cursor has all of its text, and return its result."""
    try:
        next(reader)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("the reader waits for text after the end")

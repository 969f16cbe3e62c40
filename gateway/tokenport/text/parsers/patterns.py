"""Patterns made from a format's spellings, which can also tell that a text may yet match."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from tokenport.formats.descriptions import pieces

# Every repetition has a bound, so that only a short tail of a stream is ever held back.
_SPACE = r"\s{0,64}+"
_NAME_CHARACTER = r"[\w.-]"
_SLOTS = {
    "name": _NAME_CHARACTER + "{1,128}+",
    "id": r"[\w.:-]{0,128}+",
    "index": r"\d{1,9}+",
    "type": r"\w{1,16}+",
    "is_string": r"\w{1,16}+",
}
_WORDS = {("slot", name) for name in ("name", "id", "index")}


@dataclass(frozen=True, slots=True, eq=False)
class Pattern:
    whole: re.Pattern[str]
    possible: re.Pattern[str]
    """Matches what `whole` does, and also a text that ends before that can be told."""


@cache
def pattern(spelling: str, before: str = "", lead: str = "", gap: bool = False) -> Pattern:
    """Compile a spelling, less the whitespace at its ends.

    `before` is a character that must follow it. `lead` is exact text that comes first, and `gap`
    lets any whitespace come first.
    """
    steps = [*map(re.escape, lead), *([_SPACE] if gap else []), *_steps(spelling.strip())]
    if before:
        steps.append(f"(?={_SPACE}(?:{re.escape(before)}))")
    whole = "".join(steps)
    if before:
        steps[-1:] = [_SPACE, re.escape(before)]
    # The first step is never left out, or a search could not skip ahead to it.
    first, *rest = [re.sub(r"^\(\?P<\w+>", "(?:", step) for step in steps] or [""]
    return Pattern(re.compile(whole), re.compile(first + "".join(rf"(?:{x}|\Z)" for x in rest)))


@cache
def any_of(patterns: tuple[Pattern, ...]) -> re.Pattern[str]:
    """Return a regex that finds the first place where one of the patterns may match."""
    return re.compile("|".join(each.possible.pattern for each in patterns) or "(?!)")


def _steps(spelling: str) -> Iterator[str]:
    """Yield regexes for the spelling's parts, each of which a text may end before."""
    parts, named = list(pieces(spelling)), set()
    for at, (kind, text) in enumerate(parts):
        if kind == "space":
            yield _SPACE
        elif kind == "text":
            if at and parts[at - 1] in _WORDS and text[0] == "<":
                yield _SPACE
            for size, character in enumerate(text):
                if text.endswith((">", "]") if character in "<[" else "|>", 0, size):
                    yield _SPACE
                yield re.escape(character)
        elif text == "any":
            yield f"(?:(?!{re.escape(parts[-1][1])}).){{0,80}}?"
        else:
            following = next((word for each, word in parts[at:] if each == "text"), "\n")
            body = _SLOTS.get(text) or f"(?!/)[^\\n{re.escape(following[0])}]{{1,256}}+"
            if at and text != "key":
                yield _SPACE
            yield f"(?:{body})" if text in named else f"(?P<{text}>{body})"
            named.add(text)
            if at == len(parts) - 1:
                yield f"(?=(?!{_NAME_CHARACTER})(?s:.))"

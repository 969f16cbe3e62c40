"""Regexes for text that does not contain a marker, in a syntax without complement or look-ahead."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

_END = None
_NEGATED = {".": r"[^\n]", r"\S": r"[^\s]", r"\W": r"[^\w]", r"\D": r"[^\d]"}
_Edges = dict[str, dict[str | None, str]]


def escape(text: str) -> str:
    """Return a regex for the text, which llguidance and xgrammar read alike, also in a class."""
    return "".join(
        each if each.isalnum() or each in "<>_=:,\"' " or ord(each) > 127 else f"\\u{ord(each):04x}"
        for each in text
    )


@lru_cache(maxsize=1024)
def text_without(markers: tuple[str, ...], then: str | None = None) -> str:
    """Return a regex for text with none of the markers, or for text up to and with one, `then`.

    It is the automaton that searches for them, with its states eliminated one by one.
    """
    edges = _automaton(markers, then)
    for state in sorted(edges, key=len, reverse=True)[:-1]:
        leaving = edges.pop(state)
        loop = f"({again})*" if (again := leaving.pop(state, None)) else ""
        for others in edges.values():
            if (arriving := others.pop(state, None)) is not None:
                for target, step in leaving.items():
                    _add(others, target, arriving + loop + step)
    return f"({edges['']['']})*{edges[''][_END]}"


def _automaton(markers: tuple[str, ...], then: str | None) -> _Edges:
    """Return the regex that leads from each beginning of a marker to each other, and to the end."""
    states = dict.fromkeys(each[:size] for each in markers for size in range(len(each)))
    edges: _Edges = {state: {} if then else {_END: ""} for state in states}
    for state, leaving in edges.items():
        telling = []
        for character in sorted(set("".join(markers))):
            text = state + character
            suffix = next(text[at:] for at in range(len(text) + 1) if text[at:] in states)
            if then and text.endswith(then):
                _add(leaving, _END, escape(character))
            elif suffix and not text.endswith(markers):
                _add(leaving, suffix, escape(character))
            elif not text.endswith(markers):
                continue
            telling.append(character)
        leaving[""] = none_of(telling)
    return edges


def _add(edges: dict[str | None, str], target: str | None, regex: str) -> None:
    if (known := edges.get(target)) is None:
        edges[target] = regex
    else:
        edges[target] = f"({known}|{regex})" if known else f"({regex})?"


def class_without(atom: str, characters: str) -> str:
    """Return a class of characters without some, unless it has no others."""
    atom = _NEGATED.get(atom, atom)
    if atom.startswith("[^"):
        members = re.sub(r"\A-", r"\\-", atom[2:])
        return f"[^{escape(characters)}{members}"
    with suppress(re.error):
        if any(map(matches := re.compile(atom).fullmatch, characters)):
            others = [each for each in map(chr, range(128)) if each not in characters]
            if matches("é") and matches("中"):
                return none_of([*characters, *(each for each in others if not matches(each))])
            if kept := "".join(filter(matches, others)):
                return f"[{escape(kept)}]"
    return atom


def none_of(characters: Iterable[str]) -> str:
    return f"[^{escape(''.join(characters))}]"

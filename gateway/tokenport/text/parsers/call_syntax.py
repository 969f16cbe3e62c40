"""A `ToolFormat` compiled into the patterns that the readers of its calls look for."""

import re
from dataclasses import dataclass
from functools import cache

from tokenport.formats.descriptions import SLOT, ToolFormat, first_word
from tokenport.text.parsers.patterns import Pattern, pattern

_MEMBER = r'\s*"(\w+)":\s*(?:"\{(\w+)\}"|\{(arguments)\})\s*'
_OBJECT = re.compile(rf"\{{{_MEMBER}(?:,{_MEMBER})+\}}")
# Models mix these up, whatever their template writes.
_USUAL_KEYS = {"name": "name", "arguments": "arguments", "parameters": "arguments"}
_USUAL_KEYS |= {"id": "id", "type": "id"}


@dataclass(frozen=True, slots=True)
class CallSpelling:
    """One spelling of a call, cut where its arguments, or the JSON object that has them, stand."""

    head: str
    keys: dict[str, str] | None
    """For a JSON object, whose members may come in any order: the slot that each key holds."""
    tail: str

    @classmethod
    def of(cls, spelling: str) -> "CallSpelling":
        if (found := _OBJECT.search(spelling)) and "{arguments}" in found[0]:
            keys = {key: slot or other for key, slot, other in re.findall(_MEMBER, found[0])}
            return cls(spelling[: found.start()], _USUAL_KEYS | keys, spelling[found.end() :])
        head, _, tail = spelling.partition("{arguments}")
        return cls(head, None, tail)


@dataclass(frozen=True, slots=True)
class ArgumentSpelling:
    """One spelling of an element, cut around its value and the whitespace that pads that."""

    head: str
    pad_before: str
    pad_after: str
    tail: str

    @classmethod
    def of(cls, spelling: str) -> "ArgumentSpelling":
        head, _, tail = spelling.partition("{value}")
        bare_head, bare_tail = head.rstrip(), tail.lstrip()
        return cls(bare_head, head[len(bare_head) :], tail.removesuffix(bare_tail), bare_tail)


class CallSyntax:
    """The patterns of one format. Each head leads to the spelling that it begins."""

    def __init__(self, form: ToolFormat, loose: bool) -> None:
        self.form, self.loose = form, loose
        self.calls: dict[Pattern, CallSpelling] = {}
        marked, unmarked, following = list[Pattern](), list[Pattern](), list[Pattern]()
        for spelling in map(CallSpelling.of, form.calls + (form.loose_calls if loose else ())):
            first = self._head(form.opening, spelling)
            is_marked = is_marker(form.opening + spelling.head)
            (marked if is_marked else unmarked).append(first)
            following += [self._head(each, spelling, gap=True) for each in (form.separator, "")]
        self.marked_starts, self.following = tuple(marked), tuple(dict.fromkeys(following))
        self.starts = (*marked, *unmarked)
        """What may begin the first call at the start of a message, and not only after a marker."""
        self.closing = pattern(form.closing, gap=True)
        spellings = map(ArgumentSpelling.of, form.arguments)
        self.arguments = {pattern(each.head, gap=True): each for each in spellings}

    def _head(self, before: str, spelling: CallSpelling, gap: bool = False) -> Pattern:
        head = pattern(f"{before} {spelling.head}", "" if spelling.head.strip() else "{", gap=gap)
        self.calls[head] = spelling
        return head


@cache
def call_syntax(form: ToolFormat, loose: bool = True) -> CallSyntax:
    return CallSyntax(form, loose)


def is_marker(start: str) -> bool:
    """Return whether what begins a call could not as well be a bracket or a word of plain text."""
    return not SLOT.match(start.lstrip()) and bool(first_word(start).strip("[{"))

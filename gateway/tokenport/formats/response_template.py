"""The formats that a tokenizer declares in transformers' `response_template`.

Its regexes are turned into spellings and never run, so such a format gets streaming and grammars.
"""

import re
from collections.abc import Iterator
from itertools import product
from typing import Any

from tokenport.formats.descriptions import ArgumentSyntax, ReasoningFormat, ToolFormat
from tokenport.formats.spelling_checks import argument_problem, call_problem

_NAMES = ("hf",)
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_MOST_SPELLINGS = 16
_REPEAT = r"(?:[*+?]|\{\d*,?\d*\})[?+]?"
_CLASS = r"\[(?:\\.|[^\]\\])+\]"
_ATOM = re.compile(rf"({_CLASS}|\\.|[^\\()|])({_REPEAT})?", re.DOTALL)
_GROUP_START = re.compile(r"\((?:\?P?<(\w+)>|\?:|(?!\?))")
_WHITESPACE = {r"\s": "\n", r"\n": "\n", "\n": "\n", " ": " ", r"\ ": " ", r"\t": "\t"}


class UnreadableTemplate(Exception):
    """The response template says more than a format can. The message says what."""


def declared_reasoning_format(template: dict[str, Any]) -> ReasoningFormat | None:
    fields = template["fields"]
    if not (field := next((fields[name] for name in _REASONING_FIELDS if name in fields), None)):
        return None
    answer = fields.get("content", {})
    has_answer_markers = bool(answer.keys() & {"open", "open_pattern"})
    groups = [(field, "open"), (field, "close")]
    groups += [(answer if has_answer_markers else {}, side) for side in ("open", "close")]
    openings, closings, before, after = (
        tuple(dict.fromkeys(filter(None, map(str.strip, _anchor(*group))))) for group in groups
    )
    if not (openings and closings):
        raise UnreadableTemplate("its reasoning lacks an opening or a closing marker")
    return ReasoningFormat(_NAMES, openings, closings, before, after)


def declared_tool_format(template: dict[str, Any]) -> ToolFormat | None:
    if not (field := template["fields"].get("tool_calls")):
        return None
    function = (field.get("transform") or {}).get("function", "{content}")
    if function == "{content}":
        function = {"name": "{content.name}", "arguments": "{content.arguments}"}
    name, arguments = (function[key].strip("{}") for key in ("name", "arguments"))
    heads, tails = (_anchor(field, side, {name: "name"}) for side in ("open", "close"))
    syntax, argument_spellings, quote = _syntax(field["content"], field.get("content_args", {}))
    if syntax == "python":
        body = "{name}{arguments}"
    elif arguments == "content":
        body = "\n{arguments}\n" if syntax == "elements" else "{arguments}"
    else:
        name, arguments = (each.removeprefix("content.") for each in (name, arguments))
        body = f'{{"{name}": "{{name}}", "{arguments}": {{arguments}}}}'
    calls: tuple[str, ...]
    if syntax == "python" or field.get("transform_each"):
        calls, around = (body,), (f"{heads[0].lstrip()}[", ", ", f"]{tails[0].rstrip()}")
    else:
        spellings = ((head + body + tail).strip() for head, tail in product(heads, tails))
        calls, around = tuple(dict.fromkeys(spellings)), ("", "\n", "")
    problems = [call_problem(each, syntax) for each in calls]
    if problem := next(filter(None, [*problems, *map(argument_problem, argument_spellings)]), None):
        raise UnreadableTemplate(f"a spelling of its calls {problem}")
    parallel = bool(around[0] or field.get("repeats"))
    return ToolFormat(
        _NAMES, calls, *around, syntax, argument_spellings, quote=quote, parallel=parallel
    )


def _syntax(content: str, options: dict[str, Any]) -> tuple[ArgumentSyntax, tuple[str, ...], str]:
    """Return a content parser's syntax, its spellings of an argument, and its quote."""
    if content == "xml-inline":
        slots = {"key": "key", "value": "value"}
        spellings = _spellings(options["tag_pattern"], slots, other_slot="type")
        return "elements", tuple(f"{each.strip()}\n" for each in spellings), ""
    if content == "kv-lines":
        between, after = options.get("kv_sep", ":"), options.get("line_sep", "\n")
        return "elements", (f"{{key}}{between} {{value}}{after}",), ""
    if content == "python-call-list":
        return "python", (), ""
    if content != "json":
        raise UnreadableTemplate(f"its calls have the content '{content}'")
    if not (options.get("string_delims") or options.get("unquoted_keys")):
        return "json", (), ""
    (opening, closing), *others = options.get("string_delims") or ['""']
    if others or opening != closing or opening == '"':
        raise UnreadableTemplate("its calls have unquoted keys without one marker around strings")
    return "gemma", (), opening


def _anchor(field: dict[str, Any], side: str, slots: dict[str, str] | None = None) -> list[str]:
    if regex := field.get(f"{side}_pattern"):
        return _spellings(regex, slots or {}, other_slot="id")
    return [literal] if isinstance(literal := field.get(side, ""), str) else literal


def _spellings(regex: str, slots: dict[str, str], other_slot: str) -> list[str]:
    """Return the texts that a regex stands for, with a slot for each of its named groups."""
    found = []
    for branch in _branches(regex):
        parts = []
        for part, group, repeat in branch:
            if group is None:
                parts.append([_character(part, repeat, other_slot)])
            elif group:
                parts.append([f"{{{slots.get(group, other_slot)}}}"])
            elif repeat in ("", "?"):
                parts.append(_spellings(part, slots, other_slot) + [""] * bool(repeat))
            else:
                raise UnreadableTemplate(f"its regex repeats the group ({part})")
        for choice in product(*parts):
            found.append("".join(choice))
            if len(found) > _MOST_SPELLINGS:
                raise UnreadableTemplate(f"its regex {regex} has too many alternatives")
    return found


def _character(atom: str, repeat: str, slot: str) -> str:
    if atom in _WHITESPACE:
        return "\n" if repeat and repeat[0] != "+" else _WHITESPACE[atom]
    if atom in ("^", "$", r"\A", r"\Z"):
        return ""
    if atom in (r"\d", "[0-9]") and repeat and slot == "id":
        return "{index}"
    if repeat or atom == "." or atom[0] == "[" or (atom[0] == "\\" and atom[1].isalnum()):
        raise UnreadableTemplate(f"its regex has {atom}{repeat} outside a named group")
    return atom[-1]


def _branches(regex: str) -> Iterator[list[tuple[str, str | None, str]]]:
    """Yield each alternative as its parts: an atom or a group's body, its name, and its repeat."""
    at, parts = 0, list[tuple[str, str | None, str]]()
    while at < len(regex):
        if regex[at] == "|":
            yield parts
            at, parts = at + 1, []
        elif start := _GROUP_START.match(regex, at):
            end = _group_end(regex, start.end())
            repeat = found[0] if (found := re.compile(_REPEAT).match(regex, end + 1)) else ""
            parts.append((regex[start.end() : end], start[1] or "", repeat))
            at = end + 1 + len(repeat)
        elif atom := _ATOM.match(regex, at):
            parts.append((atom[1], None, atom[2] or ""))
            at = atom.end()
        else:
            raise UnreadableTemplate(f"its regex has {regex[at : at + 4]}")
    yield parts


def _group_end(regex: str, start: int) -> int:
    depth = 1
    for token in re.compile(rf"{_CLASS}|\\.|[()]").finditer(regex, start):
        if not (depth := depth + (token[0] == "(") - (token[0] == ")")):
            return token.start()
    raise UnreadableTemplate(f"its regex {regex} has a group that is never closed")

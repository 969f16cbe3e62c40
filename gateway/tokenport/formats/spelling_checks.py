"""The checks on spellings that come from a config or a tokenizer's files."""

import re

from tokenport.formats.descriptions import SLOT, ArgumentSyntax


def call_problem(call: str, syntax: ArgumentSyntax) -> str | None:
    """Return why the spelling of a call cannot be read, if it cannot."""
    slots, (head, _, tail) = SLOT.findall(call), call.partition("{arguments}")
    if "name" not in slots or slots.count("arguments") != 1:
        return "should hold {name}, and {arguments} once"
    if stray := set(slots) - {"name", "arguments", "id", "index"}:
        return f"cannot hold {{{min(stray)}}}"
    if syntax != "json" and "{name}" not in head:
        return "should hold {name} before {arguments}"
    if syntax == "elements" and not tail.strip():
        return "should have a marker after {arguments}"
    return None


def slip_in(spelling: str, syntax: ArgumentSyntax = "json") -> str | None:
    """Return what looks like a slip in a spelling that someone typed, if anything does."""
    if word := re.search(r"\{\w+\}", SLOT.sub("", spelling)):
        return f"has {word[0]}, which is no slot. The slots are in docs/tool-formats.md"
    if "\\n" in spelling:
        return "has a backslash and an n. For a line break, put it in double quotes in YAML"
    if spelling.startswith('{{"'):
        return "has doubled braces. A brace that is no slot's stands for itself"
    if '"{arguments}"' in spelling:
        return "has quotes around {arguments}. Leave them out: arguments in a string are read too"
    if re.match(r'\s*\{\s*".*":\s*\{name\}', spelling, re.DOTALL):
        return "is a JSON object, so {name} needs quotes around it"
    brackets = {"python": "()", "gemma": "{}", "json": "{}"}.get(syntax)
    if brackets and f"{brackets[0]}{{arguments}}{brackets[1]}" in spelling:
        return f"has {brackets} around {{arguments}}, which brings its own in the syntax {syntax}"
    return None


def argument_problem(argument: str) -> str | None:
    """Return why the spelling of an argument with a bare value cannot be read, if it cannot."""
    slots, (head, _, tail) = SLOT.findall(argument), argument.partition("{value}")
    if slots.count("value") != 1 or "{key}" not in head:
        return "should hold {key}, and after it {value} once"
    if stray := set(slots) - {"key", "value", "type", "is_string"}:
        return f"cannot hold {{{min(stray)}}}"
    if not head.partition("{key}")[2].strip():
        return "should have a marker between {key} and {value}"
    if not tail:
        return "should have a marker or a line break after {value}"
    return None

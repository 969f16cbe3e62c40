"""The checks on spellings that come from a config or a tokenizer's files."""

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

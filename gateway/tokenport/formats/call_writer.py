"""Writes tool calls as a format spells them, for a chat template that cannot do so itself."""

import json
from collections.abc import Sequence
from typing import Any

from tokenport.formats.descriptions import ToolFormat, fill

_TYPE_NAMES = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}


def write_calls(form: ToolFormat, calls: Sequence[dict[str, Any]]) -> str:
    """Return the text of calls in OpenAI's shape, whose arguments are objects."""
    written = (
        fill(
            form.calls[0],
            name=call["function"]["name"],
            arguments=_arguments(form, call["function"]["arguments"]),
            id=call.get("id", ""),
            index=str(index),
        )
        for index, call in enumerate(calls)
    )
    return form.opening + form.separator.join(written) + form.closing


def _arguments(form: ToolFormat, arguments: dict[str, Any] | str) -> str:
    if isinstance(arguments, str):
        return arguments
    if form.syntax == "elements":
        text = "".join(_element(form, *item) for item in arguments.items())
        # One line break both ends the last argument and comes before the call's end.
        return text.removesuffix("\n") if "{arguments}\n" in form.calls[0] else text
    if form.syntax == "python":
        pairs = (f"{key}={literal(value, form)}" for key, value in arguments.items())
        return f"({', '.join(pairs)})"
    return literal(arguments, form)


def _element(form: ToolFormat, key: str, value: Any) -> str:
    is_string = isinstance(value, str)
    if form.nested and isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else (("item", each) for each in value)
        text = "".join(_element(form, *item) for item in items)
    else:
        text = value if is_string else literal(value, form)
    hints = {"type": _TYPE_NAMES.get(type(value), "number"), "is_string": json.dumps(is_string)}
    return fill(form.arguments[0], key=key, value=text, **hints)


def literal(value: Any, form: ToolFormat) -> str:
    """Return a value as the format's syntax writes it, or else as JSON."""
    if form.syntax == "python" and not isinstance(value, str):
        return repr(value)
    if form.syntax == "gemma":
        if isinstance(value, str):
            return f"{form.quote}{value}{form.quote}"
        if isinstance(value, list):
            return f"[{','.join(literal(each, form) for each in value)}]"
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{literal(value[key], form)}" for key in value) + "}"
    return json.dumps(value, ensure_ascii=False)

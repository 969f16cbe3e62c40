"""Typing by the tool's schema, for a value that a format writes as bare text."""

import re
from contextlib import suppress
from functools import cached_property
from typing import Any

from tokenport.text.json_schema import ALL_TYPES, Schema, UnreadableSchema, alternatives
from tokenport.text.parsers.cursor import Emit
from tokenport.text.parsers.literals import escaped, literal_as_json

_LONGEST_SCALAR = 256
_TYPE_BY_INITIAL = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_SPELLED_AS_A_LITERAL = re.compile(r"[{\[]|(-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?|[A-Za-z]+)\Z")


class ValueSchema:
    """What a tool's schema says of one place in its arguments. If nothing, any value fits."""

    def __init__(self, root: Schema, schemas: list[Any] | None = None) -> None:
        self._root, self._schemas = root, [root] if schemas is None else schemas
        self._inner: dict[str | int, ValueSchema] = {}

    @cached_property
    def _alternatives(self) -> list[Schema]:
        with suppress(UnreadableSchema):
            return alternatives(self._root, {"anyOf": self._schemas})
        return []

    @cached_property
    def types(self) -> frozenset[str]:
        return ALL_TYPES.intersection(each["type"] for each in self._alternatives) or ALL_TYPES

    def __getitem__(self, key: str | int) -> "ValueSchema":
        """Return the schema of an object's member, or of an array's item."""
        if key not in self._inner:
            kind, find = ("object", _member) if isinstance(key, str) else ("array", _item)
            found = [find(each, key) for each in self._alternatives if each["type"] == kind]
            self._inner[key] = ValueSchema(self._root, [each for each in found if each is not None])
        return self._inner[key]


def _member(schema: Schema, key: Any) -> Any:
    if isinstance(named := schema.get("properties"), dict) and key in named:
        return named[key]
    if isinstance(patterned := schema.get("patternProperties"), dict):
        # A caller's regex is never run here, since one can take very long.
        return {"anyOf": list(patterned.values())}
    return schema.get("additionalProperties")


def _item(schema: Schema, index: Any) -> Any:
    items = schema.get("items")
    first = items if isinstance(items, list) else schema.get("prefixItems")
    return first[index] if isinstance(first, list) and index < len(first) else items


def hinted_types(types: frozenset[str], slots: dict[str, str]) -> frozenset[str]:
    """Narrow the schema's types by the one that the model wrote, where the two agree."""
    if "is_string" in slots:
        hinted = {"string"} if slots["is_string"] == "true" else set(ALL_TYPES) - {"string"}
    else:
        hinted = {kind := slots.get("type", ""), kind.replace("number", "integer")}
    return types & hinted or types


class BareValue:
    """Emits one bare value as JSON. It streams as soon as it can only be a string."""

    def __init__(self, types: frozenset[str], emit: Emit) -> None:
        self._types, self._emit = types, emit
        self._held: list[str] = []
        self._size, self._is_streaming = 0, False
        if types == {"string"}:
            self._stream()

    def add(self, text: str) -> None:
        if self._is_streaming:
            self._emit(escaped(text))
            return
        self._held.append(text)
        was_short, self._size = self._size <= _LONGEST_SCALAR, self._size + len(text)
        if was_short and self._size > _LONGEST_SCALAR:
            first = "".join(self._held)[:_LONGEST_SCALAR].lstrip()[:1]
            if first not in ("{", "[") or _TYPE_BY_INITIAL[first] not in self._types:
                self._stream()

    def close(self) -> None:
        if not self._is_streaming and (typed := self._typed("".join(self._held).strip())):
            self._emit(typed)
            return
        self._stream()
        self._emit('"')

    def _stream(self) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            self._emit('"' + escaped("".join(self._held)))

    def _typed(self, text: str) -> str | None:
        """Return the JSON of the text if it is to be read as something other than a string."""
        types = self._types
        if "string" not in types:
            if not text:
                empty = {"null": "null", "array": "[]", "object": "{}"}
                return next((value for kind, value in empty.items() if kind in types), None)
            unquoted = text[1:-1] if text[0] == text[-1] and text[0] in "\"'" else text
            return _CONSTANTS.get(unquoted.lower()) or literal_as_json(unquoted)
        if not (_SPELLED_AS_A_LITERAL.match(text) and (typed := literal_as_json(text))):
            return None
        number = "integer" if typed.lstrip("-").isdigit() and "integer" in types else "number"
        return typed if _TYPE_BY_INITIAL.get(typed[0], number) in types else None

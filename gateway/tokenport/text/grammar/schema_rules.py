"""What the grammars of arguments share in the formats that do not write them as JSON."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from tokenport.formats.descriptions import ToolFormat
from tokenport.text.budget import charge_budget
from tokenport.text.grammar.spellings import SpellingWriter
from tokenport.text.json_schema import (
    ALL_TYPES,
    Schema,
    UnreadableSchema,
    alternatives,
    standalone,
)

_MOST_RULES = 5000
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_ENFORCED = {
    "string": {"minLength", "maxLength", "pattern", "allPatterns"},
    "number": _BOUNDS,
    "integer": _BOUNDS,
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_KEYWORD_TYPES: dict[str, type] = {
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), int),
    **{"pattern": str, "prefixItems": list, "required": list, "properties": dict},
}
# vLLM's library would allow only [] and {} without these.
_ANY_CONTENT: dict[str, Schema] = {"array": {"items": {}}, "object": {"additionalProperties": True}}

Member = Callable[[str | None, Any], str]
"""Returns the expression of a member from its key, or None for any key, and its schema."""


class SchemaRules(ABC):
    """Writes the rules of one function's arguments. They allow nothing that its schema does not."""

    def __init__(self, spellings: SpellingWriter, form: ToolFormat, root: Schema) -> None:
        self.spellings, self.writer, self.form, self.root = spellings, spellings.writer, form, root
        self._names: dict[str, str] = {}
        self._waiting: list[tuple[str, Callable[[], str]]] = []

    def write(self) -> str:
        """Return an expression for the arguments, or raise `UnreadableSchema`."""
        start = self.writer.rule(" | ".join(map(self.arguments, self.alternatives(self.root))))
        self.write_waiting_rules()
        return start

    def write_waiting_rules(self) -> None:
        while self._waiting:
            charge_budget()
            name, body = self._waiting.pop()
            self.writer.define(name, body())

    @abstractmethod
    def arguments(self, schema: Schema) -> str:
        """Return the expression for one alternative of the function's schema."""

    def rule_for(self, key: Any, body: Callable[[], str]) -> str:
        """Return the name of a rule that is written later and once, so a schema may recur."""
        if (text := json.dumps(key)) not in self._names:
            if len(self._names) >= _MOST_RULES:
                raise UnreadableSchema("it has too many parts")
            self._names[text] = self.writer.reserve()
            self._waiting.append((self._names[text], body))
        return self._names[text]

    def alternatives(self, schema: Any) -> list[Schema]:
        """Return the schema's alternatives, each with only the keywords that apply to its type."""
        if not isinstance(schema, dict | bool):
            raise UnreadableSchema("a schema in it is not an object")
        if not (found := alternatives(self.root, schema, exact=True)):
            raise UnreadableSchema("a part of it allows no value")
        return list(map(_checked, found))

    def as_json(self, schema: Schema) -> str:
        more = _ANY_CONTENT.get(schema["type"], {}) if len(schema) == 1 else {}
        if "allPatterns" in schema:
            more = {"allOf": [{"pattern": each} for each in schema["allPatterns"][1:]]}
        own = {key: value for key, value in schema.items() if key != "allPatterns"}
        return self.writer.schema(standalone(self.root, own | more))

    def members(self, schema: Schema, member: Member, comma: str, sort: bool = False) -> str:
        """Return an expression for an object's members, with free keys only if none is named."""
        other, required = schema.get("additionalProperties", True), schema.get("required", [])
        named = schema.get("properties", {})
        named = named | {key: other for key in map(str, required) if key not in named}
        if not named:
            return "" if other is False else _repeated(member(None, other), comma, 0, None)
        keys = [key for key in named if named[key] is not False or key in required]
        firsts, rest = [""], ""
        for key in reversed(sorted(keys, key=str.lower) if sort else keys):
            written, is_required = member(key, named[key]), key in required
            firsts = [f"{written} {rest}", *([] if is_required else firsts)]
            rest = self.writer.rule(f"({comma} {written}){'' if is_required else '?'} {rest}")
        return _choice(firsts if comma else [rest])

    def items(self, schema: Schema, item: Callable[[Any], str], comma: str) -> str:
        """Return an expression for an array's items. All that have a schema of their own come."""
        least, most, other = (
            schema.get("minItems", 0),
            schema.get("maxItems"),
            schema.get("items", {}),
        )
        first = [item(each) for each in schema.get("prefixItems", [])[:most]]
        most = len(first) if other is False else most
        if most is not None and most < least:
            raise UnreadableSchema("an array in it must be longer than it may be")
        if not first:
            return "" if most == 0 else _repeated(item(other), comma, least, most)
        left = max(0, least - len(first)), most and most - len(first)
        more = "" if left[1] == 0 else f"({comma} {item(other)}){_times(*left)}"
        return f"{f' {comma} '.join(first)} {more}"


def _checked(schema: Schema) -> Schema:
    if (kind := schema["type"]) not in ALL_TYPES:
        raise UnreadableSchema(f"the type '{kind}' is unknown")
    limits = {key: schema[key] for key in schema if key in _ENFORCED.get(kind, ())}
    for key, value in limits.items():
        if not isinstance(value, _KEYWORD_TYPES.get(key, object)):
            raise UnreadableSchema(f"{key} has a value of the wrong type")
    if "enum" not in schema:
        return {"type": kind} | limits
    if limits:
        raise UnreadableSchema(f"{min(limits)} beside enum is not supported in this model's format")
    return {"type": kind, "enum": schema["enum"]}


def _repeated(expression: str, comma: str, least: int, most: int | None) -> str:
    more = (
        "" if most == 1 else f"({comma} {expression}){_times(max(0, least - 1), most and most - 1)}"
    )
    return f"({expression} {more}){'' if least else '?'}"


def _times(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}" if least or most else "*"


def _choice(expressions: list[str]) -> str:
    given = list(filter(None, expressions))
    return f"({' | '.join(given)}){'?' * (len(given) < len(expressions))}" if given else ""

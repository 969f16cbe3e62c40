"""What vLLM's grammar library would leave out of a JSON schema, without a word."""

import json
from collections.abc import Iterator
from typing import Any

from tokenport_adapters.protocol import Grammar

_IGNORED = {"multipleOf", "patternProperties", "propertyNames", "minProperties", "maxProperties"}
_EXCLUSIVE = ("$ref", "const", "enum", "anyOf", "oneOf", "allOf")
_LIMITING = {
    *_EXCLUSIVE,
    *("properties", "required", "additionalProperties", "items", "prefixItems", "minItems"),
    *("maxItems", "pattern", "format", "minLength", "maxLength", "minimum", "maximum"),
    *("exclusiveMinimum", "exclusiveMaximum"),
}
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAME_SCHEMAS = ("properties", "$defs", "definitions")


def unenforced(grammar: Grammar) -> str | None:
    if grammar.schemas is None:
        return "%json inside a grammar"
    nodes = (node for text in grammar.schemas for node in _nodes(json.loads(text)))
    return next(filter(None, map(_gap, nodes)), None)


def _gap(node: dict[str, Any]) -> str | None:
    if ignored := _IGNORED & node.keys():
        return min(ignored)
    limits = _LIMITING & node.keys()
    # Where one of these stands, it reads nothing else.
    for name in (*_EXCLUSIVE, "format", "pattern"):
        if name in limits and len(limits) > 1:
            return f"{name} beside {min(limits - {name})}"
    if len(node.get("allOf", ())) > 1:
        return "allOf"
    if set(node.get("required", ())) - set(node.get("properties", ())):
        return "a required property that is not among the properties"
    if "type" not in node and limits - {*_EXCLUSIVE, "properties", "required", "items"}:
        return f"{min(limits)} without a type"
    return None


def _nodes(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for each in schema:
            yield from _nodes(each)
    elif isinstance(schema, dict):
        yield schema
        named = [each for key in _NAME_SCHEMAS for each in schema.get(key, {}).values()]
        yield from _nodes([*named, *(schema.get(key) for key in _HOLD_SCHEMAS)])

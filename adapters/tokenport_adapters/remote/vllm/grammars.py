"""The limits of vLLM's structured outputs. Its library silently skips parts of a schema."""

import json
from collections.abc import Iterator
from typing import Any

from tokenport_adapters.protocol import Grammar, Job

_IGNORED = {"multipleOf", "propertyNames", "minProperties", "maxProperties"}
_EXCLUSIVE = ("$ref", "const", "enum", "anyOf", "oneOf", "allOf")
_LIMITING = {
    *_EXCLUSIVE,
    *("properties", "required", "additionalProperties", "items", "prefixItems", "minItems"),
    *("maxItems", "pattern", "format", "minLength", "maxLength", "minimum", "maximum"),
    *("exclusiveMinimum", "exclusiveMaximum"),
}
_TYPES: dict[type, tuple[str, ...]] = {
    **{str: ("string",), int: ("integer", "number"), float: ("number",), bool: ("boolean",)},
    **{list: ("array",), dict: ("object",), type(None): ("null",)},
}
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def needs_rescoring(job: Job) -> bool:
    """Return whether the job wants raw logprobs, which vLLM takes only after a grammar's mask."""
    return job.logprobs is not None and job.logprobs_mode == "raw"


def limit(job: Job, grammar: Grammar) -> str | None:
    """Return why vLLM cannot serve the job under this grammar, or None if it can."""
    if job.sampling.allowed_token_ids or job.sampling.min_tokens or job.stop_token_ids:
        return "takes no grammar with allowed_token_ids, min_tokens or stop_token_ids"
    gap = _unenforced(grammar)
    return gap and f"would not enforce {gap}"


def _unenforced(grammar: Grammar) -> str | None:
    if grammar.schemas is None:
        return "%json inside a grammar"
    nodes = (node for text in grammar.schemas for node in _nodes(json.loads(text)))
    try:
        return next(filter(None, map(_unenforced_keyword, nodes)), None)
    except TypeError:
        # llguidance has not read a definition that nothing refers to.
        return "a definition that is no valid schema"


def _unenforced_keyword(node: dict[str, Any]) -> str | None:
    """Describe what vLLM would not enforce in one schema node, if anything."""
    if ignored := _IGNORED & node.keys():
        return min(ignored)
    if patterns := node.get("patternProperties"):
        is_alone = node.get("additionalProperties") is False and "properties" not in node
        if len(patterns) > 1 or not is_alone or "\\x" in min(patterns):
            return "patternProperties beside other keys"
    limits = _LIMITING & node.keys()
    # vLLM's library ignores every keyword beside one of these.
    for name in (*_EXCLUSIVE, "format", "pattern"):
        if name in limits and len(limits) > 1:
            return f"{name} beside {min(limits - {name})}"
    if "\\x" in node.get("pattern", ""):
        return "a pattern with \\x"
    types = set(kind if isinstance(kind := node.get("type", []), list) else [kind])
    values = [node["const"]] if "const" in node else node.get("enum", [])
    if types and (limits & {*_EXCLUSIVE} - {"const", "enum"} or _any_of_other_type(values, types)):
        return f"type beside {min(limits)}"
    # vLLM's library would allow only [] and {} for these.
    if "array" in types and not limits & {"items", "prefixItems", *_EXCLUSIVE}:
        return "an array without items"
    if "object" in types and not limits & {"properties", "additionalProperties", *_EXCLUSIVE}:
        return "an object without properties or additionalProperties"
    if len(node.get("allOf", ())) > 1:
        return "allOf"
    if set(node.get("required", ())) - set(node.get("properties", ())):
        return "a required property that is not among the properties"
    if "type" not in node and limits - {*_EXCLUSIVE, "properties", "required", "items"}:
        return f"{min(limits)} without a type"
    return None


def _any_of_other_type(values: list[Any], types: set[str]) -> bool:
    return any(types.isdisjoint(_TYPES[type(value)]) for value in values)


def _nodes(schema: Any) -> Iterator[dict[str, Any]]:
    """Yield a schema and every schema nested in it."""
    if isinstance(schema, list):
        for each in schema:
            yield from _nodes(each)
    elif isinstance(schema, dict):
        yield schema
        tables = [table for key in _NAME_SCHEMAS if isinstance(table := schema.get(key), dict)]
        named = [each for table in tables for each in table.values()]
        yield from _nodes([*named, *(schema.get(key) for key in _HOLD_SCHEMAS)])

"""Rewrites a JSON schema, as libraries write them, into one that a grammar can hold.

A rewrite is either as strict as the original or stricter. What no grammar can hold is left out, and
the finished output must then be checked against the original.
"""

import re
from copy import deepcopy
from itertools import count
from typing import Any

from tokenport.text.budget import charge_budget
from tokenport.text.grammar.string_formats import FORMATS, WEB_URL
from tokenport.text.json_schema import (
    ANNOTATIONS,
    HOLD_SCHEMAS,
    NAME_SCHEMAS,
    Schema,
    UnreadableSchema,
    alternatives,
    resolve,
    standalone,
    subschemas,
)

_BEYOND_ANY_GRAMMAR = (
    *("uniqueItems", "contains", "minContains", "maxContains", "not", "if", "then", "else"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
_COMBINERS = {"$ref", "anyOf", "allOf"}
_KEYWORDS = {
    *(_COMBINERS | HOLD_SCHEMAS | NAME_SCHEMAS),
    *("$id", "$schema", "$anchor", "$dynamicRef", "$dynamicAnchor", "$recursiveRef"),
    *("type", "enum", "const", "required", "minProperties", "maxProperties", "minItems"),
    *("maxItems", "pattern", "format", "minLength", "maxLength", "minimum", "maximum"),
    *("exclusiveMinimum", "exclusiveMaximum", "multipleOf", "nullable"),
}
_PLAIN_REFERENCE = re.compile(r"#(/(\$defs|definitions)/[^/]+)?|(?!#/).*")
_REGEX_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_BACK_REFERENCE = re.compile(r"\\[1-9k]")
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
# How pydantic writes a Decimal and an HttpUrl.
_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
_WEB_URL_LENGTH = 2083
# No value of a format comes near this by accident, and vLLM takes no length beside a pattern.
_LONG = 250


class SchemaRewriter:
    def __init__(self, schema: Schema, is_json: bool = True) -> None:
        """Without `is_json`, the gateway writes the rules itself, and they hold less."""
        self._is_json, self._original = is_json, schema
        references = (node.get("$ref") for node in subschemas(schema))
        # A reference into the middle of a schema would lose its target when that is rewritten.
        are_plain = all(_PLAIN_REFERENCE.fullmatch(x) for x in references if isinstance(x, str))
        self.result: Schema = deepcopy(schema if are_plain else standalone(schema, schema))
        self.needs_check = False
        """Whether the result allows outputs that the original does not."""
        # These two read other parts of the schema, and so come before those are rewritten.
        for steps in ((self._keys, self._union), (self._left_out, self._string, self._tuple)):
            for node in list(subschemas(self.result)):
                charge_budget()
                for step in steps:
                    step(node)

    def to_check(self) -> Schema | None:
        """Return what the finished output must be checked against, if the result allows more."""
        if not self.needs_check:
            return None
        for node in subschemas(schema := deepcopy(self._original)):
            _close_keys(node)
            # The check takes a format for a note, and the grammar may not hold that of a key.
            key = node.get("propertyNames")
            if isinstance(key, dict) and (shape := FORMATS.get(str(key.get("format")))):
                key.setdefault("pattern", f"^({shape})$")
        return schema

    def _left_out(self, node: Schema) -> None:
        for keyword in _BEYOND_ANY_GRAMMAR:
            if keyword in node:
                self.needs_check |= node.pop(keyword) is not False or keyword != "uniqueItems"
        # llguidance takes no recursive schema with a note, such as `discriminator`, beside it.
        for note in node.keys() - _KEYWORDS if node.keys() & _COMBINERS else ():
            del node[note]
        patterns = node.get("patternProperties")
        if isinstance(patterns, dict) and not (self._is_json and all(map(_is_regular, patterns))):
            others = [*node.pop("patternProperties").values(), node.get("additionalProperties", {})]
            node["additionalProperties"] = {"anyOf": [x for x in others if x is not False]}
            self.needs_check = True
        for keyword in () if self._is_json else ("minProperties", "maxProperties"):
            self.needs_check |= node.pop(keyword, None) is not None

    def _keys(self, node: Schema) -> None:
        _close_keys(node)
        if "propertyNames" not in node:
            return
        keys = [x for x in self._alternatives(node.pop("propertyNames")) if x["type"] == "string"]
        if any(len(each) == 1 for each in keys):
            return
        values = node.get("additionalProperties", {})
        if not keys or node.keys() & {"properties", "patternProperties"} or values is False:
            self.needs_check = True
        elif all(each.keys() == {"type", "enum"} for each in keys):
            names = (name for each in keys for name in each["enum"])
            properties = dict.fromkeys(names, self._defined(values))
            node |= {"properties": properties, "additionalProperties": False}
        elif len(keys) == 1 and (pattern := self._key_pattern(keys[0])):
            node |= {"patternProperties": {pattern: values}, "additionalProperties": False}
        else:
            self.needs_check = True

    def _defined(self, schema: Any) -> Any:
        """Return a reference to a schema, so that many keys can share it."""
        if not (isinstance(schema, dict) and isinstance(self.result.get("$defs", {}), dict)):
            return schema
        definitions = self.result.setdefault("$defs", {})
        name = next(x for at in count(len(definitions)) if (x := f"value{at}") not in definitions)
        definitions[name] = schema
        return {"$ref": f"#/$defs/{name}"}

    def _key_pattern(self, key: Schema) -> str | None:
        self._string(key)
        if "pattern" not in key and key.keys() & {"minLength", "maxLength"}:
            # Without the characters that an escape would make longer.
            times = f"{{{key.pop('minLength', 0)},{key.pop('maxLength', '')}}}"
            key["pattern"] = rf'^[^"\\]{times}$'
        self.needs_check |= key.keys() != {"type", "pattern"}
        return pattern if isinstance(pattern := key.get("pattern"), str) else None

    def _union(self, node: Schema) -> None:
        """Turn a `oneOf` into an `anyOf`, if need be by requiring the tag of each branch."""
        if not isinstance(branches := node.get("oneOf"), list):
            return
        del node["oneOf"]
        if "anyOf" in node:
            self.needs_check = True
            return
        node["anyOf"] = branches
        kinds = list(map(self._alternatives, branches))
        objects = [[each for each in own if each["type"] == "object"] for own in kinds]
        others = [[each for each in own if each["type"] != "object"] for own in kinds]
        if not (all(kinds) and _are_apart(others)):
            self.needs_check = True
        elif sum(map(bool, objects)) > 1:
            if (tag := self._tag(objects)) is None:
                self.needs_check = True
                return
            for branch in branches:
                self._require(branch, tag)

    def _tag(self, branches: list[list[Schema]]) -> str | None:
        """Return a property whose values tell the branches apart."""
        first, *_ = tables = [each.get("properties", 0) for own in branches for each in own]
        if not all(isinstance(each, dict) for each in tables):
            return None
        for name in (name for name in first if all(name in each for each in tables)):
            charge_budget()
            values = [
                [tag for each in own for tag in self._alternatives(each["properties"][name])]
                for own in branches
            ]
            if list(map(bool, values)) == list(map(bool, branches)) and _are_apart(values):
                return str(name)
        return None

    def _require(self, branch: Any, tag: str) -> None:
        """Require the tag where it is defined, so that no keyword comes to stand beside a $ref."""
        waiting, seen = [branch], set()
        while waiting:
            if not isinstance(node := waiting.pop(), dict) or id(node) in seen:
                continue
            seen.add(id(node))
            if tag in node.get("properties", ()) and isinstance(node.get("required", []), list):
                node["required"] = list(dict.fromkeys([*node.get("required", ()), tag]))
                continue
            waiting += [resolve(self.result, node["$ref"])] if "$ref" in node else []
            for key in ("anyOf", "oneOf", "allOf"):
                waiting += node[key] if isinstance(node.get(key), list) else []

    def _string(self, node: Schema) -> None:
        name, pattern = node.get("format"), node.get("pattern")
        if isinstance(name, str):
            del node["format"]
        shape = FORMATS.get(name) if isinstance(name, str) else None
        if name == "uri" and node.get("maxLength") == _WEB_URL_LENGTH:
            shape = WEB_URL
        if pattern == _DECIMAL:
            node["pattern"] = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)$"
        elif isinstance(pattern, str) and not _is_regular(pattern):
            self.needs_check = True
            node["pattern"] = "" if shape else _without_look_around(pattern)
            if not node["pattern"]:
                del node["pattern"]
        if shape and not node.keys() & {"enum", "const"}:
            self._add_shape(node, f"^({shape})$")

    def _add_shape(self, node: Schema, shape: str) -> None:
        pattern = node.setdefault("pattern", shape)
        if pattern is shape:
            if node.get("minLength") == 1:
                del node["minLength"]
                self.needs_check |= bool(re.fullmatch(shape, ""))
            if isinstance(most := node.get("maxLength"), int) and most > _LONG:
                del node["maxLength"]
                self.needs_check = True
        elif not (isinstance(pattern, str) and pattern[:1] + pattern[-1:] == "^$"):
            # A pattern of the whole string is how a library says what it means by the format.
            node["allOf"] = [*_listed(node.get("allOf")), {"pattern": shape}]

    def _tuple(self, node: Schema) -> None:
        if isinstance(node.get("items"), list):
            node["prefixItems"] = node.pop("items")
            if "additionalItems" in node:
                node["items"] = node.pop("additionalItems")
        if isinstance(first := node.get("prefixItems"), list):
            # Some libraries state no length, though they hold a tuple to it.
            if "maxItems" not in node:
                node.setdefault("minItems", len(first))
            if node.get("minItems") == len(first) and "maxItems" not in node:
                node.setdefault("items", False)

    def _alternatives(self, schema: Any) -> list[Schema]:
        """Return the schema's alternatives, or none if it cannot be put so."""
        try:
            found = alternatives(self.result, schema)
        except UnreadableSchema:
            return []
        return [{key: each[key] for key in each.keys() - ANNOTATIONS} for each in found]


def _close_keys(node: Schema) -> None:
    if "patternProperties" in node and "properties" not in node:
        # pydantic writes a dict's keys so, and refuses any other.
        node.setdefault("additionalProperties", False)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _are_apart(branches: list[list[Schema]]) -> bool:
    """Return whether no value fits two branches, going by their types and their listed values."""
    values: dict[str, list[list[Any] | None]] = {}
    for branch in branches:
        own: dict[str, list[Any] | None] = {}
        for each in branch:
            kind, listed = each["type"].replace("integer", "number"), each.get("enum")
            known = own.get(kind, [])
            own[kind] = known + listed if known is not None and isinstance(listed, list) else None
        for kind, listed in own.items():
            values.setdefault(kind, []).append(listed)
    for kind, lists in values.items():
        if len(lists) > 1 and (None in lists or kind in ("object", "array")):
            return False
        sets = [set(each) for each in lists if each] if len(lists) > 1 else []
        if sum(map(len, sets)) > len(set().union(*sets)):
            return False
    return True


def _is_regular(pattern: str) -> bool:
    return not any(map(_needs_context, _REGEX_PART.findall(pattern)))


def _needs_context(part: str) -> bool:
    return part in (*_LOOK_AROUND, r"\b", r"\B") or bool(_BACK_REFERENCE.fullmatch(part))


def _without_look_around(pattern: str) -> str:
    """Return a regex that matches all that this one does, and perhaps more."""
    kept, depth = [], 0
    for part in _REGEX_PART.findall(pattern):
        if depth or part in _LOOK_AROUND:
            depth += part.startswith("(") - (part == ")")
        elif _BACK_REFERENCE.fullmatch(part):
            return ""
        elif not _needs_context(part):
            kept.append(part)
    return "".join(kept)

"""A JSON schema as a list of alternatives, for formats whose values are not written as JSON."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

ALL_TYPES = frozenset({"string", "number", "integer", "boolean", "null", "object", "array"})
ANNOTATIONS = frozenset(
    {
        *("title", "description", "default", "examples", "example", "deprecated", "readOnly"),
        *("writeOnly", "discriminator", "$comment", "$schema", "$id", "$defs", "definitions"),
    }
)
_TYPE_NAMES: dict[type, str] = {
    **{str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"},
    **{dict: "object", list: "array"},
}
# Names that hand-written schemas use, after Python's or SQL's.
_OTHER_NAMES = {"str": "string", "text": "string", "int": "integer", "float": "number"}
_OTHER_NAMES |= {"bool": "boolean", "dict": "object", "list": "array", "tuple": "array"}
_IMPLIED_TYPES = {"properties": "object", "items": "array", "prefixItems": "array"}
# Keywords whose values are no schemas that stay in a part's copy.
_DATA = {"const", "enum", "default", "examples", "properties", "$defs", "definitions"}
HOLD_SCHEMAS = frozenset(
    {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
)
NAME_SCHEMAS = frozenset({"properties", "patternProperties", "$defs", "definitions"})
_MAX_STEPS = 2000


class UnreadableSchema(Exception):
    """The schema cannot be put as a list of alternatives. The message says why."""


def type_of(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def resolve(root: Schema, reference: Any) -> Any:
    """Return what a `$ref` points to."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        raise UnreadableSchema("a $ref must point into the same schema")
    node: Any = root
    for part in reference.split("/")[1:]:
        key = unquote(part).replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(key)] if isinstance(node, list) else node[key]
        except (LookupError, TypeError, ValueError):
            raise UnreadableSchema(f"the $ref '{reference[:80]}' points to nothing") from None
    return node


def parts_of(schema: Schema) -> Iterator[tuple[str, Schema]]:
    """Yield the schemas right below one that an output must fit, each with its place."""
    for key in (key for key in schema if key in HOLD_SCHEMAS or key in NAME_SCHEMAS):
        inner: Any = schema[key]
        if isinstance(inner, list):
            named = {f"{key}[{at}]": each for at, each in enumerate(inner)}
        elif key in NAME_SCHEMAS and isinstance(inner, dict):
            named = {f"{key}.{name}": each for name, each in inner.items()}
        else:
            named = {key: inner}
        yield from ((place, each) for place, each in named.items() if isinstance(each, dict))


def subschemas(schema: Schema) -> Iterator[Schema]:
    """Yield a schema, and all that `parts_of` finds in it at any depth."""
    yield schema
    for _, part in parts_of(schema):
        yield from subschemas(part)


def standalone(root: Schema, schema: Schema) -> Schema:
    """Return a part of a schema as a schema of its own, with all that it refers to in `$defs`."""
    references: list[str] = []

    def copied(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(copied, node))
        if not isinstance(node, dict):
            return node
        own = {key: each if key in _DATA else copied(each) for key, each in node.items()}
        if isinstance(named := node.get("properties"), dict):
            own["properties"] = {key: copied(each) for key, each in named.items()}
        if isinstance(reference := node.get("$ref"), str):
            references.extend({reference}.difference(references))
            own["$ref"] = f"#/$defs/{references.index(reference)}"
        return {key: each for key, each in own.items() if key not in ("$defs", "definitions")}

    whole, definitions = copied(schema), dict[str, Any]()
    while (count := len(definitions)) < len(references):
        definitions[str(count)] = copied(resolve(root, references[count]))
    return {**whole, "$defs": definitions} if definitions else whole


def alternatives(root: Schema, schema: Any, exact: bool = False) -> list[Schema]:
    """Return schemas of one `type` each, and without references or unions, that add up to this.

    Where two parts of it set one keyword, either is taken, unless `exact` makes that an error.
    Several patterns are all kept, as `allPatterns`.
    """
    found: list[Schema] = []
    waiting: list[tuple[Schema, list[Any]]] = [({}, [schema])]
    for _ in range(_MAX_STEPS):
        if not waiting:
            return found
        merged, parts = waiting.pop()
        if not parts:
            found += _by_type(merged)
        elif isinstance(part := parts[0], dict):
            waiting += reversed(list(_expand(root, merged, part, parts[1:], exact)))
        elif part is not False:
            waiting.append((merged, parts[1:]))
    raise UnreadableSchema(
        "it has too many alternatives, or refers to itself with no value between"
    )


def _expand(
    root: Schema, merged: Schema, part: Schema, rest: list[Any], exact: bool
) -> Iterator[tuple[Schema, list[Any]]]:
    """Take one step: yield the keywords so far, with the schemas that must still be added."""
    own = {key: part[key] for key in part if key not in ANNOTATIONS and key != "allPatterns"}
    if "$ref" in own:
        yield merged, [resolve(root, own.pop("$ref")), own, *rest]
    elif isinstance(own.get("allOf"), list):
        yield merged, [*own.pop("allOf"), own, *rest]
    elif union := next((key for key in ("anyOf", "oneOf") if isinstance(own.get(key), list)), ""):
        branches = own.pop(union)
        yield from ((merged, [branch, own, *rest]) for branch in branches)
    else:
        yield _merge(merged, own, exact), rest


def _merge(first: Schema, second: Schema, exact: bool) -> Schema:
    merged = first | second
    for key in first.keys() & second.keys():
        one, other = first[key], second[key]
        if key == "properties" and isinstance(one, dict) and isinstance(other, dict):
            shared = {name: {"allOf": [one[name], other[name]]} for name in one.keys() & other}
            merged[key] = one | other | shared
        elif key == "required" and isinstance(one, list) and isinstance(other, list):
            merged[key] = one + other
        elif key == "pattern" and isinstance(one, str) and isinstance(other, str):
            merged |= {key: one, "allPatterns": [*first.get("allPatterns", [one]), other]}
        elif exact and one != other:
            raise UnreadableSchema(f"two parts of it set {key}")
    return merged


def _by_type(schema: Schema) -> Iterator[Schema]:
    implied = [kind for key, kind in _IMPLIED_TYPES.items() if key in schema][:1]
    stated = schema.get("type", implied or sorted(ALL_TYPES))
    names = [str(name).lower() for name in (stated if isinstance(stated, list) else [stated])]
    kinds = [_OTHER_NAMES.get(name, name) for name in names] + ["null"] * bool(
        schema.get("nullable")
    )
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    plain = {key: value for key, value in schema.items() if key not in ("const", "nullable")}
    for kind in dict.fromkeys(kinds):
        if not isinstance(values, list):
            yield plain | {"type": kind}
        elif fitting := [each for each in values if _is_of_type(each, kind)]:
            yield plain | {"type": kind, "enum": fitting}


def _is_of_type(value: Any, kind: str) -> bool:
    return type_of(value) == kind or (kind == "number" and type_of(value) == "integer")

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
    own = {key: value for key, value in part.items() if key not in ANNOTATIONS}
    if "$ref" in own:
        yield merged, [resolve(root, own.pop("$ref")), own, *rest]
    elif isinstance(own.get("allOf"), list):
        yield merged, [*own.pop("allOf"), own, *rest]
    elif union := next((key for key in ("anyOf", "oneOf") if isinstance(own.get(key), list)), ""):
        branches = own.pop(union)
        if exact and union == "oneOf" and not _are_disjoint(root, branches):
            raise UnreadableSchema("the branches of a oneOf could overlap; use anyOf")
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


def _are_disjoint(root: Schema, branches: list[Any]) -> bool:
    """Return whether types, values or a tag keep the branches apart, as in a tagged union."""
    seen: set[tuple[str, ...]] = set()
    for branch in branches:
        own = {mark for each in alternatives(root, branch) for mark in _marks(root, each)}
        kinds = {mark[:1] for mark in own}
        if own & seen or kinds & seen or own & {mark[:1] for mark in seen}:
            return False
        seen |= own
    return True


def _marks(root: Schema, schema: Schema) -> list[tuple[str, ...]]:
    kind = schema["type"].replace("integer", "number")
    if isinstance(values := schema.get("enum"), list):
        return [(kind, repr(value)) for value in values]
    properties = schema.get("properties")
    for key, inner in properties.items() if isinstance(properties, dict) else ():
        tags = alternatives(root, inner)
        if tags and all("enum" in tag for tag in tags) and key in schema.get("required", ()):
            return [(kind, key, repr(value)) for tag in tags for value in tag["enum"]]
    return [(kind,)]

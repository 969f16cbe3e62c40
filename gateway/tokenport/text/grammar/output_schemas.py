"""A request's JSON schemas, as the grammar compiler's process checks them and outputs against them.

That is where this runs, since a caller's regex can take any time.
"""

import json
from typing import Any

import jsonschema_rs
from llguidance import LLMatcher
from msgspec import Struct

from tokenport.errors import shorten
from tokenport.text.json_schema import Schema, UnreadableSchema, parts_of, standalone

_DEFINITIONS = ("$defs.", "definitions.")
_NO_OPTIONS: Schema = {"x-guidance": {}}


class OutputSchema(Struct, frozen=True):
    tool: str | None
    """The tool whose arguments it describes, or None for the answer."""
    enforced: Schema
    """What the grammar was made of."""
    original: Schema | None
    """What the finished output must be checked against, if the grammar allows more."""

    @property
    def subject(self) -> str:
        return "The schema" if self.tool is None else f"The schema of the tool '{self.tool}'"


def compile_error(schema: Schema) -> str:
    return LLMatcher.validate_grammar(f"start: %json {json.dumps(schema | _NO_OPTIONS)}")


def place_of_fault(root: Schema) -> str | None:
    """Return the place of the smallest part that does not compile, or None if the whole does."""
    if not compile_error(root):
        return None
    place, node = list[str](), root
    while True:
        # A definition that fails says more than the property that refers to it.
        parts = sorted(parts_of(node), key=lambda part: not part[0].startswith(_DEFINITIONS))
        if not (found := next((part for part in parts if _fails(root, part[1])), None)):
            return ".".join(place)
        place.append(found[0])
        node = found[1]


def _fails(root: Schema, part: Schema) -> bool:
    try:
        return bool(compile_error(standalone(root, part)))
    except UnreadableSchema:
        return True


def schema_mistake(schema: Schema) -> str:
    """Return why no output could be checked against the schema, if that is so."""
    try:
        _validator(schema)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        return _described(error)
    return ""


def violation(schema: Schema, text: str) -> str:
    """Return how the JSON that the text begins with breaks the schema, if it does."""
    try:
        _validator(schema).validate(json.JSONDecoder().raw_decode(text.lstrip())[0])
    except (ValueError, RecursionError) as error:
        return _described(error)
    return ""


def _validator(schema: Schema) -> Any:
    return jsonschema_rs.validator_for(schema, validate_formats=False, retriever=_refuse)


def _refuse(uri: str) -> Any:
    raise LookupError("a $ref must point into the same schema")


def _described(error: Exception) -> str:
    if not isinstance(error, jsonschema_rs.ValidationError):
        return shorten(str(error), 200)
    place = ".".join(map(str, error.instance_path))
    return f"{shorten(error.message, 200)}{f', at {shorten(place)}' * bool(place)}"

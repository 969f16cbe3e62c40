"""A builder of grammars in llguidance's Lark syntax."""

import json
import re
from typing import Any

from llguidance import regex_to_lark

from tokenport.text.json_schema import HOLD_SCHEMAS, NAME_SCHEMAS
from tokenport.text.tokenizer.vocabulary import Vocabulary
from tokenport_adapters.protocol import Grammar

# Limit whitespace, or a weak model writes it until its tokens run out.
_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}}
_ESCAPES = re.compile(r"\\x([0-9a-fA-F]{2})|\\.")
_ANCHORS = re.compile(r"\A\^|(?<!\\)\$\Z")
_ANNOTATIONS = {"title", "description", "examples", "$comment"}


class LarkWriter:
    """Builds a grammar rule by rule. Its methods return expressions for further rules to use."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._rules: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._schemas: list[str] = []
        self._hides_schemas = False

    def finish(self, start: str, field: str) -> Grammar:
        """Return the grammar that begins with `start`. `field` is the request field to blame."""
        rules = (f"{name}: {body}" for name, body in {"start": start, **self._rules}.items())
        # vLLM takes any text with `::=` for GBNF. Here it can stand only in a string or a regex.
        lark = "\n".join(rules).replace("::=", r":\u003a=")
        return Grammar(lark, field, None if self._hides_schemas else tuple(self._schemas))

    def rule(self, body: str) -> str:
        """Add a rule unless there is one with this body, and return its name."""
        if body not in self._names:
            self._names[body] = self.reserve()
            self.define(self._names[body], body)
        return self._names[body]

    def reserve(self) -> str:
        """Return the name of a rule that must be defined before the grammar is finished."""
        self._rules[name := f"part_{len(self._rules)}"] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._rules[name] = body

    def terminal(self, body: str) -> str:
        """Add a rule that is read as one lexeme, and return its name."""
        self._rules[name := f"PART_{len(self._rules)}"] = body
        return name

    def text(self, text: str) -> str:
        """Return an expression for literal text."""
        return json.dumps(text, ensure_ascii=False)

    def schema(self, schema: dict[str, Any]) -> str:
        """Return an expression for JSON that matches a JSON schema."""
        # Our options go last, so that a schema cannot set its own, such as to skip what is
        # unsupported.
        schema = _without_annotations(schema) | _JSON_OPTIONS
        self.note_schema(schema)
        return self.rule(f"%json {self._schemas[-1]}")

    def note_schema(self, schema: dict[str, Any]) -> None:
        """Record a schema that the grammar enforces, for an engine that cannot enforce all."""
        self._schemas.append(json.dumps(schema, ensure_ascii=False))

    def regex(self, pattern: str) -> str:
        """Return an expression for a regex, with ASCII digits and word characters.

        The regex must match the whole text, so anchors at its ends are dropped.
        """
        # xgrammar would read further hex digits into a two-digit escape.
        pattern = _ESCAPES.sub(lambda found: rf"\u00{found[1]}" if found[1] else found[0], pattern)
        return f"/{regex_to_lark(_ANCHORS.sub('', pattern) or '()', 'dw')}/"

    def grammar(self, lark: str) -> str:
        """Return an expression for a whole Lark grammar."""
        self._hides_schemas |= "%json" in lark
        return self.rule(f"%lark {{\n{lark}\n}}")


def _without_annotations(schema: Any) -> Any:
    """Drop a schema's prose, which constrains nothing and is most of a tool's size."""
    if isinstance(schema, list):
        return list(map(_without_annotations, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
    for key in HOLD_SCHEMAS.intersection(kept):
        kept[key] = _without_annotations(kept[key])
    for key in NAME_SCHEMAS.intersection(kept):
        if isinstance(named := kept[key], dict):
            kept[key] = {name: _without_annotations(each) for name, each in named.items()}
    return kept

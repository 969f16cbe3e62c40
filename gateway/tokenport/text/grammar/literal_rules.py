"""The grammar of arguments that are written as Python's or Gemma's literals."""

import json
import re
from typing import Any

from tokenport.formats.call_writer import literal
from tokenport.text.grammar.bare_strings import bare_string
from tokenport.text.grammar.schema_rules import SchemaRules
from tokenport.text.json_schema import Schema

_COMMA = '"," " "?'
_ESCAPE = r"""\\([\\'"nrt]|u00[0-9a-fA-F]{2})"""
_STRING = rf"""/'([^'\\]|{_ESCAPE})*'|"([^"\\]|{_ESCAPE})*"/"""
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
_ALL_VALUES: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


class LiteralRules(SchemaRules):
    def arguments(self, schema: Schema) -> str:
        if self.form.quote:
            return self.typed(schema)
        return f'"(" {self.members(schema, self._keyword_argument, _COMMA)} ")"'

    def value(self, schema: Any) -> str:
        return self.rule_for(schema, lambda: " | ".join(map(self.typed, self.alternatives(schema))))

    def typed(self, schema: Schema) -> str:
        """Return the expression for a schema of one type."""
        kind, quote = schema["type"], self.form.quote
        if kind == "string" and quote:
            return f"{self.spellings.spell(quote)} {bare_string(self.spellings, schema, quote)}"
        if values := schema.get("enum", _ALL_VALUES.get(kind)):
            return f"({' | '.join(map(self._constant, values))})"
        if kind == "array":
            return f'"[" {self.items(schema, self.value, _COMMA)} "]"'
        if kind == "object":
            # Gemma's templates sort the keys.
            return f'"{{" {self.members(schema, self._member, _COMMA, sort=bool(quote))} "}}"'
        return _STRING if schema == {"type": "string"} else self.as_json(schema)

    def _keyword_argument(self, key: str | None, schema: Any) -> str:
        return f'{self._key(key, is_bare=True)} "=" {self.value(schema)}'

    def _member(self, key: str | None, schema: Any) -> str:
        return f'{self._key(key, bool(self.form.quote))} ":" " "? {self.value(schema)}'

    def _key(self, key: str | None, is_bare: bool) -> str:
        if key is None:
            return _ANY_KEY if is_bare else self.value({"type": "string"})
        is_word = re.fullmatch(r"[\w.+-]+", key)
        return self.writer.text(key) if is_bare and is_word else self._constant(key)

    def _constant(self, value: Any) -> str:
        as_json = json.dumps(value, ensure_ascii=False)
        if not (quote := self.form.quote):
            spelled = dict.fromkeys((as_json, repr(value)))
            return f"({' | '.join(map(self.writer.text, spelled))})"
        texts = map(self.writer.text, literal(value, self.form).split(quote))
        return f" {self.spellings.spell(quote)} ".join(x if x != '""' else "" for x in texts)

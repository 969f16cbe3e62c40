"""The grammar of arguments that are written as elements: a key, and a value in bare text."""

import json
from dataclasses import replace
from typing import Any

from tokenport.formats.descriptions import ToolFormat, first_word
from tokenport.text.grammar.bare_strings import bare_string
from tokenport.text.grammar.literal_rules import LiteralRules
from tokenport.text.grammar.schema_rules import SchemaRules
from tokenport.text.grammar.spellings import GAP, SpellingWriter
from tokenport.text.json_schema import Schema, UnreadableSchema
from tokenport.text.parsers.call_syntax import ArgumentSpelling

_ANY_KEY = "/[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}/"
_INITIALS = {"number": "-0123456789", "integer": "-0123456789", "array": "[", "object": "{"}


class ElementRules(SchemaRules):
    def __init__(self, spellings: SpellingWriter, form: ToolFormat, root: Schema) -> None:
        super().__init__(spellings, form, root)
        # Of several spellings, the last is the plain one.
        *others, self._spelling = (
            replace(each, tail=each.tail.rstrip())
            for each in map(ArgumentSpelling.of, form.arguments)
        )
        head = self._spelling.head
        self._wrappers = {
            each.head.removeprefix(head): each
            for each in others
            if each.head.startswith(head) and each.head != head
        }
        """The spellings that put more around a string, such as CDATA, by what they put first."""
        self._gap = GAP if form.arguments[0].endswith("\n") else ""
        self._literals = LiteralRules(spellings, form, root)

    def write(self) -> str:
        start = super().write()
        self._literals.write_waiting_rules()
        return start

    def arguments(self, schema: Schema) -> str:
        return self.members(schema, self._spaced_element, "") or '""'

    def _spaced_element(self, key: str | None, schema: Any) -> str:
        return f"{self._element(key, schema)} {self._gap}"

    def _element(self, key: str | None, schema: Any) -> str:
        def body() -> str:
            found = self.alternatives(schema)
            # The parser would take a string that begins like one of these for a value of its type.
            limited = [each["type"] for each in found if len(each) > 1]
            initials = "".join(_INITIALS.get(kind, "") for kind in limited)
            not_first = initials and f"{initials} \t\r\n"
            return " | ".join(self._typed(key, each, not_first) for each in found)

        return self.rule_for((key, schema), body)

    def _typed(self, key: str | None, schema: Schema, not_first: str) -> str:
        spellings, spelling, kind = self.spellings, self._spelling, schema["type"]
        texts = {
            "type": kind.replace("integer", "number"),
            "is_string": json.dumps(kind == "string"),
        }
        if key is not None:
            texts["key"] = _checked_key(key, spelling)
        head = spellings.spell(spelling.head, texts, key=_ANY_KEY)
        pad = self.writer.text(spelling.pad_before) if spelling.pad_before else ""
        if kind != "string":
            value, tail = self._value(schema), spelling.pad_after + spelling.tail
            end = (
                spellings.spell(tail, texts, key=_ANY_KEY)
                if spelling.tail
                else self.writer.text(tail)
            )
            return f"{head} {pad} {value} {end}"
        has_hint = "{type}" in spelling.head or "{is_string}" in spelling.head
        not_first = "" if has_hint else not_first
        wrapped = (
            f"{spellings.spell(start)} {self._string(each, schema, texts, not_first)}"
            for start, each in self._wrappers.items()
        )
        initials = "".join(start[0] for start in self._wrappers)
        plain = self._string(spelling, schema, texts, not_first + initials)
        return f"{head} {pad} ({' | '.join((plain, *wrapped))})"

    def _string(
        self, spelling: ArgumentSpelling, schema: Schema, texts: dict[str, str], not_first: str
    ) -> str:
        marker = self.spellings.first_tag(spelling.tail)
        ending = (marker, spelling.pad_after) if marker else (spelling.pad_after, "")
        rest = self.spellings.spell(spelling.tail.removeprefix(marker), texts, key=_ANY_KEY)
        return f"{bare_string(self.spellings, schema, *ending, not_first)} {rest}"

    def _value(self, schema: Schema) -> str:
        kind = schema["type"]
        if self.form.nested and kind == "object" and "enum" not in schema:
            return self.members(schema, self._element, "")
        if self.form.nested and kind == "array" and "enum" not in schema:
            return self.items(schema, lambda each: self._element("item", each), "")
        # Templates print booleans and None as Python does, so models write both spellings.
        if self.form.python_values or kind in ("boolean", "null"):
            return self._literals.typed(schema)
        return self.as_json(schema)


def _checked_key(key: str, spelling: ArgumentSpelling) -> str:
    delimiter = first_word(spelling.head.partition("{key}")[2])[0]
    is_plain = key == key.strip() and key.isprintable() and delimiter not in key
    if not (is_plain and 0 < len(key) <= 256 and key[0] != "/"):
        raise UnreadableSchema(f"this model's format cannot hold the key {key[:80]!r}")
    return key

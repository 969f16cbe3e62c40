"""The grammar of a reply's tool calls, made from the same description as their parser."""

from collections.abc import Iterable, Mapping

from tokenport.errors import ApiError, shorten
from tokenport.formats.descriptions import ToolFormat, first_word, pieces
from tokenport.text.grammar.element_rules import ElementRules
from tokenport.text.grammar.literal_rules import LiteralRules
from tokenport.text.grammar.marker_regex import escape
from tokenport.text.grammar.spellings import SpellingWriter
from tokenport.text.grammar.text_input import text_input
from tokenport.text.json_schema import Schema, UnreadableSchema
from tokenport.text.parsers.call_syntax import CallSpelling, is_marker

_INDEX = "/[0-9]{1,4}/"
_SHORT_ID, _ID = "/[a-zA-Z0-9]{9}/", "/[a-zA-Z0-9_-]{1,40}/"


class CallRules:
    """Expressions for calls of some functions, and for the text that may stand beside them."""

    def __init__(
        self,
        spellings: SpellingWriter,
        form: ToolFormat,
        functions: Mapping[str, Schema],
        parallel: bool,
        input_grammars: Mapping[str, str],
    ) -> None:
        self._spellings, self._form, self._input_grammars = spellings, form, input_grammars
        self._arguments = {name: self._arguments_of(name, each) for name, each in functions.items()}
        self._call = self._call_in(form.calls)
        more = f"({spellings.spell(form.separator)} {self._call})*" * (parallel and form.parallel)
        self._rest = f"{more} {spellings.spell(form.closing)}"
        self.alone = spellings.writer.rule(
            f"{spellings.spell(form.opening)} {self._call} {self._rest}"
        )
        heads = (form.opening + CallSpelling.of(each).head for each in form.calls)
        self._triggers = tuple(dict.fromkeys(map(spellings.first_tag, filter(is_marker, heads))))
        starts = (form.opening + each for each in form.calls)
        self.longest_words = tuple(dict.fromkeys(map(_longest_word, starts)))
        """Words, one of which every call holds before its arguments."""

    @property
    def text(self) -> str:
        """An expression for text in which no call begins."""
        if self._triggers:
            return self._spellings.without(*self._triggers)
        start = (self._form.opening + self._form.calls[0]).lstrip()
        if start.startswith("{name}"):
            return self._spellings.without(*self.longest_words)
        return rf"/\s*([^\s{escape(first_word(start)[0])}](.|\n)*)?/"

    def after_text(self) -> str:
        """Return an expression for calls with any text before them, if the format allows that."""
        spellings, form, choices = self._spellings, self._form, []
        for trigger in self._triggers:
            if opening := form.opening.lstrip():
                first = f"{spellings.spell(opening.removeprefix(trigger))} {self._call}"
            else:
                own = (x.lstrip() for x in form.calls if x.lstrip().startswith(trigger))
                first = self._call_in(each.removeprefix(trigger) for each in own)
            choices.append(f"{spellings.through(trigger, *self._triggers)} {first} {self._rest}")
        return " | ".join(choices) or self.alone

    def _call_in(self, calls: Iterable[str]) -> str:
        slots = {"index": _INDEX, "id": _SHORT_ID if self._form.short_ids else _ID}
        choices = (
            self._spellings.spell(call, {"name": name}, arguments=arguments, **slots)
            for call in calls
            for name, arguments in self._arguments.items()
        )
        return self._spellings.writer.rule(" | ".join(choices))

    def _arguments_of(self, name: str, schema: Schema) -> str:
        try:
            if name in self._input_grammars:
                return text_input(self._spellings, self._form, self._input_grammars[name])
            return self._arguments_with(schema)
        except UnreadableSchema as error:
            what = "grammar" if name in self._input_grammars else "schema"
            place = self._place_of_fault(schema) if what == "schema" else ""
            message = f"The {what} of the tool '{name}' cannot be enforced{place}: {error}."
            raise ApiError(message, "tools", code="invalid_grammar") from None

    def _place_of_fault(self, schema: Schema) -> str:
        properties = schema.get("properties")
        for name, own in properties.items() if isinstance(properties, dict) else ():
            try:
                self._arguments_with(schema | {"properties": {name: own}, "required": []})
            except UnreadableSchema:
                return f" at properties.{shorten(name)}"
        return ""

    def _arguments_with(self, schema: Schema) -> str:
        if self._form.syntax == "json":
            is_empty = schema.get("additionalProperties") is False and not schema.get("properties")
            # Write empty arguments as a literal, or a weak model fills the braces with whitespace.
            is_literal = is_empty and "patternProperties" not in schema
            return '"{}"' if is_literal else self._spellings.writer.schema(schema)
        rules = ElementRules if self._form.syntax == "elements" else LiteralRules
        return rules(self._spellings, self._form, schema).write()


def _longest_word(start: str) -> str:
    head = start.partition("{arguments}")[0]
    return max((text for kind, text in pieces(head) if kind == "text"), key=len, default="(")

"""Grammar expressions for a format's spellings, whose markers may be control tokens or text."""

import re
from collections.abc import Iterator, Mapping
from itertools import groupby

from tokenport.formats.descriptions import first_word, pieces
from tokenport.text.grammar.lark import LarkWriter
from tokenport.text.grammar.marker_regex import escape, text_without

# Whitespace has a bound, or a weak model writes it until its tokens run out.
GAP = r"(/[ \n]{1,2}/)?"
_INDENT = r"(/[ \t\n]{1,12}/)?"
_BETWEEN_TAGS = re.compile(r"(?<=..[>\]])(?=[<\[])")


class SpellingWriter:
    def __init__(self, writer: LarkWriter, spellings: tuple[str, ...]) -> None:
        self.writer, vocabulary = writer, writer.vocabulary
        used = vocabulary.control_ids - vocabulary.controls_outside(spellings)
        self._ids = {vocabulary.token_string(token): token for token in used}
        names = map(re.escape, sorted(self._ids, key=len, reverse=True))
        self._controls = re.compile(f"({'|'.join(names) or '(?!)'})")

    def spell(self, spelling: str, texts: Mapping[str, str] = {}, **expressions: str) -> str:
        """Return an expression for a spelling, with `texts` or `expressions` in its slots."""
        parts = []
        # Adjoining texts become one lexeme, since the lexer never goes back to a shorter one.
        for is_text, run in groupby(self._parts(spelling, texts, expressions), lambda x: x[0]):
            values = [value for _, value in run]
            parts += [self.writer.text("".join(values))] if is_text else values
        return " ".join(filter(None, parts))

    def any_of(self, spellings: tuple[str, ...]) -> str:
        return f"({' | '.join(map(self.spell, spellings))})"

    def first_tag(self, spelling: str) -> str:
        """Return the start of a spelling at which the free text before it ends."""
        word = first_word(spelling)
        control = self._controls.match(word)
        gap = _BETWEEN_TAGS.search(word, control.end() if control else 0)
        return word[: gap.start()] if gap else word

    def split_at_control(self, marker: str) -> tuple[str, str]:
        """Return a marker's text before any control token, and an expression for the rest."""
        text = self._controls.split(marker)[0]
        return text, self.spell(marker.removeprefix(text))

    def without(self, *markers: str) -> str:
        """Return an expression for any text that holds none of the markers."""
        return f"/{text_without(markers)}/"

    def through(self, marker: str, *others: str, start: str = "") -> str:
        """Return an expression for text without the markers, and then the first of them.

        The text begins with a match of the regex `start`.
        """
        markers, (text, rest) = (
            tuple(dict.fromkeys((marker, *others))),
            self.split_at_control(marker),
        )
        # Use one regex, since a lexer would give the marker's beginning to the text before it.
        regex = text_without(markers) + escape(text) if rest else text_without(markers, marker)
        return f"/{start}{regex}/ {rest}"

    def _parts(
        self, spelling: str, texts: Mapping[str, str], expressions: Mapping[str, str]
    ) -> Iterator[tuple[bool, str]]:
        """Yield each part with whether it is literal text. Else it is an expression."""
        before = ""
        for kind, text in pieces(spelling):
            if kind == "slot":
                yield text in texts, texts[text] if text in texts else expressions[text]
            elif kind == "text":
                for at, part in enumerate(self._controls.split(text)):
                    if part:
                        yield (False, f"<[{self._ids[part]}]>") if at % 2 else (True, part)
            elif "\n" in text:
                yield False, GAP if len(text) <= 2 else _INDENT
            else:
                yield (False, '" "?') if before.endswith((",", ":")) else (True, text)
            before = text

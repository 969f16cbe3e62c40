"""Reads a custom tool's text out of the JSON arguments that the model's call was parsed to."""

import re
from contextlib import suppress

import msgspec

from tokenport.text.grammar.text_input import INPUT

_OPENING = re.compile(rf'\s*\{{\s*"{INPUT}"\s*:\s*"')
_LONGEST_OPENING = 64
# A pair of surrogates counts as one escape, since half of one is no text.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]++|\\[^u]|\\u[dD][89abAB]\w\w\\u\w{4}|\\u(?![dD][89abAB])\w{4})*+'
)


class CustomInput:
    """An incremental reader. Its pieces are the same however the arguments are cut."""

    def __init__(self) -> None:
        self._held, self._has_opened, self._has_ended = "", False, False
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def feed(self, arguments: str) -> str:
        """Return the text that a further piece of the arguments adds."""
        if self._has_ended:
            return ""
        self._held += arguments
        if not self._has_opened:
            if not (opening := _OPENING.match(self._held, 0, _LONGEST_OPENING)):
                self._has_ended = len(self._held) >= _LONGEST_OPENING
                return ""
            self._held, self._has_opened = self._held[opening.end() :], True
        whole = _WHOLE_CHARACTERS.match(self._held)
        assert whole
        self._held = self._held[whole.end() :]
        self._has_ended = self._held.startswith('"')
        try:
            return self._add(msgspec.json.decode(f'"{whole[0]}"', type=str))
        except msgspec.DecodeError:
            self._has_ended = True
            return ""

    def finish(self, arguments: str) -> str:
        """Return what is left, given all the arguments of a call that is whole."""
        if self._has_opened:
            return ""
        # The model used another name than `input`, or wrote further arguments first.
        with suppress(msgspec.DecodeError):
            values = msgspec.json.decode(arguments, type=dict)
            value = values.get(INPUT, *values.values()) if len(values) == 1 else values.get(INPUT)
            if isinstance(value, str) or not values:
                return self._add(value or "")
        return self._add(arguments)

    def _add(self, piece: str) -> str:
        self._pieces.append(piece)
        return piece

"""Remembers the ids of long conversations, piece by piece, so that a turn tokenises only its end.

A tokenizer splits at control tokens before anything else, so no id depends on what lies beyond one.
Neighbouring pieces overlap by such a token, and so each is tokenised with its true surroundings.
"""

import sys
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property

from tokenport.text.budget import charge_budget
from tokenport.text.lru_cache import LruCache
from tokenport.text.tokenizer.base import Text, Tokenizer

_PIECE_CHARS = 2048
_MOST_BYTES = 2**25
# What an entry, and each control token in its key, takes besides the text and the ids.
_ENTRY_BYTES, _CONTROL_BYTES = 400, 160
_Control = tuple[int, int, int]


class EncodingCache:
    """A model's cache, which drops the least recently used. Any thread may use it."""

    def __init__(
        self, tokenizer: Tokenizer, most_bytes: int = _MOST_BYTES, piece_chars: int = _PIECE_CHARS
    ) -> None:
        self._tokenizer, self._piece_chars = tokenizer, piece_chars
        self._pieces: LruCache[array[int]] = LruCache(most_bytes)
        self._stands_alone: dict[int, bool] = {}

    def encode(self, text: Text, salt: str) -> list[int]:
        """Return the tokenizer's ids. Texts with different salts share nothing, not even time."""
        ids: list[int] = []
        start, first = 0, list[int]()
        for cut in [*self._cuts(text), None]:
            end, last = (cut[1], [cut[2]]) if cut else (len(text.string), [])
            piece = text.between(start, end)
            own = self._ids(piece, salt) if cut else self._tokenizer.encode(piece).ids
            # A control token may count as one only between words, or after normalising.
            if own[: len(first)] != first or own[len(own) - len(last) :] != last:
                return self._tokenizer.encode(text).ids
            ids += own[len(first) :]
            start, first = cut[0] if cut else end, last
        return ids

    def _cuts(self, text: Text) -> Iterator[_Control]:
        """Yield the first control token after each stretch, which later text cannot move."""
        position = self._piece_chars
        while position < len(text.string) and (cut := self._next_control(text, position)):
            if is_safe := self._is_in_no_other_token(cut[2]):
                yield cut
            position = cut[1] + self._piece_chars * is_safe

    def _next_control(self, text: Text, position: int) -> _Control | None:
        if text.controls is not None:
            at = bisect_left(text.controls, (position,))
            return text.controls[at] if at < len(text.controls) else None
        vocabulary = self._tokenizer.vocabulary
        match = vocabulary.any_control.search(text.string, position)
        return match and (*match.span(), vocabulary.control_named[match[0]])

    def _is_in_no_other_token(self, token: int) -> bool:
        """A token that reaches past it on both sides would be seen in neither piece."""
        if token not in self._stands_alone:
            count = self._all_tokens.count(self._tokenizer.vocabulary.piece(token))
            self._stands_alone[token] = count == 1
        return self._stands_alone[token]

    @cached_property
    def _all_tokens(self) -> bytes:
        vocabulary = self._tokenizer.vocabulary
        return b"\xff".join(map(vocabulary.piece, range(len(vocabulary))))

    def _ids(self, piece: Text, salt: str) -> list[int]:
        key = salt, piece
        if known := self._pieces.get(key):
            return known.tolist()
        charge_budget()
        packed = array("I", ids := self._tokenizer.encode(piece).ids)
        self._pieces.put(key, packed, _size(key, packed))
        return ids


def _size(key: tuple[str, Text], ids: "array[int]") -> int:
    salt, piece = key
    # Not the strings' own sizes, which grow when the tokenizer asks for their UTF-8.
    text = (len(piece.string) + len(salt)) * (1 if piece.string.isascii() else 6)
    return _ENTRY_BYTES + text + sys.getsizeof(ids) + _CONTROL_BYTES * len(piece.controls or ())

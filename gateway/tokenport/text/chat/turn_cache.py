"""Remembers what was worked out for the turns that came with their ids.

Each such turn takes a rendering of the conversation before it, so without this every request of
a long conversation would cost the square of its length.
"""

from array import array
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

from tokenport.text.chat.renderer import ChatInput
from tokenport.text.lru_cache import LruCache

_MOST_IDS = 2**22
# What an entry takes besides its ids, counted in ids.
_ENTRY_SIZE = 100


class EncodedTurn(NamedTuple):
    segment: Sequence[int]
    """The ids of what the template writes between the turn before and this one."""
    characters: int
    ids: Sequence[int] | None
    """The turn's own ids, or None if they did not fit its text."""

    @property
    def size(self) -> int:
        return _ENTRY_SIZE + len(self.segment) + len(self.ids or ())


class TurnKeys:
    """The keys of one conversation's turns, in order. Each stands for all up to its turn."""

    def __init__(self, conversation: ChatInput, salt: str) -> None:
        self._messages, self._hashed = conversation.messages, 0
        self._hash = blake2b(digest_size=16)
        self._add(salt, conversation.tools, conversation.variables)

    def key_of(self, index: int, sent_ids: object) -> bytes:
        self._add(self._messages[self._hashed : index + 1], sent_ids)
        self._hashed = index + 1
        return self._hash.digest()

    def _add(self, *values: object) -> None:
        self._hash.update(repr(values).encode())


class TurnCache:
    """A model's cache, which drops the least recently used. Any thread may use it."""

    def __init__(self, most_ids: int = _MOST_IDS) -> None:
        self._turns = LruCache[EncodedTurn](most_ids)

    def get(self, key: bytes) -> EncodedTurn | None:
        return self._turns.get(key)

    def put(self, key: bytes, turn: EncodedTurn) -> None:
        ids = None if turn.ids is None else array("I", turn.ids)
        packed = EncodedTurn(array("I", turn.segment), turn.characters, ids)
        self._turns.put(key, packed, packed.size)

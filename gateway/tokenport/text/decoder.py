"""Turns tokens into text, one at a time."""

import codecs
from collections.abc import Sequence

from tokenport.text.vocabulary import Vocabulary, is_continuation_byte

_Utf8 = codecs.getincrementaldecoder("utf-8")


class TextDecoder:
    """Gives out whole characters only. Bytes that can never form one become U+FFFD."""

    def __init__(self, vocabulary: Vocabulary, after: Sequence[int] = (), offset: int = 0) -> None:
        self._utf8 = _Utf8("replace")
        self._length = offset
        # The ids before may end inside a character, which has at most three bytes left over.
        self._utf8.decode(b"".join(map(vocabulary.piece, after[-3:])))

    def feed(self, piece: bytes) -> tuple[str, int]:
        """The text that a token's bytes complete, and the token's offset in the whole text."""
        broken = self.flush() if piece and not is_continuation_byte(piece[0]) else ""
        offset, text = self._length, self._utf8.decode(piece)
        self._length += len(text)
        return broken + text, offset

    def flush(self) -> str:
        text = self._utf8.decode(b"", final=True)
        self._length += len(text)
        return text

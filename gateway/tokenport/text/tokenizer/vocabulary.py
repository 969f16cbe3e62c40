"""The mapping from token ids to their bytes and display strings."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache


class Vocabulary:
    """A tokenizer's tokens: each one's bytes (its piece), and which are control tokens."""

    def __init__(
        self, pieces: list[bytes], control_ids: Iterable[int], named_ids: Mapping[str, int]
    ) -> None:
        self._pieces = pieces
        self.control_ids = frozenset(control_ids)
        self.named_ids = dict(named_ids)
        """The ids of tokens such as `bos`, which a chat template knows as `bos_token`."""
        self.longest_piece = max(map(len, pieces))
        self.token_string = lru_cache(maxsize=len(pieces))(self._token_string)
        """Returns a token's string for replies: its text, or its bytes if they are not UTF-8."""
        self.byte_values = lru_cache(maxsize=len(pieces))(lambda token: tuple(self.piece(token)))
        self.controls_outside = lru_cache(self._controls_outside)
        """Returns the ids of the control tokens that occur in none of the given texts."""

    def __len__(self) -> int:
        return len(self._pieces)

    @cached_property
    def control_named(self) -> dict[str, int]:
        """The id of each control token, by its text."""
        return {self.token_string(token): token for token in self.control_ids}

    @cached_property
    def any_control(self) -> re.Pattern[str]:
        """A pattern for the text of any control token, which prefers the longest."""
        names = sorted(self.control_named, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, names)) or "(?!)")

    def piece(self, token: int) -> bytes:
        """Return a token's bytes, which are empty for an id that only pads the vocabulary."""
        return self._pieces[token] if token < len(self._pieces) else b""

    def _controls_outside(self, texts: tuple[str, ...]) -> frozenset[int]:
        joined = "\0".join(texts)
        return self.control_ids - {at for name, at in self.control_named.items() if name in joined}

    def _token_string(self, token: int) -> str:
        if not (piece := self.piece(token)):
            return token_id_string(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def token_id_string(token: int) -> str:
    return f"token_id:{token}"


def is_continuation_byte(byte: int) -> bool:
    return byte & 0xC0 == 0x80

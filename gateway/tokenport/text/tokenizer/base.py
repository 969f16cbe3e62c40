"""The tokenizer interface that the gateway uses, and its input and output types."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property

from msgspec import Struct

from tokenport.text.tokenizer.detokenizer import IncrementalDetokenizer
from tokenport.text.tokenizer.vocabulary import Vocabulary

Span = tuple[int, int]


class Text(Struct, frozen=True):
    """A string to tokenize, with the positions of its control tokens."""

    string: str
    controls: tuple[tuple[int, int, int], ...] | None = None
    """The start, end and id of each control token.

    If None, all text that looks like a control token is encoded as one.
    """

    def part_from(self, start: int) -> "Text":
        """Return the text from character `start` on."""
        return Text(self.string[start:], self._controls_from(start))

    def between(self, start: int, end: int) -> "Text":
        """Return a part of the text, whose ends are not inside a control token."""
        if (controls := self.controls) is not None:
            inside = controls[bisect_left(controls, (start,)) : bisect_left(controls, (end,))]
            controls = tuple((first - start, last - start, token) for first, last, token in inside)
        return Text(self.string[start:end], controls)

    def after_line_break(self) -> "Text":
        """Return the text with a line break put before it."""
        return Text("\n" + self.string, self._controls_from(-1))

    def _controls_from(self, start: int) -> tuple[tuple[int, int, int], ...] | None:
        if self.controls is None:
            return None
        moved = ((first - start, last - start, token) for first, last, token in self.controls)
        return tuple(control for control in moved if control[0] >= 0)


class Encoding(Struct, frozen=True):
    """The token ids of a text, and optionally their character offsets."""

    ids: list[int]
    spans: list[Span]
    """The range of characters that each token covers. It is empty unless spans were requested."""

    def first_token_past(self, position: int) -> int:
        """Return the index of the first token that covers any character from `position` on."""
        return bisect_right(self.spans, position, key=lambda span: span[1])


class Tokenizer(ABC):
    """The base class of the `tokenizer.json` and GGUF tokenizers."""

    vocabulary: Vocabulary
    prefix_ids: list[int]
    """The special tokens that go before a text, such as BOS. `encode` does not add them."""
    suffix_ids: list[int]
    """The special tokens that go after a text, such as EOS. `encode` does not add them."""
    is_blocking = False
    """Whether encoding even a short text may block, and so must run off the event loop."""

    @abstractmethod
    def encode(self, text: Text, spans: bool = False) -> Encoding:
        """Tokenize the text, without adding special tokens."""

    def close(self) -> None:  # noqa: B027
        """End any process that the tokenizer started."""

    @cached_property
    def adds_space(self) -> bool:
        """Whether the tokenizer puts a space before the text, as SentencePiece does."""
        return self._bytes(self.encode(Text("a")).ids) == b" a"

    def missing_prefix_ids(self, ids: list[int]) -> list[int]:
        """Return the special tokens to put before `ids`: `prefix_ids`, unless already there.

        A second BOS would change every logprob.
        """
        return [] if ids[: len(self.prefix_ids)] == self.prefix_ids else self.prefix_ids

    def encode_continuation(self, string: str) -> list[int]:
        """Return the ids of a string that follows other text, without a leading space."""
        return self.encode_following(Text(string)).ids

    def encode_following(self, text: Text, spans: bool = False) -> Encoding:
        """Tokenize text that follows other text, and so must not gain a leading space."""
        if self.adds_space:
            lead, both = self.encode(Text("\n")).ids, self.encode(text.after_line_break(), spans)
            if lead and both.ids[: len(lead)] == lead:
                moved = [(start - 1, end - 1) for start, end in both.spans[len(lead) :]]
                return Encoding(both.ids[len(lead) :], moved)
        return self.encode(text, spans)

    def decode(self, ids: Sequence[int], final: bool = True) -> tuple[str, list[int]]:
        """Detokenize the ids that begin a text, and return it with each token's offset.

        If `final` is false, an incomplete last character is left for the output to complete.
        """
        decoder, pieces = (
            IncrementalDetokenizer(self.vocabulary),
            list(map(self.vocabulary.piece, ids)),
        )
        if pieces and self.adds_space:
            pieces[0] = pieces[0].removeprefix(b" ")
        parts, offsets = [], []
        for piece in pieces:
            text, offset = decoder.feed(piece)
            parts.append(text)
            offsets.append(offset)
        return "".join(parts) + (decoder.flush() if final else ""), offsets

    def _bytes(self, ids: Sequence[int]) -> bytes:
        return b"".join(map(self.vocabulary.piece, ids))

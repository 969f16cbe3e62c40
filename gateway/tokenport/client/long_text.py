"""Tokenises a text that is too long for one request, in overlapping pieces."""

from array import array
from collections.abc import Callable, Iterable

from tokenport.client.gateway_calls import Call, GatewayError

# The default of the gateway's max_text_chars.
_LONGEST_PIECE = 4_000_000
_SHORTEST_PIECE = 64
_TOKENS_TO_AGREE = 8


def tokenize_long(text: str, tokenize: Callable[[str], Call[list[int]]]) -> Call["array[int]"]:
    """Return the ids of the whole text. The pieces shrink until the gateway's limits allow them."""
    ids, end, size = array("i"), 0, min(len(text), _LONGEST_PIECE)
    while end < len(text):
        start = max(end - size // 4, 0)
        try:
            piece = yield from tokenize(text[start : start + size])
            overlap = (yield from tokenize(text[start:end])) if end else []
        except GatewayError as error:
            is_too_long = error.status == 413 or (error.status, error.code) == (
                400,
                "limit_exceeded",
            )
            if not is_too_long or (size := size // 2) < _SHORTEST_PIECE:
                raise
            continue
        seam = _find_seam(ids, overlap, piece, end) if end else 0
        del ids[len(ids) - len(overlap) + seam :]
        ids.extend(piece[seam:])
        end = start + size
    return ids


def _find_seam(before: "array[int]", overlap: list[int], after: list[int], end: int) -> int:
    """Return a position in `overlap` around which the cuts on both sides have changed no token.

    The overlap ends at the same character as `before`, and begins at the same one as `after`. So
    tokens that all three share stand at one place in the text, even if the text repeats itself.
    """
    first = len(overlap) - _shared_length(reversed(before), reversed(overlap))
    last = _shared_length(after, overlap)
    if last - first < _TOKENS_TO_AGREE:
        raise ValueError(
            f"The text cannot be tokenised exactly in pieces: before character {end:,}, its tokens "
            "depend on where it is cut. Raise the gateway's max_text_chars and max_text_tokens."
        )
    return (first + last) // 2


def _shared_length(one: Iterable[int], other: Iterable[int]) -> int:
    count = 0
    for left, right in zip(one, other, strict=False):
        if left != right:
            break
        count += 1
    return count

"""Cuts the tokens of one window into timed segments, as transformers' `generate` does.

Two timestamps in a row end one segment and start the next. If the window ends inside a segment,
that one is dropped, and the next window starts where the last whole one ended.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from tokenport.generation.transcription.spectrogram import FRAMES_PER_TOKEN


@dataclass(frozen=True, slots=True)
class TimedTokens:
    """A segment's tokens, timestamps included, and its frames within the window."""

    ids: list[int]
    start: int
    end: int


def count_settled(ids: Sequence[int], zero: int) -> int:
    """Return how many of a window's ids so far are kept, whatever follows them.

    `zero` is the id of the first timestamp.
    """
    starts = _later_starts(ids, zero)
    return starts[-1] + 1 if starts else len(ids)


def split_window(ids: list[int], zero: int, frames: int) -> tuple[list[TimedTokens], int]:
    """Return the segments of a window of `frames` frames, and how far on the next window starts."""

    def frame(token: int) -> int:
        return max(0, token - zero) * FRAMES_PER_TOKEN

    if not (starts := _later_starts(ids, zero)):
        last = next((frame(token) for token in reversed(ids) if token >= zero), 0)
        return [TimedTokens(ids, 0, last or frames - frames % FRAMES_PER_TOKEN)], frames
    is_whole = ids[-2] < zero <= ids[-1]
    edges = [0, *starts, len(ids)] if is_whole else [0, *starts]
    segments = [TimedTokens(ids[a:b], frame(ids[a]), frame(ids[b - 1])) for a, b in pairwise(edges)]
    if is_whole:
        return segments, frames
    # The dropped segment's start time stays in the output.
    segments[-1].ids.append(ids[starts[-1]])
    # A step of 0 would repeat this window for ever.
    return segments, segments[-1].end or frames


def _later_starts(ids: Sequence[int], zero: int) -> list[int]:
    """Return the position of each timestamp that follows another."""
    return [at for at, pair in enumerate(pairwise(ids), start=1) if min(pair) >= zero]

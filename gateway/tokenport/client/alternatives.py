"""The likeliest tokens at each position, read from a reply into arrays."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MINUS_INFINITY = -9999.0
"""The number that the gateway writes for minus infinity."""
NO_TOKEN = -1
_ID_SPELLING = re.compile(r"token_id:([0-9]+)")


@dataclass(frozen=True, eq=False, slots=True)
class SequenceLogprobs:
    """The logprob of each token of a sequence but the first, with its alternatives."""

    logprobs: NDArray[np.float32]
    top_token_ids: NDArray[np.int64]
    """A row for each of `logprobs`, with the likeliest token first."""
    top_logprobs: NDArray[np.float32]
    weight_version: str
    scores: NDArray[np.float32] | None = None
    logits: NDArray[np.float32] | None = None
    hidden_states: NDArray[np.float32] | None = None
    attentions: NDArray[np.float32] | None = None
    """The model's own tensors, where `output_scores` and the like asked for them."""


def of_choice(choice: dict[str, Any], count: int) -> dict[str, Any]:
    """Return the fields of `Experience` that hold a choice's alternatives, if it has any.

    Completions list the sampled token after the `count` likeliest, so there the rest is cut off.
    """
    logprobs = choice.get("logprobs") or {}
    rows = [list((row or {}).items())[:count] for row in logprobs.get("top_logprobs") or ()]
    rows += [
        [(each["token"], each["logprob"]) for each in entry.get("top_logprobs") or ()]
        for entry in logprobs.get("content") or ()
    ]
    if not any(rows):
        return {}
    names = [[name for name, _ in row] for row in rows]
    values = padded([[value for _, value in row] for row in rows], MINUS_INFINITY, np.float32)
    if not all(_ID_SPELLING.fullmatch(name) for row in names for name in row):
        return {"top_logprobs": values, "top_tokens": names}
    ids = [[int(name.partition(":")[2]) for name in row] for row in names]
    return {"top_logprobs": values, "top_token_ids": padded(ids, NO_TOKEN, np.int64)}


def of_scores(scored: dict[str, Any], start: int, count: int) -> dict[str, Any]:
    """Return the alternatives in a result of /v1/logprobs, from the position `start` on."""
    rows = scored["top_logprobs"][start:]
    ids, values = ([[each[key] for each in row] for row in rows] for key in ("id", "logprob"))
    return {
        "top_token_ids": padded(ids, NO_TOKEN, np.int64, count),
        "top_logprobs": padded(values, MINUS_INFINITY, np.float32, count),
    }


def padded(rows: Sequence[Any], filler: float, dtype: Any, width: int = 0) -> NDArray[Any]:
    """Return the rows as one array, with the shorter ones filled up."""
    array = np.full((len(rows), max([width, *map(len, rows)])), filler, dtype)
    for at, row in enumerate(rows):
        array[at, : len(row)] = row
    return array

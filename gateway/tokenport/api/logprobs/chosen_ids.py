"""Reads `logprob_token_ids` of /v1/logprobs, which comes in three depths of lists."""

from typing import Any

from tokenport.errors import ApiError
from tokenport.models.model import Model

_PARAM = "logprob_token_ids"


def for_each_result(given: list[Any] | None, results: int) -> list[Any]:
    first_row = next((each for each in given or () if each), None)
    is_nested = isinstance(first_row, list) and not isinstance(first_row[0], int)
    if not (given and is_nested):
        return [given] * results
    if len(given) != results:
        raise ApiError(f"{_PARAM} has lists for {len(given)} results, not {results}.", _PARAM)
    return given


def chosen_rows(
    model: Model, given: list[Any] | None, start: int, length: int
) -> tuple[tuple[int, ...], ...]:
    """Return one result's `Scoring.chosen`. The rows may be for all its tokens, or the scored."""
    if not given:
        return ()
    if isinstance(given[0], int):
        rows = [given]
    elif len(given) in (length, length - start):
        rows = given[len(given) - (length - start) :]
    else:
        counts = f"{length} tokens, of which the last {length - start} are scored"
        raise ApiError(f"{_PARAM} has {len(given)} lists, but the result has {counts}.", _PARAM)
    model.check_ids((token for row in rows for token in row or ()), _PARAM)
    return tuple(tuple(row or ()) for row in rows)

"""Logprobs, ranks and top logprobs, computed so that only those asked for leave the device."""

from collections.abc import Sequence

from tokenport_adapters.errors import EngineError
from tokenport_adapters.local.sampling.arrays import (
    Array,
    array_module,
    gather,
    largest,
    log_softmax,
    on_device_of,
)
from tokenport_adapters.protocol import Alternatives, Job, Logprob

Chosen = Sequence[tuple[int, ...]]
"""Further ids to score in each row, or no rows at all."""

NOT_FINITE = "the model produced NaN or infinite logits"
# Each temporary array holds this many rows of the vocabulary's width.
_ROWS_AT_ONCE = 16


def check_logits(rows: Array) -> None:
    """Raise `EngineError` if a row of logits cannot be sampled from."""
    xp = array_module(rows)
    # A row's maximum is finite unless the row holds NaN or +inf, or nothing but -inf.
    if not xp.isfinite(xp.amax(rows, axis=-1)).all():
        raise EngineError(NOT_FINITE)


def usable_logits(rows: Array, job: Job) -> Array:
    """Return the logits, made finite if the job asks for that, and else checked."""
    if job.sampling.remove_invalid_values:
        return array_module(rows).nan_to_num(rows)
    check_logits(rows)
    return rows


def score(
    rows: Array, tokens: list[int], top: int, temperature: float, chosen: Chosen = ()
) -> list[Logprob]:
    """Return each token's logprob under its own row of logits."""
    entries: list[Logprob] = []
    for start in range(0, len(tokens), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        logprobs = log_softmax(rows[part], temperature)
        entries += gather_logprobs(logprobs, tokens[part], top, chosen[part])
    return entries


def gather_logprobs(
    logprobs: Array, tokens: list[int], top: int, chosen: Chosen = ()
) -> list[Logprob]:
    """Return each token's logprob, rank and `top` alternatives, from its row of logprobs."""
    values = gather(logprobs, on_device_of(logprobs, tokens)[:, None])
    ranks = (logprobs > values).sum(axis=-1) + 1
    columns = [values[:, 0].tolist(), ranks.tolist(), alternatives(logprobs, top)]
    if chosen:
        columns.append([_pairs(logprobs[at], ids) for at, ids in enumerate(chosen)])
    return [Logprob(*entry) for entry in zip(*columns, strict=True)]


def _pairs(row: Array, ids: tuple[int, ...]) -> Alternatives:
    return list(zip(ids, row[on_device_of(row, ids)].tolist(), strict=True))


def alternatives(logprobs: Array, count: int) -> list[Alternatives]:
    """Return each row's top `count` logprobs with their ids, most likely first.

    In a tie the lower id comes first, so a shorter list is always the start of a longer one.
    """
    if count == 0:
        return [[] for _ in range(len(logprobs))]
    # One extra id shows whether a tie spans the cutoff. argmax already takes the lowest id.
    ids = largest(logprobs, 1 if count == 1 else min(count + 1, logprobs.shape[-1]))
    rows = [
        sorted(zip(row_ids, values, strict=True), key=lambda pair: (-pair[1], pair[0]))
        for row_ids, values in zip(ids.tolist(), gather(logprobs, ids).tolist(), strict=True)
    ]
    return [_break_ties(pairs, logprobs[at], count) for at, pairs in enumerate(rows)]


def _break_ties(pairs: Alternatives, row: Array, count: int) -> Alternatives:
    """Return the first `count` pairs, taking the lowest ids if a tie spans the cutoff."""
    if len(pairs) <= count or (edge := pairs[count][1]) != pairs[count - 1][1]:
        return pairs[:count]
    above = [pair for pair in pairs if pair[1] > edge]
    equal = array_module(row).where(row == edge)[0][: count - len(above)]
    return above + [(token, edge) for token in equal.tolist()]

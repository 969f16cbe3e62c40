"""The filters of `filters.py` for a batch of tensors, each row with its own settings.

No shape depends on a value, so the host never waits for the device.
"""

import math
from collections.abc import Sequence
from functools import partial

from tokenport_adapters.local.sampling.arrays import Array, as_column, log_softmax
from tokenport_adapters.protocol import Sampling


def filter_rows(scores: Array, samplings: Sequence[Sampling]) -> None:
    """Set the excluded scores to -inf, in place. Each row's largest score must be 0."""
    column, width = partial(as_column, scores), scores.shape[1]
    if any(each.min_p > 0 for each in samplings):
        _drop(scores, scores < column([each.min_p for each in samplings]).log())
    if any(counts := [each.top_k if 0 < each.top_k < width else 0 for each in samplings]):
        count = column(counts, "int64")
        edge = scores.topk(max(counts)).values.gather(1, (count - 1).clamp(min=0))
        _drop(scores, (scores < edge) & (count > 0))
    if any(each.top_p < 1 for each in samplings):
        logprobs = log_softmax(scores)
        _keep_mass(scores, logprobs, -logprobs, column([each.top_p for each in samplings]))
    if any(each.typical_p < 1 for each in samplings):
        logprobs = log_softmax(scores)
        distance = abs(logprobs + _entropy(logprobs))
        _keep_mass(scores, logprobs, distance, column([each.typical_p for each in samplings]))
    if any(each.epsilon_cutoff > 0 for each in samplings):
        floor = column([each.epsilon_cutoff for each in samplings]).log()
        _drop_unlikely(scores, log_softmax(scores), floor)
    if any(each.eta_cutoff > 0 for each in samplings):
        logprobs, log_eta = log_softmax(scores), column([x.eta_cutoff for x in samplings]).log()
        _drop_unlikely(scores, logprobs, log_eta.minimum(log_eta / 2 - _entropy(logprobs)))


def _drop(scores: Array, excluded: Array) -> None:
    scores.masked_fill_(excluded, -math.inf)


def _drop_unlikely(scores: Array, logprobs: Array, floor: Array) -> None:
    _drop(scores, logprobs < floor.minimum(logprobs.amax(1, keepdim=True)))


def _keep_mass(scores: Array, logprobs: Array, cost: Array, mass: Array) -> None:
    """Keep the tokens of least cost that together reach `mass`, and all that tie with the last."""
    ordered, order = cost.sort(dim=1)
    running = logprobs.gather(1, order).exp().cumsum(1)
    last = (running < mass).sum(1, keepdim=True).clamp(max=scores.shape[1] - 1)
    _drop(scores, (cost > ordered.gather(1, last)) & (mass < 1))


def _entropy(logprobs: Array) -> Array:
    return -(logprobs.exp() * logprobs.nan_to_num(neginf=0.0)).sum(1, keepdim=True)

"""The sampling filters: min-p, top-k, top-p, typical-p, and the epsilon and eta cutoffs.

Each filter sees the distribution that the earlier ones left, renormalised.
"""

import math

from tokenport_adapters.local.sampling.arrays import (
    Array,
    array_module,
    descending,
    largest,
    log_softmax,
)
from tokenport_adapters.protocol import Sampling


def apply_filters(logits: Array, sampling: Sampling) -> None:
    """Set the excluded logits to -inf, in place. Tokens that tie at a filter's edge all stay."""
    if sampling.min_p > 0:
        _drop_below(logits, logits.max() + math.log(sampling.min_p))
    if 0 < sampling.top_k < len(logits):
        _drop_below(logits, logits[largest(logits, sampling.top_k)].min())
    if sampling.top_p < 1:
        _top_p(logits, sampling.top_p)
    if sampling.typical_p < 1:
        _typical_p(logits, sampling.typical_p)
    if sampling.epsilon_cutoff > 0:
        _drop_unlikely(logits, log_softmax(logits), math.log(sampling.epsilon_cutoff))
    if sampling.eta_cutoff > 0:
        logprobs, log_eta = log_softmax(logits), math.log(sampling.eta_cutoff)
        _drop_unlikely(logits, logprobs, min(log_eta, log_eta / 2 - _entropy(logprobs)))


def negligible_share(mass: float, count: int) -> float:
    """Return a probability below which top-p keeps no token: all such hold less than 1 - mass."""
    return (1 - mass) / count / math.e


def _drop_below(logits: Array, floor: Array) -> None:
    logits[logits < floor] = -math.inf


def _drop_unlikely(logits: Array, logprobs: Array, floor: float) -> None:
    logits[logprobs < min(floor, float(logprobs.max()))] = -math.inf


def _top_p(logits: Array, mass: float) -> None:
    xp, best = array_module(logits), logits.max()
    weights = logits - best
    log_total = xp.log(xp.exp(weights, out=weights).sum())
    floor = math.log(negligible_share(mass, len(logits)))
    (ids,) = xp.where(logits >= best + log_total + floor)
    logprobs = logits[ids] - best - log_total
    ordered = descending(logprobs)
    kept = ids[logprobs >= ordered[_last_needed(ordered, mass)]]
    values = logits[kept]
    logits[:] = -math.inf
    logits[kept] = values


def _typical_p(logits: Array, mass: float) -> None:
    logprobs = log_softmax(logits)
    distance = abs(logprobs + _entropy(logprobs))
    order = distance.argsort()
    logits[distance > distance[order[_last_needed(logprobs[order], mass)]]] = -math.inf


def _last_needed(logprobs: Array, mass: float) -> int:
    """Return the index at which the cumulative probability reaches `mass`."""
    running = array_module(logprobs).exp(logprobs).cumsum(0)
    return min(int((running < mass).sum()), len(logprobs) - 1)


def _entropy(logprobs: Array) -> float:
    possible = logprobs[logprobs > -math.inf]
    return -float((array_module(possible).exp(possible) * possible).sum())

"""Draws the tokens of `sampler.py` from NumPy logits, in as few passes over them as it can.

Min-p, top-k and top-p leave few tokens. So a quick pass finds all that could stay, and the filters
and the draw then see only those.
"""

import math

import numpy as np
from msgspec.structs import replace

from tokenport_adapters.errors import EngineError, no_token_left
from tokenport_adapters.local.sampling.arrays import Array, copy_as_float64
from tokenport_adapters.local.sampling.batch_sampler import Sampled, SampleRequest
from tokenport_adapters.local.sampling.filters import apply_filters, negligible_share
from tokenport_adapters.local.sampling.logprobs import NOT_FINITE
from tokenport_adapters.local.sampling.penalties import adjust, needs_adjusting
from tokenport_adapters.local.sampling.sampler import DRAW_BLOCK, draw, exponentials, token_logprob
from tokenport_adapters.protocol import Job, Sampling

# The quick pass may be in float32, which cannot divide by a temperature far from 1.
_TEMPERATURES = 1e-6, 1e6
_BOLDER = 32


def can_sample_on_host(job: Job) -> bool:
    temperature = job.sampling.temperature
    is_usual = not temperature or _TEMPERATURES[0] < temperature < _TEMPERATURES[1]
    return is_usual and job.logprobs_mode == "raw" and not job.sampling.remove_invalid_values


def sample_on_host(logits: Array, request: SampleRequest) -> Sampled:
    job, output, forbidden = request
    # argmax takes NaN for the largest.
    scores, token = logits, int(logits.argmax())
    if not math.isfinite(logits[token]):
        return EngineError(NOT_FINITE)
    if forbidden is not None or needs_adjusting(job, output):
        adjust(scores := copy_as_float64(logits), job, output)
        if forbidden is not None:
            scores[forbidden] = -math.inf
        if scores[token := int(scores.argmax())] == -math.inf:
            return no_token_left(len(output))
    if job.sampling.temperature:
        token = _draw_filtered(scores, float(scores[token]), job, len(output))
    return token, token_logprob(logits, job, token)


def _draw_filtered(scores: Array, best: float, job: Job, position: int) -> int:
    sampling = job.sampling
    ids: Array | None = None
    if 0 < sampling.top_k < len(scores):
        ids = np.flatnonzero(scores >= np.partition(scores, -sampling.top_k)[-sampling.top_k])
    elif sampling.min_p:
        ids = np.flatnonzero(_rough_weights(scores, best, sampling) >= sampling.min_p / 2)
    elif sampling.top_p < 1:
        ids, weights = _nucleus(scores, best, sampling)
        if sampling.typical_p >= 1 and not (sampling.epsilon_cutoff or sampling.eta_cutoff):
            return _draw_among(ids, weights, job.seed, position)
        sampling = replace(sampling, top_p=1.0)
    values = _scaled(scores if ids is None else scores[ids], best, sampling)
    apply_filters(values, sampling)
    if ids is None:
        return draw(values, job.seed, position)
    kept = values > -math.inf
    return _draw_among(ids[kept], np.exp(values[kept] - values.max()), job.seed, position)


def _nucleus(scores: Array, best: float, sampling: Sampling) -> tuple[Array, Array]:
    """Return the ids that top-p keeps, and their weights."""
    rough, mass = _rough_weights(scores, best, sampling), sampling.top_p
    total = float(rough.sum())
    floor = total * negligible_share(mass, len(scores))
    # Most often a far higher floor leaves enough, with room to spare for rounding.
    (ids,) = (rough >= floor * _BOLDER).nonzero()
    if rough[ids].sum() < total * (mass + 1e-4):
        (ids,) = (rough >= floor).nonzero()
    rough[ids] = 0
    weights = np.exp(_scaled(scores[ids], best, sampling))
    ordered = np.sort(weights)[::-1]
    running = ordered.cumsum()
    last = running[:-1].searchsorted(mass * (running[-1] + float(rough.sum())))
    (kept,) = (weights >= ordered[last]).nonzero()
    return ids[kept], weights[kept]


def _draw_among(ids: Array, weights: Array, seed: int, position: int) -> int:
    """Return what `draw` would if only these ids, which ascend, had any weight."""
    totals = np.bincount(ids // DRAW_BLOCK, weights)
    noise = exponentials(seed, position, DRAW_BLOCK + len(totals))
    first = int((totals / noise[DRAW_BLOCK:]).argmax()) * DRAW_BLOCK
    inside = slice(*ids.searchsorted((first, first + DRAW_BLOCK)))
    return int(ids[inside][(weights[inside] / noise[ids[inside] - first]).argmax()])


def _rough_weights(scores: Array, best: float, sampling: Sampling) -> Array:
    """Return each token's weight, in the scores' own precision. The best token's is 1."""
    weights = scores - best
    if sampling.temperature != 1:
        weights /= sampling.temperature
    return np.exp(weights, out=weights)


def _scaled(scores: Array, best: float, sampling: Sampling) -> Array:
    values = np.subtract(scores, best, dtype=np.float64)
    if sampling.temperature != 1:
        values /= sampling.temperature
    return values

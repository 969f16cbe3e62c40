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
    ids, rest = _candidates(scores, best, sampling := job.sampling)
    values = np.subtract(scores if ids is None else scores[ids], best, dtype=np.float64)
    values /= sampling.temperature
    if rest:
        share = 1 + rest / float(np.exp(values).sum())
        sampling = replace(sampling, top_p=sampling.top_p * share)
    apply_filters(values, sampling)
    if ids is None:
        return draw(values, job.seed, position)
    kept = values > -math.inf
    ids, weights = ids[kept], np.exp(values[kept] - values.max())
    blocks, offsets = np.divmod(ids, DRAW_BLOCK)
    totals = np.bincount(blocks, weights)
    noise = exponentials(job.seed, position, DRAW_BLOCK + len(totals))
    inside = blocks == (totals / noise[DRAW_BLOCK:]).argmax()
    return int(ids[inside][(weights[inside] / noise[offsets[inside]]).argmax()])


def _candidates(scores: Array, best: float, sampling: Sampling) -> tuple[Array | None, float]:
    """Return ids among which are all that the filters keep, or None for the whole vocabulary.

    Also return the weight of the others, where top-p must count it. The best token's is 1.
    """
    if 0 < sampling.top_k < len(scores):
        return np.flatnonzero(scores >= np.partition(scores, -sampling.top_k)[-sampling.top_k]), 0
    if not sampling.min_p and sampling.top_p >= 1:
        return None, 0
    weights = scores - best
    if sampling.temperature != 1:
        weights /= sampling.temperature
    np.exp(weights, out=weights)
    if sampling.min_p:
        return np.flatnonzero(weights >= sampling.min_p / 2), 0
    total, mass = float(weights.sum()), sampling.top_p
    floor = total * negligible_share(mass, len(scores))
    # Most often a far higher floor leaves enough, with room to spare for rounding.
    ids = np.flatnonzero(weights >= floor * _BOLDER)
    if weights[ids].sum() < total * (mass + 1e-4):
        ids = np.flatnonzero(weights >= floor)
    weights[ids] = 0
    return ids, float(weights.sum())

"""Chooses a sequence's next token. The choice is a pure function of logits, seed and position."""

import math
from collections import Counter

import numpy as np

from tokenport_adapters.errors import no_token_left
from tokenport_adapters.local.arrays import Array, beside, copy_as_float64, library, log_softmax
from tokenport_adapters.local.filters import apply_filters
from tokenport_adapters.local.logprobs import describe
from tokenport_adapters.protocol import Job, Logprob

_BLOCK = 128


def sample(
    logits: Array, job: Job, output: list[int], forbidden: Array | None = None
) -> tuple[int, Logprob | None]:
    """The token after `output`, and its logprob if wanted. `forbidden` is a grammar's mask."""
    sampling = job.sampling
    scores = copy_as_float64(logits)
    _mask(scores, job, output)
    if forbidden is not None:
        scores[beside(scores, forbidden, "bool")] = -math.inf
    _penalise(scores, job, output)
    best = int(scores.argmax())
    if scores[best] == -math.inf:
        raise no_token_left(len(output))
    if sampling.temperature == 0:
        token = best
    else:
        scores -= float(scores[best])
        scores /= sampling.temperature
        apply_filters(scores, sampling)
        token = draw(scores, job.seed, len(output))
    if job.logprobs is None:
        return token, None
    if job.logprobs_mode == "raw" or sampling.temperature == 0:
        logprobs = log_softmax(logits)
    elif job.logprobs_mode == "temperature":
        logprobs = log_softmax(copy_as_float64(logits), sampling.temperature)
    else:
        logprobs = log_softmax(scores)
    return token, describe(logprobs[None], [token], job.logprobs)[0]


def draw(scores: Array, seed: int, position: int) -> int:
    """A sample from softmax(scores) by the Gumbel-max rule: first a block of ids, then an id.

    Unlike a draw from the cumulative distribution, this gives the same token for logits that
    differ by rounding, so engines agree. Two levels need far less noise than one.
    """
    xp = library(scores)
    blocks = -(-len(scores) // _BLOCK)
    weights = xp.zeros(blocks * _BLOCK, dtype=xp.float64, device=scores.device)
    weights[: len(scores)] = xp.exp(scores - scores.max())
    weights = weights.reshape(blocks, _BLOCK)
    # The ids' noise comes first, so that padding at the vocabulary's end changes nothing.
    noise = _exponentials(seed, position, _BLOCK + blocks)
    # argmax(weight / E) is argmax(log weight + Gumbel noise), without the logarithms.
    block = int((weights.sum(axis=1) / beside(scores, noise[_BLOCK:], "float64")).argmax())
    offset = int((weights[block] / beside(scores, noise[:_BLOCK], "float64")).argmax())
    return block * _BLOCK + offset


def _exponentials(seed: int, position: int, count: int) -> Array:
    # Raw bits, because NumPy promises a stable stream for those only.
    key = np.array([seed, position], dtype=np.uint64)
    bits = np.random.Philox(key=key).random_raw(count) >> np.uint64(12)
    return -np.log((bits + 0.5) / 2**52)


def _mask(scores: Array, job: Job, output: list[int]) -> None:
    sampling = job.sampling
    if sampling.allowed_token_ids:
        allowed = beside(scores, sampling.allowed_token_ids)
        kept = scores[allowed]
        scores[:] = -math.inf
        scores[allowed] = kept
    if banned := job.banned_after(output):
        scores[beside(scores, banned)] = -math.inf
    if sampling.logit_bias:
        ids, biases = zip(*sampling.logit_bias, strict=True)
        scores[beside(scores, ids)] += beside(scores, biases, "float64")


def _penalise(scores: Array, job: Job, output: list[int]) -> None:
    sampling = job.sampling
    if (penalty := sampling.repetition_penalty) != 1:
        seen = beside(scores, list({*job.prompt, *output}))
        values = scores[seen]
        scores[seen] = library(scores).where(values > 0, values / penalty, values * penalty)
    if output and (sampling.frequency_penalty or sampling.presence_penalty):
        ids, counts = zip(*Counter(output).items(), strict=True)
        by_frequency = beside(scores, counts, "float64") * sampling.frequency_penalty
        scores[beside(scores, ids)] -= by_frequency + sampling.presence_penalty

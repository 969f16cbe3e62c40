"""The sampler. A sequence's next token is a pure function of logits, seed and position."""

import math
import threading

import numpy as np

from tokenport_adapters.local.sampling.arrays import (
    Array,
    array_module,
    as_bytes,
    copy_as_float64,
    log_softmax,
    on_device_of,
)
from tokenport_adapters.local.sampling.filters import apply_filters
from tokenport_adapters.local.sampling.logprobs import gather_logprobs
from tokenport_adapters.protocol import Job, Logprob

DRAW_BLOCK = 128
_per_thread = threading.local()


def sample_token(
    logits: Array, scores: Array, job: Job, position: int
) -> tuple[int, Logprob | None]:
    """Return the next token, and its logprob if the job wants one.

    `logits` are the model's raw ones. `scores` are the logits after masks and penalties, and are
    overwritten.
    """
    sampling, best = job.sampling, int(scores.argmax())
    if sampling.temperature == 0:
        return best, token_logprob(logits, job, best)
    scores -= float(scores[best])
    if sampling.temperature != 1:
        scores /= sampling.temperature
    apply_filters(scores, sampling)
    token = draw(scores, job.seed, position)
    if job.logprobs_mode == "temperature":
        return token, token_logprob(copy_as_float64(logits), job, token, sampling.temperature)
    return token, token_logprob(scores if job.logprobs_mode == "processed" else logits, job, token)


def token_logprob(logits: Array, job: Job, token: int, temperature: float = 1.0) -> Logprob | None:
    """Return the token's logprob under `logits`, or None if the job wants no logprobs."""
    if job.logprobs is None:
        return None
    chosen = [job.chosen_ids] if job.chosen_ids else ()
    return gather_logprobs(log_softmax(logits, temperature)[None], [token], job.logprobs, chosen)[0]


def sampling_mask(scores: Array, job: Job, token: int) -> bytes:
    """Return the ids that `sample_token` drew among, from the scores as it left them."""
    if job.sampling.temperature == 0:
        return token.to_bytes(4, "little")
    return as_bytes(array_module(scores).where(scores > -math.inf)[0], "<i4")


def draw(scores: Array, seed: int, position: int) -> int:
    """Sample from softmax(scores) by the Gumbel-max rule: first a block of ids, then an id.

    Unlike a draw from the cumulative distribution, this gives the same token for logits that differ
    by rounding, so engines agree. Two levels need far less noise than one.
    """
    xp = array_module(scores)
    blocks = -(-len(scores) // DRAW_BLOCK)
    weights = xp.zeros(blocks * DRAW_BLOCK, dtype=xp.float64, device=scores.device)
    # After a filter few tokens are left, and exp is the costliest step.
    (left,) = xp.where(scores > -math.inf)
    left = left if len(left) < len(scores) else slice(len(scores))
    weights[left] = xp.exp(scores[left] - scores.max())
    weights = weights.reshape(blocks, DRAW_BLOCK)
    # The ids' noise comes first, so that padding at the vocabulary's end changes nothing.
    noise = on_device_of(scores, exponentials(seed, position, DRAW_BLOCK + blocks), "float64")
    # argmax(weight / E) is argmax(log weight + Gumbel noise), without the logarithms.
    block = int((weights.sum(axis=1) / noise[DRAW_BLOCK:]).argmax())
    offset = int((weights[block] / noise[:DRAW_BLOCK]).argmax())
    return block * DRAW_BLOCK + offset


def exponentials(seed: int, position: int, count: int) -> Array:
    """Return `count` exponentially distributed numbers that depend only on seed and position."""
    # A new generator would fetch entropy that it never uses, which takes longer than all else.
    if not (philox := getattr(_per_thread, "philox", None)):
        philox = _per_thread.philox = np.random.Philox(key=0)
        _per_thread.start = philox.state
    _per_thread.start["state"]["key"][:] = seed, position
    philox.state = _per_thread.start
    # This uses raw bits, because NumPy promises a stable stream for those only.
    bits = philox.random_raw(count) >> np.uint64(12)
    return -np.log((bits + 0.5) / 2**52)

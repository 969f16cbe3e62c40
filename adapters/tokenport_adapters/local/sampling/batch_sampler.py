"""Samples for all of a step's sequences at once, on the device, with one transfer to the host.

It draws the tokens of `sampler.py`. For logits in the host's memory `host_sampler.py` is faster,
since there a row at a time stays in the processor's cache.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenport_adapters.errors import EngineError, no_token_left
from tokenport_adapters.local.sampling.arrays import (
    Array,
    array_module,
    as_column,
    log_softmax,
    on_device_of,
)
from tokenport_adapters.local.sampling.batch_filters import filter_rows
from tokenport_adapters.local.sampling.logprobs import NOT_FINITE
from tokenport_adapters.local.sampling.penalties import adjust_rows
from tokenport_adapters.local.sampling.sampler import DRAW_BLOCK, exponentials
from tokenport_adapters.protocol import Job, Logprob, Sampling

_UNFILTERED = Sampling()


class SampleRequest(NamedTuple):
    job: Job
    output: list[int]
    forbidden: Array | None = None
    """The grammar's mask, as a NumPy array."""


Sampled = tuple[int, Logprob | None] | Exception
"""A token with its logprob, or the error with which that one sequence fails."""


def sample_batch(logits: Array, requests: Sequence[SampleRequest]) -> list[Sampled]:
    """Sample from each row of a float32 tensor."""
    torch, jobs = array_module(logits), [each.job for each in requests]
    if any(forgives := [job.sampling.remove_invalid_values for job in jobs]):
        logits = logits.nan_to_num().where(as_column(logits, forgives, "bool"), logits)
    scores = _adjusted(logits, requests)
    best, tokens = scores.amax(1), scores.argmax(1)
    if any(job.sampling.temperature for job in jobs):
        temperatures = as_column(scores, [job.sampling.temperature for job in jobs])
        scores -= best[:, None]
        scores /= torch.where(temperatures > 0, temperatures, 1.0)
        filter_rows(scores, [x.sampling if x.sampling.temperature else _UNFILTERED for x in jobs])
        tokens = torch.where(temperatures[:, 0] > 0, _draw(scores, requests), tokens)
    columns = [logits.amax(1)[:, None], best[:, None], tokens[:, None]]
    top = min(max(job.logprobs or 0 for job in jobs), logits.shape[1])
    if any(job.logprobs is not None for job in jobs):
        columns += _logprob_columns(_reported(logits, scores, jobs), tokens[:, None], top, jobs)
    rows = torch.cat([each.double() for each in columns], 1).tolist()
    return [_result(row, each, top) for row, each in zip(rows, requests, strict=True)]


def _adjusted(logits: Array, requests: Sequence[SampleRequest]) -> Array:
    scores = logits.double()
    adjust_rows(scores, [(each.job, each.output) for each in requests])
    if any(each.forbidden is not None for each in requests):
        free = np.zeros(scores.shape[1], bool)
        masks = np.stack([free if each.forbidden is None else each.forbidden for each in requests])
        scores.masked_fill_(on_device_of(scores, masks, "bool"), -math.inf)
    return scores


def _draw(scores: Array, requests: Sequence[SampleRequest]) -> Array:
    rows, width = scores.shape
    blocks = -(-width // DRAW_BLOCK)
    weights = scores.new_zeros((rows, blocks * DRAW_BLOCK))
    weights[:, :width] = (scores - scores.amax(1, keepdim=True)).exp()
    weights = weights.view(rows, blocks, DRAW_BLOCK)
    drawn = [exponentials(x.job.seed, len(x.output), DRAW_BLOCK + blocks) for x in requests]
    noise = on_device_of(scores, np.stack(drawn), "float64")
    block = (weights.sum(2) / noise[:, DRAW_BLOCK:]).argmax(1)
    within = weights.gather(1, block[:, None, None].expand(rows, 1, DRAW_BLOCK))[:, 0]
    # A row of NaN could point into the padding, and a gather there would fault the device.
    return (block * DRAW_BLOCK + (within / noise[:, :DRAW_BLOCK]).argmax(1)).clamp(max=width - 1)


def _reported(logits: Array, scores: Array, jobs: list[Job]) -> Array:
    """Return each row's logprobs in its job's `logprobs_mode`. A greedy job's are raw."""
    modes = [job.logprobs_mode if job.sampling.temperature else "raw" for job in jobs]
    if set(modes) == {"raw"}:
        return log_softmax(logits)
    pairs = zip(jobs, modes, strict=True)
    divisors = [job.sampling.temperature if mode == "temperature" else 1 for job, mode in pairs]
    scaled = (logits.double() - logits.amax(1, keepdim=True)) / as_column(scores, divisors)
    is_processed = as_column(scores, [mode == "processed" for mode in modes], "bool")
    return log_softmax(scores.where(is_processed, scaled))


def _logprob_columns(logprobs: Array, tokens: Array, top: int, jobs: list[Job]) -> list[Array]:
    """Return the logprob, the rank, the top ids and their values, and the chosen ids' values."""
    values = logprobs.gather(1, tokens)
    columns = [values, (logprobs > values).sum(1, keepdim=True) + 1]
    if top:
        ids = _likeliest(logprobs, top)
        columns += [ids, logprobs.gather(1, ids)]
    if most := max(len(job.chosen_ids) for job in jobs):
        padded = [job.chosen_ids + (0,) * (most - len(job.chosen_ids)) for job in jobs]
        columns.append(logprobs.gather(1, on_device_of(logprobs, padded)))
    return columns


def _likeliest(logprobs: Array, count: int) -> Array:
    """Return each row's `count` likeliest ids, in no order. A tie goes to the lower ids."""
    torch, width = array_module(logprobs), logprobs.shape[1]
    edge = logprobs.topk(count).values[:, -1:]
    priority = torch.arange(width, 0, -1, device=logprobs.device, dtype=torch.int32)
    priority = torch.where(logprobs > edge, width + 1, priority * (logprobs == edge))
    return priority.topk(count, sorted=False).indices


def _result(row: list[float], request: SampleRequest, top: int) -> Sampled:
    job, (largest_logit, best, token, *rest) = request.job, row
    if not math.isfinite(largest_logit):
        return EngineError(NOT_FINITE)
    if best == -math.inf:
        return no_token_left(len(request.output))
    if job.logprobs is None:
        return int(token), None
    value, rank, *rest = rest
    pairs = zip(map(int, rest[:top]), rest[top : 2 * top], strict=True)
    listed = sorted(pairs, key=lambda pair: (-pair[1], pair[0]))[: job.logprobs]
    chosen = [list(zip(job.chosen_ids, rest[2 * top :], strict=False))] if job.chosen_ids else []
    return int(token), Logprob(value, int(rank), listed, *chosen)

"""The masks, biases and penalties: all that changes a token's score before the temperature does.

They are worked out on the host as edits, and each kind is then applied to all rows at once.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from tokenport_adapters._common.token_rules import (
    banned_only_after,
    forced_positions,
    sequence_biases_after,
)
from tokenport_adapters.local.sampling.arrays import Array, array_module, on_device_of
from tokenport_adapters.local.sampling.id_arrays import id_arrays
from tokenport_adapters.local.sampling.timestamps import apply_timestamp_rules
from tokenport_adapters.protocol import Job

# This is far past the point at which an end token is certain, and far from overflow.
_LARGEST_LOG_GROWTH = 200.0


class _Stage(IntEnum):
    """The kinds of edit, in the order in which they apply."""

    KEEP_ONLY = auto()
    SET = auto()
    LOGIT_BIAS = auto()
    SEQUENCE_BIAS = auto()
    PROMPT_REWARD = auto()
    REPETITION = auto()
    FREQUENCY = auto()
    LENGTH_DECAY = auto()


class _Edit(NamedTuple):
    stage: _Stage
    ids: Array
    values: Array
    """One number for all ids, or one for each."""


def adjust(scores: Array, job: Job, output: list[int]) -> None:
    """Apply the job's forced tokens, masks, biases and penalties to `scores`, in place.

    The sampler passes logits. Beam search passes logprobs, as transformers does.
    """
    adjust_rows(scores[None], [(job, output)])
    if job.speech and job.speech.timestamps and len(output) not in forced_positions(job):
        apply_timestamp_rules(scores, job.speech.timestamps, min(job.eos_ids), output)


def needs_adjusting(job: Job, output: list[int]) -> bool:
    return any(_edits(job, output)) or bool(job.speech and job.speech.timestamps)


def adjust_rows(scores: Array, sequences: Sequence[tuple[Job, list[int]]]) -> None:
    """Adjust each row for its own job and output. Nothing is read back from the device."""
    by_stage: dict[_Stage, list[tuple[Array, Array, Array]]] = defaultdict(list)
    for row, (job, output) in enumerate(sequences):
        for stage, listed, values in _edits(job, output):
            ids = np.asarray(listed, np.int64)
            by_stage[stage].append((np.full(len(ids), row), ids, np.full(len(ids), values, float)))
    for stage, edits in sorted(by_stage.items()):
        rows, ids, values = map(np.concatenate, zip(*edits, strict=True))
        places = on_device_of(scores, rows), on_device_of(scores, ids)
        changed = _changed(stage, scores[places], on_device_of(scores, values, "float64"))
        if stage is _Stage.KEEP_ONLY:
            scores[on_device_of(scores, np.unique(rows))] = -math.inf
        scores[places] = changed


def _changed(stage: _Stage, scores: Array, values: Array) -> Array:
    where = array_module(scores).where
    match stage:
        case _Stage.KEEP_ONLY:
            return scores
        case _Stage.SET:
            return values
        case _Stage.PROMPT_REWARD | _Stage.REPETITION:
            return where(scores > 0, scores / values, scores * values)
        case _Stage.LENGTH_DECAY:
            return scores + abs(where(scores > -math.inf, scores, 0.0)) * values
        case _:
            return scores + values


def _edits(job: Job, output: list[int]) -> Iterator[_Edit]:
    if forced := forced_positions(job).get(len(output)):
        yield _Edit(_Stage.KEEP_ONLY, forced, 0.0)
        yield _Edit(_Stage.SET, forced, 0.0)
        return
    yield from _masks_and_biases(job, output)
    yield from _penalties(job, output)


def _masks_and_biases(job: Job, output: list[int]) -> Iterator[_Edit]:
    sampling = job.sampling
    if sampling.allowed_token_ids:
        yield _Edit(_Stage.KEEP_ONLY, id_arrays(sampling).allowed, 0.0)
    if sampling.suppress_tokens:
        yield _Edit(_Stage.SET, id_arrays(sampling).suppressed, -math.inf)
    if banned := banned_only_after(job, output):
        yield _Edit(_Stage.SET, banned, -math.inf)
    if sampling.logit_bias:
        yield _Edit(_Stage.LOGIT_BIAS, id_arrays(sampling).biased, id_arrays(sampling).biases)
    if biases := sequence_biases_after(job, output):
        yield _Edit(_Stage.SEQUENCE_BIAS, list(biases), list(biases.values()))


def _penalties(job: Job, output: list[int]) -> Iterator[_Edit]:
    sampling = job.sampling
    if (reward := sampling.encoder_repetition_penalty) != 1:
        yield _Edit(_Stage.PROMPT_REWARD, _distinct(job.encoder or job.prompt), 1 / reward)
    if (penalty := sampling.repetition_penalty) != 1:
        yield _Edit(_Stage.REPETITION, _distinct([*job.prompt, *output]), penalty)
    if output and (sampling.frequency_penalty or sampling.presence_penalty):
        ids, counts = zip(*Counter(output).items(), strict=True)
        by_frequency = np.array(counts) * sampling.frequency_penalty
        yield _Edit(_Stage.FREQUENCY, ids, -(by_frequency + sampling.presence_penalty))
    decay = sampling.exponential_decay_length_penalty
    if decay and len(output) > decay[0]:
        growth = math.expm1(min((len(output) - decay[0]) * math.log(decay[1]), _LARGEST_LOG_GROWTH))
        yield _Edit(_Stage.LENGTH_DECAY, _distinct(job.eos_ids), growth)


def _distinct(tokens: Iterable[int]) -> list[int]:
    return list(set(tokens))

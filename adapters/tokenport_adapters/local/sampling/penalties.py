"""The masks, biases and penalties: all that changes a token's score before the temperature does."""

import math
from collections import Counter
from collections.abc import Iterable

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


def adjust(scores: Array, job: Job, output: list[int]) -> None:
    """Apply the job's forced tokens, masks, biases and penalties to `scores`, in place.

    The sampler passes logits. Beam search passes logprobs, as transformers does.
    """
    if forced := forced_positions(job).get(len(output)):
        scores[:] = -math.inf
        scores[on_device_of(scores, forced)] = 0.0
        return
    _apply_masks_and_biases(scores, job, output)
    _apply_penalties(scores, job, output)
    _apply_length_decay(scores, job, output)
    if job.speech and job.speech.timestamps:
        apply_timestamp_rules(scores, job.speech.timestamps, min(job.eos_ids), output)


def _apply_masks_and_biases(scores: Array, job: Job, output: list[int]) -> None:
    sampling = job.sampling
    if sampling.allowed_token_ids:
        allowed = on_device_of(scores, id_arrays(sampling).allowed)
        kept = scores[allowed]
        scores[:] = -math.inf
        scores[allowed] = kept
    if sampling.suppress_tokens:
        scores[on_device_of(scores, id_arrays(sampling).suppressed)] = -math.inf
    if banned := banned_only_after(job, output):
        scores[on_device_of(scores, banned)] = -math.inf
    if sampling.logit_bias:
        arrays = id_arrays(sampling)
        scores[on_device_of(scores, arrays.biased)] += on_device_of(
            scores, arrays.biases, "float64"
        )
    if biases := sequence_biases_after(job, output):
        scores[on_device_of(scores, list(biases))] += on_device_of(
            scores, list(biases.values()), "float64"
        )


def _apply_penalties(scores: Array, job: Job, output: list[int]) -> None:
    sampling = job.sampling
    if (reward := sampling.encoder_repetition_penalty) != 1:
        _scale(scores, job.encoder or job.prompt, 1 / reward)
    if (penalty := sampling.repetition_penalty) != 1:
        _scale(scores, [*job.prompt, *output], penalty)
    if output and (sampling.frequency_penalty or sampling.presence_penalty):
        ids, counts = zip(*Counter(output).items(), strict=True)
        by_frequency = on_device_of(scores, counts, "float64") * sampling.frequency_penalty
        scores[on_device_of(scores, ids)] -= by_frequency + sampling.presence_penalty


def _scale(scores: Array, tokens: Iterable[int], penalty: float) -> None:
    seen = on_device_of(scores, list(set(tokens)))
    values = scores[seen]
    scores[seen] = array_module(scores).where(values > 0, values / penalty, values * penalty)


def _apply_length_decay(scores: Array, job: Job, output: list[int]) -> None:
    """Raise the end tokens' scores as `exponential_decay_length_penalty` asks."""
    decay = job.sampling.exponential_decay_length_penalty
    if decay and len(output) > decay[0]:
        growth = math.expm1(min((len(output) - decay[0]) * math.log(decay[1]), _LARGEST_LOG_GROWTH))
        for token in job.eos_ids:
            if (score := float(scores[token])) > -math.inf:
                scores[token] = score + abs(score) * growth

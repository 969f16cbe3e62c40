"""Decoding that needs several forward passes for a token: guidance, and contrastive search.

Such a job is never scheduled itself. It creates child sequences, which the scheduler batches and
serves from the prefix cache like any other sequence.
"""

import math
from collections.abc import Generator

from msgspec.structs import replace

from tokenport_adapters.local.runner import TokenChunk
from tokenport_adapters.local.sampling.arrays import (
    Array,
    array_module,
    copy_as_float64,
    largest,
    log_softmax,
    on_device_of,
)
from tokenport_adapters.local.sampling.batch_sampler import SampleRequest
from tokenport_adapters.local.sampling.logprobs import usable_logits
from tokenport_adapters.local.sampling.sampler import token_logprob
from tokenport_adapters.local.worker.sequence import Sequence
from tokenport_adapters.protocol import Job, Step

DecodingLoop = Generator[list["ChildSequence"] | Step, None, None]
"""A generator of steps to send, and of child sequences that must finish before it is resumed."""


class ChildSequence(Sequence):
    """A prefill-only sequence that computes next-token logits for a multi-pass job.

    With `states_from`, it also keeps the normalised hidden states from that position on.
    """

    logits: Array

    def __init__(self, parent: Sequence, job: Job, states_from: int | None = None) -> None:
        job = replace(job, max_tokens=1, output=(), scoring=None, tensors=None)
        super().__init__(parent.key, job, parent.resources)
        self.states_from = states_from
        self.states: list[Array] = []
        self.is_done = False

    def record_states(self, chunk: TokenChunk, states: Array) -> None:
        assert self.states_from is not None
        skipped = max(0, self.states_from - chunk.start)
        # After a preemption, these states may be computed a second time.
        self.states[chunk.start + skipped - self.states_from :] = _unit_rows(states[skipped:])

    def sample_requests(self, end: int, draft: list[int], width: int) -> list[SampleRequest]:
        return []

    def advance(self, logits: Array, end: int) -> Step:
        logits = usable_logits(logits, self.job)
        self.logits, self.is_done = array_module(logits).asarray(logits[-1], copy=True), True
        return Step(finish="length")


def is_multi_pass(job: Job) -> bool:
    return job.max_tokens > len(job.output) and passes_per_token(job) > 1


def passes_per_token(job: Job) -> int:
    """Return how many child sequences the job needs for each token."""
    if job.sampling.penalty_alpha:
        return job.sampling.top_k
    return 1 if job.sampling.guidance_scale == 1 else 2


def decoding_loop(sequence: Sequence) -> DecodingLoop:
    """Return the generator that decodes a multi-pass sequence."""
    if sequence.job.sampling.penalty_alpha:
        return _contrastive_search(sequence)
    return _classifier_free_guidance(sequence)


def _classifier_free_guidance(sequence: Sequence) -> DecodingLoop:
    job, step = sequence.job, Step()
    while not step.finish:
        positive = ChildSequence(sequence, replace(job, prompt=sequence.tokens))
        negative_tokens = [*job.negative_prompt, *sequence.output]
        negative = ChildSequence(sequence, replace(job, prompt=negative_tokens, media=()))
        yield [positive, negative]
        conditional, unconditional = log_softmax(positive.logits), log_softmax(negative.logits)
        guided = copy_as_float64(conditional)
        both = (conditional > -math.inf) & (unconditional > -math.inf)
        # A token that either prompt rules out has no ratio, and keeps its own score.
        log_ratio = conditional[both] - unconditional[both]
        guided[both] += (job.sampling.guidance_scale - 1) * log_ratio
        yield (step := sequence.sample(positive.logits, guided))


def _contrastive_search(sequence: Sequence) -> DecodingLoop:
    job, step, alpha = sequence.job, Step(), sequence.job.sampling.penalty_alpha
    yield [chosen := ChildSequence(sequence, replace(job, prompt=sequence.tokens), states_from=0)]
    xp = array_module(chosen.logits)
    context = xp.stack(chosen.states)
    while not step.finish:
        logits, length = chosen.logits, len(sequence.tokens)
        probabilities = xp.exp(log_softmax(sequence.scores(logits)))
        likeliest = largest(probabilities, min(job.sampling.top_k, len(probabilities))).tolist()
        tokens = sorted(token for token in likeliest if probabilities[token] > 0)
        children = [
            ChildSequence(sequence, replace(job, prompt=[*sequence.tokens, t]), length)
            for t in tokens
        ]
        yield children
        similarity = xp.amax(xp.stack([child.states[0] for child in children]) @ context.T, axis=1)
        confidence = probabilities[on_device_of(probabilities, tokens)]
        best = int(((1 - alpha) * confidence - alpha * similarity).argmax())
        chosen, token = children[best], tokens[best]
        context = xp.concatenate([context, chosen.states[0][None]])
        yield (step := sequence.append(token, token_logprob(logits, job, token)))


def _unit_rows(states: Array) -> list[Array]:
    """Return the rows scaled to length 1, so that a dot product is a cosine similarity."""
    return list(states / (states**2).sum(axis=-1, keepdims=True) ** 0.5)

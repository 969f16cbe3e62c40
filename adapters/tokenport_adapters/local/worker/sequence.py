"""One job's state inside the worker: which logits it still needs, and what it makes of them."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from tokenport_adapters._common.grammar_matcher import GrammarMatcher, GrammarVocabulary
from tokenport_adapters.errors import no_token_left
from tokenport_adapters.local.sampling.arrays import (
    Array,
    as_bytes,
    copy_as_float64,
    log_softmax,
    on_device_of,
)
from tokenport_adapters.local.sampling.batch_sampler import Sampled, SampleRequest
from tokenport_adapters.local.sampling.logits_processors import (
    LogitsProcessorChain,
    ProcessorFactories,
)
from tokenport_adapters.local.sampling.logprobs import alternatives, score, usable_logits
from tokenport_adapters.local.sampling.penalties import adjust
from tokenport_adapters.local.sampling.sampler import sample_token, sampling_mask
from tokenport_adapters.local.worker.held_tensors import HeldTensors
from tokenport_adapters.local.worker.prompt_logprob_cache import PromptLogprobCache, common_prefix
from tokenport_adapters.protocol import FinishReason, Job, Logprob, RoutedExperts, Step


@dataclass(slots=True)
class SamplingResources:
    """What all of a worker's sequences share: the grammar vocabulary and the logits processors."""

    grammar_vocabulary: GrammarVocabulary | None = None
    processors: ProcessorFactories = field(default_factory=dict)


class Sequence:
    """A job's tokens so far, with the logic that turns logits into logprobs and new tokens."""

    states_from: int | None = None
    """The first position whose hidden states are wanted, if any are."""

    def __init__(self, key: int, job: Job, resources: SamplingResources) -> None:
        self.key, self.job, self.resources = key, job, resources
        self.priority_key = job.priority, key
        """The scheduling order: a lower key runs first, and is preempted last."""
        self.media_end = job.media[-1].end if job.media else 0
        self.output = list(job.output)
        self.logprob_cache = PromptLogprobCache(job)
        self._generates = len(job.output) < job.max_tokens
        self._next_count = job.scoring.next if job.scoring else 0
        self._experts: list[Array] = []
        self._experts_end = job.experts_from
        """The position up to which the experts are known, if any are wanted."""
        self.tensors = job.tensors and HeldTensors(job.tensors)
        self.layers = job.tensors if job.tensors and job.tensors.has_layers else None

    @cached_property
    def tokens(self) -> list[int]:
        """The prompt and the output, joined at first use since thousands may be waiting."""
        return [*self.job.prompt, *self.job.output]

    @cached_property
    def _ends(self) -> frozenset[int]:
        return self.job.end_ids

    @property
    def _length(self) -> int:
        return len(self.job.prompt) + len(self.output)

    @property
    def num_tokens_needed(self) -> int:
        """How many tokens must be in the KV cache. Scoring alone does not need the last one."""
        return self._length - (0 if self._generates or self._next_count or self.tensors else 1)

    @property
    def first_logits_position(self) -> int:
        """The first position whose logits are needed. All before it may be cached."""
        return self._logits_position(self.logprob_cache.end)

    @property
    def needs_no_pass(self) -> bool:
        """Whether the job can be finished without a forward pass."""
        return self.first_logits_position >= self.num_tokens_needed

    @property
    def draft_room(self) -> int:
        """How many tokens may be drafted after the next. Those that are rejected leave no trace."""
        if len(self.output) == len(self.job.output) or self.layers or self._experts_end is not None:
            return 0
        return self.job.max_tokens - len(self.output) - 1

    def max_cached_tokens(self, scored: int) -> int:
        """Return how many tokens may come from the prefix cache, given logprobs up to `scored`."""
        most = self._logits_position(scored) if self.states_from is None else self.states_from
        if self.tensors and self.layers:
            most = min(most, self.tensors.layers_end)
        return most if self._experts_end is None else min(most, self._experts_end)

    def record_experts(self, start: int, rows: Array) -> None:
        """Keep the experts of the tokens from `start` on, but for those that are known."""
        assert self._experts_end is not None
        if len(new := rows[self._experts_end - start :]):
            self._experts.append(new)
            self._experts_end += len(new)

    def tokens_shared_with(self, other: "Sequence", scored: int) -> int:
        """Return how many tokens it could take from `other`, once that has been prefilled."""
        if other.job.cache_key != self.job.cache_key:
            return 0
        expected = self.logprob_cache.expected_end_from(other.logprob_cache)
        reusable = self.max_cached_tokens(max(scored, expected))
        return min(reusable, common_prefix(other.tokens, self.tokens))

    def _logits_position(self, unscored: int) -> int:
        return (unscored if unscored < len(self.job.prompt) else self._length) - 1

    @cached_property
    def _processors(self) -> LogitsProcessorChain:
        return LogitsProcessorChain(self.resources.processors, self.job)

    @cached_property
    def _matcher(self) -> GrammarMatcher:
        """The grammar's matcher, made at first use since thousands of sequences may be waiting."""
        assert self.resources.grammar_vocabulary
        return GrammarMatcher(self.resources.grammar_vocabulary, self.job)

    def advance(self, logits: Array, end: int) -> Step:
        """Score the prompt or sample a token, from the logits just before position `end`.

        If this raises, the sequence is as it was, and can be computed again.
        """
        logits = usable_logits(logits, self.job)
        scores = self._score(logits, end)
        step = self._step(logits, end, tuple(scores))
        self.logprob_cache.add(scores)
        self._next_count = 0 if step.next else self._next_count
        if self.tensors and self.tensors.request.prompt_rows and self.job.scoring:
            self.tensors.add_prompt(end - len(logits), logits, self.job.scoring.temperature)
        return self._with_tensors(step)

    def sample_requests(self, end: int, draft: list[int], width: int) -> list[SampleRequest]:
        """Ask for the token at position `end`, and for one after each token of the draft.

        Ask for nothing if the sequence needs more of its logits than that.
        """
        job, scored = self.job, self.logprob_cache.end
        scores_prompt = self._next_count or (job.scoring and scored < len(job.prompt))
        timestamps = job.speech and job.speech.timestamps
        reads_rows = job.sampling.logits_processors or job.with_masks or self.tensors or timestamps
        is_next = self._generates and end == self._length
        # A grammar's matcher cannot take back a rejected draft.
        if scores_prompt or reads_rows or not is_next or (draft and job.grammar):
            return []
        forbidden = self._matcher.forbidden(self.output, width) if job.grammar else None
        later = [SampleRequest(job, self.output + draft[: at + 1]) for at in range(len(draft))]
        return [SampleRequest(job, self.output, forbidden), *later]

    def accept(self, sampled: Sampled) -> Step:
        """Append a token that `sample_requests` asked for."""
        if isinstance(sampled, Exception):
            raise sampled
        step = self.append(*sampled)
        return replace(step, experts=self._take_experts()) if self._experts else step

    def _with_tensors(self, step: Step) -> Step:
        if self.tensors and (step.ids or step.finish):
            return replace(step, tensors=step.tensors + self.tensors.take())
        return step

    def _step(self, logits: Array, end: int, scores: tuple[Logprob, ...]) -> Step:
        job = self.job
        if end < self.num_tokens_needed:
            return Step(scores=scores)
        likeliest = None
        if job.scoring and self._next_count:
            last = log_softmax(logits[-1:], job.scoring.temperature)
            if job.scoring.for_beam:
                return Step(finish="length", row=as_bytes(last[0]))
            likeliest = alternatives(last, self._next_count)[0]
        if not self._generates:
            return Step(scores=scores, next=likeliest, finish="length")
        step = self.sample(logits[-1], logits[-1])
        return replace(step, scores=scores, next=likeliest) if scores or likeliest else step

    def sample(self, logits: Array, guided: Array) -> Step:
        """Sample from `guided` and append the token. Raw logprobs are those of `logits`."""
        job, scores = self.job, self.scores(guided)
        adjusted = copy_as_float64(scores) if self.tensors else scores
        token, logprob = sample_token(logits, scores, job, len(self.output))
        if not (job.with_masks or self._experts or self.tensors):
            return self.append(token, logprob)
        if self.tensors:
            position, temperature = self._length - 1, job.sampling.temperature
            self.tensors.add_sampled(position, logits, adjusted, scores, temperature)
        masks = (sampling_mask(scores, job, token),) if job.with_masks else ()
        step = replace(self.append(token, logprob), masks=masks, experts=self._take_experts())
        return self._with_tensors(step)

    def _take_experts(self) -> RoutedExperts | None:
        if not (self._experts and self._experts_end):
            return None
        rows, self._experts = np.concatenate(self._experts), []
        count, layers, per_token = rows.shape
        return RoutedExperts(self._experts_end - count, layers, per_token, as_bytes(rows, "<i4"))

    def scores(self, logits: Array) -> Array:
        """Return the logits after masks, penalties, logits processors and the grammar."""
        job, scores = self.job, copy_as_float64(logits)
        adjust(scores, job, self.output)
        if job.sampling.logits_processors:
            scores = self._processors.apply(scores, self.output)
        if job.grammar:
            forbidden = self._matcher.forbidden(self.output, len(scores))
            scores[on_device_of(scores, forbidden, "bool")] = -math.inf
        if scores.max() == -math.inf:
            raise no_token_left(len(self.output))
        return scores

    def append(self, token: int, logprob: Logprob | None) -> Step:
        self.tokens.append(token)
        self.output.append(token)
        return Step((token,), (logprob,) if logprob else (), finish=self._finish(token))

    def _score(self, logits: Array, end: int) -> list[Logprob]:
        scoring, first = self.job.scoring, self.logprob_cache.end
        if not scoring or not (targets := self.job.prompt[first : end + 1]):
            return []
        chosen = scoring.chosen_between(first, first + len(targets))
        return score(logits[: len(targets)], targets, scoring.top, scoring.temperature, chosen)

    def _finish(self, token: int) -> FinishReason | None:
        if token in self._ends:
            return "stop"
        return "length" if len(self.output) >= self.job.max_tokens else None

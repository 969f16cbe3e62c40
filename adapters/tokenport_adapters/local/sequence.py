"""One job inside the worker: which logits it still needs, and what it makes of them."""

from functools import cached_property

from tokenport_adapters.guide import Guide, Lexicon
from tokenport_adapters.local.arrays import Array, log_softmax
from tokenport_adapters.local.logprobs import alternatives, check_logits, score
from tokenport_adapters.local.sampler import sample
from tokenport_adapters.protocol import FinishReason, Job, Logprob, Step


class Sequence:
    def __init__(self, key: int, job: Job, lexicon: Lexicon | None) -> None:
        self.key = key
        self.job = job
        self.tokens = [*job.prompt, *job.output]
        self.media_end = job.media[-1].end if job.media else 0
        self._lexicon = lexicon
        self._output = list(job.output)
        self._unscored = job.scoring.start if job.scoring else len(job.prompt)
        self._samples = len(job.output) < job.max_tokens
        self._next_count = job.scoring.next if job.scoring else 0

    @property
    def rank(self) -> tuple[int, int]:
        """Lower runs first, and gives up its cache last."""
        return self.job.priority, self.key

    @property
    def goal(self) -> int:
        """How many tokens the model must have read. Scoring alone never reads the last."""
        return len(self.tokens) - (0 if self._samples or self._next_count else 1)

    @property
    def first_row(self) -> int:
        """The first position whose logits are needed, so all before it may come from a cache."""
        return (self._unscored if self._unscored < len(self.job.prompt) else len(self.tokens)) - 1

    @cached_property
    def _guide(self) -> Guide:
        """Not made before it is needed, since thousands of sequences may be waiting."""
        assert self._lexicon
        return Guide(self._lexicon, self.job)

    def advance(self, logits: Array, end: int) -> Step:
        """Uses the logits of the positions just before `end`."""
        check_logits(logits)
        job = self.job
        scores = self._score(logits, end)
        if end < self.goal:
            return Step(scores=scores)
        likeliest = None
        if job.scoring and self._next_count:
            last = log_softmax(logits[-1:], job.scoring.temperature)
            likeliest, self._next_count = alternatives(last, self._next_count)[0], 0
        if not self._samples:
            return Step(scores=scores, next=likeliest, finish="length")
        forbidden = self._guide.forbidden(self._output, logits.shape[-1]) if job.grammar else None
        token, logprob = sample(logits[-1], job, self._output, forbidden)
        self.tokens.append(token)
        self._output.append(token)
        return Step((token,), (logprob,) if logprob else (), scores, likeliest, self._finish(token))

    def _score(self, logits: Array, end: int) -> tuple[Logprob, ...]:
        scoring, targets = self.job.scoring, self.job.prompt[self._unscored : end + 1]
        if not scoring or not targets:
            return ()
        self._unscored += len(targets)
        return tuple(score(logits[: len(targets)], targets, scoring.top, scoring.temperature))

    def _finish(self, token: int) -> FinishReason | None:
        if self.job.ends_at(token):
            return "stop"
        return "length" if len(self._output) >= self.job.max_tokens else None

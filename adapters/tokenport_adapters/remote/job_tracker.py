"""Checks a server's replies to a job, since it may overrun the end or omit what was asked."""

from msgspec.structs import replace

from tokenport_adapters.errors import EngineError
from tokenport_adapters.protocol import FinishReason, Job, Logprob, Step

# Rounding can put a certain token's logprob a little above zero; a logit is far above it.
_MAX_LOGPROB = 1e-3


class JobTracker:
    """The progress of one job across its calls to a server."""

    def __init__(self, job: Job, vocab_size: int) -> None:
        self._job, self._vocab_size = job, vocab_size
        self._output, self._ends = list(job.output), job.end_ids
        self._asked_at: int | None = None
        self._scores_due = len(job.prompt) - job.scoring.start if job.scoring else 0
        self._next_due = job.scoring.next if job.scoring else 0

    @property
    def needs_scoring(self) -> bool:
        return bool(self._scores_due or self._next_due)

    def check_scores(self, step: Step) -> Step:
        """Check a step's prompt logprobs, count them as received, and return the step."""
        assert self._job.scoring
        _check_values(step.scores, self._job.scoring.top)
        self._scores_due -= len(step.scores)
        self._next_due -= len(step.next or ())
        return step

    def remaining(self) -> Job | None:
        """Return the job with its output so far, or None if nothing is left to sample."""
        if self.needs_scoring:
            raise EngineError("it did not score exactly the tokens that it was asked to")
        if self._asked_at == len(self._output):
            raise EngineError("its reply ended early")
        self._asked_at = len(self._output)
        if len(self._output) >= self._job.max_tokens:
            return None
        return replace(self._job, output=tuple(self._output))

    def check_tokens(self, step: Step) -> Step:
        """Check and record a step's tokens, and return the step cut at the job's end."""
        job = self._job
        if job.logprobs is not None:
            if len(step.logprobs) != len(step.ids):
                raise EngineError("it left out the logprobs of some tokens")
            _check_values(step.logprobs, job.logprobs)
        for count, token in enumerate(step.ids, start=1):
            if not 0 <= token < self._vocab_size:
                raise EngineError(f"it sent token id {token}, which is not in the vocabulary")
            self._output.append(token)
            ends = token in self._ends
            if ends or len(self._output) >= job.max_tokens:
                finish: FinishReason = "stop" if ends else "length"
                ids, logprobs = step.ids[:count], step.logprobs[:count]
                return replace(step, ids=ids, logprobs=logprobs, finish=finish)
        return step


def _check_values(entries: tuple[Logprob, ...], alternatives: int) -> None:
    for entry in entries:
        if len(entry.top) != alternatives:
            raise EngineError(f"it sent {len(entry.top)} alternatives in place of {alternatives}")
        # The comparison is negated so that NaN fails too.
        others = entry.top or entry.chosen
        if not (entry.value <= _MAX_LOGPROB and all(v <= _MAX_LOGPROB for _, v in others)):
            raise EngineError("it sent NaN, or a number that cannot be a logprob")

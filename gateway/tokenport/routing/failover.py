"""Failover: runs one sequence to its end, and resumes it on another replica if one fails."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from time import monotonic

from msgspec.structs import replace

from tokenport.errors import ApiError
from tokenport.routing import refusals
from tokenport.routing.attempt import Attempt, FailedAttempt, Paused
from tokenport.routing.lease import Lease
from tokenport.routing.replicas.replica import Replica
from tokenport_adapters.capabilities import needs
from tokenport_adapters.errors import EngineChanged, EngineError, JobRefused
from tokenport_adapters.protocol import Job, Step

log = logging.getLogger(__name__)

RESTART = Step()
"""The step that tells the consumer of an unstreamed sequence to discard the steps so far."""
ABORTED = Step(finish="length")
"""The last step of a sequence that was aborted."""

# Long enough for a health check to tell whether a replica died, and for the sequences that were
# making progress on it to get ahead of one that may have killed it.
_RETRY_DELAY = 0.5
# A stream counts as a success for the circuit breaker once it has this many tokens.
_TOKENS_FOR_SUCCESS = 16
# How often a sequence with no output yet starts again because its engine changed under it.
_MOST_RERUNS = 8


class SequenceRun:
    """One sequence from the queue to its end, as one `Attempt` for each replica that it is on."""

    replica: Replica
    """The replica that the latest step came from."""

    def __init__(
        self, lease: Lease, job: Job, streamed: bool = False, part_of: Job | None = None
    ) -> None:
        """For one call of a beam search or a transcription, `part_of` is the admitted job."""
        self._lease, self._usage = lease, lease.usage
        self._job, self._streamed, self._part_of = job, streamed, part_of
        self._output: list[int] = []
        self._received = self._delivered = self._failed_attempts = self._reruns = 0
        self._has_succeeded = False
        """Whether the latest attempt has given its replica's breaker its one success."""
        self._failures: list[FailedAttempt] = []
        """The failures since the sequence's last token."""
        self._attempts = 0
        self.cached_tokens: int | None = None
        """The prompt's tokens that hit the first replica's prefix cache, if it says."""
        self._spans: list[tuple[str, int]] = []
        """Each weight version that has made tokens, with the position of its first."""
        self.replica_names: list[str] = []
        """The replicas that the sequence has been given to, in order."""
        self._paused_at = 0.0
        self._started_at = self._first_token_at = self._last_token_at = 0.0

    @property
    def replica_name(self) -> str:
        """The name of the latest replica, or an empty string if there was none yet."""
        return self.replica.name if self._attempts else ""

    @property
    def elapsed(self) -> float:
        """The seconds since an engine began to work on the sequence."""
        return monotonic() - self._started_at

    @property
    def versions(self) -> tuple[tuple[str, int], ...]:
        """Each weight version that made some of the delivered tokens, with where those end."""
        spans = self._spans[:1] + [each for each in self._spans[1:] if each[1] < self._delivered]
        ends = [*(start for _, start in spans[1:]), self._delivered]
        return tuple((version, end) for (version, _), end in zip(spans, ends, strict=False))

    async def steps(self) -> AsyncGenerator[Step, None]:
        """Yield steps as if from one engine, with all the prompt's logprobs in the first."""
        lease = self._lease
        order = lease.start_sequence(self._job, was_admitted=not self._part_of)
        while True:
            try:
                if not (replica := await lease.acquire_permit(order, self._can_resume_on)):
                    raise self._no_replica_error()
            except Paused:
                break
            if self._failures:
                self._usage.count_failover(self._failures[-1].replica)
            self.replica, info, before = replica, replica.engine.info, self._received
            if self.replica_names[-1:] != [replica.name]:
                self.replica_names.append(replica.name)
            job = self._job_for(replica)
            attempt = Attempt(lease.pool, replica, job, self)
            self._attempts += 1
            version, is_accepted, self._has_succeeded = replica.weight_version, False, False
            try:
                async with aclosing(attempt.steps()) as steps:
                    async for step in steps:
                        if not is_accepted:
                            is_accepted = self._accept(version)
                        self._output += step.ids
                        self._received += len(step.ids) + step.count
                        if self._received - before >= _TOKENS_FOR_SUCCESS:
                            self._record_success()
                        yield step
                return
            except Paused as pause:
                if not pause.keeps:
                    break
                if self._output and len(self._output) >= self._job.max_tokens:
                    yield Step(finish="length")
                    return
                self._paused_at = monotonic()
                lease.allow_other_weights()
                continue
            except JobRefused as error:
                raise ApiError(f"{error}.") from error
            except EngineError as error:
                if self._may_rerun_after(error):
                    continue
                is_void = error.voids_output
                if not is_void and self._output and len(self._output) >= self._job.max_tokens:
                    yield Step(finish="length")
                    return
                failure = FailedAttempt(replica, info, error)
                await self._allow_retry_or_raise(failure, progressed=self._received > before)
            if is_void and self._streamed:
                raise failure.to_api_error("Some of the tokens that were sent are wrong.")
            can_restart = self._received and not self._streamed
            if can_restart and (is_void or not lease.candidates(self._can_resume_on)):
                self._usage.discard_generated(self._delivered)
                self._output, self._received, self._delivered = [], 0, 0
                self._spans = []
                yield RESTART
        yield ABORTED

    def _accept(self, version: str | None) -> bool:
        if not self._lease.accept_output_of(version):
            raise EngineChanged("its weights are not those of the other choices")
        if version and not (self._spans and self._spans[-1][0] == version):
            self._spans.append((version, self._received))
        return True

    def _job_for(self, replica: Replica) -> Job:
        job, epoch = self._remaining_job(), self._lease.pool.cache_epoch
        if job.lora in self._lease.newer_loras:
            job = replace(job, lora=self._lease.newer_loras[job.lora])
        if epoch and "cache_salt" in replica.engine.capabilities:
            return replace(job, cache_salt=f"{epoch}:{job.cache_salt}")
        return job

    def count_delivered(self, tokens: int) -> None:
        """Count tokens that reach the reply, which those past a stop string do not."""
        self._last_token_at = monotonic()
        if tokens and not self._first_token_at:
            self._first_token_at = self._last_token_at
            if not (self._part_of and self._usage.first_token_at):
                self._usage.count_first_token(self._first_token_at, self.replica)
        self._delivered += tokens
        self._usage.count_generated(tokens, self.replica)

    def finish(self) -> str:
        """Record the sequence's success and latency, and return the name of its last replica."""
        self._record_success()
        if self._delivered > 1 and (seconds := self._last_token_at - self._first_token_at) > 0:
            self.replica.metrics.per_token.observe(seconds / (self._delivered - 1))
        return self.replica.name

    def _remaining_job(self) -> Job:
        if not self._output:
            return self._job
        return replace(self._job, output=tuple(self._output), scoring=None)

    def _record_success(self) -> None:
        # Only once, or one long stream would keep resetting the failures of all other requests.
        if not self._has_succeeded:
            self._has_succeeded = True
            self.replica.record_success()

    def _may_rerun_after(self, error: EngineError) -> bool:
        """Return whether the sequence can simply wait for its changed engine, and start again."""
        if not isinstance(error, EngineChanged) or self._received or self._reruns >= _MOST_RERUNS:
            return False
        self._reruns += 1
        self._lease.release_version()
        return True

    def count_prompt(self) -> None:
        """Count the prompt as used, now that an engine has worked on it. Repeats do nothing."""
        self._usage.count_prompt(self._part_of or self._job, self.replica)

    def record_cached(self, tokens: int) -> None:
        if self._attempts == 1:
            self.cached_tokens = tokens

    def record_start(self) -> None:
        """Record that the sequence has left the queue."""
        if self._started_at and self._paused_at:
            self._started_at, self._paused_at = self._started_at + monotonic() - self._paused_at, 0
        if not self._started_at:
            self._paused_at = 0
            self._started_at = monotonic()
            if not self._part_of:
                self.replica.metrics.queue_wait.observe(self._started_at - self._lease.admitted_at)

    def _is_untried(self, replica: Replica) -> bool:
        return all(failure.replica is not replica for failure in self._failures)

    def _can_resume_on(self, replica: Replica) -> bool:
        if not self._received:
            return self._is_untried(replica)
        # Text without ids cannot be handed to another engine.
        if len(self._output) < self._received or not self._is_untried(replica):
            return False
        job, approximated = self._remaining_job(), self._lease.requirements.approximated
        return replica.unsupported(needs(job), [job]).keys() <= approximated

    def can_pause(self, keeps: bool) -> bool:
        if self._part_of or not self._lease.can_pause:
            return False
        return not keeps or (self._lease.can_be_kept and self._can_resume_on(self.replica))

    def can_fail_over(self) -> bool:
        if self._failed_attempts >= self._lease.pool.limits.max_failovers:
            return False
        accepts = self._can_resume_on if self._streamed else self._is_untried
        return bool(self._lease.candidates(accepts))

    async def _allow_retry_or_raise(self, failure: FailedAttempt, progressed: bool) -> None:
        """Record a failure, and raise `ApiError` unless the sequence may try another replica."""
        # Once for all of a request's sequences, so that one request cannot open a breaker.
        if self._lease.unpin_from(failure.replica):
            failure.replica.record_failure(failure.error)
        self._failures = [failure] if progressed else [*self._failures, failure]
        is_suspect = failure.reached_engine and not progressed
        if is_suspect and (self.can_fail_over() or len(self._failures) > 1):
            await asyncio.sleep(_RETRY_DELAY)
        if sum(each.was_fatal for each in self._failures) > 1:
            raise self._second_crash_error(failure)
        self._failed_attempts += failure.reached_engine
        if self._failed_attempts > (most := self._lease.pool.limits.max_failovers) or not most:
            setting = "limits.max_failovers in the server's config"
            raise failure.to_api_error(f"A sequence is moved at most {most} times ({setting}).")

    def _second_crash_error(self, failure: FailedAttempt) -> ApiError:
        # A sequence that has yielded tokens has more likely met an outage than caused it.
        if self._received:
            return failure.to_api_error("It is the second in a row to go down, so none is tried.")
        pool = self._lease.pool
        log.error("%s: two replicas went down under one prompt; it is quarantined", pool.model)
        pool.quarantine.add(self._job)
        return refusals.quarantined(pool.model)

    def _no_replica_error(self) -> ApiError:
        if not self._failures:
            return self._lease.requirements.unavailable()
        if not self._lease.candidates(self._is_untried):
            return self._failures[-1].to_api_error()
        return self._failures[-1].to_api_error(
            "No other replica can go on from the tokens that were sent. That takes their ids, and "
            "under a grammar or a frequency or presence penalty, an engine that can resume so."
        )

"""One sequence on one replica: holds its permit, counts its load, and enforces the timeouts."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from time import monotonic
from typing import Protocol

from msgspec.structs import replace

from tokenport.errors import ApiError
from tokenport.routing.packed_logprobs import packed
from tokenport.routing.pool import Pool
from tokenport.routing.replicas.replica import Replica
from tokenport_adapters.errors import (
    EngineChanged,
    EngineError,
    EngineUnavailable,
    JobNotStarted,
    JobRefused,
)
from tokenport_adapters.protocol import Alternatives, EngineInfo, Job, Logprob, Step

_WATCHDOG_SECONDS = 1.0
_SILENCE_WHEN_DOWN = 2.0
_EVICTION_POLL_SECONDS = 0.02
_EVICTED = "a weight update could wait no longer (limits.drain_timeout in the server's config)"


class EngineTimeout(EngineError):
    """The engine missed `first_token_timeout` or `next_token_timeout`."""


class Paused(EngineChanged):
    """The model was paused. The sequence goes on afterwards if it is kept, and else has ended."""

    def __init__(self, keeps: bool) -> None:
        super().__init__("the model was paused")
        self.keeps = keeps


@dataclass(frozen=True, slots=True)
class FailedAttempt:
    """An attempt that ended in an engine's error."""

    replica: Replica
    info: EngineInfo | None
    """The engine's info when the attempt began. A new object means that the engine restarted."""
    error: EngineError

    @property
    def reached_engine(self) -> bool:
        return not isinstance(self.error, JobNotStarted)

    @property
    def was_fatal(self) -> bool:
        """Whether the engine died or hung while it had the job, as far as is known by now."""
        went_down = not self.replica.alive or self.replica.engine.info is not self.info
        return self.reached_engine and (went_down or isinstance(self.error, EngineTimeout))

    def to_api_error(self, why_no_failover: str = "") -> ApiError:
        message = f"Replica '{self.replica.name}' failed: {self.error}. {why_no_failover}".rstrip()
        if isinstance(self.error, EngineTimeout):
            return ApiError(message, code="engine_timeout", status=504)
        if isinstance(self.error, EngineUnavailable):
            return ApiError(message, code="model_unavailable", status=503, retry_after=2)
        return ApiError(message, code="engine_error", status=502)


class AttemptOwner(Protocol):
    """What an attempt tells and asks the sequence that it belongs to."""

    def record_start(self) -> None: ...

    def record_cached(self, tokens: int) -> None: ...

    def count_prompt(self) -> None: ...

    def can_fail_over(self) -> bool: ...

    def can_pause(self, keeps: bool) -> bool: ...


class Attempt:
    """One try at a job on one replica. It owns a permit there, so `steps` must be iterated."""

    def __init__(self, pool: Pool, replica: Replica, job: Job, owner: AttemptOwner) -> None:
        self._pool, self._replica, self._job, self._owner = pool, replica, job, owner
        self._holds_permit, self._running = True, False
        self._is_ending = self._has_ended = self._knows_cached = False
        self._timeout_name: str | None = "first_token_timeout"
        self._last_activity = monotonic()
        self._waiting_task: asyncio.Task[object] | None = None
        """The task that waits for the engine, or None while the client is being written to."""
        self._interruption: EngineError | None = None
        self._source: AsyncGenerator[Step, None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._scores: list[Logprob] = []
        self._next: Alternatives | None = None

    async def steps(self) -> AsyncGenerator[Step, None]:
        """Yield the engine's steps that have tokens or finish. Closing this aborts the sequence."""
        self._replica.add_running(self)
        self._pool.add_waiting(1)
        self._schedule_watchdog()
        was_of_use = True
        try:
            self._wait_for_engine()
            self._source = self._replica.engine.generate(self._job)
            async for step in self._source:
                self._record(step)
                if step.ids or step.count or step.finish:
                    if self._timeout_name != "next_token_timeout":
                        self._owner.count_prompt()
                    self._timeout_name, self._waiting_task = "next_token_timeout", None
                    yield self._with_scores(step) if self._scores or self._next else step
                    if step.finish:
                        return
                    if self._interruption:
                        raise self._interruption
                    self._wait_for_engine()
            raise EngineError("its reply ended early")
        except EngineError as error:
            was_of_use = isinstance(error, JobRefused)
            raise
        except asyncio.CancelledError:
            # A prompt that was abandoned in prefill counts, unless nothing was there to take it.
            was_of_use = self._replica.alive
            if self._interruption and self._waiting_task and not self._waiting_task.uncancel():
                raise self._interruption from None
            raise
        finally:
            if was_of_use and self._running:
                self._owner.count_prompt()
            self._waiting_task, self._is_ending = None, True
            await (asyncio.shield(self._closing) if self._closing else self._close())

    async def evict(self) -> None:
        await self._end_with(EngineChanged(_EVICTED))

    async def pause(self, keeps: bool) -> None:
        if self._owner.can_pause(keeps):
            await self._end_with(Paused(keeps))

    async def _end_with(self, error: EngineError) -> None:
        """End the attempt, and return once the engine has let go of the job."""
        self._interrupt(error)
        if not (self._waiting_task or self._is_ending or self._closing):
            # A client that does not read would never let the attempt notice.
            self._closing = asyncio.create_task(self._close())
        while not self._has_ended:
            await asyncio.sleep(_EVICTION_POLL_SECONDS)

    def _interrupt(self, error: EngineError) -> None:
        if not self._interruption:
            self._interruption = error
            if self._waiting_task:
                self._waiting_task.cancel()

    async def _close(self) -> None:
        try:
            if self._source:
                await self._source.aclose()
        finally:
            self._timer.cancel()
            self._set_running(False)
            self._pool.add_waiting(-1)
            self._replica.remove_running(self)
            self._release_permit()
            self._has_ended = True

    def _record(self, step: Step) -> None:
        # Between tokens, only a preemption stops the clock: an empty step is no sign of progress.
        if step.queued or self._timeout_name != "next_token_timeout":
            self._last_activity = monotonic()
            self._timeout_name = None if step.queued else "first_token_timeout"
            self._set_running(not step.queued)
        if step.scores or step.next:
            self._scores += map(packed, step.scores)
            self._next = step.next or self._next
        if step.drafted:
            self._replica.metrics.drafted.inc(step.drafted)
            self._replica.metrics.accepted.inc(step.accepted)
        if step.cached is not None and not self._knows_cached:
            self._knows_cached, hits, metrics = True, max(step.cached, 0), self._replica.metrics
            self._owner.record_cached(hits)
            metrics.cache_queries.inc(len(self._job.prompt) + len(self._job.output))
            metrics.cache_hits.inc(hits)

    def _with_scores(self, step: Step) -> Step:
        """Attach the prompt's logprobs, which were held back so that one replica gives them all."""
        whole = replace(step, scores=tuple(self._scores), next=self._next)
        self._scores, self._next = [], None
        return whole

    def _set_running(self, running: bool) -> None:
        if running != self._running:
            self._running = running
            self._pool.add_waiting(-1 if running else 1)
            self._replica.metrics.running.inc(1 if running else -1)
            if running:
                self._owner.record_start()

    def _wait_for_engine(self) -> None:
        self._waiting_task, self._last_activity = asyncio.current_task(), monotonic()
        if not self._holds_permit:
            self._holds_permit = True
            self._replica.acquire_permit()

    def _release_permit(self) -> None:
        if self._holds_permit:
            self._holds_permit = False
            self._pool.queue.release(self._replica)

    def _schedule_watchdog(self) -> None:
        # One slow timer for the sequence is cheaper than a timeout for every token.
        limits = self._pool.limits
        shortest = min(limits.first_token_timeout, limits.next_token_timeout)
        pause = min(_WATCHDOG_SECONDS, shortest / 4)
        due = monotonic() + pause
        self._timer = asyncio.get_running_loop().call_later(pause, self._run_watchdog, due)

    def _run_watchdog(self, due: float) -> None:
        # The time by which this call is late is the gateway's own, and not the engine's silence.
        now = monotonic()
        self._last_activity = min(now, self._last_activity + max(now - due, 0))
        silence = now - self._last_activity
        if self._waiting_task:
            if error := self._error_after(silence):
                self._interrupt(error)
                return
        elif silence >= _WATCHDOG_SECONDS:
            # The client has stopped reading, and must not keep others waiting.
            self._release_permit()
        self._schedule_watchdog()

    def _error_after(self, silence: float) -> EngineError | None:
        # A machine that vanishes breaks no connection; only the health check notices.
        if silence > _SILENCE_WHEN_DOWN and not self._replica.alive and self._owner.can_fail_over():
            if self._replica.is_attaching:
                return EngineChanged("it is paused for a change")
            return EngineUnavailable("it fell silent, and fails its health check")
        name = self._timeout_name
        if name and silence > (seconds := getattr(self._pool.limits, name)):
            setting = f"limits.{name} in the server's config"
            return EngineTimeout(f"it sent nothing for {seconds:g} seconds ({setting})")
        return None

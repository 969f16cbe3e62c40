"""One sequence from the queue to its end, on as many replicas as that takes."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from time import monotonic

from msgspec.structs import replace

from tokenport.errors import ApiError
from tokenport.routing import refusals
from tokenport.routing.attempt import Attempt
from tokenport.routing.failure import Failure
from tokenport.routing.lease import Lease
from tokenport.routing.replica import Replica
from tokenport_adapters.capabilities import needs
from tokenport_adapters.errors import EngineError, JobRefused
from tokenport_adapters.protocol import Job, Step

log = logging.getLogger(__name__)

START_OVER = Step()
"""Tells the reader of a run that is not streamed to forget the steps so far."""

# Long enough for a health check to tell whether a replica died, and for the sequences that were
# making progress on it to get ahead of one that may have killed it.
_SUSPECT_PAUSE = 0.5
_TOKENS_AS_PROOF = 16


class Run:
    replica: Replica
    """Where the latest step came from."""

    def __init__(
        self, lease: Lease, job: Job, streamed: bool = False, part_of: Job | None = None
    ) -> None:
        """`part_of` is the admitted job of a search that this is one call of."""
        self._part_of = part_of
        self._lease, self._job, self._streamed = lease, job, streamed
        self._output: list[int] = []
        self._count = self._used = self._strikes = 0
        self._failures: list[Failure] = []
        """Those since its last token."""
        self._first: Attempt | None = None
        self._started_at = self._first_at = self._last_at = 0.0

    @property
    def where(self) -> str:
        """Its replica's name, if it has been on one."""
        return self.replica.name if self._first else ""

    @property
    def seconds(self) -> float:
        """Since an engine began to work on it."""
        return monotonic() - self._started_at

    @property
    def cached(self) -> int | None:
        return self._first.cached if self._first else None

    async def steps(self) -> AsyncGenerator[Step, None]:
        """As one engine would give them, with the prompt's scores whole in the first."""
        lease, rank = self._lease, self._lease.begin(self._job, is_extra=bool(self._part_of))
        while replica := await lease.seat(rank, self._accepts):
            self._count_move()
            self.replica, info, before = replica, replica.engine.info, self._count
            attempt = Attempt(lease.pool, replica, self._rest(), self._note_start, self._can_move)
            self._first = self._first or attempt
            try:
                async with aclosing(attempt.steps()) as steps:
                    async for step in steps:
                        self._output += step.ids
                        self._count += len(step.ids) + step.count
                        if self._count - before >= _TOKENS_AS_PROOF:
                            replica.breaker.succeeded()
                        yield step
                return
            except JobRefused as error:
                raise ApiError(f"{error}.") from error
            except EngineError as error:
                if self._output and len(self._output) >= self._job.max_tokens:
                    yield Step(finish="length")
                    return
                await self._weigh(Failure(replica, info, error), progressed=self._count > before)
            if self._count and not self._streamed and not lease.options(self._accepts):
                lease.generated_tokens -= self._used
                self._output, self._count, self._used = [], 0, 0
                yield START_OVER
        raise self._stranded()

    def use(self, tokens: int) -> None:
        """Counts tokens that reach the reply, which those past a stop string do not."""
        self._last_at = monotonic()
        if tokens and not self._first_at:
            self._first_at = self._last_at
            self._lease.first_token_at = self._lease.first_token_at or self._first_at
            self.replica.meters.first_token.observe(self._first_at - self._lease.arrived)
        self._used += tokens
        self._lease.generated_tokens += tokens
        self.replica.meters.generated_tokens.inc(tokens)

    def finish(self) -> str:
        """For when the reader has all that it wants. Names the replica that it ended on."""
        self.replica.breaker.succeeded()
        if self._used > 1 and self._last_at > self._first_at:
            each = (self._last_at - self._first_at) / (self._used - 1)
            self.replica.meters.per_token.observe(each)
        return self.replica.name

    def _rest(self) -> Job:
        if not self._output:
            return self._job
        return replace(self._job, output=tuple(self._output), scoring=None)

    def _note_start(self) -> None:
        if not self._started_at:
            self._started_at = monotonic()
            self._lease.count_prompt(self._part_of or self._job, self.replica)
            if not self._part_of:
                self.replica.meters.queue_wait.observe(self._started_at - self._lease.admitted)

    def _count_move(self) -> None:
        if self._failures:
            self._lease.failovers += 1
            self._failures[-1].replica.meters.failovers.inc()

    def _untried(self, replica: Replica) -> bool:
        return all(failure.replica is not replica for failure in self._failures)

    def _accepts(self, replica: Replica) -> bool:
        if not self._count:
            return self._untried(replica)
        # Text without ids cannot be handed to another engine.
        if len(self._output) < self._count or not self._untried(replica):
            return False
        rest = self._rest()
        return replica.lacks(needs(rest), [rest]).keys() <= self._lease.demand.approximated

    def _can_move(self) -> bool:
        allowed = self._strikes < self._lease.pool.limits.max_failovers
        return allowed and bool(
            self._lease.options(self._accepts if self._streamed else self._untried)
        )

    async def _weigh(self, failure: Failure, progressed: bool) -> None:
        """Raises unless the sequence may try another replica."""
        pool = self._lease.pool
        self._lease.blame(failure.replica, failure.error)
        self._failures = [failure] if progressed else [*self._failures, failure]
        if failure.reached and not progressed and (self._can_move() or len(self._failures) > 1):
            await asyncio.sleep(_SUSPECT_PAUSE)
        if sum(each.was_fatal for each in self._failures) > 1:
            # One that has yielded tokens has more likely met an outage than caused it.
            if self._count:
                raise failure.to_client("It is the second in a row to go down, so none is tried.")
            log.error("%s: two replicas went down under one prompt; it is quarantined", pool.model)
            pool.quarantine.add(self._job)
            raise refusals.quarantined(pool.model)
        self._strikes += failure.reached
        if self._strikes > (most := pool.limits.max_failovers) or not most:
            setting = "limits.max_failovers in the server's config"
            raise failure.to_client(f"A sequence is moved at most {most} times ({setting}).")

    def _stranded(self) -> ApiError:
        if not self._failures:
            return self._lease.demand.unavailable()
        if not self._lease.options(self._untried):
            return self._failures[-1].to_client()
        return self._failures[-1].to_client(
            "No other replica can go on from the tokens that were sent. That takes their ids, and "
            "under a grammar or a frequency or presence penalty, an engine that can resume so."
        )

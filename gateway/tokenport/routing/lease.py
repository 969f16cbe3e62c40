"""An admitted request's place in a pool: gets each of its sequences a permit on a replica."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from time import monotonic

from tokenport.routing.attempt import Paused
from tokenport.routing.policy import choose_replica_for_session
from tokenport.routing.pool import Pool
from tokenport.routing.queue import QueueOrder
from tokenport.routing.replicas.prefix_index import block_hashes
from tokenport.routing.replicas.replica import Replica
from tokenport.routing.requirements import Requirements
from tokenport.routing.usage import RequestUsage
from tokenport_adapters.protocol import Job

_request_numbers = count()


class Lease:
    """The routing state of one admitted request.

    All its sequences go to one replica while that works, so that their logprobs are comparable.
    """

    def __init__(
        self, pool: Pool, jobs: Sequence[Job], requirements: Requirements, usage: RequestUsage
    ) -> None:
        self.pool, self.requirements, self.usage = pool, requirements, usage
        self.admitted_at = monotonic()
        self.replica: Replica | None = None
        """The replica that the request is pinned to, once one of its sequences has a permit."""
        self.find_newer_loras: Callable[[], dict[str, str]] = dict
        """Gives the key of each of its adapters that has been replaced, with the new one's."""
        self.newer_loras: dict[str, str] = {}
        self._number = next(_request_numbers)
        self._hashes = block_hashes(jobs[0]) if len(pool.replicas) > 1 else []
        self._has_output = self._has_begun = self._may_span_versions = False
        is_sampling = all(job.max_tokens for job in requirements.distinct_jobs)
        self.can_pause = is_sampling and not any(
            job.speech or (job.scoring and job.scoring.for_beam) for job in jobs
        )
        """Whether a pause may stop its sequences. Scoring, beams and speech can only finish."""
        self._failed: list[Replica] = []
        self._unstarted, self._started, self._waiting = len(jobs), 0, 0
        self._add_waiting(len(jobs))

    @property
    def weight_version(self) -> str:
        """The version that made the reply, or the pool's if no replica was needed."""
        return self.requirements.weight_version or self.pool.weight_version

    def close(self) -> None:
        """Take the sequences that never started out of the queue."""
        self._add_waiting(-self._unstarted)
        self._unstarted = 0

    def start_sequence(self, job: Job, was_admitted: bool) -> QueueOrder:
        """Return a sequence's place in the queue. The caller must `acquire_permit` next."""
        self._started += 1
        if was_admitted:
            self._unstarted -= 1
            self._add_waiting(-1)
        return job.priority, self._number, self._started

    @contextmanager
    def reserve(self, sequences: int) -> Iterator[None]:
        """Count admitted sequences as the replica's load, even between a beam search's calls."""
        self._unstarted -= sequences
        self.pool.add_waiting(-sequences)
        try:
            yield
        finally:
            self.pool.add_waiting(sequences)
            self._add_waiting(-sequences)

    def candidates(self, accepts: Callable[[Replica], bool]) -> list[Replica]:
        """Return the replicas that a sequence may go to now, among those that it accepts."""
        if self.replica and self.requirements.met_by(self.replica) and accepts(self.replica):
            return [self.replica]
        able = list(filter(accepts, self.requirements.eligible_replicas()))
        # A replica whose circuit breaker is open is still better than none.
        able = [replica for replica in able if replica.accepts_requests] or able
        placement = self.requirements.placement
        if not (placement.session and able):
            return able
        last = [replica for replica in able if replica.name == placement.last_replica]
        return last or [choose_replica_for_session(placement.session, able)]

    @property
    def can_be_kept(self) -> bool:
        """Whether it can wait out a pause, after which the weights may be others."""
        return self.can_pause and self.requirements.placement.weight_version is None

    def allow_other_weights(self) -> None:
        """Let go of the replica and its version, so that a paused model can be updated."""
        self._unpin()
        self.requirements.weight_version, self._may_span_versions = None, True

    async def acquire_permit(
        self, order: QueueOrder, accepts: Callable[[Replica], bool]
    ) -> Replica | None:
        """Wait for a permit, and return its replica, or None if no replica is left.

        The caller must give the permit back by `PermitQueue.release`. A pause that aborts the
        request raises `Paused`.
        """
        self._add_waiting(1)
        began = monotonic()
        try:
            while True:
                if self.pool.pause and self._is_held():
                    await self.pool.queue.wait([], order)
                    began = monotonic()
                    if not (self.pool.pause or self._has_begun or self.newer_loras):
                        self.newer_loras = self.find_newer_loras()
                        self.requirements.replace_loras(self.newer_loras)
                elif not (candidates := self.candidates(accepts)):
                    if not await self._wait_for_pending(order, accepts, began):
                        return None
                elif free := [r for r in candidates if r.permits_held < r.max_concurrency]:
                    replica = free[0]
                    if free != [self.replica]:
                        replica = self.pool.policy.choose_replica(free, self._hashes)
                    replica.acquire_permit()
                    return self._pin_to(replica)
                elif offered := await self.pool.queue.wait(candidates, order):
                    # Another of its sequences may have pinned the request elsewhere meanwhile.
                    is_free = not self.pool.pause or self._finishes_despite_pause
                    if is_free and offered in self.candidates(accepts):
                        return self._pin_to(offered)
                    self.pool.queue.release(offered)
        finally:
            self._add_waiting(-1)

    @property
    def _finishes_despite_pause(self) -> bool:
        can_stop = {"abort": self.can_pause, "keep": self.can_be_kept}
        return self._has_begun and not can_stop.get(self.pool.pause or "")

    def _is_held(self) -> bool:
        """Return whether a sequence must wait for the model's pause to end."""
        if self._finishes_despite_pause:
            return False
        if self._has_begun and self.pool.pause == "abort":
            raise Paused(keeps=False)
        if self._has_begun:
            self.allow_other_weights()
        return True

    async def _wait_for_pending(
        self, order: QueueOrder, accepts: Callable[[Replica], bool], began: float
    ) -> bool:
        """Wait for a change in the replicas. Return False if none is going to become eligible."""
        if not (pending := self.requirements.pending_replicas(accepts)):
            return False
        # The gateway's own updates always end, but a server may never finish loading.
        left = began + self.pool.limits.first_token_timeout - monotonic()
        try:
            async with asyncio.timeout(left if all(r.is_attaching for r in pending) else None):
                await self.pool.queue.wait([], order)
        except TimeoutError:
            return bool(self.pool.pause)
        return True

    def accept_output_of(self, version: str | None) -> bool:
        """Fix the request's weight version, unless it is already fixed to another one."""
        if self.requirements.weight_version not in (None, version):
            return self._may_span_versions
        self.requirements.weight_version, self._has_output = version, True
        return True

    def release_version(self) -> None:
        """Let the request take other weights, if it has no output yet and named no version."""
        if not self._has_output:
            # A pinned replica is used even if outdated, as one is that has just restarted.
            self._unpin()
            self.requirements.weight_version = self.requirements.placement.weight_version

    def unpin_from(self, failed: Replica) -> bool:
        """Let the request move off a replica that failed. Return whether that is news."""
        if is_new := failed not in self._failed:
            self._failed.append(failed)
        return is_new

    def _pin_to(self, replica: Replica) -> Replica:
        current, self._has_begun = self.replica, True
        # One sequence that has to go elsewhere does not take the others off a sound replica.
        if not (current and self.requirements.met_by(current)) or current in self._failed:
            self._unpin()
            replica.add_queued(self._waiting)
            self.replica = replica
        self.requirements.weight_version = replica.weight_version
        if replica is not current:
            replica.record_dispatch(self._hashes)
        return replica

    def _unpin(self) -> None:
        if self.replica:
            self.replica.add_queued(-self._waiting)
        self.replica = None

    def _add_waiting(self, sequences: int) -> None:
        self._waiting += sequences
        self.pool.add_waiting(sequences)
        if self.replica:
            self.replica.add_queued(sequences)

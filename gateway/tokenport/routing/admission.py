"""Admission control: refuses a request that no replica can serve, or that overfills the queue."""

from collections.abc import Sequence

from tokenport.errors import ApiError
from tokenport.routing import refusals
from tokenport.routing.lease import Lease
from tokenport.routing.pool import Pool
from tokenport.routing.requirements import Placement, Requirements
from tokenport.routing.usage import RequestUsage
from tokenport_adapters.protocol import Job


def admit(pool: Pool, jobs: Sequence[Job], placement: Placement, usage: RequestUsage) -> Lease:
    """Put a request's jobs in the pool's queue, or raise `ApiError`. Close the lease afterwards."""
    requirements = Requirements(pool, jobs, placement)
    if pool.quarantine.contains_any(requirements.distinct_jobs):
        raise refusals.quarantined(pool.model)
    check_queue_limit(pool, len(jobs), jobs[0].priority)
    return Lease(pool, jobs, requirements, usage)


def check_queue_limit(pool: Pool, sequences: int, priority: int) -> None:
    limit, source = pool.limits.max_queued_sequences, "limits.max_queued_sequences"
    if priority > 0 and limit >= 8:
        # Bulk work must not fill the queue against live traffic.
        limit, source = limit - limit // 8, f"at a priority above 0, 7/8 of {source}"
    if sequences > limit:
        message = f"This request has {sequences} sequences, more than the queue's {limit}"
        raise ApiError(f"{message} ({source} in the server's config).", code="limit_exceeded")
    if pool.waiting + sequences > limit:
        raise ApiError(
            f"Model '{pool.model}' has {pool.waiting} sequences waiting, and this request adds "
            f"{sequences}, but the limit is {limit} ({source} in the server's config).",
            code="queue_full",
            status=429,
            retry_after=1,
        )

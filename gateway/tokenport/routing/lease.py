"""A request's hold on a replica: runs its sequences, keeps the counts, enforces the deadlines."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Self

from tokenport.config import Limits
from tokenport.errors import ApiError
from tokenport.routing.replica import Replica
from tokenport_adapters.errors import EngineError, EngineUnavailable, JobRefused
from tokenport_adapters.protocol import Job, Step


@dataclass(slots=True)
class Queue:
    waiting: int = 0
    """Sequences that were admitted, and that no engine is working on."""


class Lease:
    def __init__(
        self, replica: Replica, sequences: int, approximated: set[str], queue: Queue, limits: Limits
    ) -> None:
        assert replica.engine.info
        self.replica = replica
        self.weight_version = replica.engine.info.weight_version
        self.approximated = sorted(approximated)
        self._queue, self._limits = queue, limits
        self._unstarted = sequences
        self._count(sequences, sequences)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._count(-self._unstarted, -self._unstarted)
        self._unstarted = 0

    async def run(self, job: Job) -> AsyncGenerator[Step, None]:
        """The steps that hold a result. Closing this cancels the sequence."""
        self._unstarted -= 1
        waiting, deadline = True, "first_token_timeout"
        seconds: float | None = self._limits.first_token_timeout
        try:
            async with aclosing(self.replica.engine.generate(job)) as steps:
                while True:
                    async with asyncio.timeout(seconds):
                        step = await anext(steps, None)
                    if step is None:
                        raise EngineError("its reply ended early")
                    self._count(0, step.queued - waiting)
                    waiting = step.queued
                    has_result = step.ids or step.count or step.scores or step.next or step.finish
                    deadline = "next_token_timeout" if has_result else "first_token_timeout"
                    seconds = None if waiting else getattr(self._limits, deadline)
                    if has_result:
                        yield step
                    if step.finish:
                        return
        except TimeoutError:
            message = (
                f"Replica '{self.replica.name}' sent nothing for {seconds:g} seconds "
                f"(limits.{deadline} in the server's config)."
            )
            raise ApiError(message, code="engine_timeout", status=504) from None
        except EngineError as error:
            raise self._translate(error) from error
        finally:
            self._count(-1, -waiting)

    def _count(self, in_flight: int, waiting: int) -> None:
        self.replica.in_flight += in_flight
        self._queue.waiting += waiting

    def _translate(self, error: EngineError) -> ApiError:
        if isinstance(error, JobRefused):
            return ApiError(f"{error}.")
        message = f"Replica '{self.replica.name}' failed: {error}."
        if isinstance(error, EngineUnavailable):
            return ApiError(message, code="model_unavailable", status=503, retry_after=2)
        return ApiError(message, code="engine_error", status=502)

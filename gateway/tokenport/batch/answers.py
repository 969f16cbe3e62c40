"""Gets each row its answer: waits out what passes, and tells a bad row from a bad job."""

import asyncio
import random
import re
from collections.abc import Callable, Iterator
from time import monotonic

from tokenport.batch.connection import Connection, Kind, Setback
from tokenport.batch.requests import Request, Requests
from tokenport.batch.results import INVALID_ROW, Failure, Output
from tokenport.batch.rows import BadRow, Row
from tokenport.batch.settings import BatchError, Task

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0
_PATIENCE_SECONDS = 30 * 60
_TRIES = 3
# The gateway refuses a prompt under which replicas died for 300 seconds, guilty or not.
_QUARANTINE_SECONDS = 330


class Answers:
    def __init__(
        self, connection: Connection, requests: Requests, on_wait: Callable[[str], None]
    ) -> None:
        self._connection, self._requests, self._on_wait = connection, requests, on_wait
        self._has_worked = False
        self._verdicts: dict[tuple[Task, str, str], Failure | None] = {}
        self._judging = asyncio.Lock()

    async def to(self, row: Row) -> Output | Failure:
        """Raises `BatchError` if the job cannot go on."""
        try:
            request = self._requests.of(row)
        except BadRow as problem:
            return Failure(INVALID_ROW, str(problem))
        started, pauses, tries = monotonic(), _pauses(), 0
        while isinstance(outcome := await self._send(request), Setback):
            if outcome.kind is Kind.REFUSED:
                await self._check_settings(request.task, outcome.failure)
                return outcome.failure
            is_held = outcome.failure.code == "prompt_quarantined"
            if is_held and monotonic() - started < _QUARANTINE_SECONDS:
                self._on_wait(outcome.failure.message)
            elif await self._fails_alone(request.task):
                tries += 1
                if tries == _TRIES:
                    return outcome.failure
            else:
                tries = 0
            await asyncio.sleep(next(pauses))
        return outcome

    async def _send(self, request: Request) -> Output | Setback:
        """Again and again, while the gateway is busy or down."""
        pauses, last_up = _pauses(), monotonic()
        while isinstance(outcome := await self._connection.send(request), Setback):
            if outcome.kind not in (Kind.BUSY, Kind.DOWN):
                return outcome
            if outcome.kind is Kind.BUSY:
                last_up = monotonic()
            else:
                # It may come back with another config.
                self._verdicts.clear()
            self._wait_or_give_up(outcome.failure, last_up)
            await asyncio.sleep(outcome.retry_after + next(pauses))
        self._has_worked = True
        return outcome

    async def _fails_alone(self, task: Task) -> bool:
        """Whether a harmless row passes right now. If not, returns once it does."""
        control = self._requests.control(task)
        outcome = await self._connection.send(control)
        while isinstance(outcome, Setback) and outcome.kind is Kind.BUSY:
            await asyncio.sleep(outcome.retry_after + _FIRST_PAUSE)
            outcome = await self._connection.send(control)
        if not isinstance(outcome, Setback) or outcome.kind is Kind.REFUSED:
            return True
        await self._send_control(task)
        return False

    async def _send_control(self, task: Task) -> Failure | None:
        """Its refusal, if it gets one. Waits while the engines fail it."""
        control, pauses, since, faults = self._requests.control(task), _pauses(), monotonic(), 0
        while isinstance(outcome := await self._send(control), Setback):
            if outcome.kind is Kind.REFUSED:
                return outcome.failure
            faults += 1
            if faults > _TRIES and not self._has_worked:
                raise BatchError(f"every request fails: {outcome.failure.message}")
            self._wait_or_give_up(outcome.failure, since)
            await asyncio.sleep(next(pauses))
        return None

    async def _check_settings(self, task: Task, failure: Failure) -> None:
        """Stops the job if a harmless row is refused for the same reason."""
        fields = self._requests.settings.fields
        if failure.code == "weight_version_unavailable" and "weight_version" in fields:
            raise BatchError(failure.message)
        # Each kind of refusal is judged once. A name that no setting has may be any row's own.
        field = re.split(r"[.\[]", failure.param or "")[0]
        kind = task, failure.code, field if field in fields else ""
        async with self._judging:
            if kind not in self._verdicts:
                self._verdicts[kind] = await self._send_control(task)
            general = self._verdicts[kind]
        # A max_tokens that fits no prompt is reported with each prompt's own length.
        none_fits = general and general.code == failure.code == "context_length_exceeded"
        if general == failure or (none_fits and not self._has_worked):
            raise BatchError(f"every row would fail: {failure.message}")

    def _wait_or_give_up(self, failure: Failure, since: float) -> None:
        if monotonic() - since > _PATIENCE_SECONDS:
            minutes = _PATIENCE_SECONDS // 60
            raise BatchError(f"the gateway has not served for {minutes} minutes: {failure.message}")
        self._on_wait(failure.message)


def _pauses() -> Iterator[float]:
    """Growing, and uneven so that the rows that wait do not all return at once."""
    pause = _FIRST_PAUSE
    while True:
        yield pause * random.uniform(0.5, 1)
        pause = min(2 * pause, _LONGEST_PAUSE)

"""Gets each row its answer: waits out what passes, and tells a bad row from a bad job."""

import asyncio
import random
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from time import monotonic

from tokenport.batch.connection import Connection, Kind, Setback
from tokenport.batch.requests import Request, Requests
from tokenport.batch.results import INVALID_ROW, Failure, Output
from tokenport.batch.rows import BadRow, Row
from tokenport.batch.settings import BatchError, Task
from tokenport.batch.turns import Turns

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0
_PATIENCE_SECONDS = 30 * 60
_TRIES_AMONG_OTHERS, _TRIES_ALONE = 2, 3
# The gateway refuses a prompt under which replicas died for 300 seconds, guilty or not.
_QUARANTINE_SECONDS = 330

_Turn = Callable[[], AbstractAsyncContextManager[None]]


class Answers:
    def __init__(
        self, connection: Connection, requests: Requests, on_wait: Callable[[str], None]
    ) -> None:
        self._connection, self._requests, self._on_wait = connection, requests, on_wait
        self._has_worked = False
        self._verdicts: dict[tuple[Task, str, str], Failure | None] = {}
        self._judging, self._turns = asyncio.Lock(), Turns()

    async def to(self, row: Row) -> Output | Failure:
        """Raises `BatchError` if the job cannot go on."""
        try:
            request = self._requests.of(row)
        except BadRow as problem:
            return Failure(INVALID_ROW, str(problem))
        pauses, faults, held_since = _pauses(), 0, None
        outcome = await self._send(request, self._turns.shared)
        while isinstance(outcome, Setback):
            if outcome.kind is Kind.REFUSED:
                await self._check_settings(request.task, outcome.failure)
                return outcome.failure
            if is_held := outcome.failure.code == "prompt_quarantined":
                held_since = held_since or monotonic()
            if is_held and held_since and monotonic() - held_since < _QUARANTINE_SECONDS:
                self._on_wait(outcome.failure.message)
            elif (faults := faults + 1) == _TRIES_AMONG_OTHERS + _TRIES_ALONE:
                return outcome.failure
            await asyncio.sleep(next(pauses))
            if faults < _TRIES_AMONG_OTHERS:
                outcome = await self._send(request, self._turns.shared)
            else:
                outcome = await self._send_alone(request)
        return outcome

    async def _send_alone(self, request: Request) -> Output | Setback:
        """To a gateway that has just passed a harmless row, so that a fault is this row's own.

        A row that crashes an engine fails all those beside it too.
        """
        async with self._turns.alone():
            await self._send_control(request.task)
            return await self._send(request, nullcontext)

    async def _send(self, request: Request, turn: _Turn) -> Output | Setback:
        """Again and again, while the gateway is busy or down."""
        pauses, last_up = _pauses(), monotonic()
        while True:
            async with turn():
                outcome = await self._connection.send(request)
            if not isinstance(outcome, Setback):
                self._has_worked = True
                return outcome
            if outcome.kind is Kind.BUSY:
                last_up = monotonic()
            elif outcome.kind is Kind.DOWN:
                # It may come back with another config.
                self._verdicts.clear()
            else:
                return outcome
            self._wait_or_give_up(outcome.failure, last_up)
            await asyncio.sleep(outcome.retry_after + next(pauses))

    async def _send_control(self, task: Task) -> Failure | None:
        """Its refusal, if it gets one. Waits while the engines fail it."""
        control, pauses, since, faults = self._requests.control(task), _pauses(), monotonic(), 0
        while isinstance(outcome := await self._send(control, nullcontext), Setback):
            if outcome.kind is Kind.REFUSED:
                return outcome.failure
            faults += 1
            if faults > _TRIES_ALONE and not self._has_worked:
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

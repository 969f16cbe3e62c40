"""Retries of a batch job's requests, and the test of whether a row or the whole job is at fault."""

import asyncio
import random
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from time import monotonic

from tokenport.batch.input.endpoints import BatchEndpoint
from tokenport.batch.input.request_builder import RowRequest, RowRequestBuilder
from tokenport.batch.input.rows import BadRow, InputRow
from tokenport.batch.output.results import INVALID_ROW, Output, RowError
from tokenport.batch.sending.http_client import BatchHttpClient, SendFailure, SendFailureKind
from tokenport.batch.sending.row_isolation import RowIsolationLock
from tokenport.batch.settings import BatchError

_FIRST_BACKOFF, _MAX_BACKOFF = 0.25, 10.0
_MAX_OUTAGE_SECONDS = 30 * 60
_TRIES_AMONG_OTHERS, _TRIES_ALONE = 2, 3
# The gateway quarantines a prompt for 300 seconds if replicas died under it, whatever the cause.
_QUARANTINE_SECONDS = 330

_Lock = Callable[[], AbstractAsyncContextManager[None]]


class RetryingRowSender:
    """Sends rows with retries and backoff.

    A canary request, which has the job's settings and a harmless prompt, tells a bad row from a bad
    job.
    """

    def __init__(
        self, client: BatchHttpClient, requests: RowRequestBuilder, on_wait: Callable[[str], None]
    ) -> None:
        self._client, self._requests, self._on_wait = client, requests, on_wait
        self._has_worked = False
        self._canary_errors: dict[tuple[BatchEndpoint, str, str], RowError | None] = {}
        self._canary_lock, self._isolation = asyncio.Lock(), RowIsolationLock()

    async def send_row(self, row: InputRow) -> Output | RowError:
        """Return the row's output or its error. Raise `BatchError` if the job cannot go on."""
        try:
            request = self._requests.build(row)
        except BadRow as problem:
            return RowError(INVALID_ROW, str(problem))
        delays, faults, quarantined_since = _backoff_delays(), 0, None
        outcome = await self._send(request, self._isolation.shared)
        while isinstance(outcome, SendFailure):
            if outcome.kind is SendFailureKind.REFUSED:
                await self._check_settings(request.endpoint, outcome.error)
                return outcome.error
            if is_quarantined := outcome.error.code == "prompt_quarantined":
                quarantined_since = quarantined_since or monotonic()
            if (
                is_quarantined
                and quarantined_since
                and monotonic() - quarantined_since < _QUARANTINE_SECONDS
            ):
                self._on_wait(outcome.error.message)
            elif (faults := faults + 1) == _TRIES_AMONG_OTHERS + _TRIES_ALONE:
                return outcome.error
            await asyncio.sleep(next(delays))
            if faults < _TRIES_AMONG_OTHERS:
                outcome = await self._send(request, self._isolation.shared)
            else:
                outcome = await self._send_alone(request)
        return outcome

    async def _send_alone(self, request: RowRequest) -> Output | SendFailure:
        """Send a canary and then the request, with no other request open.

        A row that crashes an engine fails the rows beside it too, so only this shows whose fault it
        is.
        """
        async with self._isolation.exclusive():
            await self._send_canary(request.endpoint)
            return await self._send(request, nullcontext)

    async def _send(self, request: RowRequest, lock: _Lock) -> Output | SendFailure:
        """Send the request, and retry for as long as the gateway is busy or down."""
        delays, last_up = _backoff_delays(), monotonic()
        while True:
            async with lock():
                outcome = await self._client.send(request)
            if not isinstance(outcome, SendFailure):
                self._has_worked = True
                return outcome
            if outcome.kind is SendFailureKind.BUSY:
                last_up = monotonic()
            elif outcome.kind is SendFailureKind.DOWN:
                # The gateway may come back with another config.
                self._canary_errors.clear()
            else:
                return outcome
            self._wait_or_give_up(outcome.error, last_up)
            await asyncio.sleep(outcome.retry_after + next(delays))

    async def _send_canary(self, endpoint: BatchEndpoint) -> RowError | None:
        """Send a canary, and return its error if it is refused. Retry while engines fail it."""
        canary, delays, since, faults = (
            self._requests.canary(endpoint),
            _backoff_delays(),
            monotonic(),
            0,
        )
        while isinstance(outcome := await self._send(canary, nullcontext), SendFailure):
            if outcome.kind is SendFailureKind.REFUSED:
                return outcome.error
            faults += 1
            if faults > _TRIES_ALONE and not self._has_worked:
                raise BatchError(f"every request fails: {outcome.error.message}")
            self._wait_or_give_up(outcome.error, since)
            await asyncio.sleep(next(delays))
        return None

    async def _check_settings(self, endpoint: BatchEndpoint, failure: RowError) -> None:
        """Stop the job if a canary is refused with the same error as the row."""
        fields = self._requests.settings.fields
        if failure.code == "weight_version_unavailable" and "weight_version" in fields:
            raise BatchError(failure.message)
        # Send one canary for each kind of refusal. Fields that `--set` lacks count as one kind,
        # since each row may have its own.
        field = re.split(r"[.\[]", failure.param or "")[0]
        kind = endpoint, failure.code, field if field in fields else ""
        async with self._canary_lock:
            if kind not in self._canary_errors:
                self._canary_errors[kind] = await self._send_canary(endpoint)
            canary_error = self._canary_errors[kind]
        # A max_tokens that fits no prompt is reported with each prompt's own length.
        none_fits = canary_error and canary_error.code == failure.code == "context_length_exceeded"
        if canary_error == failure or (none_fits and not self._has_worked):
            raise BatchError(f"every row would fail: {failure.message}")

    def _wait_or_give_up(self, failure: RowError, since: float) -> None:
        if monotonic() - since > _MAX_OUTAGE_SECONDS:
            minutes = _MAX_OUTAGE_SECONDS // 60
            raise BatchError(f"the gateway has not served for {minutes} minutes: {failure.message}")
        self._on_wait(failure.message)


def _backoff_delays() -> Iterator[float]:
    """Yield exponential backoff delays, with jitter so that rows do not all retry at once."""
    delay = _FIRST_BACKOFF
    while True:
        yield delay * random.uniform(0.5, 1)
        delay = min(2 * delay, _MAX_BACKOFF)

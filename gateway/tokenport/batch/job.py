"""A batch job from start to end: scan the input, resume the output, and send the rows left."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

import uvloop
from rich.console import Console

from tokenport.batch.input.files import InputFiles
from tokenport.batch.input.rows import InputRow
from tokenport.batch.input.scan import InputScan, scan_input
from tokenport.batch.output.journal import Journal, open_journal
from tokenport.batch.output.output_file import OutputFile
from tokenport.batch.output.results import INVALID_ROW, Output, RowError
from tokenport.batch.output.resume_state import ResumeState, read_state, state_path
from tokenport.batch.private import PrivateGateway
from tokenport.batch.progress_reporter import ProgressReporter
from tokenport.batch.sending.http_client import GatewayAddress, connect
from tokenport.batch.sending.retries import RetryingRowSender
from tokenport.batch.sending.served_models import only_model, served_models
from tokenport.batch.settings import BatchError, BatchSettings

# The number of rows that may run ahead of a slow row, per unit of concurrency.
_WINDOW_PER_REQUEST = 16
_SUSPICIOUS_ERRORS = 100

_Window = asyncio.Queue[tuple[InputRow, asyncio.Task[Output | RowError]] | None]


def run_job(
    input_path: Path,
    output: OutputFile,
    settings: BatchSettings,
    gateway: GatewayAddress | PrivateGateway,
    concurrency: int,
) -> Journal:
    """Run or resume a batch job, and return its journal.

    Raise `BatchError` or `OSError` if the job stops before the last row.
    """
    console = Console(stderr=True)

    @cache
    def note(message: str) -> None:
        console.out(message, highlight=False)

    source = InputFiles(input_path, output.path, settings.column, note)
    if warning := output.name_warning():
        note(warning)
    with open_journal(output.journal_path) as journal:
        output.check_table()
        digest, earlier = source.digest(), read_state(state_path(journal.path))
        if earlier and earlier.input_sha256 == digest and journal.path.stat().st_size:
            source.as_typed = earlier.as_typed
        scan, rows = scan_input(source, settings, note), source.rows()
        model_config = None if isinstance(gateway, GatewayAddress) else gateway.model_config()
        state = ResumeState.of(settings, model_config, digest, scan.rows, source.as_typed)
        journal.resume(state, rows)
        if journal.rows < scan.rows:
            output.remove_table()
            if journal.rows:
                note(f"resuming after {journal.rows:,} of {scan.rows:,} rows")
            if isinstance(gateway, PrivateGateway) and console.is_interactive:
                note(f"loading {settings.model}")
            progress = ProgressReporter(console, journal, scan.rows)
            _BatchRun(source, scan, journal, progress, concurrency).run(rows, gateway, note)
        # A table must not outlast a power cut that takes its journal's last lines.
        journal.sync()
        output.write_table()
        return journal


def default_model(address: GatewayAddress, output: OutputFile) -> str:
    """Return the gateway's only model, or with no gateway the one that the job began with."""
    try:
        names = uvloop.run(served_models(address))
    except BatchError:
        # A finished job needs no gateway. Any other meets this error again when it connects.
        if earlier := read_state(state_path(output.journal_path)):
            return earlier.model
        raise
    return only_model(names)


@dataclass(frozen=True, slots=True)
class _BatchRun:
    """Sends the remaining rows concurrently, and writes their results in the input's order."""

    source: InputFiles
    scan: InputScan
    journal: Journal
    progress: ProgressReporter
    concurrency: int

    def run(
        self,
        rows: Iterator[InputRow],
        gateway: GatewayAddress | PrivateGateway,
        note: Callable[[str], None],
    ) -> None:
        with (
            nullcontext(gateway)
            if isinstance(gateway, GatewayAddress)
            else gateway.running() as address
        ):
            try:
                uvloop.run(self._process(rows, address))
            except KeyboardInterrupt:
                done = self.journal.rows
                note(f"stopped after {done:,} rows; the same command goes on from there")
                raise

    async def _process(self, rows: Iterator[InputRow], address: GatewayAddress) -> None:
        window: _Window = asyncio.Queue(self.concurrency * _WINDOW_PER_REQUEST)
        async with connect(address) as client:
            sender = RetryingRowSender(client, self.scan.requests, self.progress.waiting)
            try:
                async with asyncio.TaskGroup() as group:
                    showing = group.create_task(self.progress.show())
                    group.create_task(self._start_each(rows, sender, group, window))
                    await self._write_in_order(sender, window)
                    showing.cancel()
            except* (BatchError, OSError) as errors:
                raise errors.exceptions[0] from None

    async def _start_each(
        self,
        rows: Iterator[InputRow],
        sender: RetryingRowSender,
        group: asyncio.TaskGroup,
        window: _Window,
    ) -> None:
        permits = asyncio.Semaphore(self.concurrency)
        for row in rows:
            await permits.acquire()
            task = group.create_task(sender.send_row(row))
            task.add_done_callback(lambda _: permits.release())
            await window.put((row, task))
        await window.put(None)

    async def _write_in_order(self, sender: RetryingRowSender, window: _Window) -> None:
        while pending := await window.get():
            row, task = pending
            self.journal.append(row, answer := await task)
            is_suspicious = self.journal.rows == _SUSPICIOUS_ERRORS and not self.journal.has_results
            if is_suspicious and isinstance(answer, RowError) and answer.code != INVALID_ROW:
                await self._stop_if_all_fail_alike(answer, sender)

    async def _stop_if_all_fail_alike(self, failure: RowError, sender: RetryingRowSender) -> None:
        """Stop the job if rows sampled from the whole input all fail with this error.

        The rows may share a mistake, such as messages in another format.
        """
        total = self.scan.rows
        step = total // _SUSPICIOUS_ERRORS
        for row in islice(self.source.rows(), (total - 1) % step, None, step):
            answer = await sender.send_row(row)
            if answer != failure and not (
                isinstance(answer, RowError) and answer.code == INVALID_ROW
            ):
                return
        raise BatchError(f"rows from all over the input fail in one way: {failure.message}")

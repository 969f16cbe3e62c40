"""A job from start to end: survey the input, resume the output, and answer the rows left."""

import asyncio
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

import uvloop
from rich.console import Console

from tokenport.batch.answers import Answers
from tokenport.batch.connection import Address, connect
from tokenport.batch.journal import Journal, open_journal
from tokenport.batch.private import PrivateGateway
from tokenport.batch.progress import Progress
from tokenport.batch.results import INVALID_ROW, Failure, Output
from tokenport.batch.rows import Row
from tokenport.batch.settings import BatchError, Settings
from tokenport.batch.source import Source
from tokenport.batch.state import State
from tokenport.batch.survey import Survey, survey

# How far the others may run ahead of a slow row, for each request that may be open.
_WINDOW_PER_REQUEST = 16
_SUSPICIOUS_ERRORS = 100

_Window = asyncio.Queue[tuple[Row, asyncio.Task[Output | Failure]] | None]


def run_job(
    input_path: Path,
    output_path: Path,
    settings: Settings,
    gateway: Address | PrivateGateway,
    concurrency: int,
) -> Journal:
    """Raises `BatchError` or `OSError` if it stops before the last row."""
    console = Console(stderr=True)

    @cache
    def note(message: str) -> None:
        console.out(message, highlight=False)

    source = Source(input_path, output_path, settings.column, note)
    with open_journal(output_path) as journal:
        found, rows = survey(source, settings, note), source.rows()
        model_config = None if isinstance(gateway, Address) else gateway.model_config()
        journal.resume(State.of(settings, model_config, source.digest(), found.rows), rows)
        if journal.rows == found.rows:
            return journal
        if journal.rows:
            note(f"resuming after {journal.rows:,} of {found.rows:,} rows")
        if isinstance(gateway, PrivateGateway) and console.is_interactive:
            note(f"loading {settings.model}")
        with nullcontext(gateway) if isinstance(gateway, Address) else gateway.running() as address:
            progress = Progress(console, journal, found.rows)
            run = _Run(source, found, journal, progress, concurrency)
            try:
                uvloop.run(run.answer(rows, address))
            except KeyboardInterrupt:
                note(f"stopped after {journal.rows:,} rows; the same command goes on from there")
                raise
        return journal


@dataclass(frozen=True, slots=True)
class _Run:
    source: Source
    survey: Survey
    journal: Journal
    progress: Progress
    concurrency: int

    async def answer(self, rows: Iterator[Row], address: Address) -> None:
        window: _Window = asyncio.Queue(self.concurrency * _WINDOW_PER_REQUEST)
        async with connect(address) as connection:
            answers = Answers(connection, self.survey.requests, self.progress.waiting)
            try:
                async with asyncio.TaskGroup() as group:
                    showing = group.create_task(self.progress.show())
                    group.create_task(self._start_each(rows, answers, group, window))
                    await self._write_in_order(answers, window)
                    showing.cancel()
            except* (BatchError, OSError) as errors:
                raise errors.exceptions[0] from None

    async def _start_each(
        self, rows: Iterator[Row], answers: Answers, group: asyncio.TaskGroup, window: _Window
    ) -> None:
        slots = asyncio.Semaphore(self.concurrency)
        for row in rows:
            await slots.acquire()
            task = group.create_task(answers.to(row))
            task.add_done_callback(lambda _: slots.release())
            await window.put((row, task))
        await window.put(None)

    async def _write_in_order(self, answers: Answers, window: _Window) -> None:
        while pending := await window.get():
            row, task = pending
            self.journal.append(row, answer := await task)
            is_suspicious = self.journal.rows == _SUSPICIOUS_ERRORS and not self.journal.has_results
            if is_suspicious and isinstance(answer, Failure) and answer.code != INVALID_ROW:
                await self._stop_if_all_fail_so(answer, answers)

    async def _stop_if_all_fail_so(self, failure: Failure, answers: Answers) -> None:
        """The rows may share a mistake, such as messages in another shape. Tries a spread."""
        total = self.survey.rows
        step = total // _SUSPICIOUS_ERRORS
        for row in islice(self.source.rows(), (total - 1) % step, None, step):
            answer = await answers.to(row)
            if answer != failure and not (
                isinstance(answer, Failure) and answer.code == INVALID_ROW
            ):
                return
        raise BatchError(f"rows from all over the input fail in one way: {failure.message}")

"""A job from start to end: survey the input, resume the output, and answer the rows left."""

import asyncio
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import uvloop
from rich.console import Console

from tokenport.batch.answers import Answers
from tokenport.batch.connection import Address, connect
from tokenport.batch.journal import Journal, open_journal
from tokenport.batch.private import PrivateGateway
from tokenport.batch.progress import Progress
from tokenport.batch.requests import Requests
from tokenport.batch.results import Failure, Output
from tokenport.batch.rows import Row
from tokenport.batch.settings import BatchError, Settings
from tokenport.batch.source import Source
from tokenport.batch.state import State
from tokenport.batch.survey import survey

# How far the others may run ahead of a slow row, for each request that may be open.
_WINDOW_PER_REQUEST = 16

_Pending = tuple[Row, asyncio.Task[Output | Failure]]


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
        found, rows = survey(source, settings), source.rows()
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
            uvloop.run(_run(address, found.requests, rows, journal, progress, concurrency))
        return journal


async def _run(
    address: Address,
    requests: Requests,
    rows: Iterator[Row],
    journal: Journal,
    progress: Progress,
    concurrency: int,
) -> None:
    window: asyncio.Queue[_Pending | None] = asyncio.Queue(concurrency * _WINDOW_PER_REQUEST)
    slots = asyncio.Semaphore(concurrency)

    async def start_each(answers: Answers, group: asyncio.TaskGroup) -> None:
        for row in rows:
            await slots.acquire()
            task = group.create_task(answers.to(row))
            task.add_done_callback(lambda _: slots.release())
            await window.put((row, task))
        await window.put(None)

    async with connect(address) as connection:
        try:
            async with asyncio.TaskGroup() as group:
                showing = group.create_task(progress.show())
                group.create_task(
                    start_each(Answers(connection, requests, progress.waiting), group)
                )
                while pending := await window.get():
                    row, task = pending
                    journal.append(row, await task)
                showing.cancel()
        except* (BatchError, OSError) as errors:
            raise errors.exceptions[0] from None

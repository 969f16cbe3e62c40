"""A batch job's progress report and final summary."""

import asyncio
from collections import deque
from datetime import timedelta
from pathlib import Path
from time import monotonic

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tokenport.batch.output.journal import Journal

_TICK_SECONDS = 0.25
_LINE_SECONDS = 10
_RATE_SECONDS = 60
_CODES_SHOWN = 5


class ProgressReporter:
    """Shows progress as a bar on a terminal, and otherwise as a periodic line."""

    def __init__(self, console: Console, journal: Journal, total: int) -> None:
        self._console, self._journal, self._total = console, journal, total
        self._samples: deque[tuple[float, int]] = deque(maxlen=int(_RATE_SECONDS / _TICK_SECONDS))
        self._next_notice = 0.0

    def waiting(self, reason: str) -> None:
        """Say why the job is waiting, unless that was said recently."""
        if monotonic() >= self._next_notice:
            self._next_notice = monotonic() + _LINE_SECONDS
            self._console.out(f"waiting for the gateway: {reason}", highlight=False)

    async def show(self) -> None:
        """Keep showing progress until cancelled."""
        self._samples.append((monotonic(), self._journal.rows))
        if self._console.is_interactive:
            with Live(console=self._console, auto_refresh=False, transient=True) as live:
                while True:
                    await self._sample(_TICK_SECONDS)
                    live.update(self._bar(), refresh=True)
        await self._sample(_LINE_SECONDS / 10)
        while True:
            self._console.out(self._line(), highlight=False)
            await self._sample(_LINE_SECONDS)

    async def _sample(self, seconds: float) -> None:
        for _ in range(round(seconds / _TICK_SECONDS)):
            await asyncio.sleep(_TICK_SECONDS)
            self._samples.append((monotonic(), self._journal.rows))

    def _bar(self) -> Table:
        grid = Table.grid(padding=(0, 1))
        grid.add_row(ProgressBar(self._total, self._journal.rows, width=20), Text(self._line()))
        return grid

    def _line(self) -> str:
        (start, before), (end, done) = self._samples[0], self._samples[-1]
        rate = (done - before) / (end - start)
        left = timedelta(seconds=round((self._total - done) / rate)) if rate else "unknown time"
        failed = self._journal.errors.total()
        return f"{done:,}/{self._total:,} rows, {failed:,} failed, {rate:,.1f} rows/s, {left} left"


def summary(output: Path, journal: Journal) -> str:
    """Return a summary of the whole output file, however many runs wrote it."""
    failed = journal.errors.total()
    lines = [f"{output}: {journal.rows - failed:,} succeeded, {failed:,} failed"]
    for code, count in journal.errors.most_common(_CODES_SHOWN):
        index, message = journal.first_errors[code]
        lines.append(f"  {count:,} {code}, first at index {index}: {message}")
    return "\n".join(lines)

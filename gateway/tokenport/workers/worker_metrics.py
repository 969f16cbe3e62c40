"""Adds up the metrics of all workers, so that a scrape of any gives those of the gateway.

Each worker writes its samples to a file when another asks. The file outlives the worker, so no
counter falls when one is replaced. prometheus_client's own multiprocess mode cannot drop a series.
"""

import asyncio
import operator
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import time_ns

import msgspec
from msgspec import Struct
from prometheus_client import Metric

_ANSWER_SECONDS = 2
_Merge = Callable[[float, float], float]
_NOT_SUMMED: dict[str, _Merge] = {
    "process_start_time_seconds": min,
    "tokenport_config_last_reload_successful": min,
    "tokenport_event_loop_lag_seconds": max,
    "tokenport_model_up": max,
    "tokenport_replica_up": max,
    "tokenport_shared_limits_down": max,
}
# Its labels depend on the scraper's key, so only the worker that is scraped gives it.
_OWN = "tokenport_replica_info"
_Labels = tuple[tuple[str, str], ...]


class _Family(Struct, array_like=True):
    name: str
    documentation: str
    type: str
    samples: list[tuple[str, _Labels, float]]


@dataclass(frozen=True, slots=True)
class MergedMetrics:
    """A collector in prometheus_client's sense."""

    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class WorkerMetrics:
    def __init__(self, folder: Path, collect: Callable[[], Iterable[Metric]]) -> None:
        self._folder, self._collect = folder, collect
        self._file = folder / f"{os.getpid()}-{time_ns() // 10**6}.json"
        self._scraping = asyncio.Lock()

    async def listen(self) -> asyncio.Server:
        """Write this worker's file whenever another connects, and then hang up."""

        def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._write()
            writer.close()

        return await asyncio.start_unix_server(answer, self._file.with_suffix(".sock"))

    async def merged(self) -> MergedMetrics:
        async with self._scraping:
            sockets = list(self._folder.glob("*.sock"))
            answers = await asyncio.gather(*map(_ask_to_write, sockets))
            living = {each.stem for each, lives in zip(sockets, answers, strict=True) if lives}
            return MergedMetrics(await asyncio.to_thread(self._read_all, living))

    def _write(self) -> None:
        families = [
            _Family(
                each.name,
                each.documentation,
                each.type,
                [(x.name, tuple(x.labels.items()), x.value) for x in each.samples],
            )
            for each in self._collect()
            if each.name != _OWN
        ]
        (draft := self._file.with_suffix(".new")).write_bytes(msgspec.json.encode(families))
        draft.replace(self._file)

    def _read_all(self, living: set[str]) -> list[Metric]:
        metrics: dict[str, Metric] = {}
        totals: dict[tuple[str, str, _Labels], float] = {}
        replicas: set[tuple[str, ...]] = set()
        for file in sorted(self._folder.glob("*.json"), key=lambda each: each.stem not in living):
            lives = file.stem in living
            for family in msgspec.json.decode(file.read_bytes(), type=list[_Family]):
                if family.type == "gauge" and not lives:
                    continue
                metrics.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                merge = _NOT_SUMMED.get(family.name, operator.add)
                for name, labels, value in family.samples:
                    if lives:
                        replicas.add(_replica_of(labels))
                    # A dead worker does not bring back the series of a replica that has gone.
                    if _replica_of(labels) in replicas:
                        key = family.name, name, labels
                        totals[key] = merge(totals[key], value) if key in totals else value
        for (family_name, name, labels), value in totals.items():
            metrics[family_name].add_sample(name, dict(labels), value)
        return list(metrics.values())


def _replica_of(labels: _Labels) -> tuple[str, ...]:
    named = dict(labels)
    return (named["model"], named["replica"]) if named.get("replica") else ()


async def _ask_to_write(socket: Path) -> bool:
    """Return whether the worker lives. One that is slow to answer counts with its last file."""
    try:
        reader, writer = await asyncio.open_unix_connection(socket)
    except (ConnectionError, FileNotFoundError):
        return False
    try:
        with suppress(TimeoutError, ConnectionError):
            await asyncio.wait_for(reader.read(), _ANSWER_SECONDS)
    finally:
        writer.close()
    return True

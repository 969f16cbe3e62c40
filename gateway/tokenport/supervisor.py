"""The parent of `--workers`: it forks the workers, replaces any that ends, and passes signals on.

Each worker listens on a socket of its own, with SO_REUSEPORT. The kernel then spreads connections
evenly, and sends none to a worker that is dead or still loading.
"""

import logging
import multiprocessing
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass
from mmap import mmap
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from tokenport.config.schema import Config
from tokenport.server import log_ready
from tokenport.workers.worker_role import WorkerRole

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
# The wait before the next try, after a replacement that could not load.
_RETRY_SECONDS = 5.0


@dataclass(slots=True)
class _Worker:
    process: BaseProcess
    link: Connection
    missed_reload: bool
    listens: bool = False

    def send(self, number: int) -> None:
        if self.process.pid and self.process.exitcode is None:
            os.kill(self.process.pid, number)


class Supervisor:
    def __init__(
        self, config: Config, count: int, url: str, work: Callable[[Config, WorkerRole], None]
    ) -> None:
        self._config, self._count, self._url, self._work = config, count, url, work
        self._workers: dict[int, _Worker] = {}
        self._not_before: dict[int, float] = {}
        self._signals: list[int] = []
        self._start_flag = mmap(-1, 1)
        self._is_stopping = self._is_reloading = self._has_failed = False

    def run(self) -> bool:
        """Serve until stopped. Return False if the workers could not start."""
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: self._signals.append(number))
        with TemporaryDirectory(prefix="tokenport-") as folder:
            while self._workers or not self._is_stopping:
                if not self._is_stopping:
                    self._start_missing(Path(folder))
                wait([each.link for each in self._workers.values()], _TICK_SECONDS)
                self._pass_on_signals()
                for index in list(self._workers):
                    self._check(index)
                self._announce_start()
        return not self._has_failed

    def _start_missing(self, folder: Path) -> None:
        # The first loads alone, so that files are downloaded once, and a mistake is told once.
        may_all = self._start_flag[0] or any(each.listens for each in self._workers.values())
        for index in range(self._count if may_all else 1):
            if index not in self._workers and monotonic() >= self._not_before.get(index, 0):
                ours, theirs = multiprocessing.Pipe()
                role = WorkerRole(index, self._count, folder, theirs, self._start_flag)
                process = multiprocessing.get_context("fork").Process(
                    target=self._become_worker, args=(role,)
                )
                self._workers[index] = _Worker(process, ours, self._is_reloading)
                process.start()
                theirs.close()

    def _become_worker(self, role: WorkerRole) -> None:
        # Or a terminal's Ctrl-C would come twice, which skips the grace.
        os.setpgid(0, 0)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        # A worker knows by the end of its link that the supervisor has died.
        for each in self._workers.values():
            each.link.close()
        self._work(self._config, role)

    def _pass_on_signals(self) -> None:
        while self._signals:
            is_reload = (number := self._signals.pop(0)) == signal.SIGHUP
            self._is_reloading |= is_reload
            self._is_stopping |= not is_reload
            for each in self._workers.values():
                each.missed_reload |= is_reload and not each.listens
                if each.listens:
                    each.send(number)
        # Again at each tick, since a worker that was just forked can miss it.
        for each in self._workers.values() if self._is_stopping else ():
            if self._has_failed or not each.listens:
                each.send(signal.SIGTERM)

    def _check(self, index: int) -> None:
        worker = self._workers[index]
        try:
            while worker.link.poll():
                self._take_config(worker, worker.link.recv())
        except (EOFError, OSError):
            worker.process.join(_TICK_SECONDS)
        if (status := worker.process.exitcode) is None:
            return
        self._workers.pop(index).link.close()
        if self._is_stopping:
            return
        if not (worker.listens or self._start_flag[0]):
            self._is_stopping = self._has_failed = True
            return
        log.warning("worker %d ended with status %d, and is replaced", index, status)
        self._not_before[index] = monotonic() + (0 if worker.listens else _RETRY_SECONDS)

    def _take_config(self, worker: _Worker, config: Config) -> None:
        if worker.listens:
            self._config, self._is_reloading = config, False
        elif worker.missed_reload:
            worker.send(signal.SIGHUP)
        worker.listens = True

    def _announce_start(self) -> None:
        listening = sum(each.listens for each in self._workers.values())
        if listening == self._count and not self._start_flag[0]:
            self._start_flag[0] = 1
            log_ready(self._url, self._config)

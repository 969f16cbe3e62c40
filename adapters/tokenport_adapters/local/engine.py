"""A local engine as the gateway sees it: a worker process that is restarted when it dies."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import suppress

from tokenport_adapters.capabilities import CAPABILITIES
from tokenport_adapters.errors import JobNotStarted, LoadError
from tokenport_adapters.local.connection import WorkerConnection
from tokenport_adapters.local.messages import Load
from tokenport_adapters.local.options import LocalOptions
from tokenport_adapters.protocol import Codec, EngineInfo, Job, Status, Step
from tokenport_adapters.registry import ReplicaSpec

log = logging.getLogger(__name__)

_DIED = "its worker process died"
_LONGEST_PAUSE = 60.0


class LocalEngine:
    local = True
    capabilities = CAPABILITIES

    def __init__(self, loader: str, spec: ReplicaSpec, options: LocalOptions) -> None:
        self.status = Status("loading")
        self.info: EngineInfo | None = None
        self._load = Load(loader, spec)
        self._step_timeout = options.step_timeout
        self._codec: Codec | None = None
        self._worker: WorkerConnection | None = None
        self._supervisor: asyncio.Task[None] | None = None

    async def start(self, codec: Codec | None) -> None:
        self._codec = codec
        if not self._supervisor:
            self._supervisor = asyncio.create_task(self._supervise(await self._start_worker()))

    async def close(self) -> None:
        self.status = Status("down", "shut down")
        if self._supervisor:
            self._supervisor.cancel()
            with suppress(asyncio.CancelledError):
                await self._supervisor
        if self._worker:
            await self._worker.close("the gateway is stopping")

    def out_of_range(self, job: Job) -> dict[str, str]:
        return {}

    def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        if self._worker is None or self.status.state != "ready":
            raise JobNotStarted("its worker process is not running")
        if job.grammar and self._codec:
            self._worker.teach(self._codec)
        return self._worker.generate(job)

    async def _start_worker(self) -> WorkerConnection:
        worker = self._worker = await WorkerConnection.open()
        try:
            self.info = await worker.load(self._load)
        except LoadError:
            await worker.close(_DIED)
            raise
        self.capabilities = CAPABILITIES - (set() if self.info.takes_images else {"image_url"})
        self.status = Status("ready")
        return worker

    async def _supervise(self, worker: WorkerConnection) -> None:
        name = self._load.spec.name
        while True:
            await worker.relay(self._step_timeout)
            self.status = Status("down", _DIED)
            log.error("%s: the worker %s; restarting it", name, await worker.close(_DIED))
            worker = await self._restart_worker()
            log.info("%s: the worker is back", name)

    async def _restart_worker(self) -> WorkerConnection:
        pause = 1.0
        while True:
            self.status = Status("loading", "restarting its worker process")
            try:
                return await self._start_worker()
            except (LoadError, OSError) as error:
                self.status = Status("down", "its worker process failed to restart")
                log.error("%s: %s; next try in %g s", self._load.spec.name, error, pause)
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

"""A local engine as the gateway sees it: a worker process that is restarted when it dies."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from tokenport_adapters._common.probe import probe
from tokenport_adapters.errors import JobNotStarted, LoadError
from tokenport_adapters.local.options import LocalOptions
from tokenport_adapters.local.worker.ipc import AddLora, Load, Loaded, RemoveLora
from tokenport_adapters.local.worker.worker_connection import DIED, WorkerConnection
from tokenport_adapters.protocol import Codec, EngineInfo, Job, Status, Step
from tokenport_adapters.registry import ReplicaSpec
from tokenport_adapters.updates import Files

log = logging.getLogger(__name__)

_MAX_BACKOFF_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class EngineLibrary:
    """What differs between the local engines. Both checks block, and run in the gateway."""

    loader: str
    """The import path of the `Loader` that the worker uses."""
    capabilities: frozenset[str]
    inspect_weights: Callable[[str, EngineInfo], Files]
    inspect_lora: Callable[[str], Files]
    variables: Callable[[], dict[str, str]] = dict
    """Gives the environment variables that a worker needs from its start."""


class LocalEngine:
    """An `Engine` that supervises one worker process, and sends it jobs, weights and adapters."""

    local = True

    def __init__(self, library: EngineLibrary, spec: ReplicaSpec, options: LocalOptions) -> None:
        if spec.task != "generate" and (options.draft or options.draft_model):
            raise LoadError("draft and draft_model need task: generate")
        self.status = Status("loading")
        self.info: EngineInfo | None = None
        self._library, self.capabilities = library, library.capabilities
        self._load, self._files = Load(library.loader, spec), Files.at(spec.source)
        self._loras: dict[str, Files] = {}
        self._step_timeout = options.step_timeout
        self._codec: Codec | None = None
        self._worker: WorkerConnection | None = None
        self._supervisor: asyncio.Task[None] | None = None

    async def start(self, codec: Codec | None) -> None:
        self._codec = codec
        if not self._supervisor:
            await self._load_into_worker(self._load, self._files)
            self._supervisor = asyncio.create_task(self._supervise())

    async def close(self) -> None:
        await self._stop_supervising()
        self.status = Status("down", "shut down")
        if self._worker:
            await self._worker.close("the gateway is stopping")

    def out_of_range(self, job: Job) -> dict[str, str]:
        return {}

    def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        worker = self._ready_worker()
        if job.grammar and self._codec:
            worker.send_vocabulary(self._codec)
        return worker.generate(job)

    async def inspect_weights(self, source: str) -> Files:
        assert self.info
        return await asyncio.to_thread(self._library.inspect_weights, source, self.info)

    async def load_weights(self, files: Files, version: str) -> None:
        spec = self._load.spec
        options = {k: v for k, v in spec.options.items() if k not in ("filename", "revision")}
        spec = replace(spec, source=files.path, revision=None, options=options, is_update=True)
        await self._stop_supervising()
        self.status = Status("loading")
        try:
            await self._load_into_worker(Load(self._library.loader, spec, version), files)
        finally:
            # After a failure, this brings the old weights back.
            self._supervisor = asyncio.create_task(self._supervise())

    async def inspect_lora(self, source: str) -> Files:
        return await asyncio.to_thread(self._library.inspect_lora, source)

    async def add_lora(self, key: str, files: Files) -> None:
        # After a restart, a hub id or a folder may lead to other files than this key began with.
        files = self._loras.setdefault(key, files)
        await self._ready_worker().ask(AddLora(key, files.path))
        try:
            files.check_unchanged()
        except LoadError:
            await self._ready_worker().ask(RemoveLora(key))
            raise

    async def remove_lora(self, key: str) -> None:
        self._loras.pop(key, None)
        await self._ready_worker().ask(RemoveLora(key))

    def _ready_worker(self) -> WorkerConnection:
        if self._worker is None or self.status.state != "ready":
            raise JobNotStarted("its worker process is not running")
        return self._worker

    async def _load_into_worker(self, load: Load, files: Files) -> None:
        if self._worker is None or self._worker.has_ended:
            self._worker = await WorkerConnection.open(
                self._step_timeout, self._library.variables()
            )
        worker = self._worker
        try:
            files.check_unchanged()
            loaded = await worker.ask(load)
            assert isinstance(loaded, Loaded)
            info = loaded.info
            files.check_unchanged()
            if load.spec.is_update:
                await probe(worker.generate, info, load.spec.task)
        except BaseException:
            await worker.close(DIED)
            raise
        self._log_loaded(loaded)
        self._load, self._files, self.info = loaded.reload, files, info
        by_model = {"image_url": info.takes_images, "return_routed_experts": info.routes_experts}
        by_model["output_hidden_states"] = bool(info.hidden_shape)
        by_model["output_attentions"] = bool(info.attention_shape)
        by_model |= {"input_audio": info.takes_audio, "video_url": info.takes_video}
        self.capabilities = self._library.capabilities - {
            x for x, has in by_model.items() if not has
        }
        self.status = Status("ready")

    def _log_loaded(self, loaded: Loaded) -> None:
        spec, info = loaded.reload.spec, loaded.info
        name = f"{spec.public_name}: '{spec.name}'"
        cache = f", with a KV cache of {loaded.cache_tokens} tokens" * (spec.task == "generate")
        if loaded.snapshots:
            size = loaded.snapshot_bytes / 1e6
            cache += f" and up to {loaded.snapshots} snapshots of {size:.3g} MB"
        log.info("%s runs on %s in %s%s", name, info.device, info.precision, cache)
        if self.info and self.info.device != info.device:
            log.warning("%s ran on %s before", name, self.info.device)

    async def _stop_supervising(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()
            await asyncio.wait([self._supervisor])

    async def _supervise(self) -> None:
        """Restart the worker whenever it dies or hangs."""
        name = self._load.spec.name
        while worker := self._worker:
            await worker.wait()
            self.status = Status("down", DIED)
            log.error("%s: the worker %s; restarting it", name, await worker.close(DIED))
            await self._restart_worker()
            log.info("%s: the worker is back", name)

    async def _restart_worker(self) -> None:
        """Start a new worker, retrying with exponential backoff until it has loaded the model."""
        backoff = 1.0
        while True:
            self.status = Status("loading", "restarting its worker process")
            try:
                return await self._load_into_worker(self._load, self._files)
            except (LoadError, OSError) as error:
                self.status = Status("down", "its worker process failed to restart")
                log.error("%s: %s; next try in %g s", self._load.spec.name, error, backoff)
                await asyncio.sleep(backoff)
                backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

"""What all of an app's requests share: the config in force, and all that is built from it."""

import asyncio
import logging
import os
import signal
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from pathlib import Path

from prometheus_client import Metric

from tokenport.access.keys import Keyring
from tokenport.access.load_shedding import LoadShedder
from tokenport.access.rate_limiter import RateLimiter
from tokenport.config.checks import ConfigError, with_admin_key
from tokenport.config.schema import Config, Limits
from tokenport.config.yaml_file import ConfigFileError, load_config
from tokenport.control.storage.stores import Stores
from tokenport.errors import ApiError
from tokenport.generation.abort import AbortRegistry, AbortScope
from tokenport.generation.default_conflicts import default_conflicts
from tokenport.generation.shared_aborts import SharedAborts
from tokenport.metrics import Metrics
from tokenport.models.model_gauges import update_model_gauges
from tokenport.models.model_registry import ModelRegistry
from tokenport.sessions.redis_sessions import RedisSessions
from tokenport.sessions.session_store import MemorySessions, SessionStore
from tokenport.text.grammar.checker import GrammarChecker
from tokenport.workers.worker_checks import check_for_workers
from tokenport.workers.worker_metrics import WorkerMetrics
from tokenport.workers.worker_role import WorkerRole
from tokenport_adapters.errors import LoadError

log = logging.getLogger(__name__)


class GatewayState:
    """One gateway's models, keys, limits and metrics, with their start, reload and shutdown."""

    def __init__(
        self,
        config: Config,
        file: Path | None = None,
        exposed: bool = False,
        trainer_port: int | None = None,
        worker: WorkerRole | None = None,
    ) -> None:
        """`file` is what a reload reads. `exposed` says that other machines can reach the port.

        A request that comes to `trainer_port` needs no key.
        """
        self.trainer_port, self.worker = trainer_port, worker
        self.worker_metrics = worker and WorkerMetrics(worker.metrics_folder, self._own_metrics)
        self.config, self._file, self._exposed = config, file, exposed
        self.admin_key: str | None = None
        """The admin key of a reloaded config that has none."""
        self.logs_requests = True
        self.shuts_down_gracefully = False
        """Whether the server follows the config's `shutdown`, as only `tokenport serve` does."""
        self._reset()

    def _reset(self) -> None:
        self.metrics, self.limiter, self.keyring = Metrics(), RateLimiter(), Keyring(self.config)
        self.grammars, self.aborts = GrammarChecker(), AbortRegistry()
        self._stores = Stores()
        self._shared_aborts: SharedAborts | None = None
        self.sessions: SessionStore = MemorySessions(lambda: self.config.limits)
        share = (self.worker.index, self.worker.count) if self.worker else (0, 1)
        self.models = ModelRegistry(self.config, self.metrics, lambda: self._stores, share)
        self.load_shedder = LoadShedder()
        self.stopping = False
        """Whether a shutdown has begun. /ready then fails, but requests may still be taken."""
        self.refusing_requests = False
        self.open_requests: set[asyncio.Timeout] = set()
        """The cancel scope of each open request."""
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lazy_load: asyncio.Task[bool] | None = None
        self._config_lock = asyncio.Lock()
        self._reloads: set[asyncio.Task[ApiError | None]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Load the models, and close them after the block. A failed load raises `LoadError`."""
        if self._loop:
            if not (self.refusing_requests or self._loop.is_closed()):
                raise RuntimeError("This gateway is already running. Create an app for each use.")
            self._reset()
        self._loop = asyncio.get_running_loop()
        scrapes = await self.worker_metrics.listen() if self.worker_metrics else None
        try:
            await self._load()
            yield
        finally:
            await self._close()
            if scrapes:
                scrapes.close()

    def start_if_needed(self) -> None:
        """Begin to load if no lifespan has run, as a parent app runs none for a mounted one."""
        loop = asyncio.get_running_loop()
        if self._loop is None:
            self._loop = loop
            self._lazy_load = asyncio.create_task(self._load_or_log(), context=Context())
        elif self._loop is not loop:
            message = (
                "The gateway was started on another event loop. Run the app's lifespan around all "
                "its requests, as `with TestClient(app) as client:` does."
            )
            raise ApiError(message, code="internal_error", status=500)

    async def wait_if_started_lazily(self) -> None:
        if self._lazy_load and not await asyncio.shield(self._lazy_load):
            message = "The gateway could not load its models; its log has the cause."
            raise ApiError(message, code="model_unavailable", status=503)

    def reload(self) -> asyncio.Task[ApiError | None]:
        """Start to apply the config file again. The task returns the error, if it is refused."""
        # In a context of its own, or the engines that it starts would keep a request's headers.
        task = asyncio.create_task(self._reload(), context=Context())
        self._reloads.add(task)
        task.add_done_callback(self._reloads.discard)
        return task

    def reload_all_workers(self) -> None:
        if self.worker and not self.stopping:
            os.kill(os.getppid(), signal.SIGHUP)

    def report_config(self) -> None:
        """Tell a worker's supervisor which config a replacement must start with."""
        if self.worker:
            with suppress(OSError):
                self.worker.supervisor.send(self.config)

    def require_shared(self, what: str) -> None:
        """Refuse what would be wrong on one of several workers that share no server."""
        if self.worker and not self._stores.server:
            message = f"With several workers, {what} needs shared_limits in the server's config."
            raise ApiError(message, code="unsupported_parameter")

    def update_gauges(self) -> None:
        self.metrics.shared_limits_down.set(self.limiter.shared_is_down)
        self.metrics.event_loop_lag.set(self.load_shedder.lag)
        update_model_gauges(self.metrics, self.models.deployments)

    def _own_metrics(self) -> Iterable[Metric]:
        self.update_gauges()
        return self.metrics.registry.collect()

    async def abort(self, scope: AbortScope) -> int:
        """Abort sequences, on all gateways that share a server. Return how many were running."""
        self.require_shared("an abort")
        shared = self._shared_aborts
        return await shared.abort(scope) if shared else self.aborts.abort(scope)

    def _stores_for(self, config: Config) -> Stores:
        return self._stores.changed_to(config, bool(config.admin_key or self.trainer_port))

    async def _use(self, stores: Stores) -> None:
        earlier, self._stores = self._stores.server, stores
        if (server := stores.server) is earlier:
            return
        if self._shared_aborts:
            self._shared_aborts.close()
        self._shared_aborts = SharedAborts(server, self.aborts) if server else None

        def limits() -> Limits:
            return self.config.limits

        self.sessions = RedisSessions(server, limits) if server else MemorySessions(limits)
        if earlier:
            await earlier.close()

    async def _load(self) -> None:
        self.load_shedder.start()
        async with self._config_lock:
            self._warn_of_config()
            await self.limiter.use(self.limiter.prepare(self.config.shared_limits))
            await self._use(self._stores_for(self.config))
            await self.models.load()

    async def _load_or_log(self) -> bool:
        try:
            await self._load()
        except Exception as error:
            is_explained = isinstance(error, LoadError)
            log.error("the models could not be loaded: %s", error, exc_info=not is_explained)
            await self._close_models()
            return False
        return True

    async def _close(self) -> None:
        self.stopping = self.refusing_requests = True
        for task in self._reloads:
            task.cancel()
        await asyncio.gather(*self._reloads, return_exceptions=True)
        await self._close_models()

    async def _close_models(self) -> None:
        self.load_shedder.stop()
        await asyncio.gather(self.models.close(), self.limiter.use(None))
        await self._use(Stores())
        self.grammars.close()

    async def _reload(self) -> ApiError | None:
        async with self._config_lock:
            try:
                await self._apply_file()
            except (ConfigError, ConfigFileError, LoadError) as error:
                log.error("the reload is refused, and the old config stays: %s", error)
                self.metrics.config_applied.set(0)
                return ApiError(f"The old config stays in force: {error}", code="invalid_config")
            log.info("reloaded, serving %s", ", ".join(self.models.deployments))
            self.metrics.config_applied.set(1)
            self.report_config()
            self._warn_of_config()
            return None

    async def _apply_file(self) -> None:
        if self._file is None:
            given = "neither --config nor create_app was given a path"
            raise ConfigFileError(f"there is no file to read, since {given}")
        config = with_admin_key(await asyncio.to_thread(load_config, self._file), self.admin_key)
        if self.worker:
            check_for_workers(config, self.worker.count, bool(self.trainer_port))
        shared = self.limiter.prepare(config.shared_limits)
        stores = self._stores_for(config)
        await self.models.reload(config)
        if self.config.api_keys and not config.api_keys:
            log.warning("the new config has no api_keys, so requests no longer need a key")
        self.config, self.keyring = config, Keyring(config)
        await self.limiter.use(shared)
        await self._use(stores)

    def _warn_of_config(self) -> None:
        for conflict in default_conflicts(self.config):
            log.warning("a request fails unless it overrides %s", conflict)
        if self.admin_key and self.admin_key != self.config.admin_key:
            log.warning("the config has an admin_key, so the one given to the command is not used")
        if self._exposed and not self.config.api_keys:
            log.warning("listening beyond loopback with no api_keys: whoever reaches it can use it")
        if self.config.shutdown.model_fields_set and not self.shuts_down_gracefully:
            log.warning("the config's shutdown is only for tokenport serve; set this server's own")

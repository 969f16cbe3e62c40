"""One engine in a model's pool, with the gateway's view of its load, health and weights."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from hashlib import sha256
from time import monotonic
from typing import Protocol

import msgspec

from tokenport.config.schema import ReplicaConfig
from tokenport.metrics import Metrics, ReplicaMetrics
from tokenport.routing.replicas.breaker import CircuitBreaker
from tokenport.routing.replicas.cache_slots import CacheSlotSemaphore
from tokenport.routing.replicas.failure_log import FailureLog
from tokenport.routing.replicas.loaded_loras import LoadedLoras
from tokenport.routing.replicas.prefix_index import PrefixIndex
from tokenport.routing.replicas.update_state import UpdateState
from tokenport_adapters.errors import EngineChanged, EngineError, LoadError
from tokenport_adapters.protocol import Codec, EngineInfo, Job, Status
from tokenport_adapters.registry import ReplicaSpec, find_adapter
from tokenport_adapters.updates import CanUnload, Files, KeepsWeightVersion, TakesWeights

log = logging.getLogger(__name__)

INITIAL_VERSION = "0"
DesiredVersion = Callable[[], str | None]
"""A function that returns the version of a model's last weight update, or None before any."""


class RunningSequence(Protocol):
    """Each method returns once the engine has let go of the sequence."""

    async def evict(self) -> None: ...

    async def pause(self, keeps: bool) -> None:
        """Stop for a pause, to go on later or for good, unless the sequence can only finish."""


@dataclass(slots=True)
class _EngineState:
    """The state that is forgotten when the engine restarts."""

    info: EngineInfo | None
    breaker: CircuitBreaker
    loras: LoadedLoras
    cache_slots: CacheSlotSemaphore


class Replica:
    """An engine and its routing state. Other classes read that state, and change it by methods."""

    metrics: ReplicaMetrics
    """The replica's Prometheus series, which exist once it is started."""

    def __init__(
        self,
        config: ReplicaConfig,
        spec: ReplicaSpec,
        metrics: Metrics,
        desired_version: DesiredVersion,
    ) -> None:
        self.name, self._config, self._model = spec.name, config, spec.public_name
        self._worker = spec.worker
        facts = [config.engine, spec.url, spec.model, spec.source, spec.options]
        digest = sha256(msgspec.json.encode(facts, enc_hook=str)).hexdigest()[:8]
        self.identity = f"{spec.name}-{digest}"
        """What other gateways know it by. Another engine under its name has another."""
        self.engine = find_adapter(config.engine, bool(config.url)).create(spec)
        self.unloadable = self.engine if isinstance(self.engine, CanUnload) else None
        """The engine again, if its model can be unloaded."""
        self._all_metrics, self._desired_version = metrics, desired_version
        self._prefixes, self._state = PrefixIndex(), self._new_state({})
        self._queued = self._permits_held = 0
        self._running: set[RunningSequence] = set()
        self._draining = False
        self.update = UpdateState()
        self._failure_log = FailureLog(self._model, self.name)
        self._closing: asyncio.Task[None] | None = None

    # What it is.

    @property
    def config(self) -> ReplicaConfig:
        return self._config

    @property
    def labels(self) -> tuple[str, ...]:
        """The names and tags by which a request can choose this replica."""
        return self.name, self._config.name, *self._config.tags

    def unsupported(self, needs: set[str], jobs: Iterable[Job]) -> dict[str, str]:
        """Return the request fields that this replica cannot honour, each with the reason."""
        reasons: dict[str, str] = {}
        info = self.engine.info
        for job in jobs:
            reasons = self.engine.out_of_range(job) | reasons
            # The replica may have joined after the request was fitted to the model's context.
            if info and len(job.prompt) + job.max_tokens > info.context_length:
                reasons["prompt"] = f"has a context of {info.context_length} tokens"
        lacking = sorted(needs - self.engine.capabilities)
        return {name: f"lacks {name}" for name in lacking} | reasons

    # Its load.

    @property
    def in_flight(self) -> int:
        """The sequences that run on this replica, or wait for it alone."""
        return self._queued + len(self._running)

    @property
    def permits_held(self) -> int:
        """The sequences that count against `max_concurrency`."""
        return self._permits_held

    @property
    def max_concurrency(self) -> float:
        """This process's share of the sequences that the engine is given at once."""
        info, (index, count) = self.engine.info, self._worker
        total = self._config.max_concurrency or (info and info.max_concurrency)
        return max(1, (total + count - 1 - index) // count) if total else math.inf

    @property
    def cache_slots(self) -> CacheSlotSemaphore:
        return self._current_state().cache_slots

    def add_queued(self, sequences: int) -> None:
        self._queued += sequences

    def add_running(self, sequence: RunningSequence) -> None:
        self._running.add(sequence)

    def remove_running(self, sequence: RunningSequence) -> None:
        self._running.remove(sequence)

    async def pause(self, keeps: bool) -> None:
        await asyncio.gather(*(each.pause(keeps) for each in list(self._running)))

    def acquire_permit(self) -> None:
        self._permits_held += 1

    def release_permit(self) -> None:
        self._permits_held -= 1

    def cached_blocks(self, hashes: list[int]) -> int:
        """Return how many leading blocks of a prompt are probably in the prefix cache."""
        return self._prefixes.match(hashes)

    # Its health.

    @property
    def breaker(self) -> CircuitBreaker:
        return self._current_state().breaker

    @property
    def draining(self) -> bool:
        return self._draining

    @property
    def closed(self) -> bool:
        return self._closing is not None

    @property
    def alive(self) -> bool:
        """Whether the engine could run a job, even if it should be given none."""
        is_ready = self.engine.status.state == "ready"
        return is_ready and self._closing is None and self.update.phase != "loading"

    @property
    def is_attaching(self) -> bool:
        """Whether its server is being taken in, or updated by someone else, and will soon serve."""
        is_loading = self.engine.status.state == "loading" and not self.engine.local
        return is_loading and not (self.updating or self.closed)

    @property
    def accepts_requests(self) -> bool:
        return self.alive and not self._draining and not self.breaker.blocks

    @property
    def status(self) -> Status:
        if self.update.phase:
            return Status(self.update.phase, "its weights are being updated")
        if not self.alive:
            return self.engine.status
        if self.outdated:
            return Status("down", f"it does not have version '{self._desired_version()}'")
        if self._draining:
            return Status("draining")
        if self.breaker.is_open:
            return Status("down", "its last requests failed")
        return self.engine.status

    def record_dispatch(self, hashes: list[int]) -> None:
        """Record that a request, whose prompt has these block hashes, was routed here."""
        self.breaker.record_dispatch()
        self._prefixes.add(hashes)

    def record_success(self) -> None:
        self.breaker.record_success()

    def record_failure(self, error: EngineError) -> None:
        if not isinstance(error, EngineChanged):
            self._failure_log.record(error)
        if error.is_engines_fault:
            self.breaker.record_failure()
        if not self.alive:
            self._prefixes.clear()

    # Its weights.

    @property
    def loras(self) -> LoadedLoras:
        return self._current_state().loras

    @property
    def weight_version(self) -> str | None:
        return self.engine.info.weight_version if self.engine.info else None

    @property
    def shares_weight_version(self) -> bool:
        """Whether an update that another gateway gives its server counts for this one too."""
        return isinstance(self.engine, KeepsWeightVersion) and not self.engine.local

    async def refresh_weight_version(self) -> None:
        """Ask a shared server now, since the last health check may be older than an update."""
        if self.shares_weight_version and not self.closed:
            assert isinstance(self.engine, KeepsWeightVersion)
            await self.engine.refresh_weight_version()

    @property
    def updating(self) -> bool:
        return self.update.phase is not None

    @property
    def outdated(self) -> bool:
        """Whether it lacks the last update. A version that a trainer set directly is respected."""
        if (desired := self._desired_version()) is None:
            return False
        if self.weight_version == desired:
            return self.update.miss == "interrupted"
        return bool(self.update.miss) or self.weight_version == INITIAL_VERSION

    @property
    def is_current(self) -> bool:
        return not (self.updating or self.outdated)

    @property
    def can_catch_up(self) -> bool:
        """Whether it is outdated, and another try at the last update may succeed."""
        # An update that broke off can leave an engine down until it is finished.
        is_reachable = self.alive or self.update.miss == "interrupted"
        return is_reachable and self.outdated and self.update.miss != "refused"

    @property
    def is_catching_up(self) -> bool:
        return self.updating or (self.can_catch_up and not self.update.retries.has_lasted)

    async def update_weights(
        self, files: Files, version: str, drain_timeout: float, then: Callable[[], Awaitable[None]]
    ) -> None:
        """Drain the replica, load the weights, and await `then` before it serves again."""
        assert isinstance(self.engine, TakesWeights)
        self.update.phase = "draining"
        try:
            await self._wait_until_idle(drain_timeout)
            if self.closed:
                raise LoadError("it was removed from the config")
            self.update.phase = "loading"
            await self._evict_all()
            files.check_unchanged()
            await self.engine.load_weights(files, version)
            self._prefixes.clear()
            await then()
        finally:
            self.update.phase = None

    async def _evict_all(self) -> None:
        if count := len(self._running):
            log.warning("%s: '%s' evicts %d sequences", self._model, self.name, count)
            await asyncio.gather(*(each.evict() for each in list(self._running)))

    # Its life cycle.

    async def start(self, codec: Codec | None) -> None:
        log.info("%s: starting '%s' (%s)", self._model, self.name, self._config.engine)
        self.metrics = self._all_metrics.register_replica(self._model, self.name)
        try:
            await self.engine.start(codec)
        except LoadError as error:
            raise LoadError(f"replica '{self.name}': {error}") from error

    def reconfigure(self, config: ReplicaConfig) -> None:
        self._config = config

    def set_draining(self, draining: bool) -> None:
        self._draining = draining

    def keep_unloaded(self, unloaded: bool) -> None:
        if self.unloadable:
            self.unloadable.stays_unloaded = unloaded

    async def unload(self, drain_timeout: float) -> None:
        """Let the sequences of a draining replica end, and then unload its model."""
        assert self.unloadable
        await self._wait_until_idle(drain_timeout)
        await self._evict_all()
        await self.unloadable.unload_model()
        self._prefixes.clear()

    async def retire(self) -> None:
        """Drain the replica, and close it once its sequences have ended."""
        self._draining = True
        await self._wait_until_idle()
        await self.close()

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        await self.engine.close()
        if hasattr(self, "metrics"):
            self._all_metrics.unregister_replica(self._model, self.name)

    async def _wait_until_idle(self, seconds: float = math.inf) -> None:
        end = monotonic() + seconds
        while (self.in_flight or self._permits_held) and not self.closed and monotonic() < end:
            await asyncio.sleep(0.02)

    def _current_state(self) -> _EngineState:
        if self._state.info is not self.engine.info:
            # A server may come back with other flags, but a local engine would refuse again.
            self._state = self._new_state(self._state.loras.refusals if self.engine.local else {})
        return self._state

    def _new_state(self, lora_refusals: Mapping[str, str]) -> _EngineState:
        info, loras = self.engine.info, LoadedLoras(self.engine, lora_refusals)
        slots = CacheSlotSemaphore(info.cache_slots if info else None)
        return _EngineState(info, CircuitBreaker(self.name), loras, slots)

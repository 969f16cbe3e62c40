"""One engine, as a member of a model's pool."""

import asyncio
import logging
import math
from collections.abc import Iterable

from tokenport.config import ReplicaConfig
from tokenport.metrics import Metrics, ReplicaMeters
from tokenport.routing.affinity import PrefixIndex
from tokenport.routing.breaker import Breaker
from tokenport_adapters.errors import LoadError
from tokenport_adapters.protocol import Codec, Job, Status
from tokenport_adapters.registry import ReplicaSpec, find_adapter

log = logging.getLogger(__name__)


class Replica:
    meters: ReplicaMeters
    """There once it is started."""

    def __init__(self, config: ReplicaConfig, spec: ReplicaSpec, metrics: Metrics) -> None:
        self.name, self.config = spec.name, config
        self.engine = find_adapter(config.engine, bool(config.url)).create(spec)
        self.prefixes = PrefixIndex()
        self._breaker = self.engine.info, Breaker(self.name)
        self.in_flight = 0
        """Sequences that it has, and those that wait for it alone."""
        self.seated = 0
        """Sequences that count against its `capacity`."""
        self.credit = 0.0
        self.draining = False
        self._model, self._metrics = spec.public_name, metrics
        self._closing: asyncio.Task[None] | None = None

    @property
    def breaker(self) -> Breaker:
        """An engine that has restarted gets a new one."""
        if self._breaker[0] is not self.engine.info:
            self._breaker = self.engine.info, Breaker(self.name)
        return self._breaker[1]

    @property
    def closed(self) -> bool:
        return self._closing is not None

    @property
    def alive(self) -> bool:
        """Whether its engine could run a job, even if it should be given none."""
        return self.engine.status.state == "ready" and not self.closed

    @property
    def welcoming(self) -> bool:
        return self.alive and not self.draining and not self.breaker.blocks

    @property
    def status(self) -> Status:
        if not self.alive:
            return self.engine.status
        if self.draining:
            return Status("draining")
        if self.breaker.is_open:
            return Status("down", "its last requests failed")
        return self.engine.status

    @property
    def capacity(self) -> float:
        info = self.engine.info
        return self.config.max_concurrency or (info and info.max_concurrency) or math.inf

    def answers_to(self, label: str | None) -> bool:
        return label in (None, self.name, self.config.name, *self.config.tags)

    def lacks(self, needs: set[str], jobs: Iterable[Job]) -> dict[str, str]:
        """The fields that it cannot honour exactly, each with the reason."""
        lacking = {name: f"lacks {name}" for name in sorted(needs - self.engine.capabilities)}
        info = self.engine.info
        for job in jobs:
            lacking = self.engine.out_of_range(job) | lacking
            # It may have come after the request was fitted to the model's context.
            if info and len(job.prompt) + job.max_tokens > info.context_length:
                lacking["prompt"] = f"has a context of {info.context_length} tokens"
        return lacking

    async def start(self, codec: Codec | None) -> None:
        log.info("%s: starting '%s' (%s)", self._model, self.name, self.config.engine)
        self.meters = self._metrics.hold(self._model, self.name)
        try:
            await self.engine.start(codec)
        except LoadError as error:
            raise LoadError(f"replica '{self.name}': {error}") from error

    async def retire(self) -> None:
        """Closes it once its sequences have ended."""
        self.draining = True
        while (self.in_flight or self.seated) and not self.closed:
            await asyncio.sleep(0.1)
        await self.close()

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        await self.engine.close()
        if hasattr(self, "meters"):
            self._metrics.release(self._model, self.name)

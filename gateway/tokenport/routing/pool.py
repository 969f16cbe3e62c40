"""A model's replicas, and what its requests share: the queue, the policy and the quarantine."""

import asyncio
from time import monotonic
from typing import Literal

from tokenport.config.schema import Limits
from tokenport.metrics import Metrics
from tokenport.routing.policy import RoutingPolicy
from tokenport.routing.quarantine import Quarantine
from tokenport.routing.queue import PermitQueue
from tokenport.routing.replicas.group import ReplicaGroup
from tokenport.routing.replicas.replica import INITIAL_VERSION, DesiredVersion, Replica

PauseMode = Literal["abort", "wait", "keep"]
"""What a pause does to running sequences: ends them, lets them finish, or keeps them for later."""


class Pool:
    """The replicas of one model.

    A pool outlasts a reload that keeps the model's weights, so open requests see new replicas.
    """

    def __init__(
        self, model: str, limits: Limits, metrics: Metrics, desired_version: DesiredVersion
    ) -> None:
        self.model, self.limits, self.desired_version = model, limits, desired_version
        self.groups: list[ReplicaGroup] = []
        self.queue = PermitQueue(self._routing_snapshot)
        self.policy, self.quarantine = RoutingPolicy(), Quarantine()
        self.waiting = 0
        """The sequences that were admitted, and that no engine is working on."""
        self.open_requests = 0
        """The requests that have named the model and not ended, admitted or not."""
        self.audio_seconds = 0
        """The sound that open transcriptions hold in memory."""
        self.pause: PauseMode | None = None
        self.cache_epoch = ""
        """A part of every cache salt, so that changing it leaves all cached prefixes behind."""
        self._waiting_by_model = metrics.waiting_by_model

    @property
    def replicas(self) -> list[Replica]:
        return [replica for group in self.groups for replica in group.replicas]

    @property
    def weight_version(self) -> str:
        """The version of the serving replicas, or while they differ, that of the last update."""
        serving = {each.weight_version for each in self.replicas if each.alive and each.is_current}
        agreed = serving.pop() if len(serving) == 1 else None
        return agreed or self.desired_version() or INITIAL_VERSION

    def labels(self) -> list[str]:
        """Return every name and tag by which a request can choose replicas."""
        configs = [group.config for group in self.groups]
        named = [label for config in configs for label in (config.name, *config.tags)]
        return list(dict.fromkeys([*named, *(replica.name for replica in self.replicas)]))

    def labelled(self, label: str | None) -> list[Replica]:
        """Return the replicas with this name or tag, or all of them for None."""
        if label is None:
            return self.replicas
        return [replica for replica in self.replicas if label in replica.labels]

    def is_attaching(self, label: str | None) -> bool:
        """Return whether no replica with this label is up, but one is being attached."""
        replicas = self.labelled(label)
        return not any(r.alive for r in replicas) and any(r.is_attaching for r in replicas)

    def add_waiting(self, sequences: int) -> None:
        self.waiting += sequences
        self._waiting_by_model[self.model] += sequences

    async def settle_pause(self) -> bool:
        """Wait until a paused model's engines are idle. Return False after `drain_timeout`."""
        end = monotonic() + self.limits.drain_timeout
        while self.pause and any(each.in_flight for each in self.replicas):
            if monotonic() >= end:
                return False
            if self.pause != "wait":
                await asyncio.gather(*(each.pause(self.pause == "keep") for each in self.replicas))
            await asyncio.sleep(0.02)
        return True

    def _routing_snapshot(self) -> object:
        return self.pause, [
            (
                (each, each.config, each.alive, each.accepts_requests, each.max_concurrency),
                (each.weight_version, each.is_current, each.is_catching_up, each.is_attaching),
                (frozenset(each.loras.keys), frozenset(each.loras.refusals)),
            )
            for each in self.replicas
        ]

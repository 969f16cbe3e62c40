"""A configured model with its replicas, from loading to closing."""

import asyncio
import logging
from collections.abc import Callable

from tokenport.config.schema import Limits, ModelConfig, ReplicaConfig
from tokenport.control.changes import ModelChanges
from tokenport.control.configured_loras import ConfiguredLoras
from tokenport.control.desired_state import DesiredState
from tokenport.control.discovery import DiscoveredReplicaGroup
from tokenport.control.reconciler import Reconciler
from tokenport.control.shared_state import SharedState, state_name
from tokenport.control.storage.stores import Stores
from tokenport.media.processor_client import ProcessorClient
from tokenport.metrics import Metrics
from tokenport.models.consistency import check_replica, resolve_defaults
from tokenport.models.model import Model
from tokenport.models.text_loader import TextLoader
from tokenport.routing.pool import Pool
from tokenport.routing.quarantine import Quarantine
from tokenport.routing.replicas.group import ReplicaGroup, replica_spec
from tokenport.routing.replicas.replica import INITIAL_VERSION, Replica
from tokenport.text.load import ModelText
from tokenport.text.tokenizer.codec import TextCodec
from tokenport_adapters.errors import LoadError
from tokenport_adapters.protocol import EngineInfo, Task
from tokenport_adapters.updates import Files

log = logging.getLogger(__name__)


class Deployment:
    """One entry of the config's `models`: its `Model`, its `Pool` and its `Reconciler`.

    A reload makes a new deployment, which reuses whatever has not changed in the previous one.
    """

    def __init__(
        self,
        name: str,
        config: ModelConfig,
        limits: Limits,
        metrics: Metrics,
        stores: Callable[[], Stores],
        worker: tuple[int, int],
        previous: "Deployment | None" = None,
    ) -> None:
        # With other weights, nothing is reused: an open stream must never fail over to them.
        if previous and _weight_settings(previous.config) != _weight_settings(config):
            previous = None
        self.name, self._limits, self._previous = name, limits, previous
        self.config: ModelConfig = config
        self._worker = worker
        self.model: Model | None = None
        """The model, or None until its tokenizer and all its local engines are loaded."""
        self.desired: DesiredState = previous.desired if previous else DesiredState()
        self.pool: Pool = (
            previous.pool if previous else Pool(name, limits, metrics, self.desired.version)
        )
        self.reconciler: Reconciler = (
            previous.reconciler
            if previous
            else Reconciler(self.pool, self.desired, SharedState(state_name(name, config), stores))
        )
        self.changes: ModelChanges = (
            previous.changes if previous else ModelChanges(self.pool, self.reconciler)
        )
        self._groups: list[ReplicaGroup] = [self._group(each, metrics) for each in config.replicas]
        self.pool.groups = self.pool.groups or self._groups
        self._loras: ConfiguredLoras = ConfiguredLoras(
            config, previous._loras if previous else None
        )
        self._last_infos: list[EngineInfo] = previous._engine_infos() if previous else []
        self._processor: ProcessorClient = (
            previous._processor if previous else ProcessorClient(config)
        )
        self._text: TextLoader = TextLoader(config)
        self._initial_files: dict[str, Files] = dict(previous._initial_files) if previous else {}
        """The files by path that the gateway's own engines have loaded as the first version."""

    @property
    def has_been_up(self) -> bool:
        """Whether the model is loaded and some engine has told its context and vocabulary size."""
        return self.model is not None and bool(self._engine_infos())

    @property
    def task(self) -> Task:
        """The config's task, unless the loaded model's files show that it transcribes."""
        return "transcribe" if self.model and self.model.text.speech else self.config.task

    def checkpoint_of(self, replica: Replica) -> str | None:
        """Return the source of a replica's weights, unless only its server knows that."""
        if (update := self.desired.checkpoint) and update.version == replica.weight_version:
            return update.sources.for_labels(replica.labels)
        is_first = replica.engine.local and replica.weight_version == INITIAL_VERSION
        return replica.config.source or self.config.source if is_first else None

    async def load(self) -> None:
        """Load the tokenizer, start the new replicas, and leave those that already serve alone."""
        config, new = self.config, self._groups_not_in(self._previous)
        self._check_initial_files(new)
        text = await self._start_engines(new)
        for group in new:
            if group.local:
                check_replica(group.replicas[0], text, config.context_length)
        defaults = resolve_defaults(config, text)
        self.changes.has_dense = bool(text.embedding and text.embedding.dense)
        await self._loras.load(self.reconciler, self._replicas())
        if not self._previous:
            self._loras.apply(self.desired)
            await self.changes.follower.start()
        self.model = Model(
            self.name, config, self._limits, text, self._processor, defaults, self._engine_infos
        )
        if text.chat.source and config.task == "generate":
            names = (each or "none" for each in (text.tool_parser, text.reasoning_parser))
            log.info("%s: tool_parser is %s, reasoning_parser is %s", self.name, *names)

    def activate(self) -> None:
        """Put this deployment's replicas and limits in force, in place of the previous one's."""
        for group, config in zip(self._groups, self.config.replicas, strict=True):
            group.reconfigure(config)
        self.pool.groups, self.pool.limits = self._groups, self._limits
        self.pool.quarantine = Quarantine()
        self._loras.apply(self.desired)
        self.changes.follower.apply_switches()
        self._previous = None

    async def retire(self, successor: "Deployment | None") -> None:
        """Close what the successor does not reuse, once the open requests are done with it."""
        if successor and successor.pool is self.pool:
            await asyncio.gather(*(group.retire() for group in self._groups_not_in(successor)))
        else:
            while self.pool.open_requests:
                await asyncio.sleep(0.1)
        await self.close(sparing=successor)

    async def close(self, sparing: "Deployment | None" = None) -> None:
        """Close everything that the deployment `sparing` does not also use."""
        self._loras.release()
        if owns_pool := not (sparing and sparing.pool is self.pool):
            await self.changes.close()
        await asyncio.gather(*(group.close() for group in self._groups_not_in(sparing)))
        if owns_pool:
            self._text.close()
            self._processor.close()

    def _check_initial_files(self, new: list[ReplicaGroup]) -> None:
        """Raise `LoadError` if a new engine would serve other weights as the first version."""
        for files in (group.initial_files for group in new if group.local):
            is_changed = self._initial_files.setdefault(files.path, files) != files
            # After an update, a new engine is given that version before it serves.
            if is_changed and not self.desired.checkpoint:
                raise LoadError(
                    f"the weights in '{files.path}' have changed since they were loaded. Send "
                    "them as a weight update with a version of its own, or restart the gateway"
                )

    async def _start_engines(self, groups: list[ReplicaGroup]) -> ModelText:
        # The tokenizer comes first: it is small, and so a wrong name is found at once.
        if text := await self._text.load(self._previous._text if self._previous else None):
            await _start(groups, TextCodec(text))
            return text
        local = [group for group in groups if group.local]
        await _start(local, None)
        text = await self._text.load_from_engines(self._engine_infos())
        await _start([group for group in groups if not group.local], codec := TextCodec(text))
        for group in local:
            await group.replicas[0].engine.start(codec)
        return text

    def _group(self, config: ReplicaConfig, metrics: Metrics) -> ReplicaGroup:
        spec = replica_spec(config, self.config, self.name, self._worker)
        for group in self._previous._groups if self._previous else ():
            if group.is_reusable_for(config, spec):
                return group
        kind = DiscoveredReplicaGroup if config.discover else ReplicaGroup
        return kind(config, spec, metrics, self.desired.version)

    def _replicas(self) -> list[Replica]:
        return [replica for group in self._groups for replica in group.replicas]

    def _groups_not_in(self, other: "Deployment | None") -> list[ReplicaGroup]:
        return [group for group in self._groups if not other or group not in other._groups]

    def _engine_infos(self) -> list[EngineInfo]:
        """Return the engines' infos, or the last known ones while discovery finds no replica."""
        groups = self._groups
        infos = [info for group in groups for each in group.replicas if (info := each.engine.info)]
        self._last_infos = infos or self._last_infos
        return self._last_infos


async def _start(groups: list[ReplicaGroup], codec: TextCodec | None) -> None:
    async with asyncio.TaskGroup() as tasks:
        for group in groups:
            tasks.create_task(group.start(codec))


def _weight_settings(config: ModelConfig) -> object:
    """Return all the settings that make the same ids, or the same image, give other numbers."""
    inputs = config.task, config.pooling, config.processor_options
    return config.source, config.revision, config.tokenizer, config.tokenizer_revision, inputs

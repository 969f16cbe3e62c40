"""One entry under a model's `replicas` in the config, and the replicas that it stands for."""

import asyncio
from pathlib import Path

from msgspec.structs import replace

from tokenport.config.schema import ModelConfig, ReplicaConfig
from tokenport.metrics import Metrics
from tokenport.routing.replicas.replica import DesiredVersion, Replica
from tokenport_adapters.protocol import Codec
from tokenport_adapters.registry import ReplicaSpec, Tls
from tokenport_adapters.updates import Files


def replica_spec(
    config: ReplicaConfig, model: ModelConfig, public_name: str, worker: tuple[int, int]
) -> ReplicaSpec:
    return ReplicaSpec(
        name=config.name,
        source=config.source or model.source,
        options=config.options,
        task=model.task,
        logits_processors=model.logits_processors,
        processor_options=model.processor_options,
        # A revision names a commit of the model's own repository, and of no other.
        revision=model.revision if config.source in (None, model.source) else None,
        context_length=model.context_length,
        url=config.url,
        model=config.model,
        public_name=public_name,
        api_key=config.api_key,
        tls=Tls(**config.tls.model_dump()) if config.tls else Tls(),
        with_loras=bool(model.loras),
        worker=worker,
    )


class ReplicaGroup:
    """The replicas of one config entry: exactly one, unless a subclass discovers them."""

    def __init__(
        self,
        config: ReplicaConfig,
        spec: ReplicaSpec,
        metrics: Metrics,
        desired_version: DesiredVersion,
    ) -> None:
        self.config, self.spec = config, spec
        self.initial_files = Files.at(Path(spec.source).absolute())
        # Created even where it is never started, so that a missing extra is found at once.
        self.replicas = [Replica(config, spec, metrics, desired_version)]
        self.local = self.replicas[0].engine.local

    def is_reusable_for(self, config: ReplicaConfig, spec: ReplicaSpec) -> bool:
        """Tell whether new settings differ only in routing, so that the engines can stay."""
        ours, spec = self.config, replace(spec, with_loras=self.spec.with_loras)
        return (config.engine, config.discover, spec) == (ours.engine, ours.discover, self.spec)

    def reconfigure(self, config: ReplicaConfig) -> None:
        self.config = config
        for replica in self.replicas:
            replica.reconfigure(config)

    async def start(self, codec: Codec | None) -> None:
        await self.replicas[0].start(codec)

    async def retire(self) -> None:
        """Drain the replicas, and close each once it is idle."""
        await asyncio.gather(*(replica.retire() for replica in self.replicas))

    async def close(self) -> None:
        await asyncio.gather(*(replica.close() for replica in self.replicas))

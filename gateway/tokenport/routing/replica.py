"""One engine, as a member of a model's pool."""

from collections.abc import Iterable
from dataclasses import dataclass

from tokenport.config import ModelConfig, ReplicaConfig
from tokenport_adapters.protocol import Engine, Job
from tokenport_adapters.registry import ReplicaSpec, Tls, find_adapter


@dataclass(eq=False, slots=True)
class Replica:
    config: ReplicaConfig
    engine: Engine
    in_flight: int = 0

    @classmethod
    def create(cls, config: ReplicaConfig, model: ModelConfig, public_name: str) -> "Replica":
        spec = ReplicaSpec(
            name=config.name,
            source=config.source or model.source,
            options=config.options,
            # A revision names a commit of the model's own repository, and of no other.
            revision=model.revision if config.source in (None, model.source) else None,
            context_length=model.context_length,
            url=config.url,
            model=config.model,
            public_name=public_name,
            api_key=config.api_key,
            tls=Tls(**config.tls.model_dump()) if config.tls else Tls(),
        )
        return cls(config, find_adapter(config.engine, bool(config.url)).create(spec))

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def ready(self) -> bool:
        return self.engine.status.state == "ready"

    def answers_to(self, label: str) -> bool:
        return label == self.name or label in self.config.tags

    def lacks(self, needs: set[str], jobs: Iterable[Job]) -> dict[str, str]:
        """The fields that it cannot honour exactly, each with the reason."""
        lacking = {name: f"lacks {name}" for name in sorted(needs - self.engine.capabilities)}
        for job in jobs:
            lacking = self.engine.out_of_range(job) | lacking
        return lacking

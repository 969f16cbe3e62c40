"""One engine, as a member of a model's pool."""

from dataclasses import dataclass

from tokenport.config import ModelConfig, ReplicaConfig
from tokenport_adapters.protocol import Engine
from tokenport_adapters.registry import ReplicaSpec, find_adapter


@dataclass(eq=False, slots=True)
class Replica:
    config: ReplicaConfig
    engine: Engine
    in_flight: int = 0

    @classmethod
    def create(cls, config: ReplicaConfig, model: ModelConfig) -> "Replica":
        spec = ReplicaSpec(
            name=config.name,
            source=config.source or model.source,
            options=config.options,
            # A revision names a commit of the model's own repository, and of no other.
            revision=model.revision if config.source in (None, model.source) else None,
            context_length=model.context_length,
            url=config.url,
        )
        return cls(config, find_adapter(config.engine).create(spec))

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def ready(self) -> bool:
        return self.engine.status.state == "ready"

    def answers_to(self, label: str) -> bool:
        return label == self.name or label in self.config.tags

    def lacks(self, needs: set[str]) -> set[str]:
        """Empty while the engine has never been up, since it may yet turn out to have them."""
        return needs - self.engine.info.capabilities if self.engine.info else set()

    def refuses(self, needs: set[str]) -> set[str]:
        return self.lacks(needs).difference(self.config.approximate)

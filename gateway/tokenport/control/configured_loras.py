"""The LoRA adapters that a model's config names, and how a reload changes them."""

from hashlib import sha256

import msgspec

from tokenport.config.schema import ModelConfig
from tokenport.control.desired_state import DesiredState, Lora, Sources
from tokenport.control.reconciler import Reconciler
from tokenport.routing.replicas.replica import Replica
from tokenport_adapters.errors import LoadError


class ConfiguredLoras:
    """The changes to a model's adapters that one load of the config makes.

    An entry that a reload leaves as it was is not touched, whatever /admin has made of it.
    """

    def __init__(self, config: ModelConfig, previous: "ConfiguredLoras | None") -> None:
        self._sources = {name: _sources(config, name) for name in config.loras}
        before = previous._sources if previous else {}
        self._removed = before.keys() - self._sources.keys()
        self._added = [
            Lora(sources, name, references=1)
            for name, sources in self._sources.items()
            if before.get(name) != sources
        ]

    async def load(self, reconciler: Reconciler, replicas: list[Replica]) -> None:
        for lora in self._added:
            try:
                await reconciler.run(reconciler.load_lora(lora, replicas))
            except LoadError as error:
                raise LoadError(f"adapter '{lora.name}': {error}") from error

    def apply(self, desired: DesiredState) -> None:
        for name in self._removed:
            desired.loras.pop(name, None)
        desired.loras |= {lora.name: lora for lora in self._added}
        desired.configured = {name: _digest(each) for name, each in self._sources.items()}
        self.release()

    def release(self) -> None:
        """Drop this object's references, so that adapters which are not desired get unloaded."""
        while self._added:
            self._added.pop().references -= 1


def _digest(sources: Sources) -> str:
    data = msgspec.json.encode([sources.default, sorted(sources.by_label.items())])
    return sha256(data).hexdigest()[:16]


def _sources(config: ModelConfig, name: str) -> Sources:
    own = {
        replica.name: replica.loras[name] for replica in config.replicas if name in replica.loras
    }
    return Sources(config.loras[name], own)

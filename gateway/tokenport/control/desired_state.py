"""The weights and adapters that a model's replicas should serve, as the operator last said."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tokenport_adapters.updates import Files


@dataclass(frozen=True, slots=True)
class Sources:
    """Where each replica finds a checkpoint or an adapter, since engines differ in format."""

    default: str | None
    by_label: Mapping[str, str] = field(default_factory=dict)

    def for_labels(self, labels: Iterable[str]) -> str | None:
        """Return the source for the first of a replica's labels that has one, or the default."""
        return next((self.by_label[each] for each in labels if each in self.by_label), self.default)


@dataclass(eq=False, slots=True)
class Artifact:
    """Files for replicas to load. A replica that loads them late must get the same bytes."""

    sources: Sources
    files: dict[str, Files] = field(default_factory=dict, kw_only=True)
    """The files by path, as they were when they were first checked."""
    commits: dict[str, str] = field(default_factory=dict, kw_only=True)
    """The commit that each hub id stood for then."""


@dataclass(eq=False, slots=True)
class Checkpoint(Artifact):
    """One version of a model's weights."""

    version: str


@dataclass(eq=False, slots=True)
class Lora(Artifact):
    """One version of a named LoRA adapter."""

    name: str
    key: str = ""
    """The adapter's name inside the engines, which changes with its files."""
    references: int = 0
    """The open requests and loads that use it. It stays loaded for them, even once replaced."""


@dataclass(slots=True)
class DesiredState:
    """What the `Reconciler` brings a model's replicas to."""

    checkpoint: Checkpoint | None = None
    """The last weight update that some replica took."""
    checkpoint_id: str = ""
    """That update's id in the stored state."""
    loras: dict[str, Lora] = field(default_factory=dict)
    configured: dict[str, str] = field(default_factory=dict)
    """A hash of the sources of each adapter that the config names."""

    def version(self) -> str | None:
        """Return the version of the last weight update, or None before any."""
        return self.checkpoint.version if self.checkpoint else None

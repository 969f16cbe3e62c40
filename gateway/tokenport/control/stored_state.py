"""A model's state as it is stored. Every later release must read this format."""

from typing import Self

import msgspec
from msgspec import Struct

from tokenport.control.desired_state import Artifact, Checkpoint, DesiredState, Lora, Sources
from tokenport.routing.pool import PauseMode
from tokenport_adapters.errors import LoadError
from tokenport_adapters.updates import Files

STATE_FORMAT = 1


class StoredFiles(Struct, frozen=True):
    source: str | None
    sources: dict[str, str]
    stamps: dict[str, str]
    """A fingerprint of the files at each path, so that no other bytes pass for them."""
    commits: dict[str, str]

    @classmethod
    def of(cls, artifact: Artifact) -> Self:
        stamps = {path: files.stamp for path, files in artifact.files.items()}
        sources = artifact.sources
        return cls(sources.default, dict(sources.by_label), stamps, dict(artifact.commits))

    def as_checkpoint(self, version: str) -> Checkpoint:
        return Checkpoint(self._sources, version, files=self._files, commits=dict(self.commits))

    def as_lora(self, name: str, key: str) -> Lora:
        return Lora(self._sources, name, key, files=self._files, commits=dict(self.commits))

    @property
    def _sources(self) -> Sources:
        return Sources(self.source, self.sources)

    @property
    def _files(self) -> dict[str, Files]:
        return {path: Files(path, stamp) for path, stamp in self.stamps.items()}


class StoredCheckpoint(Struct, frozen=True):
    id: str
    """Tells two updates with one version apart."""
    version: str
    files: StoredFiles
    updated: tuple[str, ...] = ()
    """The identities of the servers that have taken it, which other gateways may share."""


class StoredLora(Struct, frozen=True):
    key: str
    files: StoredFiles | None
    """None for an adapter of the config that was removed."""
    configured: str
    """A hash of the config's adapter of this name at the time. If that changes, the config wins."""


class StoredState(Struct, frozen=True):
    format: int = STATE_FORMAT
    revision: int = 0
    """It grows with every change, even one after the store has lost its data."""
    checkpoint: StoredCheckpoint | None = None
    pending: StoredCheckpoint | None = None
    """An update that has begun. If its gateway dies, another finishes it."""
    earlier_versions: tuple[str, ...] = ()
    loras: dict[str, StoredLora] = {}
    drained: tuple[str, ...] = ()
    """The identities of the replicas that take no new requests."""
    pause: PauseMode | None = None
    cache_epoch: str = ""
    unloaded: tuple[str, ...] = ()
    """The identities of the replicas whose model is to stay unloaded from its server."""

    def is_served_by(self, desired: DesiredState) -> bool:
        """Tell whether a gateway has taken the stored checkpoint, if there is one."""
        return not self.checkpoint or self.checkpoint.id == desired.checkpoint_id


class _Header(Struct):
    format: int


def decode_state(data: bytes) -> StoredState:
    try:
        if (found := msgspec.json.decode(data, type=_Header).format) > STATE_FORMAT:
            raise LoadError(f"its stored state has the format {found}, of a later release")
        return msgspec.json.decode(data, type=StoredState)
    except msgspec.DecodeError as error:
        raise LoadError(f"its stored state is damaged: {error}") from None

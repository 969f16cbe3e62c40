"""Optional protocols for an engine whose weights or LoRA adapters can change while it serves.

Each method raises `LoadError` if it cannot be done, and `JobNotStarted` if the engine's server is
unreachable.
"""

from hashlib import sha256
from pathlib import Path
from typing import Protocol, runtime_checkable

from msgspec import Struct

from tokenport_adapters._common.hub import gguf_parts
from tokenport_adapters.errors import LoadError

__all__ = ["CanUnload", "Files", "TakesLoras", "TakesWeights", "Unsuitable"]

_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
# These scale and place the weights, so other settings give other numbers.
_SETTINGS_FILES = ("config.json", "adapter_config.json")


class Unsuitable(LoadError):
    """The weights may be valid, but this replica cannot load them."""


class Files(Struct, frozen=True):
    """The path of some weights, with a fingerprint of their files at the time of inspection."""

    path: str
    stamp: str = ""
    """A hash of the files' names, sizes and times; empty if they are not on this machine."""

    @classmethod
    def at(cls, path: Path | str) -> "Files":
        """Return the weights at this path, with their present fingerprint."""
        return cls(str(path), _stamp(Path(path)))

    def check_unchanged(self) -> None:
        """Raise `LoadError` if the files changed, so that none is served as the wrong version."""
        if self.stamp and _stamp(Path(self.path)) != self.stamp:
            raise changed_error(self.path)


@runtime_checkable
class TakesWeights(Protocol):
    """An engine that supports weight updates."""

    async def inspect_weights(self, source: str) -> Files:
        """Validate the weights as far as is possible without disturbing the engine."""

    async def load_weights(self, files: Files, version: str) -> None:
        """Replace the engine's weights. This is called only while the engine has no jobs.

        On return, the engine has passed a trial request, has no cached prefix, and has a new
        `info`. After an error, it is down or still has its old weights and version.
        """


@runtime_checkable
class KeepsWeightVersion(Protocol):
    """An engine whose server keeps the weight version, so that others' updates show in `info`."""

    async def refresh_weight_version(self) -> None:
        """Check the server now, and bring `info` and `status` up to date. It raises nothing."""


@runtime_checkable
class TakesLoras(Protocol):
    """An engine that can add and remove LoRA adapters while it serves.

    It forgets its adapters whenever it gets a new `info`, and the gateway then adds them again.
    """

    async def inspect_lora(self, source: str) -> Files:
        """Validate the adapter as far as is possible without disturbing the engine."""

    async def add_lora(self, key: str, files: Files) -> None:
        """Load an adapter under the key that `Job.lora` will hold. No key names two adapters."""

    async def remove_lora(self, key: str) -> None: ...


@runtime_checkable
class CanUnload(Protocol):
    """An engine whose server can free the model's memory, and load the model again."""

    stays_unloaded: bool
    """Set by the gateway while the engine must not load the model by itself."""

    async def unload_model(self) -> None:
        """Unload the model. This is called only while the engine has no jobs. It is then down."""

    async def load_model(self) -> None:
        """Load the model with the weights that it last had. On return, the engine is ready."""


def changed_error(source: str) -> LoadError:
    return LoadError(f"the weights in '{source}' have been changed or removed")


def _files_at(path: Path) -> list[Path]:
    if path.is_file():
        return gguf_parts(path)
    weights = [file for kind in _WEIGHT_FILES for file in path.glob(kind)]
    return weights and weights + [file for name in _SETTINGS_FILES for file in path.glob(name)]


def _stamp(path: Path) -> str:
    try:
        stats = sorted((file.name, file.stat()) for file in _files_at(path))
    except OSError:
        return ""
    facts = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
    return sha256(repr(facts).encode()).hexdigest() if facts else ""

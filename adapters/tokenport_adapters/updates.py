"""What an engine offers, beside `protocol.Engine`, if its weights can change while it serves.

Each method raises `LoadError` if it cannot be done, and `JobNotStarted` if its server is away.
"""

from hashlib import sha256
from pathlib import Path
from typing import Protocol, runtime_checkable

from msgspec import Struct

from tokenport_adapters.errors import LoadError

__all__ = ["Files", "TakesLoras", "TakesWeights", "Unsuitable"]

_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")


class Unsuitable(LoadError):
    """The source may be sound, but this replica cannot take it."""


class Files(Struct, frozen=True):
    """Weights as they were when they were inspected."""

    path: str
    stamp: str = ""
    """Empty for weights that are not on this machine."""

    @classmethod
    def at(cls, path: Path | str) -> "Files":
        return cls(str(path), _stamp(Path(path)))

    def check_unchanged(self) -> None:
        """Or they would be served under the name of what they replaced."""
        if self.stamp and _stamp(Path(self.path)) != self.stamp:
            raise LoadError(f"the weights in '{self.path}' have been changed or removed")


@runtime_checkable
class TakesWeights(Protocol):
    async def inspect_weights(self, source: str) -> Files:
        """Checks all that can be checked without disturbing the engine."""

    async def load_weights(self, files: Files, version: str) -> None:
        """Called when it has no jobs. Returns once it has been probed, with no cached prefix and
        with a new `info`. If it raises, it is down, or still has its old weights and version."""


@runtime_checkable
class TakesLoras(Protocol):
    """An engine forgets its adapters whenever it gets a new `info`, and is given them again."""

    async def inspect_lora(self, source: str) -> Files: ...

    async def add_lora(self, key: str, files: Files) -> None:
        """The key is what `Job.lora` will hold. It never names two adapters."""

    async def remove_lora(self, key: str) -> None: ...


def _stamp(path: Path) -> str:
    try:
        files = [path] if path.is_file() else [f for kind in _WEIGHT_FILES for f in path.glob(kind)]
        stats = sorted((file.name, file.stat()) for file in files)
    except OSError:
        return ""
    facts = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
    return sha256(repr(facts).encode()).hexdigest() if facts else ""

"""The registry of engine kinds. Another package adds one by the `tokenport.engines` entry point."""

import pkgutil
import shlex
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit

from msgspec import Struct
from pydantic import BaseModel

from tokenport_adapters.errors import LoadError
from tokenport_adapters.protocol import Engine, Task

__all__ = ["Adapter", "ReplicaSpec", "Tls"]

ENTRY_POINT_GROUP = "tokenport.engines"
BUILT_IN = {
    "transformers": "tokenport_adapters.local.transformers.adapter:ADAPTER",
    "llamacpp": "tokenport_adapters.local.llamacpp.adapter:ADAPTER",
    "vllm": "tokenport_adapters.remote.vllm.adapter:ADAPTER",
    "triton": "tokenport_adapters.remote.triton.adapter:ADAPTER",
}


class Tls(Struct, frozen=True):
    """Paths of PEM files. With `cert` and `key`, the gateway presents a client certificate."""

    ca: str | None = None
    cert: str | None = None
    key: str | None = None


class ReplicaSpec(Struct, frozen=True):
    """The part of the config that one replica's engine is created from."""

    name: str
    source: str
    options: Mapping[str, Any] = {}
    task: Task = "generate"
    processor_options: Mapping[str, Any] = {}
    logits_processors: Mapping[str, str] = {}
    """The import path of each logits processor, by name."""
    revision: str | None = None
    context_length: int | None = None
    url: str | None = None
    address: str | None = None
    """The IP address to connect to, where the url's host has several."""
    model: str | None = None
    """The model's name on the server, if the config gives one."""
    public_name: str = ""
    """The model's name in the gateway."""
    api_key: str | None = None
    tls: Tls = Tls()
    with_loras: bool = False
    """Whether the config has LoRA adapters, for an engine that must know so as it starts."""
    is_update: bool = False
    """Whether `source` came from a weight update, so that a trainer may overwrite its files."""
    worker: tuple[int, int] = (0, 1)
    """This gateway process's index, and how many of them send the engine requests."""

    @property
    def target(self) -> SplitResult:
        """The parsed `url`, with `address` in place of its host if there is one."""
        url = urlsplit(self.url or "")
        if not self.address:
            return url
        host = f"[{self.address}]" if ":" in self.address else self.address
        return url._replace(netloc=f"{host}:{url.port}" if url.port else host)


@dataclass(frozen=True, slots=True)
class Adapter:
    """A kind of engine. Importing its module must be quick, and must not need its library."""

    create: Callable[[ReplicaSpec], Engine]
    options: type[BaseModel]
    """The pydantic model that validates a replica's `options`."""
    url_schemes: tuple[str, ...] = ()
    """The URL schemes that the engine accepts. If there are any, a replica must have a `url`."""
    with_url: "Adapter | None" = None
    """The adapter for replicas that have a `url`, if this engine can also run without one."""
    variants: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """The capabilities of each backend that the engine can talk to, for the documentation."""


def engine_names() -> list[str]:
    return list(_targets())


def find_adapter(name: str, has_url: bool) -> Adapter:
    adapter: Adapter = pkgutil.resolve_name(_targets()[name])
    return adapter.with_url if has_url and adapter.with_url else adapter


def default_engine(source: str, options: Mapping[str, Any]) -> str:
    names_a_file = "filename" in options or "local_dir" in options
    is_gguf = source.lower().endswith((".gguf", "-gguf")) or names_a_file
    return "llamacpp" if is_gguf else "transformers"


def require_extra(extra: str, *modules: str) -> None:
    """Raise `LoadError` with the install command if a module is missing. Nothing is imported."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise LoadError(
            f"the '{extra}' extra is not installed (no module {missing[0]}). "
            f"In Tokenport's folder, run: {_pip()} install '.[{extra}]'"
        )


def _pip() -> str:
    """Return the command for this environment's pip. After `make serve`, the PATH has another."""
    is_ours = Path(shutil.which("pip") or "").parent == Path(sys.executable).parent
    return "pip" if is_ours else f"{shlex.quote(sys.executable)} -m pip"


def _targets() -> dict[str, str]:
    """Return the import path of each engine's `Adapter`. A plugin cannot replace a built-in one."""
    added = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
    return BUILT_IN | {name: target for name, target in added.items() if name not in BUILT_IN}

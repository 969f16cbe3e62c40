"""Finds an engine by name. Another package adds one through the `tokenport.engines` entry point."""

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
    """Paths of PEM files. With `cert` and `key`, the gateway proves itself too."""

    ca: str | None = None
    cert: str | None = None
    key: str | None = None


class ReplicaSpec(Struct, frozen=True):
    """One replica's share of the config."""

    name: str
    source: str
    options: Mapping[str, Any] = {}
    task: Task = "generate"
    processor_options: Mapping[str, Any] = {}
    logits_processors: Mapping[str, str] = {}
    """Import paths, by name."""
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
    """Whether the config has adapters, for an engine that must know so as it starts."""
    is_update: bool = False
    """Whether `source` came from a weight update, and so from a trainer that may write it again."""

    @property
    def target(self) -> SplitResult:
        """The url, with the address in place of its host."""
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
    """Validates the replica's `options`."""
    url_schemes: tuple[str, ...] = ()
    """With any, a replica must have a `url`."""
    with_url: "Adapter | None" = None
    """Takes over for a replica that has a `url`, if the engine can also run without."""
    variants: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """The capabilities of each thing that it can talk to, for the documentation."""


def engine_names() -> list[str]:
    return list(_targets())


def find_adapter(name: str, has_url: bool) -> Adapter:
    adapter: Adapter = pkgutil.resolve_name(_targets()[name])
    return adapter.with_url if has_url and adapter.with_url else adapter


def default_engine(source: str, options: Mapping[str, Any]) -> str:
    is_gguf = source.lower().endswith((".gguf", "-gguf")) or "filename" in options
    return "llamacpp" if is_gguf else "transformers"


def require_extra(extra: str, *modules: str) -> None:
    """Names the install command if a library is missing, without importing it."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise LoadError(
            f"the '{extra}' extra is not installed (no module {missing[0]}). "
            f"In Tokenport's folder, run: {_pip()} install '.[{extra}]'"
        )


def _pip() -> str:
    """After `make serve`, the pip on the PATH is not that of the gateway's environment."""
    is_ours = Path(shutil.which("pip") or "").parent == Path(sys.executable).parent
    return "pip" if is_ours else f"{shlex.quote(sys.executable)} -m pip"


def _targets() -> dict[str, str]:
    added = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
    return BUILT_IN | {name: target for name, target in added.items() if name not in BUILT_IN}

"""Finds an engine by name. Another package adds one through the `tokenport.engines` entry point."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any

from msgspec import Struct
from pydantic import BaseModel

from tokenport_adapters.errors import LoadError
from tokenport_adapters.protocol import Engine

ENTRY_POINT_GROUP = "tokenport.engines"
_BUILT_IN = {
    "transformers": "tokenport_adapters.local.transformers.adapter:ADAPTER",
    "llamacpp": "tokenport_adapters.local.llamacpp.adapter:ADAPTER",
}


class ReplicaSpec(Struct, frozen=True):
    """One replica's share of the config."""

    name: str
    source: str
    options: Mapping[str, Any] = {}
    revision: str | None = None
    context_length: int | None = None
    url: str | None = None


@dataclass(frozen=True, slots=True)
class Adapter:
    """A kind of engine. Importing its module must be quick, and must not need its library."""

    create: Callable[[ReplicaSpec], Engine]
    options: type[BaseModel]
    """Validates the replica's `options`."""
    takes_url: bool = False


def engine_names() -> list[str]:
    return list(_targets())


def find_adapter(name: str) -> Adapter:
    adapter: Adapter = pkgutil.resolve_name(_targets()[name])
    return adapter


def default_engine(source: str, options: Mapping[str, Any]) -> str:
    is_gguf = source.lower().endswith((".gguf", "-gguf")) or "filename" in options
    return "llamacpp" if is_gguf else "transformers"


def require_extra(extra: str, *modules: str) -> None:
    """Names the install command if a library is missing, without importing it."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise LoadError(
            f"the '{extra}' extra is not installed (no module {missing[0]}). "
            f"In Tokenport's folder, run: pip install '.[{extra}]'"
        )


def _targets() -> dict[str, str]:
    added = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
    return _BUILT_IN | {name: target for name, target in added.items() if name not in _BUILT_IN}

"""The further names of models, for clients whose model name cannot be changed."""

import glob
from collections.abc import Mapping
from fnmatch import fnmatchcase

from tokenport.config.schema import ModelConfig


class Aliases:
    def __init__(self, models: Mapping[str, ModelConfig]) -> None:
        owners = {alias: name for name, model in models.items() for alias in model.aliases}
        self._exact = {alias: name for alias, name in owners.items() if "*" not in alias}
        self._patterns = {
            "*".join(map(glob.escape, alias.split("*"))): name
            for alias, name in owners.items()
            if "*" in alias
        }

    def owner(self, name: str) -> str | None:
        """Return the model with this very alias, or else the first whose pattern fits."""
        fitting = (owner for each, owner in self._patterns.items() if _fits(name, each))
        return self._exact.get(name) or next(fitting, None)


def _fits(name: str, pattern: str) -> bool:
    # A star must not swallow `:lora` or `@replica`, or the base model would answer in their place.
    return all(name.count(x) == pattern.count(x) for x in ":@") and fnmatchcase(name, pattern)

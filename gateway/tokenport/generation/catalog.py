"""All the models that the gateway serves, and how a request names one."""

import asyncio
from dataclasses import dataclass

from tokenport.config import Config
from tokenport.errors import ApiError, shorten
from tokenport.generation.model import Model
from tokenport_adapters.errors import LoadError


@dataclass(frozen=True, slots=True)
class Target:
    """A model, and the name or tag of the replicas that a request is kept to."""

    model: Model
    label: str | None = None

    @property
    def name(self) -> str:
        return self.model.name if self.label is None else f"{self.model.name}@{self.label}"


class Catalog:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.models = {
            name: Model(name, each, config.limits) for name, each in config.models.items()
        }

    @property
    def ready(self) -> bool:
        return all(
            model.loaded and all(each.ready for each in model.pool.replicas if each.engine.local)
            for model in self.models.values()
        )

    async def load(self) -> None:
        for name, model in self.models.items():
            try:
                await model.load()
            except* LoadError as errors:
                raise LoadError(f"model '{name}': {errors.exceptions[0]}") from errors

    async def close(self) -> None:
        await asyncio.gather(*(model.close() for model in self.models.values()))

    def find(self, name: str | None) -> Target:
        if not name:
            return Target(next(iter(self.models.values())))
        if name in self.models:
            return Target(self.models[name])
        base, _, label = name.rpartition("@")
        if base not in self.models:
            raise _not_found(f"Model '{shorten(name)}' is not served here", list(self.models))
        pool = self.models[base].pool
        if not pool.labelled(label):
            labels = [each for one in pool.replicas for each in (one.name, *one.config.tags)]
            problem = f"No replica of model '{base}' has the name or tag '{shorten(label)}'"
            raise _not_found(problem, list(dict.fromkeys(labels)))
        return Target(self.models[base], label)

    def find_loaded(self, name: str | None) -> Target:
        target = self.find(name)
        if not target.model.loaded:
            message = f"Model '{target.model.name}' is still loading."
            raise ApiError(message, code="model_unavailable", status=503, retry_after=2)
        if not target.model.described:
            raise target.model.pool.unavailable(target.model.pool.replicas)
        return target


def _not_found(problem: str, known: list[str]) -> ApiError:
    message = f"{problem}. Use one of: {', '.join(known)}."
    return ApiError(message, "model", code="model_not_found", status=404)

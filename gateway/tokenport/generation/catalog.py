"""All the models that the gateway serves, and how a request names one."""

import asyncio
from collections.abc import Container
from dataclasses import dataclass

from tokenport.config import Config
from tokenport.errors import ApiError, shorten
from tokenport.generation.model import Model
from tokenport.metrics import Metrics
from tokenport.routing import refusals
from tokenport_adapters.errors import LoadError
from tokenport_adapters.protocol import Task


@dataclass(frozen=True, slots=True)
class Target:
    """A model, and the name or tag of the replicas that a request is kept to."""

    model: Model
    label: str | None = None

    @property
    def name(self) -> str:
        return self.model.name if self.label is None else f"{self.model.name}@{self.label}"

    def check_task(self, task: Task) -> None:
        if (own := self.model.config.task) != task:
            message = (
                f"Model '{self.model.name}' has task: {own}, and this route needs task: {task}."
            )
            raise ApiError(message, "model", code="wrong_task")

    def check_loaded(self) -> None:
        if not self.model.loaded:
            message = f"Model '{self.model.name}' is still loading."
            raise ApiError(message, code="model_unavailable", status=503, retry_after=2)
        if not self.model.described:
            raise refusals.unavailable(self.model.name, self.model.pool.replicas)


class Catalog:
    def __init__(self, config: Config, metrics: Metrics) -> None:
        self.models: dict[str, Model] = {}
        self._metrics = metrics
        self._retiring: dict[asyncio.Task[None], Model] = {}
        self.models = self._build(config)

    @property
    def ready(self) -> bool:
        return all(
            model.loaded and all(each.alive for each in model.pool.replicas if each.engine.local)
            for model in self.models.values()
        )

    async def load(self) -> None:
        await _load(self.models)

    async def reload(self, config: Config) -> None:
        """Serves the old models until all the new ones are loaded, and if one fails, after that."""
        new = self._build(config)
        try:
            await _load(new)
        except BaseException:
            await asyncio.gather(*(new[name].close(self.models.get(name)) for name in new))
            raise
        old, self.models = self.models, new
        for model in new.values():
            model.take_over()
        for name, model in old.items():
            task = asyncio.create_task(model.retire(new.get(name)))
            self._retiring[task] = model
            task.add_done_callback(self._retiring.pop)

    async def close(self) -> None:
        models = [*self.models.values(), *self._retiring.values()]
        await asyncio.gather(*(model.close() for model in models))
        for task in self._retiring:
            task.cancel()

    def find(self, name: str | None, allowed: Container[str] | None = None) -> Target:
        name = name or next(iter(self.models))
        base, label = (name, None) if name in self.models else name.rpartition("@")[::2]
        if base not in self.models:
            known = [each for each in self.models if allowed is None or each in allowed]
            raise _not_found(f"Model '{shorten(name)}' is not served here", known)
        if allowed is not None and base not in allowed:
            message = f"This key may not use model '{base}'. /v1/models lists those that it may."
            raise ApiError(message, "model", code="model_not_allowed", status=403)
        if label is not None and label not in (labels := self.models[base].pool.labels()):
            problem = f"No replica of model '{base}' has the name or tag '{shorten(label)}'"
            raise _not_found(problem, labels)
        return Target(self.models[base], label)

    def _build(self, config: Config) -> dict[str, Model]:
        return {
            name: Model(name, each, config.limits, self._metrics, self.models.get(name))
            for name, each in config.models.items()
        }


def _not_found(problem: str, known: list[str]) -> ApiError:
    message = f"{problem}. Use one of: {', '.join(known)}."
    return ApiError(message, "model", code="model_not_found", status=404)


async def _load(models: dict[str, Model]) -> None:
    for name, model in models.items():
        try:
            await model.load()
        except* LoadError as errors:
            raise LoadError(f"model '{name}': {errors.exceptions[0]}") from errors

"""All the models that the gateway serves: loading, reloading, and finding one by name."""

import asyncio
from collections.abc import Callable, Container
from itertools import chain

from tokenport.config.schema import Config
from tokenport.control.storage.stores import Stores
from tokenport.errors import ApiError, shorten
from tokenport.metrics import Metrics
from tokenport.models.aliases import Aliases
from tokenport.models.deployment import Deployment
from tokenport.models.target import Target, find_lora
from tokenport_adapters.errors import LoadError


class ModelRegistry:
    """The deployments of the config in force, by their models' names."""

    def __init__(
        self,
        config: Config,
        metrics: Metrics,
        stores: Callable[[], Stores],
        worker: tuple[int, int],
    ) -> None:
        self.deployments: dict[str, Deployment] = {}
        self._metrics, self._stores, self._worker = metrics, stores, worker
        self._retiring: dict[asyncio.Task[None], Deployment] = {}
        self.deployments, self._aliases = self._build(config), Aliases(config.models)

    @property
    def ready(self) -> bool:
        """Whether every model is loaded, and every engine that the gateway owns is up."""
        deployments = self.deployments.values()
        owned = [r for each in deployments for r in each.pool.replicas if r.engine.local]
        are_loaded = all(deployment.model for deployment in deployments)
        return are_loaded and all(replica.alive or replica.updating for replica in owned)

    async def load(self) -> None:
        await _load(self.deployments)

    async def reload(self, config: Config) -> None:
        """Switch to a config once all its models are loaded. If one fails, keep the old ones."""
        new = self._build(config)
        try:
            await _load(new)
        except BaseException:
            await asyncio.gather(*(new[name].close(self.deployments.get(name)) for name in new))
            raise
        old, self.deployments, self._aliases = self.deployments, new, Aliases(config.models)
        for deployment in new.values():
            deployment.activate()
        for name, deployment in old.items():
            task = asyncio.create_task(deployment.retire(new.get(name)))
            self._retiring[task] = deployment
            task.add_done_callback(self._retiring.pop)

    async def close(self) -> None:
        deployments = [*self.deployments.values(), *self._retiring.values()]
        await asyncio.gather(*(deployment.close() for deployment in deployments))
        for task in self._retiring:
            task.cancel()

    def find(self, name: str | None, allowed: Container[str] | None = None) -> Target:
        """Resolve a request's `model` field, among the models that its key is allowed."""
        name = name or next(iter(self.deployments))
        base, lora, label = self._split(name, allowed)
        if (deployment := self.deployments.get(base)) is None:
            known = [each for each in self.deployments if allowed is None or each in allowed]
            error = _not_found(f"Model '{shorten(name)}' is not served here", known)
            error.message += " The server can give a model further names, as aliases or by --alias."
            raise error
        if allowed is not None and base not in allowed:
            message = f"This key may not use model '{base}'. /v1/models lists those that it may."
            raise ApiError(message, "model", code="model_not_allowed", status=403)
        if label is not None and label not in (labels := deployment.pool.labels()):
            problem = f"No replica of model '{base}' has the name or tag '{shorten(label)}'"
            raise _not_found(problem, labels)
        # A loading model's adapters are not known yet, and the request is told to come back.
        if lora is None or not deployment.model:
            return Target(deployment, label)
        return Target(deployment, label, find_lora(deployment, lora, "model"))

    def _split(
        self, name: str, allowed: Container[str] | None
    ) -> tuple[str, str | None, str | None]:
        """Split `model:lora@label` into its parts. A model's own name may hold either sign."""
        if name in self.deployments:
            return name, None, None
        head, at, tail = name.rpartition("@")
        splits: list[tuple[str, str | None, str | None]] = []
        for rest, label in [(name, None), *([(head, tail)] if at else [])]:
            base, colon, lora = rest.rpartition(":")
            splits.append((rest, None, label))
            splits += [(base, lora, label)] if colon and "@" not in lora else []
        own = (split for split in splits if split[0] in self.deployments)
        aliased = ((owner, a, b) for each, a, b in splits if (owner := self._aliases.owner(each)))
        bare = (
            (owner, each, label)
            for each, lora, label in splits
            if lora is None and (owner := self._owner_of_adapter(each, allowed))
        )
        return next(chain(own, bare, aliased), (name, None, None))

    def _owner_of_adapter(self, lora: str, allowed: Container[str] | None) -> str | None:
        having = (name for name, each in self.deployments.items() if lora in each.desired.loras)
        owners = [name for name in having if allowed is None or name in allowed]
        if len(owners) > 1:
            names = [f"{owner}:{lora}" for owner in owners]
            raise _not_found(f"Several models have an adapter '{lora}'", names)
        return owners[0] if owners else None

    def _build(self, config: Config) -> dict[str, Deployment]:
        shared = config.limits, self._metrics, self._stores, self._worker
        return {
            name: Deployment(name, each, *shared, self.deployments.get(name))
            for name, each in config.models.items()
        }


def _not_found(problem: str, known: list[str]) -> ApiError:
    message = f"{problem}. Use one of: {', '.join(known)}."
    return ApiError(message, "model", code="model_not_found", status=404)


async def _load(deployments: dict[str, Deployment]) -> None:
    for name, deployment in deployments.items():
        try:
            await deployment.load()
        except* LoadError as errors:
            cause = str(errors.exceptions[0])
            is_named = cause.startswith(f"'{name}'")
            raise LoadError(cause if is_named else f"model '{name}': {cause}") from errors

"""The changes that an operator or a trainer makes to a model, for every gateway that serves it."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Coroutine
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from tokenport.control.desired_state import Checkpoint, Lora, Sources
from tokenport.control.follower import Follower
from tokenport.control.reconciler import Reconciler
from tokenport.control.rollout import UpdateOutcome
from tokenport.control.stored_state import StoredFiles, StoredLora, StoredState
from tokenport.errors import ApiError
from tokenport.routing.pool import PauseMode, Pool
from tokenport.routing.replicas.replica import Replica
from tokenport_adapters.errors import EngineError, LoadError

log = logging.getLogger(__name__)

T = TypeVar("T")

_NOT_STORED = (
    "This change is only in this process, and will not outlive a restart. To keep it, set "
    "state_dir, or shared_limits, in the server's config."
)
_NOT_FOLLOWED = "This change is stored, but some other gateway has not yet said that it has it."
_STILL_RUNNING = "New requests wait, but some were still running after limits.drain_timeout."


class Changed(NamedTuple, Generic[T]):
    result: T
    is_stored: bool
    warning: str | None


class ModelChanges:
    """Each is stored before it returns, and waits until the other gateways have applied it."""

    def __init__(self, pool: Pool, reconciler: Reconciler) -> None:
        self._pool, self._reconciler, self._shared = pool, reconciler, reconciler.shared
        self._desired, self.follower = reconciler.desired, Follower(pool, reconciler)
        self.has_dense = False
        """Whether the gateway holds some of the weights itself, which no update would reach."""

    async def close(self) -> None:
        await self._reconciler.close()
        await self._shared.withdraw()

    async def update_weights(
        self, sources: Sources, version: str | None
    ) -> Changed[tuple[str, dict[Replica, UpdateOutcome]]]:
        """Return the version and each replica's outcome. By default it is the next number."""
        if self.has_dense:
            raise ApiError(
                f"Model '{self._pool.model}' has Dense layers, which an update would leave as they "
                "are. Change its source in the config, and reload that.",
                code="invalid_weights",
            )

        async def update() -> tuple[str, dict[Replica, UpdateOutcome]]:
            async with self._shared.lock():
                await self.follower.follow_weights()
                checkpoint = Checkpoint(sources, version or self._next_version())
                outcomes = await self.follower.roll_out(checkpoint, secrets.token_hex(8))
                return checkpoint.version, outcomes

        return await self._load(update())

    async def add_lora(self, lora: Lora) -> Changed[None]:
        """Load an adapter, or replace the one of its name. Raise `LoadError` if none takes it."""

        async def add() -> None:
            await self._shared.refresh()
            lora.references += 1
            try:
                await self._reconciler.load_lora(lora, self._pool.replicas)
                await self._store_lora(lora.name, lora.key, StoredFiles.of(lora))
                self._desired.loras[lora.name] = lora
            finally:
                lora.references -= 1
            log.info("%s: the adapter '%s' is loaded", self._pool.model, lora.name)

        return await self._load(add())

    async def remove_lora(self, name: str) -> Changed[None]:
        async def remove() -> None:
            await self._store_lora(name, "", None)
            self._desired.loras.pop(name, None)
            log.info("%s: the adapter '%s' is removed", self._pool.model, name)

        return await self._load(remove())

    async def set_draining(self, replica: Replica, draining: bool) -> Changed[None]:
        def edit(state: StoredState) -> StoredState:
            others = set(state.drained) - {replica.identity}
            return replace(state, drained=tuple(sorted(others) + [replica.identity] * draining))

        return await self._switch(edit)

    async def set_loaded(self, replica: Replica, loaded: bool) -> Changed[None]:
        """Load a replica's model into its server, or drain the replica and unload the model."""
        if not (engine := replica.unloadable):
            message = f"Replica '{replica.name}' ({replica.config.engine}) cannot load or unload"
            raise ApiError(f"{message} its model on request.", code="unsupported_parameter")

        async def mark(unloaded: bool) -> Changed[None]:
            def edit(state: StoredState) -> StoredState:
                others = sorted(set(state.unloaded) - {replica.identity})
                return replace(state, unloaded=tuple(others + [replica.identity] * unloaded))

            return await self._switch(edit)

        async def follow_mark() -> None:
            # Of two calls at once, the one that marked last decides.
            if engine.stays_unloaded:
                await replica.unload(self._pool.limits.drain_timeout)
            else:
                await engine.load_model()

        async def change() -> Changed[None]:
            was_unloaded = engine.stays_unloaded
            # The mark comes first, or another gateway could load the model again at once.
            changed = await mark(not loaded)
            try:
                await self._reconciler.run(follow_mark())
            except (LoadError, EngineError, TimeoutError) as error:
                await mark(was_unloaded)
                message = f"Replica '{replica.name}' was not {'loaded' if loaded else 'unloaded'}"
                cause = str(error) or "it did not finish in time"
                raise ApiError(f"{message}: {cause}.", code="update_failed", status=502) from error
            return changed

        # It goes on if the caller leaves. Marking waits for other gateways, so it holds no lock.
        return await asyncio.shield(self._reconciler.spawn(change()))

    async def set_pause(self, mode: PauseMode | None) -> Changed[None]:
        """Pause the model, and return once no engine works for it. None resumes it."""
        log.info("%s: %s", self._pool.model, f"pausing, with mode {mode}" if mode else "resuming")
        return await self._switch(lambda state: replace(state, pause=mode), settles=True)

    async def reset_prefix_cache(self) -> Changed[None]:
        return await self._switch(lambda state: replace(state, cache_epoch=secrets.token_hex(8)))

    async def _store_lora(self, name: str, key: str, files: StoredFiles | None) -> None:
        entry = StoredLora(key, files, self._desired.configured.get(name, ""))
        own = {name: entry} if files or entry.configured else {}

        def edit(state: StoredState) -> StoredState:
            return replace(state, loras={k: v for k, v in state.loras.items() if k != name} | own)

        await self._shared.change(edit)
        self.follower.loras |= own

    async def _switch(
        self, edit: Callable[[StoredState], StoredState], settles: bool = False
    ) -> Changed[None]:
        await self._shared.change(edit)
        self.follower.apply_switches()
        is_busy = settles and not await self._pool.settle_pause()
        changed = await self._acknowledge(None)
        if is_busy:
            return changed._replace(warning=f"{_STILL_RUNNING} {changed.warning or ''}".strip())
        return changed

    async def _load(self, work: Coroutine[Any, Any, T]) -> Changed[T]:
        return await self._acknowledge(await self._reconciler.run(work))

    async def _acknowledge(self, result: T) -> Changed[T]:
        if not self._shared.stores().states:
            return Changed(result, False, _NOT_STORED)
        have_followed = await self._shared.others_follow(self._pool.limits.drain_timeout)
        return Changed(result, True, None if have_followed else _NOT_FOLLOWED)

    def _next_version(self) -> str:
        used = {self._pool.weight_version, *self._shared.latest.earlier_versions}
        used |= {self._desired.version() or ""}
        highest = max((int(each) for each in used if each.isdecimal()), default=0)
        return str(highest + 1)

"""Keeps a model's replicas in line with its desired weights and adapters."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from contextvars import Context
from typing import Any, TypeVar

from tokenport.control.desired_state import DesiredState, Lora
from tokenport.control.lora_loading import load_missing_loras, load_new_lora
from tokenport.control.rollout import catch_up
from tokenport.control.shared_state import SharedState
from tokenport.control.storage.state_store import StoreAway
from tokenport.routing.pool import Pool
from tokenport.routing.replicas.replica import Replica

log = logging.getLogger(__name__)

T = TypeVar("T")
_RECONCILE_SECONDS = 0.2


class Reconciler:
    """The control loop of one pool.

    It makes one change at a time, and updates the replicas that restart or join later.
    Whatever loads anything goes through `run`.
    """

    def __init__(self, pool: Pool, desired: DesiredState, shared: SharedState) -> None:
        self._pool, self.desired, self.shared = pool, desired, shared
        self._lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._loop_task: asyncio.Task[None] | None = None
        self._loaded: list[Lora] = []
        """The adapters that replicas may hold: the desired ones, and those still in use."""

    async def load_lora(self, lora: Lora, replicas: list[Replica]) -> None:
        """Load an adapter, which stays loaded only while it is referenced or desired."""
        self._loaded.append(lora)
        await load_new_lora(lora, replicas)

    async def adopt_lora(self, lora: Lora) -> None:
        """Load an adapter that another gateway has checked, and desire it even if that fails."""
        self._loaded.append(lora)
        for replica in self._pool.replicas:
            replica.loras.forget_refusal(lora.key)
            if replica.alive and not replica.outdated:
                await load_missing_loras(replica, [lora])
        self.desired.loras[lora.name] = lora

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a change under the lock, and to its end even if the caller is cancelled."""

        async def locked() -> T:
            try:
                async with self._lock:
                    return await work
            finally:
                work.close()

        self._loop_task = self._loop_task or self.spawn(self._reconcile_forever())
        return await asyncio.shield(self.spawn(locked()))

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that ends with the reconciler."""
        task = asyncio.create_task(work, context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _reconcile_forever(self) -> None:
        while True:
            await asyncio.sleep(_RECONCILE_SECONDS)
            try:
                async with self._lock:
                    await self._reconcile()
            except Exception:
                log.exception("%s: its replicas could not be brought up to date", self._pool.model)

    async def _reconcile(self) -> None:
        desired = self.desired.loras.values()
        needed = [lora for lora in self._loaded if lora.references or lora in desired]
        unused = {lora.key for lora in self._loaded} - {lora.key for lora in needed}
        self._loaded = needed
        for replica in self._pool.replicas:
            for key in unused:
                await replica.loras.unload(key)
            if replica.can_catch_up and replica.update.retries.is_due:
                await self._catch_up(replica)
            if replica.alive and not replica.outdated:
                await load_missing_loras(replica, [lora for lora in needed if lora.key])

    async def _catch_up(self, replica: Replica) -> None:
        async with AsyncExitStack() as held:
            # Without the store, no gateway can begin an update, and the replica must not wait.
            with suppress(StoreAway):
                if replica.shares_weight_version and not await self._take_turn(held):
                    return
            await replica.refresh_weight_version()
            if replica.can_catch_up:
                await catch_up(self._pool, self.desired, replica)

    async def _take_turn(self, held: AsyncExitStack) -> bool:
        """Try for the fleet's lock, and tell whether this gateway may now load its checkpoint.

        Two reloads of one server at once could leave the weights of one under the other's version.
        """
        if not await held.enter_async_context(self.shared.try_lock()):
            return False
        state = await self.shared.refresh()
        return not state.pending and state.is_served_by(self.desired)

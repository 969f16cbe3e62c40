"""Brings one gateway's pool to the stored state, whichever gateway has changed that."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from tokenport.control.desired_state import Checkpoint
from tokenport.control.reconciler import Reconciler
from tokenport.control.rollout import UpdateOutcome, adopt, has_same_files, roll_out
from tokenport.control.shared_state import UnreadableState
from tokenport.control.storage.state_store import StoreAway
from tokenport.control.stored_state import StoredCheckpoint, StoredFiles, StoredLora, StoredState
from tokenport.errors import ApiError
from tokenport.routing.pool import Pool
from tokenport.routing.replicas.replica import INITIAL_VERSION, Replica
from tokenport_adapters.errors import LoadError

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_MOST_EARLIER_VERSIONS = 100


class Follower:
    """Its methods that load anything must run under the reconciler's lock."""

    def __init__(self, pool: Pool, reconciler: Reconciler) -> None:
        self._pool, self._reconciler, self._shared = pool, reconciler, reconciler.shared
        self._desired = reconciler.desired
        self._applied, self._is_starting = 0, True
        self.loras: dict[str, StoredLora] = {}
        """The stored adapters that have been applied."""
        self.is_away = False

    async def start(self) -> None:
        """Apply the stored state, and keep following it."""
        self._reconciler.spawn(self._watch_forever())
        while not await self._has_caught_up():
            await asyncio.sleep(_POLL_SECONDS)
        self._reconciler.spawn(self._follow_forever())

    def apply_switches(self) -> None:
        """Apply what takes no time, even while weights are loading."""
        state, pool = self._shared.latest, self._pool
        pool.pause, pool.cache_epoch = state.pause, state.cache_epoch
        for replica in pool.replicas:
            replica.keep_unloaded(unloaded := replica.identity in state.unloaded)
            if replica.draining != (draining := unloaded or replica.identity in state.drained):
                what = "drains" if draining else "is resumed"
                log.info("%s: '%s' %s", pool.model, replica.name, what)
                replica.set_draining(draining)

    async def follow_weights(self) -> None:
        """Finish any update whose gateway died, and take the stored one. Hold the shared lock."""
        if pending := (await self._shared.refresh()).pending:
            log.warning("%s: finishing the update to '%s'", self._pool.model, pending.version)
            try:
                await self.roll_out(pending.files.as_checkpoint(pending.version), pending.id)
            except StoreAway:
                raise
            except ApiError as error:
                log.warning("%s: that update is given up. %s", self._pool.model, error)
        state = self._shared.latest
        if state.checkpoint and not state.is_served_by(self._desired):
            checkpoint = state.checkpoint.files.as_checkpoint(state.checkpoint.version)
            await asyncio.gather(*(each.refresh_weight_version() for each in self._pool.replicas))
            needs_none = partial(self._needs_no_update, state, checkpoint)
            await adopt(self._pool, self._desired, checkpoint, needs_none)
            self._desired.checkpoint_id = state.checkpoint.id

    async def roll_out(self, checkpoint: Checkpoint, name: str) -> dict[Replica, UpdateOutcome]:
        """Update the replicas, storing the update before and after. Hold the shared lock."""

        def stored(updated: tuple[str, ...] = ()) -> StoredCheckpoint:
            return StoredCheckpoint(name, checkpoint.version, StoredFiles.of(checkpoint), updated)

        async def begin() -> None:
            await self._shared.change(lambda state: replace(state, pending=stored()))

        try:
            outcomes = await roll_out(self._pool, self._desired, checkpoint, begin)
        except ApiError:
            if self._shared.latest.pending:
                await self._shared.change(lambda state: replace(state, pending=None))
            raise
        self._desired.checkpoint_id = name
        servers = [x for x, outcome in outcomes.items() if outcome.succeeded and not x.engine.local]
        try:
            await self._shared.change(partial(_with, stored(tuple(x.identity for x in servers))))
        except StoreAway as error:
            error.message += " This gateway has the update, and stores it when the store is back."
            raise
        return outcomes

    async def follow_loras(self) -> None:
        stored, loras = self._shared.latest.loras, self._desired.loras
        for name in self.loras.keys() - stored.keys():
            if self.loras.pop(name).key == (name in loras and loras[name].key):
                del loras[name]
        for name, entry in stored.items():
            if entry == self.loras.get(name):
                continue
            self.loras[name] = entry
            if entry.configured != self._desired.configured.get(name, ""):
                continue
            if entry.files:
                await self._reconciler.adopt_lora(entry.files.as_lora(name, entry.key))
            else:
                loras.pop(name, None)

    async def _has_caught_up(self) -> bool:
        try:
            await self._shared.refresh()
            await self._reconciler.run(self._follow())
        except UnreadableState as error:
            raise LoadError(error.message) from None
        except StoreAway:
            return not self._shared.stores().is_needed_at_start
        return not self._is_behind

    @property
    def _is_behind(self) -> bool:
        state = self._shared.latest
        return self._is_starting or self._applied != state.revision or bool(state.pending)

    async def _follow(self) -> None:
        if self._shared.latest.pending or not self._shared.latest.is_served_by(self._desired):
            async with self._shared.try_lock() as is_held:
                if is_held:
                    await self.follow_weights()
        state = self._shared.latest
        self.apply_switches()
        await self.follow_loras()
        await self._pool.settle_pause()
        if not state.is_served_by(self._desired):
            return
        self._is_starting = False
        if self._applied != state.revision:
            self._applied = state.revision
            await self._shared.announce(self._applied)

    async def _follow_forever(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                if self._is_behind and not self.is_away:
                    with suppress(StoreAway):
                        await self._reconciler.run(self._follow())
            except Exception:
                log.exception("%s: the stored state could not be applied", self._pool.model)

    async def _watch_forever(self) -> None:
        while True:
            try:
                # First, so that no change is acknowledged without waiting for this gateway.
                await self._shared.announce(self._applied)
                await self._shared.refresh()
                if self.is_away:
                    log.info("%s: the store is back", self._pool.model)
                self.is_away = False
            except StoreAway as error:
                if not self.is_away:
                    log.error("%s: changes are refused for now. %s", self._pool.model, error)
                self.is_away = True
            self.apply_switches()
            await asyncio.sleep(_POLL_SECONDS)

    def _needs_no_update(
        self, state: StoredState, checkpoint: Checkpoint, replica: Replica
    ) -> bool:
        assert state.checkpoint
        version, current = checkpoint.version, self._desired.checkpoint
        if current and current.version == version and has_same_files(current, checkpoint):
            return replica.weight_version == version and replica.is_current
        if replica.engine.local:
            return False
        is_old = replica.weight_version in (None, INITIAL_VERSION, *state.earlier_versions)
        if replica.weight_version == version:
            return replica.identity in state.checkpoint.updated or not is_old
        # At a start, a version that was never stored is one that a trainer has set directly.
        return self._is_starting and not is_old


def _with(checkpoint: StoredCheckpoint, state: StoredState) -> StoredState:
    earlier = state.earlier_versions
    if state.checkpoint and state.checkpoint.version != checkpoint.version:
        earlier = (*earlier, state.checkpoint.version)[-_MOST_EARLIER_VERSIONS:]
    return replace(state, checkpoint=checkpoint, pending=None, earlier_versions=earlier)

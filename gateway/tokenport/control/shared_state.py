"""One gateway's view of a model's stored state, and its way to change that."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from hashlib import sha256

import msgspec
from msgspec.structs import replace

from tokenport.config.schema import ModelConfig
from tokenport.control.storage.state_store import StoreAway
from tokenport.control.storage.stores import Stores
from tokenport.control.stored_state import StoredState, decode_state
from tokenport_adapters.errors import LoadError

log = logging.getLogger(__name__)

_WAIT_SECONDS = 0.05


class UnreadableState(StoreAway):
    """A stored state that waiting will not mend."""


def state_name(model: str, config: ModelConfig) -> str:
    """Return the name of a model's state. With other first weights, it starts afresh."""
    digest = sha256(msgspec.json.encode([model, config.source, config.revision])).hexdigest()
    return f"{re.sub('[^A-Za-z0-9]+', '-', model)[:64]}-{digest[:12]}"


class SharedState:
    """With no store, the state is only `latest`."""

    def __init__(self, name: str, stores: Callable[[], Stores]) -> None:
        self.name, self.stores = name, stores
        self.latest = StoredState()

    async def refresh(self) -> StoredState:
        if store := self.stores().states:
            known, data = self.latest, await store.read(self.name)
            if self._take(data).revision < known.revision:
                log.warning("the store has lost the state '%s', and is given it again", self.name)
                await store.swap(self.name, data, _encode(self.latest))
        return self.latest

    async def change(self, edit: Callable[[StoredState], StoredState]) -> StoredState:
        """Store an edit of the latest state, or raise `StoreAway`."""
        while True:
            store = self.stores().states
            self._take(data := await store.read(self.name) if store else None)
            revision = max(self.latest.revision + 1, time.time_ns() // 1000)
            new = replace(edit(self.latest), revision=revision)
            if not store or await store.swap(self.name, data, _encode(new)):
                self.latest = max(self.latest, new, key=lambda state: state.revision)
                return new

    def try_lock(self) -> AbstractAsyncContextManager[bool]:
        store = self.stores().states
        return store.try_lock(self.name) if store else nullcontext(True)

    @asynccontextmanager
    async def lock(self) -> AsyncIterator[None]:
        """Be the only gateway that updates this model's weights."""
        while True:
            async with self.try_lock() as is_held:
                if is_held:
                    yield
                    return
            await asyncio.sleep(_WAIT_SECONDS)

    async def announce(self, revision: int) -> None:
        if store := self.stores().states:
            await store.announce(self.name, revision)

    async def withdraw(self) -> None:
        with suppress(StoreAway, TimeoutError):
            if store := self.stores().states:
                await asyncio.wait_for(store.withdraw(self.name), 1)

    async def others_follow(self, seconds: float) -> bool:
        """Wait until every other gateway has applied the latest state. Return whether it has."""
        revision = self.latest.revision
        with suppress(StoreAway, TimeoutError):
            async with asyncio.timeout(seconds):
                while store := self.stores().states:
                    if min(await store.announced(self.name), default=revision) >= revision:
                        break
                    await asyncio.sleep(_WAIT_SECONDS)
                return True
        return False

    def _take(self, data: bytes | None) -> StoredState:
        try:
            found = decode_state(data) if data else StoredState()
        except LoadError as error:
            raise UnreadableState(f"for '{self.name}', {error}") from None
        if found.revision > self.latest.revision:
            self.latest = found
        return found


def _encode(state: StoredState) -> bytes:
    return msgspec.json.format(msgspec.json.encode(state))

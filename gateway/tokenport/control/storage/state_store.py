"""What a place must offer to hold the models' states."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from tokenport.errors import ApiError


class StoreAway(ApiError):
    def __init__(self, cause: str) -> None:
        message = f"The gateway's store cannot be used: {cause}."
        super().__init__(message, code="store_unavailable", status=503, retry_after=2)


class StateStore(Protocol):
    """One document for each name. Every method may raise `StoreAway`."""

    async def read(self, name: str) -> bytes | None: ...

    async def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        """Store `new` if the document is still `old`, and return whether it was."""

    def try_lock(self, name: str) -> AbstractAsyncContextManager[bool]:
        """Give whether this gateway got the name's lock. One that dies loses it."""

    async def announce(self, name: str, revision: int) -> None:
        """Say that this gateway is alive, and has applied this revision."""

    async def announced(self, name: str) -> list[int]:
        """Return what the other gateways that are alive have announced."""

    async def withdraw(self, name: str) -> None: ...

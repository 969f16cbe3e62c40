"""Shares an engine's KV cache slots among beam searches, which reuse prefixes between calls."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from heapq import heappop, heappush
from itertools import count


class CacheSlotSemaphore:
    """A semaphore over an engine's KV cache slots. With `slots` of None, nobody ever waits."""

    def __init__(self, slots: int | None) -> None:
        self._slots = self._free = slots or 0
        self._waiting: list[tuple[int, int, int, asyncio.Future[None]]] = []
        self._arrivals = count()

    @asynccontextmanager
    async def reserve(self, slots: int, priority: int) -> AsyncIterator[None]:
        """Hold this many slots for the block, or all of them if the engine has fewer."""
        slots, granted = min(slots, self._slots), asyncio.get_running_loop().create_future()
        heappush(self._waiting, (priority, next(self._arrivals), slots, granted))
        self._grant()
        try:
            await granted
            yield
        finally:
            self._free += 0 if granted.cancelled() else slots
            self._grant()

    def _grant(self) -> None:
        while self._waiting:
            *_, slots, granted = self._waiting[0]
            if not granted.cancelled():
                if slots > self._free:
                    return
                self._free -= slots
                granted.set_result(None)
            heappop(self._waiting)

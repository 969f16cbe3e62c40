"""Lets a caller end its sequences early, and still get what they have so far."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager

from msgspec import Struct

from tokenport.errors import ApiError, shorten
from tokenport.routing.failover import ABORTED
from tokenport_adapters.protocol import Step


class AbortScope(Struct, frozen=True):
    """Which sequences to abort."""

    key: str | None
    rid: str | None
    """None stands for all of the key's."""
    of_any_key: bool = False


class AbortHandle:
    """The handle by which /abort_request ends one sequence."""

    def __init__(self) -> None:
        self._is_over = False
        self._waiting: asyncio.Timeout | None = None

    def request(self) -> bool:
        """Abort the sequence, and return whether it was still running."""
        was_running, self._is_over = not self._is_over, True
        if was_running and self._waiting:
            self._waiting.reschedule(0)
        return was_running

    async def guard(self, steps: AsyncGenerator[Step, None]) -> AsyncGenerator[Step, None]:
        """Yield the steps until the sequence is aborted, and then `ABORTED`."""
        try:
            async with aclosing(steps):
                while not self._is_over:
                    try:
                        async with asyncio.timeout(None) as self._waiting:
                            step = await anext(steps)
                    except TimeoutError:
                        if not self._is_over:
                            raise
                        break
                    finally:
                        self._waiting = None
                    yield step
            yield ABORTED
        finally:
            self._is_over = True


class AbortRegistry:
    """The open sequences that can be aborted, by their API key's name and their rid."""

    def __init__(self) -> None:
        self._open: dict[tuple[str | None, str], list[AbortHandle]] = {}

    @contextmanager
    def register(self, key: str | None, names: dict[str, list[AbortHandle]]) -> Iterator[None]:
        """Make sequences abortable by these rids, for the duration of the block."""
        for rid in names:
            if (key, rid) in self._open:
                raise ApiError(f"rid '{shorten(rid)}' is that of a request still open.", "rid")
        self._open |= {(key, rid): aborts for rid, aborts in names.items()}
        try:
            yield
        finally:
            for rid in names:
                del self._open[key, rid]

    def abort(self, scope: AbortScope) -> int:
        """Abort sequences, and return how many were running."""
        if scope.rid is not None and not scope.of_any_key:
            return sum(abort.request() for abort in self._open.get((scope.key, scope.rid), ()))
        return sum(
            abort.request()
            for (key, rid), aborts in self._open.items()
            if (scope.of_any_key or key == scope.key) and scope.rid in (None, rid)
            for abort in aborts
        )

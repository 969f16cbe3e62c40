"""Keeps a silent stream open, since proxies and clients give up on one that sends nothing."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Self

SILENCE_SECONDS = 15.0


class KeepAlive:
    """Sends a comment after each silence. It has one timer, which events never need to move."""

    def __init__(self, send_comment: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._send_comment, self._loop = send_comment, asyncio.get_running_loop()
        self._silent_since: float | None = self._loop.time()
        self._comment: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        self._timer = self._loop.call_later(SILENCE_SECONDS, self._check)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._timer.cancel()
        if self._comment:
            self._comment.cancel()
            await asyncio.gather(self._comment, return_exceptions=True)

    def pause(self) -> asyncio.Task[None] | None:
        """Begin no comment until `resume`, and return the last one, which must be waited for."""
        comment, self._comment, self._silent_since = self._comment, None, None
        return comment

    def resume(self) -> None:
        self._silent_since = self._loop.time()

    def _check(self) -> None:
        now = self._loop.time()
        left = SILENCE_SECONDS - (0 if self._silent_since is None else now - self._silent_since)
        # A comment that has failed stays, so that the next event raises its error.
        may_send = not self._comment or (self._comment.done() and not self._comment.exception())
        if left <= 0 and may_send:
            self._comment, self._silent_since = self._loop.create_task(self._send_comment()), now
        self._timer = self._loop.call_later(left if left > 0 else SILENCE_SECONDS, self._check)

"""Puts a connection's small writes off until the event loop has run all else that was ready.

A write wakes its reader, and leaves the CPU's caches cold. Many streams are served faster if all
are worked on first and then all written, and a reply's headers go out with its body.
"""

import asyncio
from typing import Any

_MOST_HELD_BYTES = 2**14


class BatchingTransport:
    """A wrapper of a transport. Whatever else is asked of it happens after the writes so far."""

    __slots__ = ("_held", "_loop", "_transport", "is_closing")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._held, self.is_closing = transport, b"", transport.is_closing
        self._loop = asyncio.get_running_loop()

    def write(self, data: bytes) -> None:
        if not self._held:
            self._loop.call_soon(self._flush)
        self._held += data
        if len(self._held) > _MOST_HELD_BYTES:
            self._flush()

    def __getattr__(self, name: str) -> Any:
        self._flush()
        return getattr(self._transport, name)

    def _flush(self) -> None:
        data, self._held = self._held, b""
        if data and not self.is_closing():
            self._transport.write(data)

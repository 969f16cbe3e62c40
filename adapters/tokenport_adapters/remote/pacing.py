"""Under load, lets a stream's tokens gather, so that several share one read and one write.

System calls and wake-ups are most of what a token costs the gateway.
"""

import asyncio

# About a sixth of a core, if each were read and written alone.
_BUSY_EVENTS_A_SECOND = 2000
_WINDOW_SECONDS = 0.1


class Pacer:
    def __init__(self) -> None:
        self._since, self._count, self._was_busy = 0.0, 0, False
        self._next_read = 0.0

    def pause_after(self, events: int, most: float, now: float) -> float:
        """For how long to leave a stream unread. All pauses end together, in one wake-up."""
        self._count += events
        if (elapsed := now - self._since) >= _WINDOW_SECONDS:
            self._was_busy = self._count >= _BUSY_EVENTS_A_SECOND * elapsed
            self._since, self._count = now, 0
        if not (self._was_busy and most):
            return 0.0
        # A timer can fire a little early.
        if not most / 10 < self._next_read - now <= most:
            self._next_read = now + most
        return self._next_read - now


PACER = Pacer()
"""One for all replicas, since they share the process's one core."""


async def leave_unread(transport: asyncio.Transport, seconds: float) -> None:
    transport.pause_reading()
    try:
        await asyncio.sleep(seconds)
    finally:
        if not transport.is_closing():
            transport.resume_reading()

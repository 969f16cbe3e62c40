"""Where sessions are kept: the interface, and the store in this process."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Protocol

from tokenport.config.schema import Limits
from tokenport.errors import ApiError, over_limit, shorten
from tokenport.sessions.records import SessionSettings, Trace
from tokenport.sessions.session_log import SessionLog

log = logging.getLogger(__name__)

Owner = str | None
"""The name of an API key, or None on a gateway that has none."""

_MOST_ENDED = 100_000
_SWEEP_SECONDS = 1.0


class SessionStore(Protocol):
    async def create(self, owner: Owner, settings: SessionSettings) -> None: ...

    async def find(self, owner: Owner, name: str) -> SessionLog | None:
        """Return the session and renew its lifetime. Raise `ApiError` if it has lately ended."""

    async def names(self, owner: Owner) -> list[str]: ...

    def in_use(self, session: SessionLog) -> AbstractContextManager[object]:
        """Keep a session from expiring during a call."""

    def check_room(self, tokens: int) -> None: ...

    async def append(self, session: SessionLog, traces: list[Trace]) -> None:
        """Add traces, whatever the limits: they were checked before the call."""

    async def delete(self, session: SessionLog) -> None: ...


def no_session(name: str, why: str = "does not exist, or is another key's") -> ApiError:
    message = f"Session '{shorten(name)}' {why}. POST /sessions makes one."
    return ApiError(message, code="session_not_found", status=404)


def session_ended(name: str) -> ApiError:
    return no_session(name, "was deleted, or was unused for longer than its ttl")


def session_exists(name: str) -> ApiError:
    message = f"Session '{name}' exists already. Delete it, or choose another id."
    return ApiError(message, "id", code="session_exists", status=409)


def too_many_sessions(limit: int) -> ApiError:
    return over_limit(f"This would be session {limit + 1}", "max_sessions", limit, status=429)


@dataclass(slots=True)
class _Kept:
    session: SessionLog
    used_at: float
    open_calls: int = 0

    @property
    def has_expired(self) -> bool:
        return not self.open_calls and monotonic() - self.used_at > self.session.settings.ttl


class MemorySessions:
    """The sessions of a gateway that has no Redis or Valkey."""

    def __init__(self, limits: Callable[[], Limits]) -> None:
        self._limits = limits
        self._kept: dict[tuple[Owner, str], _Kept] = {}
        self._ended: OrderedDict[tuple[Owner, str], None] = OrderedDict()
        self._size, self._swept_at = 0, 0.0

    async def create(self, owner: Owner, settings: SessionSettings) -> None:
        limit = self._limits().max_sessions
        if self._live(owner, settings.id, must_sweep=len(self._kept) >= limit):
            raise session_exists(settings.id)
        if len(self._kept) >= limit:
            raise too_many_sessions(limit)
        self._kept[owner, settings.id] = _Kept(SessionLog(owner, settings), monotonic())

    async def find(self, owner: Owner, name: str) -> SessionLog | None:
        if kept := self._live(owner, name):
            kept.used_at = monotonic()
            return kept.session
        if (owner, name) in self._ended:
            raise session_ended(name)
        return None

    async def names(self, owner: Owner) -> list[str]:
        return [name for (own, name), x in self._kept.items() if own == owner and not x.has_expired]

    @contextmanager
    def in_use(self, session: SessionLog) -> Iterator[None]:
        kept = self._kept[session.owner, session.settings.id]
        kept.open_calls += 1
        try:
            yield
        finally:
            kept.open_calls, kept.used_at = kept.open_calls - 1, monotonic()

    def check_room(self, tokens: int) -> None:
        if (size := self._size + tokens) > (limit := self._limits().max_recorded_tokens):
            what = f"With this call, all sessions would hold {size} tokens or more"
            raise over_limit(what, "max_recorded_tokens", limit, status=429)

    async def append(self, session: SessionLog, traces: list[Trace]) -> None:
        kept = self._kept.get((session.owner, session.settings.id))
        if kept and kept.session is session:
            session.add(traces)
            self._size += sum(trace.size for trace in traces)

    async def delete(self, session: SessionLog) -> None:
        self._remove((session.owner, session.settings.id))

    def _live(self, owner: Owner, name: str, must_sweep: bool = False) -> _Kept | None:
        keys = [(owner, name)]
        if must_sweep or monotonic() - self._swept_at > _SWEEP_SECONDS:
            keys, self._swept_at = list(self._kept), monotonic()
        for key in keys:
            if (kept := self._kept.get(key)) and kept.has_expired:
                if count := len(kept.session.traces):
                    log.warning("session '%s' has expired with %d traces", key[1], count)
                self._remove(key)
        return self._kept.get((owner, name))

    def _remove(self, key: tuple[Owner, str]) -> None:
        if kept := self._kept.pop(key, None):
            self._size -= kept.session.size
            self._ended[key] = None
            if len(self._ended) > _MOST_ENDED:
                self._ended.popitem(last=False)

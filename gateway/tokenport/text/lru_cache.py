"""A cache that is bounded by its entries' sizes, and drops the least recently used."""

from collections import OrderedDict
from collections.abc import Hashable
from threading import Lock
from typing import Generic, TypeVar

T = TypeVar("T")


class LruCache(Generic[T]):
    """Any thread may use it."""

    def __init__(self, capacity: int) -> None:
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._room, self._lock = capacity, Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if not (entry := self._entries.get(key)):
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Hashable, value: T, size: int) -> None:
        entry = value, size
        with self._lock:
            if self._entries.setdefault(key, entry) is entry:
                self._room -= size
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1][1]

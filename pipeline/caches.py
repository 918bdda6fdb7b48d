"""cachetools' least-recently-used cache, bounded by the size of what it holds."""

import threading
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Generic, TypeVar

from cachetools import Cache, LRUCache

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class SizedCache(Generic[Key, Value]):
    """Safe to share between threads. The newest value stays even when it alone is over the limit."""

    def __init__(self, limit: int, on_drop: Callable[[Key, Value], None] = lambda key, value: None) -> None:
        self._limit, self._on_drop, self._lock = max(limit, 1), on_drop, threading.Lock()
        self._sized: LRUCache[Key, tuple[Value, int]] = LRUCache(self._limit, itemgetter(1))

    def get(self, key: Key) -> Value | None:
        with self._lock:
            return self._sized[key][0] if key in self._sized else None

    def put(self, key: Key, value: Value, size: int) -> None:
        size = min(size, self._limit)
        with self._lock:
            self._sized.pop(key, None)
            while self._sized.currsize + size > self._limit:
                oldest, (gone, _) = self._sized.popitem()
                self._on_drop(oldest, gone)
            self._sized[key] = (value, size)

    def discard(self, key: Key) -> None:
        with self._lock:
            self._sized.pop(key, None)

    def clear(self) -> None:
        with self._lock:
            self._sized.clear()

    def keys(self) -> list[Key]:
        with self._lock:
            return list(self._sized)

    def values(self) -> list[Value]:
        """Unlike `get`, this does not mark the values as recently used."""
        with self._lock:
            return [Cache.__getitem__(self._sized, key)[0] for key in self._sized]

"""A least-recently-used cache bounded by the size of what it holds."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class SizedCache(Generic[Key, Value]):
    """Safe to share between threads. The newest value stays even when it alone is over the limit."""

    def __init__(self, limit: int, on_drop: Callable[[Key, Value], None] | None = None) -> None:
        self.size = 0
        self._limit = limit
        self._on_drop = on_drop
        self._values: OrderedDict[Key, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Key) -> Value | None:
        with self._lock:
            held = self._values.get(key)
            if held is None:
                return None
            self._values.move_to_end(key)
            return held[0]

    def put(self, key: Key, value: Value, size: int) -> None:
        dropped = []
        with self._lock:
            self._remove(key)
            self._values[key] = (value, size)
            self.size += size
            while self.size > self._limit and len(self._values) > 1:
                oldest = next(iter(self._values))
                dropped.append((oldest, self._values[oldest][0]))
                self._remove(oldest)
        if self._on_drop:
            for oldest, gone in dropped:
                self._on_drop(oldest, gone)

    def discard(self, key: Key) -> None:
        with self._lock:
            self._remove(key)

    def values(self) -> list[Value]:
        with self._lock:
            return [value for value, _ in self._values.values()]

    def _remove(self, key: Key) -> None:
        self.size -= self._values.pop(key, (None, 0))[1]

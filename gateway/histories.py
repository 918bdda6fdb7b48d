"""Reading a request's history as `sync` does. Most of it came with the request before, and is not read again."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec
from cachetools import LRUCache

from keepline.client.sync.echoes import Gist
from keepline.client.sync.fingerprints import Fingerprint
from keepline.client.sync.matching import Handed
from keepline.client.sync.synchronizer import read_history
from keepline.pipeline.formats.neutral import Json

# Of the messages that have been read, so that the next request need only hash them.
_BYTES_REMEMBERED = 256 * 1024 * 1024
# Even that would show in a turn, for thousands of messages. So the history's start is looked up a batch at a time.
_BATCH_MESSAGES, _BATCH_BYTES_KEPT = 32, 128 * 1024 * 1024


class HistoryReader:
    def __init__(self) -> None:
        self._readings: dict[bytes, tuple[Fingerprint, Gist]] = {}
        self._bytes_read = 0
        self._batches: LRUCache[bytes, list[Handed]] = LRUCache(_BATCH_BYTES_KEPT, _size_of)

    def read(self, messages: Sequence[Json]) -> list[Handed]:
        handed: list[Handed] = []
        for start in range(0, len(messages), _BATCH_MESSAGES):
            batch = messages[start : start + _BATCH_MESSAGES]
            key = _key_of(batch)
            if (read := self._batches.get(key)) is None:
                read = self._read_each(batch, start)
                if key and _size_of(read) <= _BATCH_BYTES_KEPT:
                    self._batches[key] = read
            handed += read
        return handed

    def _read_each(self, messages: Sequence[Json], start: int) -> list[Handed]:
        if self._bytes_read > _BYTES_REMEMBERED:
            self._readings, self._bytes_read = {}, 0
        handed, readings = read_history(messages, self._readings, start)
        known = len(self._readings)
        self._readings |= readings
        new = len(self._readings) - known
        # A history grows at its end, and what is remembered of a message is at most about its size.
        self._bytes_read += sum(1000 + len(message.body) for message in handed[len(handed) - new :])
        return handed


def _key_of(batch: Sequence[Json]) -> bytes:
    """MessagePack is several times quicker to write than JSON. Empty for a batch that is not to be kept."""
    # It cannot hold a lone surrogate or a huge number, and the last batch is still growing.
    with suppress(UnicodeEncodeError, OverflowError, RecursionError):
        return msgspec.msgpack.encode(batch) if len(batch) == _BATCH_MESSAGES else b""
    return b""


def _size_of(batch: list[Handed]) -> int:
    """Its key, its bodies and its readings are each about as large as its messages."""
    return sum(1000 + 3 * len(message.body) for message in batch)

"""Hashing and compressing an event piece by piece, as its pieces arrive.

Every session waits while the writer works on one message, and joining a huge event in one go takes long. What is kept
here only saves that time: the pieces are in the store too, and are joined from there after a restart, or if they came
out of order.
"""

import hashlib

import zstandard
from cachetools import TTLCache

from keepline.pipeline.session.intake import Packed
from keepline.pipeline.store.tables import HASTY_LEVEL, HUGE_BYTES
from keepline.schemas.limits import MAX_EVENT_BYTES
from keepline.schemas.pieces import Closing

_MOST_BYTES = 2 * MAX_EVENT_BYTES
_COMPRESSOR_BYTES = 2 << 20
_ABANDONED_SECONDS = 60


class _Packing:
    def __init__(self) -> None:
        self.count = self.size = 0
        self.hash = hashlib.sha256()
        self._compressor = zstandard.ZstdCompressor(level=HASTY_LEVEL, write_checksum=True).compressobj()
        self._output: list[bytes] = []

    def add(self, piece: bytes) -> None:
        self.count, self.size = self.count + 1, self.size + len(piece)
        self.hash.update(piece)
        self._output.append(self._compressor.compress(piece))

    def frame(self) -> bytes:
        return b"".join([*self._output, self._compressor.flush()])


class Packer:
    """The open uploads of one writer, by their keys in the table of pieces."""

    def __init__(self) -> None:
        self._uploads = TTLCache[bytes, _Packing](
            _MOST_BYTES, _ABANDONED_SECONDS, getsizeof=lambda upload: upload.size + _COMPRESSOR_BYTES
        )

    def begin(self, key: bytes) -> None:
        self._uploads[key] = _Packing()

    def add(self, key: bytes, number: int, piece: bytes) -> None:
        upload = self._uploads.pop(key, None)
        if upload and number == upload.count + 1 and upload.size + len(piece) <= MAX_EVENT_BYTES:
            upload.add(piece)
            self._uploads[key] = upload

    def finish(self, key: bytes, closing: Closing) -> Packed | None:
        """None unless it has just the event that `closing` describes. Smaller ones are worth compressing with care."""
        upload = self._uploads.pop(key, None)
        if not upload or upload.size <= HUGE_BYTES:
            return None
        is_whole = (upload.count, upload.hash.hexdigest()) == (closing.count, closing.sha256.lower())
        return Packed(upload.size, upload.frame()) if is_whole else None

    def drop_abandoned(self) -> None:
        self._uploads.expire()

"""Compressed logs. The kind of compression is told by a file's first bytes, whatever its name."""

import importlib
import io
import re
from collections.abc import Iterator

import zstandard

from keepline.schemas.errors import KeeplineError, bad_request

PACKED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

# A zstd file may open with a frame that readers are to skip, as those of pzstd do.
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<bz2>BZh[1-9])|(?P<lzma>\xfd7zXZ)"
)
_NOT_READ = re.compile(
    rb"(?P<zip>PK\x03\x04)|(?P<lz4>\x04\x22\x4d\x18)|(?P<SQLite>SQLite format 3\0)|(?P<tar>.{257}ustar(?:\0|  \0))",
    re.DOTALL,
)
_CHUNK_BYTES = 1024**2
# zstd takes no limit on its output, so it is fed in pieces. One of this size unpacks to 32 MiB at most.
_ZSTD_PIECE_BYTES = 1024
# The largest that `zstd --long` writes.
_ZSTD_WINDOW_BYTES = 2**31


def unpack(data: bytes, limit: int) -> tuple[bytes, bool]:
    """The file's content, and whether its compressed stream was cut short. A plain file is returned as it is."""
    is_cut = False
    if magic := _MAGIC.match(data):
        content = io.BytesIO()
        try:
            for chunk in _zstd(data, limit) if magic.lastgroup == "zstd" else _standard(data, str(magic.lastgroup)):
                _check_size(content.tell() + len(chunk), limit)
                content.write(chunk)
        except EOFError:
            is_cut = True
        except KeeplineError:
            raise
        # Each library has an error class of its own, and a Python may have been built without bz2 or lzma.
        except Exception as error:
            raise bad_request(f"the compressed file cannot be unpacked: {error}") from None
        data = content.getvalue()
        if _MAGIC.match(data):
            raise bad_request("the file is compressed twice; unpack it first")
        if is_cut and not data:
            raise bad_request("the compressed file is cut short, before any of its content")
    if other := _NOT_READ.match(data):
        remedy = "export its sessions with the host" if other.lastgroup == "SQLite" else "unpack it first"
        raise bad_request(f"this is a {other.lastgroup} file, not text; {remedy}")
    return data, is_cut


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise KeeplineError("too_large", f"unpacked, the file is larger than the limit of {limit:,} bytes; split it")


def _standard(data: bytes, module: str) -> Iterator[bytes]:
    with importlib.import_module(module).open(io.BytesIO(data)) as file:
        # `read` would throw away what it had gathered when it met a cut.
        while chunk := file.read1(_CHUNK_BYTES):
            yield chunk


def _zstd(data: bytes, limit: int) -> Iterator[bytes]:
    """The library's own reader takes a frame that is cut short for a whole one."""
    if data.startswith(zstandard.FRAME_HEADER):
        _check_size(zstandard.frame_content_size(data), limit)
    decompressor, position = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW_BYTES), 0
    while position < len(data):
        frame = decompressor.decompressobj()
        while not frame.eof:
            if not (piece := data[position : position + _ZSTD_PIECE_BYTES]):
                raise EOFError
            yield frame.decompress(piece)
            position += len(piece) - len(frame.unused_data)

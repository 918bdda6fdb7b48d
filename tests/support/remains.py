"""What is left of a text in a folder's files."""

import os
import re
from contextlib import suppress
from pathlib import Path

import zstandard


def holders(folder, text):
    """The files that have the text: as it is, or inside anything compressed, be that in use or not."""

    def holds(path):
        with suppress(FileNotFoundError):
            data = path.read_bytes()
            frames = (memoryview(data)[at.start() :] for at in re.finditer(re.escape(zstandard.FRAME_HEADER), data))
            return text.encode() in data or any(text.encode() in unpacked(frame) for frame in frames)

    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(str(path.relative_to(folder)) for path in files if holds(path))


def unpacked(frame):
    with suppress(zstandard.ZstdError):
        return zstandard.ZstdDecompressor().decompressobj().decompress(frame[: 1 << 21])
    return b""

"""An etag names a prompt's content. It also carries keepline's count of it and the model that it was counted for,
so that usage reported later can be compared with the estimate without keeping every past prompt."""

import re
import zlib
from typing import NamedTuple

from keepline.pipeline.formats.profiles import Profile
from keepline.schemas.vocabulary import Format

_ETAG = re.compile(r"([0-9a-f]{32})-([0-9a-f]{1,8})-([0-9a-f]{4})")
# In place of the content's name, for a request that the gateway sent as it came.
HOSTS_OWN = "0" * 32


class Etag(NamedTuple):
    content: str
    counted: int
    counter: str

    def __str__(self) -> str:
        return f"{self.content}-{self.counted:x}-{self.counter}"


def content_name(digest: bytes) -> str:
    return digest[:16].hex()


def counter_name(profile: Profile, format: Format) -> str:
    return f"{zlib.crc32(f'{profile.name} {format}'.encode()) & 0xFFFF:04x}"


def read_etag(text: str) -> Etag | None:
    match = _ETAG.fullmatch(text)
    return Etag(match[1], int(match[2], 16), match[3]) if match else None

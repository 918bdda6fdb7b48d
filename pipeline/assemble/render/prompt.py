"""A finished prompt, held as encoded messages so that a reply is only a join."""

from itertools import compress, count
from operator import ne
from typing import NamedTuple

from keepline.schemas import jsontext


class Prompt(NamedTuple):
    # The request up to its first message: `{"tools":[…],"messages":[`.
    start: bytes
    messages: list[bytes]
    tokens: int
    etag: str
    warnings: list[str]

    def request(self) -> bytes:
        return b"".join((self.start, b",".join(self.messages), b"]}"))

    def reply(self, head: int, policy: str, warnings: list[str], since: "Prompt | None", **counts: float) -> bytes:
        rest = jsontext.dumps_well_formed(
            {
                "tokens": self.tokens,
                **counts,
                "head": str(head),
                "etag": self.etag,
                "policy": policy,
                "warnings": warnings + self.warnings,
            }
        )[1:]
        if since is None or since.start != self.start:
            return b"".join((b'{"request":', self.start, b",".join(self.messages), b"]},", rest))
        shorter = min(len(self.messages), len(since.messages))
        keep = shorter if since is self else next(compress(count(), map(ne, self.messages, since.messages)), shorter)
        return b'{"delta":{"keep":%d,"append":[%b]},%b' % (keep, b",".join(self.messages[keep:]), rest)

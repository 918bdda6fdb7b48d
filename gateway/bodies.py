"""Reading a body, within a limit on its size before and after decompression."""

import zlib
from collections.abc import AsyncIterator

import zstandard

from keepline.gateway.errors import Refusal
from keepline.gateway.upstream import UpstreamTarget
from keepline.pipeline.formats.neutral import Json
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError, bad_request, quoted

# zlib then takes either a gzip or a zlib header.
_EITHER_HEADER = 32 + zlib.MAX_WBITS
_READABLE = (b"gzip", b"deflate", b"zstd", b"identity")


async def read_within(chunks: AsyncIterator[bytes], limit: int) -> bytes:
    pieces, size = [], 0
    async for chunk in chunks:
        if (size := size + len(chunk)) > limit:
            raise too_large("the body", limit)
        pieces.append(chunk)
    return b"".join(pieces)


def parse(body: bytes, encoding: str, limit: int) -> Json:
    try:
        text = decompressed(body, encoding, limit)
        jsontext.check_values(text, "the body")
        value = jsontext.loads_trusted(text)
    except (ValueError, RecursionError) as error:
        raise bad_request(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise bad_request("the body must be a JSON object")
    return value


def too_large(what: str, limit: int) -> KeeplineError:
    return KeeplineError("too_large", f"{what} is over the limit of {limit:,} bytes (gateway.max_body_mb)")


def with_readable_reply(target: UpstreamTarget) -> UpstreamTarget:
    """The reply is stored too, so the provider is offered only those of the host's encodings that can be read here."""

    def readable(offered: bytes) -> bytes:
        kept = [one for one in offered.split(b",") if one.partition(b";")[0].strip().lower() in _READABLE]
        return b",".join(kept).strip() or b"identity"

    headers = [(name, readable(value) if name == b"accept-encoding" else value) for name, value in target.headers]
    return target._replace(headers=headers)


def decompressed(body: bytes, encoding: str, limit: int) -> bytes:
    encoding = encoding.strip().lower()
    if encoding in ("", "identity"):
        return body
    try:
        if encoding in ("gzip", "deflate"):
            plain = zlib.decompressobj(_EITHER_HEADER).decompress(body, limit + 1)
        elif encoding == "zstd":
            plain = zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True).read(limit + 1)
        else:
            raise Refusal(415, f"the Content-Encoding {quoted(encoding)} is not supported; use gzip, deflate or zstd")
    except (zlib.error, zstandard.ZstdError) as error:
        raise bad_request(f"the body is not valid {encoding}: {error}") from None
    if len(plain) > limit:
        raise too_large("the decompressed body", limit)
    return plain

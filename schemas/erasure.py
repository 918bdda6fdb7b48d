"""Recognising a value that was erased, without keeping it.

What is kept of each way to write the value is its length, a salted hash, and two bits of each of its first bytes. A
plain search for those bits finds the few places that are worth hashing.
"""

import hashlib
import json
import secrets
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, quote_plus

from keepline.schemas import jsontext
from keepline.schemas.bodies import Erased, Spelling
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.event_texts import redact_event
from keepline.schemas.jsontext import well_formed
from keepline.schemas.limits import MAX_ERASED_BYTES, MIN_ERASED_BYTES

MARKER = "[erased]"
# Their bodies hold a ref, hashes or a name that must not change.
KINDS_WITHOUT_TEXT = frozenset({"pin", "unpin", "retract", "drop", "rewind", "score", "erase", "space", "withdraw"})

_MARKER = MARKER.encode()
_TWO_BITS = bytes(b"0123"[byte & 3] for byte in range(256))
_BYTES_SAMPLED = 8
# A shorter value may stand by chance in what holds no text, such as a role, a signature or an image.
_NO_CHANCE_BYTES = 12
# A call's argument may be JSON text, inside the JSON text of its arguments, inside the event.
_ESCAPE_DEPTH = 3
# Some writers of JSON escape more than they must: PHP's the slash, and Go's what HTML uses.
_FURTHER_ESCAPES = (str.maketrans({"/": "\\/"}), str.maketrans({one: f"\\u{ord(one):04x}" for one in "&<>"}))
# What percent-encoders leave as it is.
_LEFT_PLAIN = ("", "/", "!*'()")


def describe(value: str) -> Erased:
    if well_formed(value) != value:
        raise bad_request("the value is not valid Unicode")
    size = len(value.encode())
    if not MIN_ERASED_BYTES <= size <= MAX_ERASED_BYTES:
        raise bad_request(f"the value has {size:,} bytes; it must have {MIN_ERASED_BYTES} to {MAX_ERASED_BYTES:,}")
    if MARKER in value or not value.strip():
        raise bad_request(f"the value is blank, or holds the marker {MARKER}")
    lines = value.replace("\r\n", "\n")
    texts = level = [value, lines, lines.replace("\n", "\r\n")]
    for _ in range(_ESCAPE_DEPTH):
        level = [json.dumps(text, ensure_ascii=only_ascii)[1:-1] for text in level for only_ascii in (False, True)]
        texts = [*texts, *level]
    texts += [json.dumps(value)[1:-1].translate(escapes) for escapes in _FURTHER_ESCAPES]
    texts += [quote_plus(value), *(quote(value, safe=plain) for plain in _LEFT_PLAIN)]
    salt = secrets.token_hex(16)
    # The longest first, so that no escape is left half.
    spellings = sorted({text.encode() for text in texts}, key=len, reverse=True)
    return Erased(salt, [Spelling(len(one), _sample(one), _digest(salt, one)) for one in spellings])


def without_erased(body: bytes, erased: Sequence[Erased]) -> bytes:
    """An event with a marker for each erased value. It keeps its bytes if it holds none."""
    # Only these escapes can spell a value in a way that `describe` has not listed.
    if not erased or (b"\\u" not in body and b"\\/" not in body and _marked(body, erased) == body):
        return body
    try:
        body = redact_event(body, lambda text: text_without_erased(text, erased))
    except KeeplineError:
        return _marked(body, erased)
    if _marked(body, erased) != body:
        value = jsontext.loads_trusted(body)
        body = body if (marked := _beyond_texts(value, erased)) == value else jsontext.dumps(marked)
    # Only a value that is itself JSON can be left by now. It goes even if the event is then malformed.
    return _marked(body, erased, _NO_CHANCE_BYTES)


def _beyond_texts(value: Any, erased: Sequence[Erased]) -> Any:
    """With a marker also in names, ids and numbers. A number that holds one becomes a string."""
    if isinstance(value, list):
        return [_beyond_texts(inner, erased) for inner in value]
    if isinstance(value, dict):
        return {_beyond_texts(name, erased): _beyond_texts(inner, erased) for name, inner in value.items()}
    text = str(value).encode(errors="surrogatepass")
    marked = _marked(text, erased, _NO_CHANCE_BYTES if isinstance(value, str) else 0)
    return value if marked == text else marked.decode(errors="surrogatepass")


def text_without_erased(text: str, erased: Sequence[Erased]) -> str:
    return _marked(text.encode(errors="surrogatepass"), erased).decode(errors="surrogatepass")


def _marked(data: bytes, erased: Sequence[Erased], shortest: int = 0) -> bytes:
    for salt, spelling in ((one.salt, spelling) for one in erased for spelling in one.spellings):
        if shortest <= spelling.length <= len(data):
            # No match may reach into a marker, or erasing twice could differ from erasing once.
            data = _MARKER.join(part for between in data.split(_MARKER) for part in _split(between, salt, spelling))
    return data


def _split(data: bytes, salt: str, spelling: Spelling) -> list[bytes]:
    bits, sample = data.translate(_TWO_BITS), spelling.sample.encode()
    parts, start, at = [], 0, bits.find(sample)
    while at >= 0:
        end = at + spelling.length
        if _digest(salt, data[at:end]) == spelling.digest:
            parts.append(data[start:at])
            start = end
        at = bits.find(sample, max(at + 1, start))
    return [*parts, data[start:]]


def _sample(data: bytes) -> str:
    return data[:_BYTES_SAMPLED].translate(_TWO_BITS).decode()


def _digest(salt: str, data: bytes) -> str:
    return hashlib.blake2b(data, key=salt.encode(), digest_size=16).hexdigest()

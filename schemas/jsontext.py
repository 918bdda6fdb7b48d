"""JSON as hosts really send it: lone surrogates and NaN included, which msgspec refuses."""

import json
import re
from typing import Any

import msgspec

from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.limits import MAX_JSON_DEPTH, MAX_JSON_VALUES

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode
_SURROGATE = re.compile("[\ud800-\udfff]")
# The closing quote is optional, or each escaped quote of an unfinished string would start another search to the end.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def loads(data: bytes | str) -> Any:
    """Parse JSON from outside. Raises `bad_request` with the cause."""
    try:
        value = loads_trusted(data)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise bad_request(f"malformed JSON: {error}") from None
    _check_depth(value)
    return value


def loads_trusted(data: bytes | str) -> Any:
    """Parse JSON that keepline wrote or has already checked."""
    try:
        return _decode(data)
    except (msgspec.MsgspecError, UnicodeError):
        return json.loads(data)


def has_too_many_values(data: bytes | str) -> bool:
    """Tells without parsing. Each value but the outermost follows a comma or an opening bracket."""
    if len(data) <= MAX_JSON_VALUES:
        return False
    text = data if isinstance(data, bytes) else data.encode(errors="surrogatepass")
    if _separators(text) < MAX_JSON_VALUES:
        return False
    # In UTF-16 or -32, which have NUL bytes at the start, a byte that looks like a quote may be part of any character.
    if b"\0" in text[:4]:
        return True
    bare, strings = _STRING.subn(b"", text, count=2 * MAX_JSON_VALUES)
    return strings == 2 * MAX_JSON_VALUES or _separators(bare) >= MAX_JSON_VALUES


def check_values(data: bytes | str, what: str) -> None:
    if has_too_many_values(data):
        raise KeeplineError("too_large", f"{what} has more than the limit of {MAX_JSON_VALUES:,} JSON values")


def _separators(text: bytes) -> int:
    return text.count(b",") + text.count(b"[") + text.count(b"{")


def dumps(value: object) -> bytes:
    """Compact JSON that keeps every string exactly."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, separators=(",", ":"), default=msgspec.to_builtins).encode()


def dumps_well_formed(value: object) -> bytes:
    """Compact JSON with U+FFFD for each lone surrogate: providers and their SDKs refuse those."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return _encode(_mended(value))


def well_formed(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _mended(value: object) -> object:
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, dict):
        return {well_formed(key): _mended(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_mended(inner) for inner in value]
    return value


def _check_depth(value: object) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        if not level:
            return
        level = [
            inner
            for outer in level
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(inner, dict | list)
        ]
    if level:
        raise _too_deep()


def _too_deep() -> Exception:
    return bad_request(f"JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels")

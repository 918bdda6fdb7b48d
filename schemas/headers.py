"""Event headers, and their checked form."""

from collections.abc import Mapping
from typing import Any, get_args

import msgspec

from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.limits import MAX_HEADER_BYTES, MAX_USAGE_BYTES
from keepline.schemas.vocabulary import Format, HalfLife, Idempotency, Kind, Origin

WIRE_VERSION = 1

ID = "Keepline-Id"
FORMAT = "Keepline-Format"
KIND = "Keepline-Kind"
KEY = "Keepline-Key"
ORIGIN = "Keepline-Origin"
HALF_LIFE = "Keepline-Half-Life"
IDEMPOTENCY = "Keepline-Idempotency"
ERROR = "Keepline-Error"
PROMPT = "Keepline-Prompt"
USAGE = "Keepline-Usage"
PART = "Keepline-Part"
VERSION = "Keepline-Version"

_KNOWN = {
    name.lower(): name
    for name in (ID, FORMAT, KIND, KEY, ORIGIN, HALF_LIFE, IDEMPOTENCY, ERROR, PROMPT, USAGE, PART, VERSION)
}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_CHOICES = {
    FORMAT: get_args(Format),
    KIND: get_args(Kind),
    ORIGIN: get_args(Origin),
    HALF_LIFE: get_args(HalfLife),
    IDEMPOTENCY: get_args(Idempotency),
}


class Envelope(msgspec.Struct, frozen=True):
    """What an event's headers say."""

    format: Format = "openai-chat"
    kind: Kind = "message"
    key: str = ""
    origin: Origin | None = None
    half_life: HalfLife | None = None
    idempotency: Idempotency | None = None
    error: bool | None = None
    prompt: str = ""
    input_tokens: int = 0


def own_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    """The Keepline headers of a message, in one spelling: some NATS clients change the case of names."""
    return {
        _KNOWN.get(name.lower(), jsontext.well_formed(name)): jsontext.well_formed(str(value))
        for name, value in (headers or {}).items()
        if name[:9].lower() == "keepline-"
    }


def read_envelope(headers: Mapping[str, str]) -> Envelope:
    """Check the output of `own_headers`. Raises an error that names the header at fault."""
    check_version(headers)
    for name, value in headers.items():
        limit = MAX_USAGE_BYTES if name == USAGE else MAX_HEADER_BYTES
        if len(value.encode()) > limit:
            raise bad_request(f"the header {quoted(name)} is longer than the limit of {limit} bytes")
        if name in _CHOICES and value not in _CHOICES[name]:
            raise bad_request(f"{name} is {quoted(value)}; it must be one of {', '.join(_CHOICES[name])}")
    error = headers.get(ERROR)
    if error is not None and error.lower() not in _BOOLEANS:
        raise bad_request(f"{ERROR} is {quoted(error)}; it must be true or false")
    checked: Mapping[str, Any] = headers
    return Envelope(
        format=checked.get(FORMAT, "openai-chat"),
        kind=checked.get(KIND, "message"),
        key=headers.get(KEY, ""),
        origin=checked.get(ORIGIN),
        half_life=checked.get(HALF_LIFE),
        idempotency=checked.get(IDEMPOTENCY),
        error=None if error is None else _BOOLEANS[error.lower()],
        prompt=headers.get(PROMPT, ""),
        input_tokens=_input_tokens(headers[USAGE]) if USAGE in headers else 0,
    )


def check_version(headers: Mapping[str, str]) -> None:
    version = headers.get(VERSION, str(WIRE_VERSION))
    if version != str(WIRE_VERSION):
        raise KeeplineError(
            "unsupported_version", f"{VERSION} is {quoted(version)}; this keepline speaks version {WIRE_VERSION}"
        )


def _input_tokens(header: str) -> int:
    try:
        usage = jsontext.loads(header)
    except KeeplineError as error:
        raise bad_request(f"{USAGE}: {error.message}") from None
    if not isinstance(usage, dict):
        raise bad_request(f"{USAGE} must be a JSON object: the provider's usage")
    # Anthropic's input_tokens leaves out what was read from or written to the cache.
    names = (
        ("prompt_tokens",)
        if usage.get("prompt_tokens") is not None
        else ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    )
    counts = [usage.get(name) or 0 for name in names]
    if not all(isinstance(count, int) and 0 <= count < 2**40 for count in counts):
        raise bad_request(f"{USAGE}: {' and '.join(names)} must be whole numbers of tokens")
    return sum(counts)

"""Event headers, and their checked form."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, get_args

import msgspec

from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.limits import MAX_HEADER_BYTES, MAX_USAGE_BYTES
from keepline.schemas.usage import Asked, Usage, read_usage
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
PAID = "Keepline-Paid"
REQUEST = "Keepline-Request"
TIME = "Keepline-Time"
PART = "Keepline-Part"
REPLACES = "Keepline-Replaces"
# The keys by which the gateway finds the session from now on, separated by spaces. See `gateway/paths.py`.
PATH = "Keepline-Path"
# On a message that is to be kept in prompts even if keepline cannot read all of it. See `pipeline/formats/unknown.py`.
KEEP_UNKNOWN = "Keepline-Keep-Unknown"
VERSION = "Keepline-Version"
# For lists of sessions: the program that runs the agent, and the folder that it works in. The first of each counts.
HOST = "Keepline-Host"
PROJECT = "Keepline-Project"

_KNOWN = {
    name.lower(): name
    for name in (ID, FORMAT, KIND, KEY, ORIGIN, HALF_LIFE, IDEMPOTENCY, ERROR, PROMPT, USAGE, PART, VERSION)
} | {name.lower(): name for name in (PAID, REQUEST, TIME, REPLACES, PATH, KEEP_UNKNOWN, HOST, PROJECT)}
BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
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
    keeps_unknown: bool = False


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
        limit = MAX_USAGE_BYTES if name in (USAGE, PAID, REQUEST) else MAX_HEADER_BYTES
        if len(value.encode()) > limit:
            raise bad_request(f"the header {quoted(name)} is longer than the limit of {limit} bytes")
        if name in _CHOICES and value not in _CHOICES[name]:
            raise bad_request(f"{name} is {quoted(value)}; it must be one of {', '.join(_CHOICES[name])}")
    error = headers.get(ERROR)
    if error is not None and error.lower() not in BOOLEANS:
        raise bad_request(f"{ERROR} is {quoted(error)}; it must be true or false")
    asked_of(headers)
    if PAID in headers:
        usage_of(headers)
    if TIME in headers:
        read_time(headers[TIME])
    checked: Mapping[str, Any] = headers
    return Envelope(
        format=checked.get(FORMAT, "openai-chat"),
        kind=checked.get(KIND, "message"),
        key=headers.get(KEY, ""),
        origin=checked.get(ORIGIN),
        half_life=checked.get(HALF_LIFE),
        idempotency=checked.get(IDEMPOTENCY),
        error=None if error is None else BOOLEANS[error.lower()],
        prompt=headers.get(PROMPT, ""),
        input_tokens=_input_tokens(headers[USAGE]) if USAGE in headers else 0,
        keeps_unknown=KEEP_UNKNOWN in headers,
    )


def check_version(headers: Mapping[str, str]) -> None:
    version = headers.get(VERSION, str(WIRE_VERSION))
    if version != str(WIRE_VERSION):
        raise KeeplineError(
            "unsupported_version", f"{VERSION} is {quoted(version)}; this keepline speaks version {WIRE_VERSION}"
        )


def asked_of(headers: Mapping[str, str]) -> Asked | None:
    try:
        return msgspec.json.decode(headers[REQUEST], type=Asked) if REQUEST in headers else None
    except (msgspec.MsgspecError, RecursionError) as error:
        raise bad_request(f"{REQUEST}: {error}") from None


def request_text(asked: Asked) -> str:
    return jsontext.dumps_well_formed(msgspec.to_builtins(asked)).decode()


def usage_of(headers: Mapping[str, str]) -> Usage | None:
    name = PAID if PAID in headers else USAGE
    return read_usage(_usage_object(name, headers[name])) if name in headers else None


def read_time(text: str) -> int:
    """The value of Keepline-Time, in Unix milliseconds."""
    with suppress(ValueError, OverflowError):
        time = datetime.fromisoformat(text.upper())
        if time.tzinfo and 0 < time.timestamp() < 2**37:
            return round(time.timestamp() * 1000)
    raise bad_request(f"{TIME} is {quoted(text)}; it must be a time since 1970 with its zone, as 2026-03-01T09:30:00Z")


def time_text(time_ms: int) -> str:
    time = datetime.fromtimestamp(time_ms // 1000, UTC)
    return f"{time:%Y-%m-%dT%H:%M:%S}.{time_ms % 1000:03}Z"


def day_text(time_ms: int) -> str:
    """The date in UTC. Empty for 0, which stands for a time that is not known."""
    return time_text(time_ms).partition("T")[0] if time_ms else ""


def _usage_object(name: str, header: str) -> dict[str, Any]:
    try:
        usage = jsontext.loads(header)
    except KeeplineError as error:
        raise bad_request(f"{name}: {error.message}") from None
    if not isinstance(usage, dict):
        raise bad_request(f"{name} must be a JSON object: the provider's usage")
    return usage


_MODEL_RUNS = ("message", "fallback_message")


def _input_tokens(header: str) -> int:
    usage = _usage_object(USAGE, header)
    # With server-side tools, the totals are sums over several runs of the model. The last one has the context's size.
    runs = usage["iterations"] if isinstance(usage.get("iterations"), list) else []
    usage = next((run for run in reversed(runs) if isinstance(run, dict) and run.get("type") in _MODEL_RUNS), usage)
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


# A conditional publish carries a random value here, the same in each attempt.
STAMP = "Keepline-Stamp"
CONDITION = "Nats-Expected-Last-Subject-Sequence"


TROUBLE_HEADER = "Keepline-Trouble"

"""What a message in EVENTS is. The classifier and the externalizer must agree on it, so both ask here."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from keepline.schemas import headers as header_names
from keepline.schemas.errors import KeeplineError
from keepline.schemas.limits import MAX_NAME_BYTES
from keepline.schemas.pieces import Closing, read_piece_name
from keepline.schemas.subjects import Scope
from keepline.schemas.wire import read_request

_ACK_FIELDS = frozenset({"stream", "seq", "duplicate", "domain", "error"})
_LONGEST_ACK = 1024


class Whole(NamedTuple):
    """An event in one message."""


class StrayAck(NamedTuple):
    """The server's ack for a publish that named this session as its reply subject."""


class Piece(NamedTuple):
    upload: str
    number: int


class Closer(NamedTuple):
    upload: str
    closing: Closing


class Unusable(NamedTuple):
    """An event that is rejected without a tag."""

    reason: str


Arrival = Whole | StrayAck | Piece | Closer | Unusable


def identify(scope: Scope, headers: Mapping[str, str], body: bytes) -> Arrival:
    if not headers and _is_ack(body):
        return StrayAck()
    if not scope.within_limit:
        return Unusable(f"the agent's or session's name is longer than the limit of {MAX_NAME_BYTES} bytes")
    if header_names.PART not in headers:
        return Whole()
    try:
        upload, number = read_piece_name(headers[header_names.PART])
        return Closer(upload, read_request(body, Closing)) if number is None else Piece(upload, number)
    except KeeplineError as error:
        return Unusable(f"an event in parts: {error.message}")


def has_wildcard(scope: Scope) -> bool:
    """The server takes `*` and `>` in a published subject, but as a filter they would match other sessions."""
    return "*" in scope or ">" in scope


def _is_ack(body: bytes) -> bool:
    if len(body) > _LONGEST_ACK or b'"stream"' not in body:
        return False
    try:
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    except (msgspec.MsgspecError, RecursionError, UnicodeError):
        return False
    return "stream" in fields and "seq" in fields and fields.keys() <= _ACK_FIELDS

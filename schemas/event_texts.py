"""Rewriting the texts of an event so that it stays valid for its provider."""

import json
import re
from collections.abc import Callable
from typing import Any

from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError, bad_request

Redactor = Callable[[str], str]

MARK = "[redacted]"

# What makes a message valid for its provider, and holds no prose.
_STRUCTURE = frozenset(
    {"role", "type", "id", "call_id", "tool_call_id", "tool_use_id", "signature", "encrypted_content", "media_type"}
)
_ARGUMENTS = frozenset({"arguments", "input"})
_DATA_URL = re.compile(r"data:[\w.+/-]{1,100};base64,[A-Za-z0-9+/=]*")


def redact_event(body: bytes, redactor: Redactor) -> bytes:
    """`body` with `redactor` applied to its text. An event that it leaves alone keeps its bytes."""

    def checked(text: str) -> str:
        try:
            redacted = redactor(text)
        except Exception as error:
            # Without its text or its chain, which may quote the secret.
            raise bad_request(f"the redaction hook raised {type(error).__name__}; nothing was published") from None
        if not isinstance(redacted, str):
            raise bad_request(f"the redaction hook returned {type(redacted).__name__}; nothing was published")
        return redacted

    try:
        value = jsontext.loads(body)
    except KeeplineError as error:
        raise bad_request(
            f"an event that is not JSON cannot be redacted, so it was not published: {error.message}"
        ) from None
    redacted = _in_message(value, checked)
    return body if redacted == value and not _repeats_a_key(body) else jsontext.dumps(redacted)


def _repeats_a_key(body: bytes) -> bool:
    """The parser keeps only the last of such values, so the hook has not seen the others."""
    repeats: list[bool] = []
    json.loads(body, object_pairs_hook=lambda pairs: repeats.append(len(dict(pairs)) < len(pairs)))
    return any(repeats)


def _in_message(value: Any, redact: Redactor) -> Any:
    if isinstance(value, str):
        return value if _DATA_URL.fullmatch(value) else redact(value)
    if isinstance(value, list):
        redacted = ((inner, _in_message(inner, redact)) for inner in value)
        return [new for old, new in redacted if new == old or not _is_signed(old)]
    if not isinstance(value, dict):
        return value
    return {name: _in_field(name, value, redact) for name in value}


def _in_field(name: str, holder: dict[str, Any], redact: Redactor) -> Any:
    value = holder[name]
    is_opaque = name == "data" and (holder.get("type") in ("base64", "redacted_thinking") or "format" in holder)
    if isinstance(value, str) and (name in _STRUCTURE or is_opaque):
        return value
    return _in_arguments(value, redact) if name in _ARGUMENTS else _in_message(value, redact)


def _is_signed(block: Any) -> bool:
    """A provider refuses signed thinking that was altered, so a block with a secret is dropped whole."""
    return isinstance(block, dict) and block.get("type") == "thinking" and bool(block.get("signature"))


def _in_arguments(arguments: Any, redact: Redactor) -> Any:
    """A call's arguments stay valid JSON, whether they come as an object or as its text."""
    if not isinstance(arguments, str):
        return _in_data(arguments, redact)
    try:
        value = jsontext.loads(arguments)
    except KeeplineError:
        return redact(arguments)
    redacted = _in_data(value, redact)
    return arguments if redacted == value else jsontext.dumps(redacted).decode()


def _in_data(value: Any, redact: Redactor) -> Any:
    if isinstance(value, list):
        return [_in_data(inner, redact) for inner in value]
    if isinstance(value, dict):
        return {redact(name): _in_member(name, inner, redact) for name, inner in value.items()}
    if type(value) is int and (redacted := redact(str(value))) != str(value):
        # A card's number, say. What takes its place is no number.
        return redacted
    return redact(value) if isinstance(value, str) else value


def _in_member(name: str, value: Any, redact: Redactor) -> Any:
    """Often only its name shows that a value is a secret, so the hook sees the two together as well."""
    value = _in_data(value, redact)
    if not isinstance(value, str):
        return value
    member = jsontext.dumps({name: value}).decode()
    redacted = redact(member)
    if redacted == member:
        return value
    try:
        (value,) = jsontext.loads(redacted).values()
    except (KeeplineError, AttributeError, ValueError):
        return MARK
    return value

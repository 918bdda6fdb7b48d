"""Checked access to the fields of published JSON, and the fields that each format gives a meaning."""

import json
import math
from collections.abc import Collection
from typing import Any, NoReturn

from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.text.brief import one_line
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.limits import MAX_JSON_DEPTH, MAX_MESSAGE_PARTS
from keepline.schemas.records import Role

# Where chat-compatible providers and gateways put reasoning.
CHAT_REASONING = ("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks")
# Where the calls of Responses put their arguments.
ARGUMENT_KEYS = ("arguments", "input", "action", "actions", "operation")
# These fields hold signatures and ciphertext. There is nothing to read in them, and they are not priced as text.
SEALED = frozenset(
    {"signature", "thought_signature", "encrypted_content", "encrypted_index", "encrypted_stdout", "data"}
)
MAX_SPEAKER_BYTES = 64

_JSON_TYPES = {dict: "an object", list: "an array", str: "a string", bool: "a boolean", type(None): "null"}
# These are made once, because `json.dumps` makes a new encoder for each call that has options.
_encode_compactly = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_encode_spaced = json.JSONEncoder(ensure_ascii=False).encode


def type_name(value: object) -> str:
    return _JSON_TYPES.get(type(value), "a number")


def block_type(block: object) -> str:
    """The block's type, or "".

    It is safe on a block that no reader has checked, as in a host's own copy of a message.
    """
    kind = block.get("type") if isinstance(block, dict) else None
    return kind if isinstance(kind, str) else ""


def an_object(value: object, what: str) -> Json:
    if not isinstance(value, dict):
        raise bad_request(f"{what} must be a JSON object, not {type_name(value)}")
    return value


def a_list(value: object, what: str) -> list[Any]:
    """Null reads as empty."""
    if value is None:
        return []
    if not isinstance(value, list):
        raise bad_request(f"{what} must be an array, not {type_name(value)}")
    if len(value) > MAX_MESSAGE_PARTS:
        raise bad_request(f"{what} has {len(value)} entries; the limit is {MAX_MESSAGE_PARTS}")
    return value


def required(holder: Json, key: str, what: str) -> str:
    value = holder.get(key)
    if value is None:
        raise bad_request(f"{what} has no {key}")
    if not isinstance(value, str):
        raise bad_request(f"the {key} of {what} must be a string, not {type_name(value)}")
    return value


def optional(holder: Json, key: str, what: str) -> str:
    return "" if holder.get(key) is None else required(holder, key, what)


def role_of(message: Json, known: Collection[Role]) -> Role:
    name = required(message, "role", "the message")
    for role in known:
        if name == role or (name, role) == ("developer", "system"):
            return role
    raise bad_request(f"unknown role {quoted(name)}; expected developer, {', '.join(known)}")


def speaker_of(message: Json) -> str:
    name = message.get("name")
    if not isinstance(name, str) or message.get("role") not in ("user", "assistant"):
        return ""
    return one_line(name, MAX_SPEAKER_BYTES).encode()[:MAX_SPEAKER_BYTES].decode(errors="ignore")


def without(holder: Json, keys: Collection[str]) -> Json:
    return {key: value for key, value in holder.items() if key not in keys}


def json_text(value: object) -> str:
    return _encode_compactly(value)


def spaced_json_text(value: object) -> str:
    return _encode_spaced(value)


def unsealed(value: Any) -> tuple[Any, int]:
    """Returns `value` with its signatures and ciphertext emptied, and how many characters they had."""
    if isinstance(value, list):
        pairs = [unsealed(inner) for inner in value]
        return [inner for inner, _ in pairs], sum(length for _, length in pairs)
    if not isinstance(value, dict):
        return value, 0
    rest, sealed = {}, 0
    for key, inner in value.items():
        is_sealed = key in SEALED and isinstance(inner, str) and " " not in inner
        rest[key], length = ("", len(inner)) if is_sealed else unsealed(inner)
        sealed += length
    return rest, sealed


# The one parameter of a free-form tool once it is converted to a function.
FREE_FORM_KEY = "input"


def arguments_object(arguments: str) -> Json:
    """The arguments as an object. Anything else is wrapped whole, so that nothing the model wrote is lost."""
    if not arguments:
        return {}
    try:
        jsontext.check_values(arguments, "a call")
        value = _decode_strictly(arguments)
        if arguments.count("{") + arguments.count("[") > MAX_JSON_DEPTH:
            jsontext.loads(arguments)  # Refuses what is nested too deeply.
    except (ValueError, RecursionError, KeeplineError):
        value = None
    return value if isinstance(value, dict) else {FREE_FORM_KEY: arguments}


def _refuse(number: str) -> NoReturn:
    raise ValueError(f"{number} is not a JSON number")


def _finite(number: str) -> float:
    value = float(number)
    return value if math.isfinite(value) else _refuse(number)


_decode_strictly = json.JSONDecoder(parse_constant=_refuse, parse_float=_finite).decode

"""Reads a message that keepline does not fully understand, but that the gateway must still pass on.

The parts that keepline knows are read as usual. The rest becomes one last part, which is counted and searched. No
writer sends that part, because the gateway sends the host's own copy of the message. A Chat Completions call of an
unknown type is still read as a call, since a result will name it.
"""

from typing import Any

from msgspec.structs import replace

from keepline.pipeline.formats.content import opaque
from keepline.pipeline.formats.fields import an_object, json_text, without
from keepline.pipeline.formats.links import HANDLING, UNKNOWN
from keepline.pipeline.formats.messages import message_from
from keepline.pipeline.formats.neutral import Call, Json, Message, Thinking
from keepline.pipeline.formats.unread import check_all_read
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError
from keepline.schemas.limits import MAX_MESSAGE_PARTS
from keepline.schemas.records import Reading, Role
from keepline.schemas.vocabulary import Format

_LISTS = ("content", "tool_calls")
_READ = ("role", "tool_call_id", *_LISTS)
_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_ANSWERS = ("_output", "_response", "_result")


def message_of(reading: Reading, payload: bytes) -> Message:
    """A stored message, with the parts that its reading lists."""
    return (any_message_from if reading.has_unknown else message_from)(reading.format, jsontext.loads(payload))


def any_message_from(format: Format, value: Any) -> Message:
    """Raises `bad_request` only if `value` is no JSON object."""
    given = an_object(value, "a message")
    message = _read(format, given)
    if message and _is_understood(message):
        return message
    if message and not _is_unknown_answer(message):
        return _with_unknown(message, without(given, _READ))
    lists = {key: given[key] for key in _LISTS if type(given.get(key)) is list and len(given[key]) < MAX_MESSAGE_PARTS}
    bare: Json = given | {key: [] for key in lists}
    # To find out which entries can be read, the message is tried with each entry alone.
    known = {key: [one for one in entries if _read(format, bare | {key: [one]})] for key, entries in lists.items()}
    if lists and (message := _read(format, given | known)):
        unread = {key: [one for one in entries if one not in known[key]] for key, entries in lists.items()}
        calls: list[Call] = []
        if format == "openai-chat" and message.role == "assistant" and "tool_calls" in unread:
            calls = [_new_call(one) for one in unread["tool_calls"] if _has_an_id(one)]
            unread["tool_calls"] = [one for one in unread["tool_calls"] if not _has_an_id(one)]
        message = replace(message, parts=(*message.parts, *calls), native=given)
        return _with_unknown(message, without(given, _READ) | unread)
    # A message with no known role is taken to be an answer to the step before it.
    return _with_unknown(Message(_ROLES.get(str(given.get("role")), "tool"), (), format, given), given)


def has_unknown(message: Message) -> bool:
    return bool(message.parts) and (message.parts[-1].native or {}).get("type") == UNKNOWN


def _read(format: Format, given: Json) -> Message | None:
    try:
        message = message_from(format, given)
    except KeeplineError:
        return None
    return message if len(message.parts) < MAX_MESSAGE_PARTS else None


def _has_an_id(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("id"), str)


def _new_call(call: Json) -> Call:
    """The call is named after its type, as a built-in tool's call is in Responses."""
    return Call(call["id"], str(call.get("type") or "unknown"), json_text(without(call, ("id", "type"))), call)


def _is_understood(message: Message) -> bool:
    try:
        check_all_read(message)
    except KeeplineError:
        return False
    # The other formats count a message's unknown fields with it. In Anthropic's, no writer sends them.
    has_other_fields = message.format == "anthropic" and bool(without(message.native or {}, _READ))
    return bool(message.parts) and not has_other_fields and not _is_unknown_answer(message)


def _is_unknown_answer(message: Message) -> bool:
    """A Responses item of an unknown type counts as the model's own, unless the type is named like an answer."""
    kind = str((message.native or {}).get("type"))
    is_opaque = len(message.parts) == 1 and isinstance(message.parts[0], Thinking)
    is_servers = (message.native or {}).get("execution") == "server"
    return is_opaque and kind.endswith(_ANSWERS) and kind not in HANDLING and not is_servers


def _with_unknown(message: Message, rest: Json) -> Message:
    # A field of a system message, such as the effort, is a setting. `links.py` makes it last until it is set again.
    settings = sorted(without(rest, (*_READ, "clear_at"))) if message.role == "system" else []
    part = replace(opaque({"type": UNKNOWN, "fields": rest}), native={"type": UNKNOWN, "sets": settings, "is": rest})
    return replace(message, parts=(*message.parts, part))

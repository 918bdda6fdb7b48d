"""Notices content that a format's reader passed over, so that a message in a foreign shape is never read as empty.

The readers keep fields that they do not know, since hosts and gateways add many. Such a field is an error only if it
holds the message's content. The check runs when an event comes in, and never on one that is already accepted.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import filterfalse

from keepline.pipeline.formats.messages import text_of
from keepline.pipeline.formats.neutral import Call, Json, Message, Result, Text
from keepline.schemas.errors import bad_request, quoted

# Where other APIs and frameworks put a message's words and calls, in addition to `content` or in its place.
_FOREIGN_CONTENT = ("parts", "content_blocks", "toolCalls", "toolInvocations", "functionCall", "function_calls")
# Where they put the content of a single part.
_PART_CONTENT = ("text", "content", "value", "args", "arguments", "input", "parameters", "output", "result", "response")
_BOOKKEEPING = re.compile(
    r"role|type|object|name|status|state|phase|model|provider|author|sender|source|kind|usage|cache_control|metadata"
    r"|uuid|index|ts|time|timestamp|created|signature|provider_specific_fields|extra_content"
    r"|(.*_)?(id|at|reason|sequence|details|metadata|signature)|.*[a-z](Id|At|Reason|Metadata|Signature)|_.*"
)


def check_all_read(message: Message) -> None:
    """Raises `bad_request` naming the field whose content is in none of the message's parts."""
    native = message.native or {}
    if not message.parts:
        _refuse_any(message, native, filterfalse(_BOOKKEEPING.fullmatch, native))
    _refuse_any(message, native, _FOREIGN_CONTENT)
    for part in message.parts:
        if _is_empty(part):
            inner = (part.native or {}).get("function")
            holder = inner if isinstance(inner, dict) else part.native or {}
            _refuse_any(message, holder, _PART_CONTENT)


def _is_empty(part: object) -> bool:
    if isinstance(part, Call):
        return part.arguments in ("", "{}")
    if isinstance(part, Result):
        return not (part.text or part.media)
    return isinstance(part, Text) and not part.text


def _refuse_any(message: Message, holder: Json, keys: Iterable[str]) -> None:
    for key in filter(holder.get, keys):
        read = text_of(message)
        if unread := next((text for text in _texts(holder[key]) if text.strip() not in read), None):
            raise bad_request(
                f"the field {quoted(key)} holds content ({quoted(unread, 40)}) that the {message.format} format has no "
                "place for; give the message in the shape of one of keepline's formats"
            )


def _texts(value: object, is_inside: bool = False) -> Iterator[str]:
    """The texts in a value.

    A number inside a structure counts, since it may be an argument or a result. A number that is a whole field is taken
    for bookkeeping.
    """
    if isinstance(value, str) or (is_inside and type(value) in (int, float)):
        yield str(value)
    elif isinstance(value, list):
        for inner in value:
            yield from _texts(inner)
    elif isinstance(value, dict):
        for key, inner in value.items():
            # In a foreign call, the name may be all there is.
            if key == "name" or not _BOOKKEEPING.fullmatch(key):
                yield from _texts(inner, is_inside=True)

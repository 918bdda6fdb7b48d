"""From what an agent hands over to the body and headers of an event."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from keepline.schemas import jsontext
from keepline.schemas.errors import bad_request

_HEADER_SAFE = "".join(map(chr, range(0x21, 0x7F))).replace("%", "")
_ESSENTIAL = ("role", "type", "content", "tool_calls")


def plain(value: Any) -> Any:
    """An SDK object, or a container of them, as plain JSON data."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    if hasattr(value, "model_dump"):
        given, whole = (value.model_dump(mode="json", exclude_unset=only, by_alias=True) for only in (True, False))
        return _with_essentials(given, whole)
    return value


def _with_essentials(given: Any, whole: Any) -> Any:
    """A field that nobody set is left out, since providers refuse many, unless it is what makes the message."""
    if isinstance(given, list) and isinstance(whole, list):
        return [_with_essentials(*pair) for pair in zip(given, whole, strict=True)]
    if not (isinstance(given, dict) and isinstance(whole, dict)):
        return given
    defaults = {key: whole[key] for key in _ESSENTIAL if whole.get(key) and key not in given}
    return defaults | {key: _with_essentials(inner, whole.get(key)) for key, inner in given.items()}


def encode(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    try:
        try:
            return jsontext.dumps(value)
        except TypeError:
            return jsontext.dumps(plain(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise bad_request(f"the event cannot be written as JSON: {error}") from None


def messages_of(given: Any) -> tuple[list[Any], Any]:
    """The messages in a message or in a provider's whole response, and the usage that the response reports."""
    if type(given) is dict and "object" not in given and "usage" not in given:
        # Nearly all are plain messages, and a history has thousands.
        return [given], None
    value = plain(given) if hasattr(given, "model_dump") else given
    if isinstance(value, Mapping):
        if value.get("object") == "chat.completion" and value.get("choices"):
            return [value["choices"][0]["message"]], value.get("usage")
        if value.get("object") == "response" and value.get("output"):
            return list(value["output"]), value.get("usage")
        if value.get("type") == "message" and "usage" in value and "content" in value:
            # Anthropic refuses a message that still carries its response's id, model and stop reason.
            return [{"role": value.get("role", "assistant"), "content": value["content"]}], value["usage"]
    return [value], None


def is_assistant_turn(message: Any) -> bool:
    if not isinstance(message, Mapping):
        return False
    kind = str(message.get("type", ""))
    return message.get("role") == "assistant" or kind == "reasoning" or kind.endswith("_call")


def header_text(value: str) -> str:
    """Any string as a header value that no other string maps to."""
    return quote(value, safe=_HEADER_SAFE, errors="surrogatepass")

"""Messages made of `parts`, as Gemini and OpenTelemetry's GenAI conventions write them, turned into chat messages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keepline.pipeline.transcripts.model import (
    Builder,
    Json,
    LocatedValue,
    ThreadBuilder,
    as_object,
    as_text,
    chat_assistant,
    chat_call,
    located,
)
from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.vocabulary import Origin

_ROLES = {name: name for name in ("system", "developer", "user", "assistant")}
_ROLES |= {"model": "assistant", "tool": "user", "function": "user"}


class ChatMessage(NamedTuple):
    message: Json
    origin: Origin | None = None
    error: bool = False


@dataclass
class _Sorted:
    """One message's parts, by where a chat message has room for them."""

    content: list[Json] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    results: list[ChatMessage] = field(default_factory=list)
    # A chat message from the assistant or a tool holds text only, so their media follow in a message of their own.
    media: list[Json] = field(default_factory=list)


def is_message(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("parts"), list) and not value.get("content")


def read_list(listed: Sequence[LocatedValue], thread: ThreadBuilder, builder: Builder) -> str:
    """Returns the name of the source. OpenTelemetry's parts have a `type`, and Gemini's have none."""
    reader, is_typed = PartsReader(builder), False
    for where, value in listed:
        with located(where):
            message = as_object(value)
            # A system message among them often has plain content.
            given = message["content"] if message.keys() == {"role", "content"} else message["parts"]
            reader.write(thread, message.get("role") or "user", given)
            is_typed = is_typed or any(isinstance(part, dict) and "type" in part for part in given or ())
    return "opentelemetry" if is_typed else "gemini"


def either_case(holder: Json, name: str) -> Any:
    """Reads a field in either spelling. Google's SDKs write `function_call` where its API writes `functionCall`."""
    first, *rest = name.split("_")
    found = holder.get(name)
    return holder.get(first + "".join(word.title() for word in rest)) if found is None else found


class PartsReader:
    """Reads one conversation in order. Calls may have no ids, and are then answered by name, oldest first."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._calls = 0
        self._was_answered = False
        self._unanswered: list[tuple[str, str]] = []

    def write(self, thread: ThreadBuilder, role: object, parts: object) -> None:
        for message, origin, error in self.read(role, parts):
            thread.message(message, "openai-chat", origin, error)

    def read(self, role: object, parts: object) -> Iterator[ChatMessage]:
        if not isinstance(role, str) or role not in _ROLES:
            raise bad_request(f"the role is {quoted(role)}; it must be one of {', '.join(_ROLES)}")
        found, is_assistant = _Sorted(), _ROLES[role] == "assistant"
        if is_assistant and self._unanswered and self._was_answered:
            # Calls that were passed over must not take the results of later calls of the same name.
            self._unanswered = []
        if not isinstance(parts, list):
            parts = [parts] if parts else []
        for part in parts:
            self._sort({"text": part} if isinstance(part, str) else as_object(part), found, is_assistant)
        self._was_answered = not is_assistant or bool(found.results)
        only_text = len(found.content) == 1 and found.content[0]["type"] == "text"
        content = found.content[0]["text"] if only_text else found.content
        if (found.calls or found.thoughts) and not is_assistant:
            raise bad_request(f"a call or a thought belongs in the model's message, not one with the role {role}")
        if is_assistant and (content or found.calls or found.thoughts):
            yield ChatMessage(chat_assistant(content, found.calls, "\n\n".join(found.thoughts)))
        yield from found.results
        if found.media:
            yield ChatMessage({"role": "user", "content": found.media}, "tool")
        if content and not is_assistant:
            from_a_tool = role in ("tool", "function")
            yield ChatMessage({"role": _ROLES[role], "content": content}, "tool" if from_a_tool else None)

    def _sort(self, part: Json, found: _Sorted, is_assistant: bool) -> None:
        kind = part.get("type")
        text = next((part[key] for key in ("text", "content") if isinstance(part.get(key), str)), None)
        if call := either_case(part, "function_call") or (kind == "tool_call" and part):
            found.calls.append(self._call(call, either_case(part, "thought_signature")))
        elif result := either_case(part, "function_response") or (kind == "tool_call_response" and part):
            found.results.append(self._result(result))
            found.media += [_media(inner) or _as_json(inner) for inner in result.get("parts") or ()]
        elif media := _media(part):
            (found.media if is_assistant or found.results else found.content).append(media)
        elif text is not None and (part.get("thought") or kind in ("reasoning", "thinking")):
            found.thoughts.append(text)
        elif text is not None and kind in (None, "text"):
            if text:
                found.content.append({"type": "text", "text": text})
        elif names := [key for key, value in part.items() if value and key != "type" and "ignature" not in key]:
            self._builder.note(f"parts of the kind {quoted(kind or names[0])} are kept as JSON text")
            found.content.append(_as_json(part))
        elif kind:
            self._builder.skip(f"empty {kind} part", part)

    def _call(self, call: Json, signature: object) -> Json:
        self._calls += 1
        id = call.get("id") or f"call-{self._calls}"
        self._unanswered.append((id, call["name"]))
        arguments: object = next((call[key] for key in ("args", "arguments") if call.get(key) is not None), {})
        signed = {"extra_content": {"google": {"thought_signature": signature}}} if signature else {}
        return chat_call(id, call["name"], arguments) | signed

    def _result(self, result: Json) -> ChatMessage:
        by_id = (call for call in self._unanswered if call[0] == result.get("id"))
        by_name = (call for call in self._unanswered if result.get("name") in (None, call[1]) and not result.get("id"))
        if call := next(by_id, None) or next(by_name, None):
            self._unanswered.remove(call)
        id = call[0] if call else result.get("id") or "unknown"
        output = next((result[key] for key in ("response", "result") if result.get(key) is not None), "")
        failed = isinstance(output, dict) and bool(output.get("error"))
        # The output stays text where it is only wrapped, so that its lines are not buried in JSON escapes.
        if isinstance(output, dict) and len(output) == 1 and output.keys() <= {"output", "error", "result"}:
            (output,) = output.values()
        return ChatMessage({"role": "tool", "tool_call_id": id, "content": as_text(output)}, error=failed)


def _media(part: Json) -> Json | None:
    if inline := either_case(part, "inline_data") or (part.get("type") in ("blob", "binary") and part):
        media_type = either_case(inline, "mime_type") or inline.get("media_type") or "application/octet-stream"
        # Google's Python SDK writes the URL-safe alphabet, which no provider takes in a data URL.
        data = (inline.get("data") or inline.get("content") or "").replace("-", "+").replace("_", "/")
        url = f"data:{media_type};base64,{data}"
        if media_type.startswith("image/"):
            return {"type": "image_url", "image_url": {"url": url}} if data else None
        return {"type": "file", "file": {"filename": "file", "file_data": url}} if data else None
    if linked := either_case(part, "file_data") or (part.get("type") == "uri" and part):
        url = either_case(linked, "file_uri") or linked["uri"]
        is_image = str(either_case(linked, "mime_type") or linked.get("modality")).startswith("image")
        if is_image and url.startswith(("https://", "http://", "data:")):
            return {"type": "image_url", "image_url": {"url": url}}
        return {"type": "text", "text": f"[attached: {url}]"}
    return None


def _as_json(part: Json) -> Json:
    return {"type": "text", "text": as_text({key: value for key, value in part.items() if value is not None})}

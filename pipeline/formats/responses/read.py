"""Reads one item of an OpenAI Responses input or output."""

from keepline.pipeline.formats.content import embedded_media, opaque, read_content, read_output
from keepline.pipeline.formats.fields import (
    ARGUMENT_KEYS,
    a_list,
    an_object,
    json_text,
    optional,
    required,
    role_of,
    speaker_of,
    without,
)
from keepline.pipeline.formats.neutral import Call, Json, Message, NeutralPart, Result, Text, Thinking
from keepline.schemas.errors import bad_request
from keepline.schemas.records import Role

_ROLES: tuple[Role, ...] = ("system", "user", "assistant")
_FUNCTIONS = ("function_call", "custom_tool_call")
_FROM_THE_CALLER = (
    "mcp_approval_response",
    "compaction",
    "context_compaction",
    "compaction_trigger",
    "configuration_update",
)


def read(item: Json) -> Message:
    kind = item_type(item)
    if kind == "agent_message":
        return _agent_message(item)
    if kind != "message":
        role, part = _item(kind, item)
        return Message(role, (part,), "openai-responses", item)
    if item.get("tool_calls"):
        raise bad_request("tool_calls belongs to the openai-chat format; in openai-responses a call is its own item")
    parts = read_content("openai-responses", item.get("content"))
    speaker = speaker_of(item) if item.get("role") == "user" else ""
    return Message(role_of(item, _ROLES), tuple(parts), "openai-responses", item, speaker)


def item_type(item: Json) -> str:
    """Messages and references may leave their type out."""
    is_reference = item.keys() <= {"id", "type"} and bool(item.get("id"))
    return optional(item, "type", "an item") or ("item_reference" if is_reference else "message")


def _agent_message(item: Json) -> Message:
    """A message from one Codex agent to another. It is a report if its author is a subagent of the recipient."""
    author, recipient = (optional(item, key, "an agent_message") for key in ("author", "recipient"))
    parts = read_content("openai-responses", item.get("content"))
    texts = [part.text if isinstance(part, Text) else "[content that only OpenAI's models can read]" for part in parts]
    text = Text("\n".join(texts), item)
    speaker, is_report = speaker_of({"role": "user", "name": author}), author.startswith(f"{recipient}/")
    return Message("user", (text,), "openai-responses", item, speaker, from_agent=bool(recipient) and is_report)


def _item(kind: str, item: Json) -> tuple[Role, NeutralPart]:
    if kind == "reasoning":
        return "assistant", _reasoning(item)
    # What the provider ran itself needs no answer, so it is not a call.
    if item.get("execution") != "server":
        if kind in _FUNCTIONS or (kind.endswith("_call") and item.get("call_id")):
            return "assistant", _call(kind, item)
        if kind.endswith("_call_output") or (kind == "tool_search_output" and item.get("call_id")):
            return "tool", _result(kind, item)
    if kind == "image_generation_call":
        return "assistant", Thinking(json_text(without(item, ("result",))), item, is_reasoning=False)
    if item.get("role") is not None:
        return role_of(item, _ROLES), opaque(item)
    return ("user" if kind in _FROM_THE_CALLER else "assistant"), opaque(item)


def _reasoning(item: Json) -> Thinking:
    entries = a_list(item.get("summary"), "summary") + a_list(item.get("content"), "content")
    what = "an entry of a reasoning item"
    return Thinking("\n".join(optional(an_object(entry, what), "text", what) for entry in entries), item)


def _call(kind: str, item: Json) -> Call:
    name = required(item, "name", "a call") if kind in _FUNCTIONS else kind.removesuffix("_call")
    given: object = next((item[key] for key in ARGUMENT_KEYS if item.get(key) is not None), {})
    return Call(required(item, "call_id", "a call"), name, given if isinstance(given, str) else json_text(given), item)


def _result(kind: str, item: Json) -> Result:
    output = item.get("tools" if kind == "tool_search_output" else "output")
    is_screenshot = kind == "computer_call_output" and isinstance(output, dict)
    output, frames = embedded_media(output) if kind == "video_read_call_output" else (output, [])
    text, media = read_output("openai-responses", [output] if is_screenshot else output)
    # The output of a function may come without a call, as a notification does.
    read_id = optional if kind == "function_call_output" else required
    key = "id" if kind == "local_shell_call_output" and "call_id" not in item else "call_id"
    return Result(read_id(item, key, "a call's output"), text, (*media, *frames), item.get("status") == "failed", item)

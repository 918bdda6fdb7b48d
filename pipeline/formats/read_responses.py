"""Reads one item of an OpenAI Responses input or output."""

from keepline.pipeline.formats.content import opaque, read_content, read_output
from keepline.pipeline.formats.fields import a_list, an_object, json_text, optional, required, role_of, without
from keepline.pipeline.formats.neutral import Call, Json, Message, NeutralPart, Result, Thinking
from keepline.schemas.errors import bad_request
from keepline.schemas.records import Role

ARGUMENT_KEYS = ("arguments", "input", "action", "actions", "operation")
_ROLES: tuple[Role, ...] = ("system", "user", "assistant")
_FUNCTIONS = ("function_call", "custom_tool_call")
_FROM_THE_CALLER = ("mcp_approval_response", "compaction", "compaction_trigger", "configuration_update")


def read(item: Json) -> Message:
    kind = optional(item, "type", "an item") or "message"
    if kind != "message":
        role, part = _item(kind, item)
        return Message(role, (part,), "openai-responses", item)
    if item.get("tool_calls"):
        raise bad_request("tool_calls belongs to the openai-chat format; in openai-responses a call is its own item")
    parts = read_content("openai-responses", item.get("content"))
    return Message(role_of(item, _ROLES), tuple(parts), "openai-responses", item)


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
    text, media = read_output("openai-responses", [output] if is_screenshot else output)
    key = "id" if kind == "local_shell_call_output" and "call_id" not in item else "call_id"
    return Result(required(item, key, "a call's output"), text, media, item.get("status") == "failed", item)

"""Lists of provider messages, and the request bodies and run records that hold one."""

from collections.abc import Sequence

from keepline.pipeline.transcripts import parts
from keepline.pipeline.transcripts.model import Builder, Json, LocatedValue, as_object, entries, located
from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.vocabulary import Format

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_LIST_KEYS = ("messages", "traj", "history", "conversation", "input", "items")
_REQUEST_KEYS = ("request", "body", "responses_create_params")
_TIME_KEYS = ("timestamp", "created_at", "createdAt")
_WORD_KEYS = {"content", "text", "message", "parts"}
_ITEM_TYPES = ("reasoning", "agent_message")
_BLOCK_FORMATS: dict[str, Format] = {
    **dict.fromkeys(("tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document"), "anthropic"),
    **dict.fromkeys(("server_tool_use", "mcp_tool_use", "search_result"), "anthropic"),
    **dict.fromkeys(("input_text", "output_text", "input_image", "input_file"), "openai-responses"),
    **dict.fromkeys(("image_url", "input_audio", "file"), "openai-chat"),
}
# What generation servers record for training. It is most of an item's bytes, and no provider takes it back.
_TRAINING_KEYS = ("prompt_token_ids", "generation_token_ids", "generation_log_probs", "routed_experts")


def is_message(value: object) -> bool:
    return isinstance(value, dict) and ("role" in value or _is_responses_item(value))


def holds_messages(session: Json) -> bool:
    return bool(_list_key(_request(session)) or _reply(session))


def read_session(session: Json, builder: Builder, name: str) -> str:
    """A request body or a record of a run, followed by the provider's reply where that was recorded too."""
    request, thread = _request(session), builder.thread(name)
    key = _list_key(request)
    listed = entries(request[key], key) if key else []
    if not key and isinstance(request.get("input"), str):
        listed = [LocatedValue("input", {"role": "user", "content": request["input"]})]
    listed += (reply := _reply(session))
    format = _format_of_list(listed) or _format_of_request(request)
    with located("tools"):
        thread.tools(request.get("tools"), format)
    for field in ("system", "system_prompt", "instructions"):
        text = request.get(field)
        if isinstance(text, str | list) and not (listed and listed[0].value == {"role": "system", "content": text}):
            with located(field):
                thread.system(text, format)
    source = read_list(listed, builder, name, format)
    if reply:
        response = _response(session)
        thread.paid(response.get("usage"), response.get("model") or request.get("model"), response.get("id"))
    return source


def read_list(listed: Sequence[LocatedValue], builder: Builder, name: str, format: Format | None = None) -> str:
    """Returns the name of the messages' format."""
    thread = builder.thread(name)
    if any(parts.is_message(value) for _, value in listed):
        return parts.read_list(listed, thread, builder)
    format = format or _format_of_list(listed) or "openai-chat"
    for where, value in listed:
        with located(where):
            message = as_object(value)
            with builder.checking():
                _check_role(message)
            thread.at(next(filter(None, map(message.get, _TIME_KEYS)), None))
            thread.message(_without_bookkeeping(message), _format_of(message) or format)
            if message.get("usage"):
                thread.paid(message["usage"], message.get("model"), message.get("id"))
    return format


def _request(session: Json) -> Json:
    return next((session[key] for key in _REQUEST_KEYS if isinstance(session.get(key), dict)), session)


def _list_key(request: Json) -> str | None:
    lists = [key for key in _LIST_KEYS if isinstance(request.get(key), list)]
    return next((key for key in lists if key == "messages" or any(map(is_message, request[key]))), None)


def _response(session: Json) -> Json:
    return session["response"] if isinstance(session.get("response"), dict) else session


def _reply(session: Json) -> list[LocatedValue]:
    response = _response(session)
    path = "" if response is session else "response."
    if isinstance(response.get("output"), list) and any(map(is_message, response["output"])):
        return entries(response["output"], f"{path}output")
    if isinstance(response.get("choices"), list) and response["choices"]:
        return [LocatedValue(f"{path}choices[0].message", as_object(response["choices"][0])["message"])]
    if path and "role" in response:
        return [LocatedValue("response", {"role": response["role"], "content": response["content"]})]
    return []


def _check_role(message: Json) -> None:
    if "role" not in message:
        if not isinstance(message.get("type"), str):
            raise bad_request("the message has no role")
        # Responses gains new kinds of item, but words under an unknown type are some other host's message.
        if not _is_responses_item(message) and message.keys() & _WORD_KEYS:
            raise bad_request(f"the message has no role, and {quoted(message['type'])} is no kind of Responses item")
    elif message["role"] not in _ROLES:
        raise bad_request(f"the role is {quoted(message['role'])}; it must be one of {', '.join(_ROLES)}")


def _without_bookkeeping(message: Json) -> Json:
    return {key: value for key, value in message.items() if key not in _TRAINING_KEYS}


def _is_responses_item(message: Json) -> bool:
    kind = message.get("type")
    return isinstance(kind, str) and (kind in _ITEM_TYPES or kind.endswith(("_call", "_call_output")))


def _format_of(message: Json) -> Format | None:
    """None for a message that reads the same in every format."""
    if "role" not in message:
        return "openai-responses" if _is_responses_item(message) or not message.keys() & _WORD_KEYS else None
    if message["role"] in ("tool", "function") or message.get("tool_calls") or message.get("function_call"):
        return "openai-chat"
    content = message.get("content")
    if not isinstance(content, list):
        return None
    for block in content:
        if isinstance(block, dict) and (format := _BLOCK_FORMATS.get(str(block.get("type")))):
            return format
    return None


def _format_of_list(listed: Sequence[LocatedValue]) -> Format | None:
    return next(filter(None, (_format_of(value) for _, value in listed if isinstance(value, dict))), None)


def _format_of_request(request: Json) -> Format:
    if "messages" not in request and "input" in request:
        return "openai-responses"
    tools = request["tools"] if isinstance(request.get("tools"), list) else []
    anthropic_tools = any(isinstance(tool, dict) and "input_schema" in tool for tool in tools)
    return "anthropic" if "system" in request or anthropic_tools else "openai-chat"

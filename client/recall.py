"""Answering the model's calls to keepline's own tools."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.vocabulary import EXPAND_TOOL, LOAD_TOOL, RECALL_TOOLS, SEARCH_TOOL, Format

if TYPE_CHECKING:
    from keepline.client.session import Session

_THE_MODELS_FAULT = frozenset({"bad_request", "not_found", "too_large"})


class RecallCall(NamedTuple):
    id: str
    name: str
    arguments: Any
    format: Format


def recall_calls(message: Any) -> list[RecallCall]:
    """The calls to keepline's tools in an assistant message of any format."""
    if not isinstance(message, Mapping):
        return []
    calls = [
        RecallCall(call["id"], call["function"]["name"], call["function"].get("arguments"), "openai-chat")
        for call in message.get("tool_calls") or ()
        if call.get("function")
    ]
    if message.get("type") == "function_call":
        calls.append(RecallCall(message["call_id"], message["name"], message.get("arguments"), "openai-responses"))
    if isinstance(message.get("content"), list):
        calls += [
            RecallCall(block["id"], block["name"], block.get("input"), "anthropic")
            for block in message["content"]
            if isinstance(block, Mapping) and block.get("type") == "tool_use"
        ]
    return [call for call in calls if call.name in RECALL_TOOLS]


def result_message(call: RecallCall, text: str) -> dict[str, Any]:
    if call.format == "anthropic":
        return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": text}]}
    if call.format == "openai-responses":
        return {"type": "function_call_output", "call_id": call.id, "output": text}
    return {"role": "tool", "tool_call_id": call.id, "content": text}


async def run_tool(session: "Session", name: str, arguments: Any, page_tokens: int) -> str:
    """The text to hand back to the model. A mistake of the model's is explained to it, not raised."""
    try:
        given = jsontext.loads(arguments or "{}") if isinstance(arguments, str | None) else arguments
        if not isinstance(given, Mapping):
            raise bad_request("the arguments must be a JSON object")
        cursor = None if given.get("cursor") in (None, "") else str(given["cursor"])
        if name == EXPAND_TOOL:
            return await _expand(session, _required(given, "ref"), cursor, page_tokens)
        if name == SEARCH_TOOL:
            return await _search(session, _required(given, "query"), cursor)
        if name == LOAD_TOOL:
            return await _load(session, given.get("names") or given.get("name"), given.get("query"))
        raise bad_request(f"{quoted(name)} is not one of keepline's tools")
    except KeeplineError as error:
        if error.code not in _THE_MODELS_FAULT:
            raise
        return f"Error: {error.message}. The same call will fail again."


def _required(arguments: Mapping[str, Any], name: str) -> str:
    if arguments.get(name) is None:
        raise bad_request(f"`{name}` is required")
    return str(arguments[name])


async def _expand(session: "Session", ref: str, cursor: str | None, page_tokens: int) -> str:
    page = await session.expand(ref.strip(), cursor=cursor, max_tokens=page_tokens)
    if page.next is None:
        return page.text
    return f'{page.text}\n[keepline: more follows; call {EXPAND_TOOL} with ref "{ref}" and cursor "{page.next}"]'


async def _load(session: "Session", names: Any, query: Any) -> str:
    # Models write one name, or several with commas, where a list is asked for.
    listed = names.split(",") if isinstance(names, str) else names or []
    if not isinstance(listed, list):
        raise bad_request("`names` must be a list of names")
    return (await session.load([str(name) for name in listed], query=str(query or ""))).text


async def _search(session: "Session", query: str, cursor: str | None) -> str:
    found = await session.search(query, cursor=cursor)
    lines = [f"ref {hit.ref}{f' cursor {hit.cursor}' if hit.cursor else ''}: {hit.snippet}" for hit in found.hits] or [
        "No match."
    ]
    if found.next is not None:
        lines.append(f'[keepline: older events were not searched; call {SEARCH_TOOL} with cursor "{found.next}"]')
    return "\n".join(lines)

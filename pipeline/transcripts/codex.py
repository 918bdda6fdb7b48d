"""Codex rollouts: Responses items among the records of the user interface."""

from collections.abc import Sequence

from keepline.pipeline.transcripts.codex_usage import Calls
from keepline.pipeline.transcripts.model import Builder, Json, LocatedValue, as_object, only


def recognises(record: Json) -> bool:
    return record.get("type") in ("session_meta", "response_item") and "payload" in record


def read(records: Sequence[LocatedValue], builder: Builder) -> None:
    thread = builder.thread()
    # A fork repeats its parent's opening record.
    opening: tuple[object, object] = (None, None)
    calls = Calls(thread, builder)
    builder.exempt("replacement_history")
    for record in records:
        with builder.reading(record):
            value = as_object(record.value)
            kind, payload = value["type"], value.get("payload", {})
            thread.at(value.get("timestamp"))
            if kind == "session_meta":
                source = payload.get("source")
                is_subagent = isinstance(source, dict) and "subagent" in source
                thread.began(payload.get("cwd"), is_subagent, payload.get("forked_from_id"))
                tools, instructions = _tools(payload), _instructions(payload)
                thread.tools(tools if tools != opening[0] else None, "openai-responses")
                thread.system(instructions if instructions != opening[1] else None, "openai-responses")
                opening = tools, instructions
            elif kind == "response_item" and payload["type"] != "ghost_snapshot":
                item = {key: field for key, field in payload.items() if field is not None}
                thread.message(item, "openai-responses")
            elif kind == "compacted" and payload.get("message"):
                thread.message({"role": "user", "content": payload["message"]}, "openai-responses", "host")
            else:
                builder.skip(payload["type"] if kind == "response_item" else kind, value)
            if isinstance(payload, dict):
                calls.read(kind, payload)
    calls.finish()


def _instructions(meta: Json) -> object:
    instructions = meta.get("base_instructions") or meta.get("instructions")
    return instructions["text"] if isinstance(instructions, dict) else instructions


def _tools(meta: Json) -> list[Json]:
    return [_tool(tool) for tool in meta.get("dynamic_tools") or ()]


def _tool(tool: Json) -> Json:
    if "tools" not in tool:
        return only(tool, "name", "description", "inputSchema")
    members = [
        {"type": "function", **only(inner, "name", "description"), "parameters": inner.get("inputSchema") or {}}
        for inner in tool["tools"]
    ]
    return {"type": "namespace", **only(tool, "name", "description"), "tools": members}

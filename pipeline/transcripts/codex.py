"""Codex rollouts: Responses items among the records of the user interface."""

from collections.abc import Sequence

from keepline.pipeline.transcripts.model import Builder, Entry, Json, as_object, located, only


def recognises(record: Json) -> bool:
    return record.get("type") in ("session_meta", "response_item") and "payload" in record


def read(records: Sequence[Entry], builder: Builder) -> None:
    thread = builder.thread()
    # A fork repeats its parent's opening record.
    opening: tuple[object, object] = (None, None)
    for where, value in records:
        with located(where):
            kind, payload = as_object(value)["type"], value.get("payload")
            if kind == "session_meta":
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
                builder.skip(payload["type"] if kind == "response_item" else kind)


def _instructions(meta: Json) -> object:
    instructions = meta.get("base_instructions") or meta.get("instructions")
    return instructions["text"] if isinstance(instructions, dict) else instructions


def _tools(meta: Json) -> list[Json]:
    return [only(tool, "name", "description", "inputSchema") for tool in meta.get("dynamic_tools") or ()]

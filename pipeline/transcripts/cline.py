"""Cline sessions: Anthropic blocks with extra keys, attached files and results that are plain data."""

from keepline.pipeline.transcripts.model import Builder, Json, as_object, as_text, entries, located, only
from keepline.pipeline.transcripts.usage import inclusive_usage

_RESULT_BLOCKS = ("text", "image", "document")


def recognises(session: Json) -> bool:
    messages = session.get("messages")
    return isinstance(messages, list) and any(
        isinstance(message, dict) and "role" in message and "ts" in message and "sessionId" in session
        for message in messages
    )


def read(session: Json, builder: Builder, name: str) -> None:
    thread = builder.thread(name)
    thread.system(session.get("system_prompt"), "anthropic")
    for where, value in entries(session["messages"], "messages"):
        with located(where):
            content = as_object(value)["content"]
            if isinstance(content, list):
                content = [_block(block) for block in content]
            thread.at(value.get("ts"))
            thread.message({"role": value["role"], "content": content}, "anthropic")
            if metrics := value.get("metrics"):
                counts = (metrics.get(f"{kind}Tokens") for kind in ("input", "cacheRead", "cacheWrite", "output"))
                thread.paid(inclusive_usage(*counts), (value.get("modelInfo") or {}).get("id"))


def _block(block: Json) -> Json:
    match block["type"]:
        case "text":
            return only(block, "type", "text")
        case "file":
            return {"type": "text", "text": f'<file path="{block["path"]}">\n{block["content"]}\n</file>'}
        case "image" if "source" not in block:
            source = {"type": "base64", "media_type": block["mediaType"], "data": block["data"]}
            return {"type": "image", "source": source}
        case "tool_use":
            return only(block, "type", "id", "name", "input")
        case "tool_result":
            return only(block, "type", "tool_use_id", "is_error") | {"content": _result(block.get("content", ""))}
    return block


def _result(content: object) -> str | list[Json]:
    if not isinstance(content, list):
        return as_text(content)
    return [block for entry in content for block in _result_blocks(entry)]


def _result_blocks(entry: object) -> list[Json]:
    if isinstance(entry, dict) and entry.get("type") in _RESULT_BLOCKS:
        return [_block(entry)]
    if isinstance(entry, dict) and isinstance(entry.get("result"), str):
        # The output stays text, so that its lines are not buried in JSON escapes.
        about = as_text({key: value for key, value in entry.items() if key != "result"})
        return [{"type": "text", "text": f"{about}\n{entry['result']}"}]
    return [{"type": "text", "text": as_text(entry)}]

"""Sessions of the pi coding agent, as Anthropic messages."""

from collections.abc import Sequence

from keepline.pipeline.transcripts.copies import call_id
from keepline.pipeline.transcripts.model import Builder, Json, LocatedValue, as_object, only
from keepline.pipeline.transcripts.usage import disjoint_usage
from keepline.schemas.errors import bad_request, quoted


def recognises(record: Json) -> bool:
    return record.get("type") == "message" and isinstance(record.get("message"), dict)


def read(records: Sequence[LocatedValue], builder: Builder) -> None:
    builder.exempt("details", "errorMessage", "partialJson")
    thread, model = builder.thread(), None
    for record in records:
        with builder.reading(record):
            value = as_object(record.value)
            thread.at(value.get("timestamp"))
            match value["type"]:
                case "message":
                    _message(value["message"], builder)
                case "compaction" | "branch_summary":
                    _from_host(value["summary"], builder)
                case "custom_message":
                    _from_host(value["content"], builder)
                case kind:
                    thread.began(value.get("cwd"), is_fork=value.get("parentSession"))
                    builder.skip(kind, value)
            entry = value["message"] if value["type"] == "message" else value
            if entry.get("role") == "assistant" or value["type"] == "model_change":
                model = entry.get("model") or entry.get("modelId") or model
            _note_usage(entry, model, builder)


def _message(message: Json, builder: Builder) -> None:
    match message["role"]:
        case "user" | "assistant" if not message["content"]:
            builder.skip("empty turn")
        case "system" | "user" | "assistant" as role:
            builder.thread().message({"role": role, "content": _content(message["content"])}, "anthropic")
        case "toolResult":
            result = {"type": "tool_result", "tool_use_id": message["toolCallId"]}
            result["content"] = _content(message["content"])
            if message.get("isError"):
                result["is_error"] = True
            builder.thread().message({"role": "user", "content": [result]}, "anthropic")
        case "bashExecution":
            # `coverage.py` looks for whole lines, and would not find the command with "$ " before it.
            builder.skipped_values.add(id(message))
            _from_host(f"$ {message['command']}\n{message.get('output', '')}", builder)
        case "custom" | "hookMessage":
            _from_host(message["content"], builder)
        case "compactionSummary" | "branchSummary":
            _from_host(message["summary"], builder)
        case role:
            raise bad_request(f"the role {quoted(role)} is not one that pi is known to write")


def _note_usage(entry: Json, model: object, builder: Builder) -> None:
    """Besides replies, summaries have usage, and so have tools that called a model and entries for side calls."""
    if counts := entry.get("usage"):
        thread = builder.thread()
        usage = disjoint_usage(*map(counts.get, ("input", "cacheRead", "cacheWrite", "output")))
        # A fork copies the entries of one branch with their times.
        time = entry.get("timestamp") or thread.time
        id = call_id(time, usage, entry.get("responseId"), entry.get("content") or entry.get("summary")) if time else ""
        # A tool may have called any model.
        ran_on = entry.get("model") or (None if entry.get("role") == "toolResult" else model)
        thread.paid_for(thread.take_reply() if entry.get("role") == "assistant" else None, usage, ran_on, id)


def _from_host(content: object, builder: Builder) -> None:
    builder.thread().message({"role": "user", "content": _content(content)}, "anthropic", "host")


def _content(content: object) -> object:
    return [_block(block) for block in content] if isinstance(content, list) else content


def _block(block: Json) -> Json:
    match block["type"]:
        case "text":
            return only(block, "type", "text")
        case "thinking":
            return only(block, "type", "thinking") | {"signature": block.get("thinkingSignature") or ""}
        case "toolCall":
            return {"type": "tool_use", "id": block["id"], "name": block["name"], "input": block.get("arguments") or {}}
        case "image":
            source = {"type": "base64", "media_type": block["mimeType"], "data": block["data"]}
            return {"type": "image", "source": source}
    return block

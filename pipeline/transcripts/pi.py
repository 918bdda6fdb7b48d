"""Sessions of the pi coding agent, as Anthropic messages."""

from collections.abc import Sequence

from keepline.pipeline.transcripts.model import Builder, Json, LocatedValue, as_object, located, only
from keepline.pipeline.transcripts.usage import disjoint_usage
from keepline.schemas.errors import bad_request, quoted


def recognises(record: Json) -> bool:
    return record.get("type") == "message" and isinstance(record.get("message"), dict)


def read(records: Sequence[LocatedValue], builder: Builder) -> None:
    builder.exempt("details", "errorMessage", "partialJson")
    for where, value in records:
        with located(where):
            builder.thread().at(as_object(value).get("timestamp"))
            match value["type"]:
                case "message":
                    _message(value["message"], builder)
                    _note_usage(value["message"], builder)
                case "compaction" | "branch_summary":
                    _from_host(value["summary"], builder)
                case "custom_message":
                    _from_host(value["content"], builder)
                case kind:
                    builder.thread().began(value.get("cwd"))
                    builder.skip(kind, value)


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


def _note_usage(message: Json, builder: Builder) -> None:
    if counts := message.get("usage"):
        usage = disjoint_usage(*map(counts.get, ("input", "cacheRead", "cacheWrite", "output")))
        # A fork copies its parent's messages with their times, so this id lets a copied call be counted only once.
        id = f"{message['timestamp']} {usage}" if message.get("timestamp") else None
        builder.thread().paid(usage, message.get("model"), id)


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

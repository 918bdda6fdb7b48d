"""Reads an Anthropic Messages message."""

from collections.abc import Sequence

from keepline.pipeline.formats.content import blocks_of, read_block, read_content, read_output
from keepline.pipeline.formats.fields import json_text, required, role_of, speaker_of
from keepline.pipeline.formats.neutral import Call, Json, Message, NeutralPart, Result
from keepline.schemas.errors import bad_request
from keepline.schemas.records import Role


def read(message: Json) -> Message:
    role = role_of(message, ("system", "user", "assistant"))
    if message.get("tool_calls"):
        raise bad_request("tool_calls belongs to the openai-chat format, and this message was published as anthropic")
    content = message.get("content")
    parts: Sequence[NeutralPart]
    parts = (
        read_content("anthropic", content) if isinstance(content, str) else [_part(b, role) for b in blocks_of(content)]
    )
    return Message(role, tuple(parts), "anthropic", message, speaker_of(message))


def _part(block: Json, role: Role) -> NeutralPart:
    kind = block.get("type")
    if kind == "tool_use":
        if role != "assistant":
            raise bad_request(f"a tool_use block belongs in an assistant message, not a {role} message")
        given = block.get("input")
        arguments = given if isinstance(given, str) else json_text({} if given is None else given)
        call_id, name = (required(block, key, "a tool_use block") for key in ("id", "name"))
        return Call(call_id, name, arguments, block)
    if kind == "tool_result":
        if role != "user":
            raise bad_request(f"a tool_result block belongs in a user message, not one with the role {role}")
        text, media = read_output("anthropic", block.get("content"))
        call_id = required(block, "tool_use_id", "a tool_result block")
        status = block.get("status")
        is_error = bool(block.get("is_error")) or status == "failed"
        return Result(call_id, text, media, is_error, block, running=status == "running")
    return read_block("anthropic", block)

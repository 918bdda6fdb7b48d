"""A tool's definition in a provider's format."""

from keepline.pipeline.formats.fields import without
from keepline.pipeline.formats.neutral import Json, Tool
from keepline.schemas.vocabulary import Format

# keepline decides these itself, for the request as a whole.
_DECIDED_HERE = ("defer_loading", "cache_control")


def declaration(tool: Tool, name: str, format: Format) -> Json | None:
    """None for a provider's built-in tool in another provider's format."""
    if tool.form == format and tool.native:
        return _as_published(tool, without(tool.native, _DECIDED_HERE), name)
    if tool.hosted:
        return None
    described = {"name": name, "description": tool.description} if tool.description else {"name": name}
    if format == "anthropic":
        return {**described, "input_schema": _object_schema(tool.parameters)}
    function = {**described, "parameters": {"properties": {}} | _object_schema(tool.parameters)}
    if format == "openai-responses":
        # Responses is strict unless told otherwise, and strict mode refuses most schemas.
        return {"type": "function", **function, "strict": _is_strict(tool)}
    return {"type": "function", "function": {**function, "strict": True} if _is_strict(tool) else function}


def _as_published(tool: Tool, native: Json, name: str) -> Json:
    if tool.hosted:
        return native
    if tool.form == "openai-chat":
        return {**native, native["type"]: {**native[native["type"]], "name": name}}
    if tool.form == "anthropic":
        return {**native, "name": name, "input_schema": _object_schema(tool.parameters)}
    return {**native, "name": name}


def _object_schema(schema: Json) -> Json:
    return {**schema, "type": "object"}


def _is_strict(tool: Tool) -> bool:
    native = tool.native or {}
    definition = native.get("function", {}) if tool.form == "openai-chat" else native
    return tool.form != "anthropic" and definition.get("strict") is True

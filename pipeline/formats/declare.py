"""Writes a tool's definition in one format."""

from keepline.pipeline.formats.fields import without
from keepline.pipeline.formats.neutral import Json, Tool
from keepline.pipeline.formats.profiles import Profile
from keepline.pipeline.formats.schemas import mended_schema
from keepline.pipeline.formats.tools import safe_name
from keepline.schemas.vocabulary import Format

# keepline decides these itself, for the request as a whole.
_DECIDED_HERE = ("defer_loading", "cache_control")


def declaration(tool: Tool, name: str, format: Format, profile: Profile) -> tuple[Json | None, bool]:
    """The definition, and whether its schema had to be mended.

    The definition is None for a provider's built-in tool, when the request is in another provider's format.
    """
    is_own = tool.form == format and bool(tool.native)
    native = without(tool.native or {}, _DECIDED_HERE)
    if tool.hosted:
        return native if is_own else None, False
    if tool.namespace and format == "openai-responses":
        # In Responses the namespace tells apart tools that share a name, and the host looks a tool up by both. So the
        # tool keeps the name that it was published with.
        name = safe_name(native.get("name") or name)
    schema, is_mended = mended_schema(tool.parameters, format, profile)
    written = _as_published(tool, native, name, schema) if is_own else _converted(tool, name, schema, format)
    return written, is_mended


def _as_published(tool: Tool, native: Json, name: str, schema: Json) -> Json:
    if tool.form == "anthropic":
        return {**native, "name": name, "input_schema": schema}
    definition = {**(native[native["type"]] if tool.form == "openai-chat" else native), "name": name}
    if definition.get("parameters"):
        definition["parameters"] = schema
    return {**native, native["type"]: definition} if tool.form == "openai-chat" else definition


def _converted(tool: Tool, name: str, schema: Json, format: Format) -> Json:
    described = {"name": name, "description": tool.description} if tool.description else {"name": name}
    if format == "anthropic":
        return {**described, "input_schema": schema}
    function = {**described, "parameters": schema}
    if format == "openai-responses":
        # Responses is strict unless told otherwise, and strict mode refuses most schemas.
        return {"type": "function", **function, "strict": _is_strict(tool)}
    return {"type": "function", "function": {**function, "strict": True} if _is_strict(tool) else function}


def _is_strict(tool: Tool) -> bool:
    native = tool.native or {}
    definition = native.get("function", {}) if tool.form == "openai-chat" else native
    return tool.form != "anthropic" and definition.get("strict") is True

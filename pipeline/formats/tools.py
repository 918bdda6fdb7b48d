"""Reads tool lists in OpenAI, Anthropic and MCP form, and gives tools names that every provider takes."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any, Literal

from msgspec.structs import replace

from keepline.pipeline.formats.fields import FREE_FORM_KEY, an_object, optional, required, type_name, without
from keepline.pipeline.formats.neutral import Json, Tool
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.limits import MAX_LIST_ENTRIES
from keepline.schemas.vocabulary import Format

_OURS = ("pinned", "server", "annotations")
_NAME_CHARS = 64
_INVALID = re.compile(r"[^a-zA-Z0-9_-]")
_ANTHROPIC_VERSIONED = re.compile(r"_\d{8}$|^mcp_toolset$|^tool_search_tool_")


def read_tools(body: bytes) -> list[Tool]:
    """Raises `bad_request` with the cause."""
    return tools_from(jsontext.loads(body))


def tools_from(value: Any) -> list[Tool]:
    entries = value.get("tools") if isinstance(value, dict) else value
    if not isinstance(entries, list):
        raise bad_request(f'a tool list must be an array or {{"tools": [...]}}, not {type_name(value)}')
    if len(entries) > MAX_LIST_ENTRIES:
        raise bad_request(f"the list has {len(entries)} tools; the limit is {MAX_LIST_ENTRIES}")
    tools = []
    for position, entry in enumerate(entries, 1):
        try:
            tools += _tools_in(an_object(entry, "a tool"))
        except KeeplineError as error:
            raise bad_request(f"tool {position}: {error.message}") from None
    if len(tools) > MAX_LIST_ENTRIES:
        raise bad_request(f"the list's namespaces hold {len(tools)} tools; the limit is {MAX_LIST_ENTRIES}")
    return tools


def safe_name(name: str) -> str:
    """`name` if every provider takes it, otherwise a name close to it that they do."""
    mended = _INVALID.sub("_", name[: _NAME_CHARS + 1])
    # Names in another script would otherwise all become the same row of underscores.
    return mended if 0 < len(mended) <= _NAME_CHARS and name.isascii() else _with_suffix(mended, _digest(name))


def provider_names(tools: Sequence[Tool]) -> list[str]:
    """Valid, unique names in order. The first tool that has a valid name keeps it."""
    valid = {tool.name for tool in tools if safe_name(tool.name) == tool.name}
    names: dict[str, None] = {}
    repeats: dict[str, int] = {}
    for tool in tools:
        name = base = safe_name(tool.name)
        while name in names or (name != tool.name and name in valid):
            repeats[base] = repeats.get(base, 1) + 1
            name = _with_suffix(base, str(repeats[base]))
        names[name] = None
    return list(names)


def _with_suffix(name: str, suffix: str) -> str:
    return f"{name[: _NAME_CHARS - len(suffix) - 1]}_{suffix}"


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]


def _tools_in(entry: Json) -> list[Tool]:
    """The tools in one entry of a list. A namespace is taken apart, so that its tools can be loaded one by one."""
    if entry.get("type") != "namespace":
        return [_tool(entry)]
    name, members = required(entry, "name", "the namespace"), entry.get("tools")
    if not isinstance(members, list):
        raise bad_request(f"the tools of a namespace must be an array, not {type_name(members)}")
    server = optional(entry, "server", "the namespace") or (name.split("__")[1] if name.startswith("mcp__") else "")
    whole = {"type": "namespace", "name": name, "description": optional(entry, "description", "the namespace")}
    tools = [_tool(an_object(member, "a tool of the namespace")) for member in members]
    # Only the first tool carries the namespace's description, so that it is paid for once.
    return [
        replace(
            tool,
            namespace={**whole, "description": ""} if place else whole,
            server=tool.server or server,
            pinned=tool.pinned or entry.get("pinned") is True,
        )
        for place, tool in enumerate(tools)
    ]


def _tool(entry: Json) -> Tool:
    kind = optional(entry, "type", "the tool")
    form = _form(kind, entry)
    definition = an_object(entry[kind], f"its {kind}") if form == "openai-chat" else entry
    hosted = form != "mcp" and kind not in ("", "function", "custom")
    name = optional(definition, "name", "the tool")
    if hosted and not name:
        name = optional(entry, "server_label", "the tool") or kind
    if not name:
        raise bad_request("the tool has no name")
    pinned = entry.get("pinned")
    if not isinstance(pinned, bool | None):
        raise bad_request(f"pinned must be true or false, not {type_name(pinned)}")
    return Tool(
        name,
        optional(definition, "description", "the tool"),
        _parameters(definition, is_free_form=kind == "custom" and form != "anthropic"),
        form,
        without(entry, _OURS),
        an_object(entry.get("annotations") or {}, "annotations"),
        optional(entry, "server", "the tool") or _server_in(name),
        bool(pinned),
        hosted,
    )


def _form(kind: str, entry: Json) -> Format | Literal["mcp"]:
    if kind in ("function", "custom") and kind in entry:
        return "openai-chat"
    if "inputSchema" in entry:
        return "mcp"
    if "input_schema" in entry or _ANTHROPIC_VERSIONED.search(kind):
        # MCP's Python models dump their fields in snake case, and so look like Anthropic's tools.
        return "mcp" if entry.keys() & {"output_schema", "title", "icons", "meta", "_meta"} else "anthropic"
    return "openai-responses" if kind else "mcp"


def _parameters(definition: Json, is_free_form: bool) -> Json:
    if is_free_form:
        return {"type": "object", "properties": {FREE_FORM_KEY: {"type": "string"}}, "required": [FREE_FORM_KEY]}
    for key in ("parameters", "input_schema", "inputSchema"):
        if definition.get(key) is not None:
            return an_object(definition[key], key)
    return {}


def _server_in(name: str) -> str:
    pieces = name.split("__", 2)
    return pieces[1] if len(pieces) == 3 and pieces[0] == "mcp" else ""

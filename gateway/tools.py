"""The host's tools, as the session stores them and as the provider is told of them. No I/O."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from keepline.client.teammates import Offered, share_tool
from keepline.client.turn import tool_name
from keepline.gateway.formats.wire import Wire
from keepline.pipeline.formats.fields import json_text, without
from keepline.pipeline.formats.neutral import Json, Tool
from keepline.pipeline.formats.tools import provider_names, safe_name, tools_from
from keepline.schemas.errors import KeeplineError
from keepline.schemas.vocabulary import LOAD_TOOL, RECALL_TOOLS, SHARE_TOOL, Format

# The provider's built-in tools, such as a remote MCP server, are given their credentials in these fields.
_SECRET_FIELDS = frozenset({"authorization", "headers", "server_url", "domain_secrets"})
_DEFINED_BY_THE_HOST = (None, "function", "custom", "namespace")
# By namespace and name. Built-in tools that have no name go by their type, which several may share.
_Entries = dict[tuple[str, str], list[Json]]


class HostTools:
    def __init__(self, wire: Wire, teammates: Offered) -> None:
        self._wire = wire
        # A host that declares one of keepline's tools answers it too.
        self._entries = [tool for tool in wire.tools if tool_name(tool) not in RECALL_TOOLS]
        ours = RECALL_TOOLS | {SHARE_TOOL} if teammates else RECALL_TOOLS
        self.keeplines = ours - {str(tool_name(tool)) for tool in wire.tools}
        # It is stored with the host's tools, so that the assembler leaves room for it.
        self._share = [share_tool(teammates) | {"pinned": True}] if self.offers_to_share else []
        self._readable = [readable(tool, number, wire.format) for number, tool in enumerate(self._entries)]

    @property
    def offers_to_share(self) -> bool:
        return SHARE_TOOL in self.keeplines

    def asks_to_defer(self) -> bool:
        """Whether a tool has `defer_loading` that the provider would not act on."""
        lazy = any(tool.get("defer_loading") for entry in self._entries for tool in _members(entry))
        return lazy and not self._wire.provider_defers_tools()

    def for_the_session(self, may_defer: bool) -> list[Json]:
        """Without credentials. A tool is pinned unless it may be deferred and `tool_choice` does not name it."""
        chosen = set(_names_in(self._wire.body.get("tool_choice")))

        def listed(tool: Json) -> Json:
            if tool.get("type") == "namespace":
                return tool | {"tools": [*map(listed, tool["tools"])]}
            is_pinned = tool_name(tool) in chosen or not (may_defer or tool.get("defer_loading"))
            return tool | {"pinned": True} if is_pinned else tool

        return [*map(listed, self._readable), *self._share]

    def for_the_provider(self, written: list[Json], defers: bool, has_skills: bool, has_recall: bool) -> list[Json]:
        """The host's own entries, then keepline's. If keepline `defers`, the prompt's `written` tools say which."""
        offered = self.keeplines if defers or has_skills else self.keeplines - {LOAD_TOOL}
        ours = [tool for tool in written if has_recall and tool_name(tool) in offered]
        if not defers:
            return self._wire.tools + ours
        own = [tool for tool in self._wire.tools if tool_name(tool) in RECALL_TOOLS]
        entries, others = self._by_name(), RECALL_TOOLS | self.keeplines
        return own + [_own(tool, "", entries) for tool in written if tool_name(tool) not in others] + ours

    @cached_property
    def own_names(self) -> dict[str, str]:
        """A prompt changes a name that some provider would refuse. This maps each such name back."""
        return {sent: tool.name for sent, tool, _ in self._named() if sent != tool.name and not tool.hosted}

    def _by_name(self) -> _Entries:
        entries: _Entries = {}
        for sent, tool, entry in self._named():
            key = (tool.namespace or {}).get("name", ""), tool.name if tool.hosted else sent
            entries.setdefault(key, []).append(entry)
        return entries

    def _named(self) -> Iterator[tuple[str, Tool, Json]]:
        """Each tool with its name in a prompt, and the host's entry for it."""
        entries: list[Json] = []
        for entry, read in zip(self._entries, self._readable, strict=True):
            entries += _members(entry) if "tools" in read else [entry]
        tools = tools_from(self._readable)
        for sent, tool, entry in zip(provider_names(tools), tools, entries, strict=True):
            yield safe_name(tool.name) if tool.namespace else sent, tool, entry


def readable(tool: Json, number: int, format: Format) -> Json:
    """The tool without credentials. One that keepline does not know is stood in for by one that weighs as much."""
    public = tool if tool.get("type") in _DEFINED_BY_THE_HOST else _without_secrets(tool)
    with suppress(KeeplineError):
        # A built-in tool that reads as another format's would be neither counted nor declared.
        if all(one.form == format for one in tools_from([public]) if one.hosted):
            return public
    return {"name": f"unknown_tool_{number}", "description": json_text(_without_secrets(tool)), "pinned": True}


def _own(written: Json, namespace: str, entries: _Entries) -> Json:
    """Takes the host's entry for a tool of the prompt out of `entries`."""
    if written.get("type") == "namespace":
        return written | {"tools": [_own(member, written["name"], entries) for member in written["tools"]]}
    entry = (entries.get((namespace, tools_from([written])[0].name)) or [written]).pop(0)
    if written.get("defer_loading"):
        return without(entry, ("cache_control",)) | {"defer_loading": True}
    return without(entry, ("defer_loading",))


def _members(entry: Json) -> list[Json]:
    members = entry.get("tools") if entry.get("type") == "namespace" else None
    return [one for one in members if isinstance(one, dict)] if isinstance(members, list) else [entry]


def _without_secrets(value: Json) -> Json:
    kept = without(value, _SECRET_FIELDS)
    return {name: _without_secrets(inner) if isinstance(inner, dict) else inner for name, inner in kept.items()}


def _names_in(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [value["name"]] if isinstance(value.get("name"), str) else _names_in([*value.values()])
    return [name for inner in value for name in _names_in(inner)] if isinstance(value, list) else []

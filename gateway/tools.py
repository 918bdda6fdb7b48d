"""The host's tools, as the session stores them and as the provider is told of them. No I/O."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from keepline.client.turn import tool_name
from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.formats.tools import provider_names, safe_name, tools_from
from keepline.schemas.errors import KeeplineError
from keepline.schemas.vocabulary import RECALL_TOOLS

# The provider's built-in tools, such as a remote MCP server, are given their credentials in these fields.
_SECRET_FIELDS = frozenset({"authorization", "headers", "server_url", "domain_secrets"})
_DEFINED_BY_THE_HOST = (None, "function", "custom", "namespace")
# What the model wrote for a tool may have a field `name` too.
_ARGUMENTS = ("input", "arguments")


class HostTools:
    def __init__(self, tools: list[Json], choice: Any) -> None:
        self._tools, self._choice = tools, choice

    def for_the_session(self) -> list[Json]:
        """Without credentials. A tool that `tool_choice` names is pinned, since it cannot wait to be loaded."""
        chosen, listed = set(_names_in(self._choice)), []
        for tool in self._tools:
            if tool_name(tool) not in RECALL_TOOLS:
                public = tool if tool.get("type") in _DEFINED_BY_THE_HOST else _without_secrets(tool)
                listed.append(public | {"pinned": True} if tool_name(tool) in chosen or public != tool else public)
        return listed

    def for_the_provider(self, request: Json) -> Json:
        """`request` with the credentials put back, and with `tool_choice` in the names that its tools have."""
        built_in = {_identity(tool): tool for tool in self._tools if tool.get("type") not in _DEFINED_BY_THE_HOST}
        if built_in and request.get("tools"):
            tools = [tool | _secrets_of(built_in.get(_identity(tool), {})) for tool in request["tools"]]
            request = request | {"tools": tools}
        if isinstance(self._choice, dict):
            sent_names = {own: sent for sent, own in self.own_names.items()}
            request = request | {"tool_choice": _renamed(self._choice, sent_names)}
        return request

    def for_the_host(self, reply: Json) -> Json:
        """A reply, or one event of it, with its calls under the names that the host knows."""
        return dict(_renamed(reply, self.own_names))

    @cached_property
    def own_names(self) -> dict[str, str]:
        """A prompt changes a name that some provider would refuse. This maps each such name back."""
        with suppress(KeeplineError):
            tools = tools_from(self._tools)
            return {
                safe_name(tool.name) if tool.namespace else sent: tool.name
                for tool, sent in zip(tools, provider_names(tools), strict=True)
                if safe_name(tool.name) != tool.name and not tool.hosted
            }
        return {}


def _identity(tool: Json) -> str:
    return f"{tool.get('type')} {tool.get('server_label')}"


def _without_secrets(value: Json) -> Json:
    kept = {name: inner for name, inner in value.items() if name not in _SECRET_FIELDS}
    return {name: _without_secrets(inner) if isinstance(inner, dict) else inner for name, inner in kept.items()}


def _secrets_of(tool: Json) -> Json:
    """The fields that are secret, or hold one that is."""
    public = _without_secrets(tool)
    return {name: value for name, value in tool.items() if name not in public or public[name] != value}


def _names_in(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [value["name"]] if isinstance(value.get("name"), str) else _names_in([*value.values()])
    return [name for inner in value for name in _names_in(inner)] if isinstance(value, list) else []


def _renamed(value: Any, names: dict[str, str]) -> Any:
    if isinstance(value, list):
        return [_renamed(inner, names) for inner in value]
    if not isinstance(value, dict):
        return value
    renamed = {key: inner if key in _ARGUMENTS else _renamed(inner, names) for key, inner in value.items()}
    return renamed | {"name": names[name]} if (name := str(value.get("name"))) in names else renamed

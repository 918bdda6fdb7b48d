"""The recall tools of one session, as an MCP server."""

import asyncio
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from keepline.client.integrations.link import Link
from keepline.schemas.errors import KeeplineError, quoted
from keepline.schemas.jsontext import well_formed
from keepline.schemas.recall_tools import DEFINITIONS
from keepline.schemas.version import installed_version
from keepline.schemas.vocabulary import EXPAND_TOOL, SEARCH_TOOL

_TOOLS = (EXPAND_TOOL, SEARCH_TOOL)


async def serve(link: Link, agent: str, session: str) -> None:
    """Until stdin closes. It connects on the first call, so a host may start it before keepline is up."""

    async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
        hints = types.ToolAnnotations(read_only_hint=True, open_world_hint=False)
        tools = [
            types.Tool(name=name, description=each["description"], input_schema=each["parameters"], annotations=hints)
            for name, each in DEFINITIONS.items()
            if name in _TOOLS
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        if params.name not in _TOOLS:
            return _result(f"Error: {quoted(params.name)} is not one of {', '.join(_TOOLS)}", failed=True)
        try:
            text, failed = await asyncio.wrap_future(link.run_tool(agent, session, params.name, params.arguments or {}))
        except KeeplineError as error:
            return _result(f"Error: {error.message}", failed=True)
        return _result(text, failed)

    server: Server[Any] = Server(
        "keepline", version=installed_version(), on_list_tools=list_tools, on_call_tool=call_tool
    )
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


def _result(text: str, failed: bool) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=well_formed(text))], is_error=failed)

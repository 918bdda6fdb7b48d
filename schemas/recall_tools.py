"""The tools that keepline declares for the model, for the assembler and for integrations alike."""

from typing import Any

from keepline.schemas.vocabulary import EXPAND_TOOL, LOAD_TOOL, SEARCH_TOOL

_CURSOR = {"type": "string", "description": "Where to go on from, as an earlier answer gave it"}


def _tool(name: str, description: str, properties: dict[str, Any], *required: str) -> tuple[str, dict[str, Any]]:
    parameters = {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})
    return name, {"name": name, "description": description, "parameters": parameters}


DEFINITIONS: dict[str, dict[str, Any]] = dict(
    [
        _tool(
            EXPAND_TOOL,
            "Read the original of anything that was shortened or folded out of this conversation. "
            "Prefer it to running a tool again.",
            {"ref": {"type": "string", "description": 'A ref ("12") or a range ("12-80")'}, "cursor": _CURSOR},
            "ref",
        ),
        _tool(
            SEARCH_TOOL,
            "Find text anywhere in this conversation, folded parts included. Returns refs.",
            {"query": {"type": "string", "description": "Words or an exact string"}, "cursor": _CURSOR},
            "query",
        ),
        _tool(
            LOAD_TOOL,
            "Load tools or skills that are not in the prompt yet. Give names, or a query.",
            {
                "names": {"type": "array", "items": {"type": "string"}, "description": "Exact names"},
                "query": {"type": "string", "description": "What you need to do, in a few words"},
            },
        ),
    ]
)

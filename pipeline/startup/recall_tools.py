"""The tools that keepline declares for the model."""

from keepline.pipeline.formats.neutral import Tool
from keepline.schemas.vocabulary import EXPAND_TOOL, SEARCH_TOOL

_CURSOR = {"type": "string", "description": "Where to go on from, as an earlier answer gave it"}

EXPAND = Tool(
    EXPAND_TOOL,
    "Read the original of anything that was shortened or folded out of this conversation. "
    "Prefer it to running a tool again.",
    {
        "type": "object",
        "properties": {
            "ref": {"type": "string", "description": 'A ref ("12") or a range ("12-80")'},
            "cursor": _CURSOR,
        },
        "required": ["ref"],
    },
)
SEARCH = Tool(
    SEARCH_TOOL,
    "Find text anywhere in this conversation, folded parts included. Returns refs.",
    {
        "type": "object",
        "properties": {"query": {"type": "string", "description": "Words or an exact string"}, "cursor": _CURSOR},
        "required": ["query"],
    },
)

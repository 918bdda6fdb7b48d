"""The closed sets of words that headers, labels and requests use."""

from typing import Literal

Format = Literal["openai-chat", "anthropic", "openai-responses"]
Kind = Literal[
    "message",
    "tools",
    "skills",
    "memory",
    "pin",
    "unpin",
    "retract",
    "rewind",
    "task",
    "share",
    "receipt",
    "summary",
    "score",
    "follow",
    "drop",
    "erase",
    "space",
    "brief",
    "withdraw",
]
Origin = Literal["human", "host", "agent", "tool"]
HalfLife = Literal["session", "task", "snapshot", "step"]
Idempotency = Literal["repeatable", "volatile", "effectful"]
Level = Literal["full", "excerpt", "pointer", "folded"]

EXPAND_TOOL = "keepline_expand"
SEARCH_TOOL = "keepline_search"
LOAD_TOOL = "keepline_load_tools"
RECALL_TOOLS = frozenset({EXPAND_TOOL, SEARCH_TOOL, LOAD_TOOL})
SHARE_TOOL = "keepline_share"
OWN_TOOLS = RECALL_TOOLS | {SHARE_TOOL}

# The roles of system text, and the types of Anthropic's blocks that hold reasoning.
SYSTEM_ROLES = ("system", "developer")
THINKING_TYPES = ("thinking", "redacted_thinking")


def is_recall_tool(name: str) -> bool:
    """A host may put its server's name before the tool's."""
    return name.endswith((EXPAND_TOOL, SEARCH_TOOL))

"""The settings that decide what a prompt spends before the first word."""

from typing import Annotated

import msgspec
from msgspec import Meta

_Share = Annotated[float, Meta(ge=0, le=1)]
_Tokens = Annotated[int, Meta(ge=0)]


class StartupPolicy(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Shares are of the whole budget."""

    # Past the smaller of these, tools are loaded on demand.
    tools_share: _Share = 0.2
    tools_max_tokens: _Tokens = 10_000
    # For the list of skills, and again for the list of tools that can be loaded.
    catalogue_share: _Share = 0.04
    tool_catalogue_max_tokens: _Tokens = 1500
    # Past it, facts that are not always on are recalled by relevance.
    memory_share: _Share = 0.04

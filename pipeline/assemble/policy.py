"""The settings that shape a prompt. Two assemblers with equal policies give equal bytes."""

import hashlib
from typing import Annotated

import msgspec
from msgspec import Meta

_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Count = Annotated[int, Meta(ge=0)]


class StartupPolicy(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Fractions are of the whole budget."""

    # Past the smaller of these, tools are loaded on demand.
    tools_share: _Fraction = 0.2
    tools_max_tokens: _Count = 10_000
    # For the list of skills, and again for the list of tools that can be loaded.
    catalogue_share: _Fraction = 0.04
    tool_catalogue_max_tokens: _Count = 1500
    # Past it, facts that are not always on are recalled by relevance.
    memory_share: _Fraction = 0.04


# Raise it with any change to the record, the layout or the writers that alters a prompt. Replies carry it in `policy`.
POLICY_VERSION = 7


class Policy(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Fractions are of the budget that the opening system text and the tools leave, unless said otherwise."""

    # An eviction goes down to this fraction of the whole budget.
    low_water: Annotated[float, Meta(ge=0.1, le=0.95)] = 0.7
    # The least that an eviction must free, in tokens, where that is more than the low-water mark asks.
    min_evict_tokens: _Count = 0
    # The room that an eviction makes for the work log: of the whole budget, and in tokens.
    index_share: Annotated[float, Meta(ge=0, le=0.5)] = 0.2
    index_max_tokens: _Count = 4500
    # Results of these tools (shell-style patterns) go last.
    protected_tools: tuple[str, ...] = ()
    # The newest steps go last: this many, and as many more as fit in `protected_tokens`, up to `protected_share`.
    protected_turns: _Count = 3
    protected_tokens: _Count = 0
    protected_share: _Fraction = 0.4
    # Lasting items are left alone until together they pass `lasting_share`. Then each group keeps its own allowance.
    lasting_share: _Fraction = 0.6
    human_share: _Fraction = 0.3
    skills_share: _Fraction = 0.3
    # False adds no reminders of file text or of earlier talk.
    reminders: bool = True
    startup: StartupPolicy = StartupPolicy()
    # False makes every part an ordinary step, to measure what the labels contribute.
    use_labels: bool = True

    def fingerprint(self, profile: object) -> str:
        return hashlib.sha256(msgspec.json.encode([POLICY_VERSION, self, profile])).hexdigest()[:12]

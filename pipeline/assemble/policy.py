"""The settings that shape a prompt. Two assemblers with equal policies give equal bytes."""

import hashlib
from typing import Annotated

import msgspec
from msgspec import Meta

from keepline.pipeline.startup.settings import StartupPolicy

# Raise it with any change to the fold or the writers that alters a prompt: it retires stored checkpoints.
POLICY_VERSION = 1

Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=0)]


class Policy(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Shares are of the budget that the opening system text and the tools leave, unless said otherwise."""

    # An eviction goes down to this share of the whole budget.
    low_water: Annotated[float, Meta(ge=0.1, le=0.95)] = 0.77
    # The least that an eviction must free, in tokens, where that is more than the low-water mark asks.
    min_evict_tokens: Count = 0
    # The room that an eviction makes for the index: of the whole budget, and in tokens.
    index_share: Annotated[float, Meta(ge=0, le=0.5)] = 0.14
    index_max_tokens: Count = 4500
    # Results of these tools (shell-style patterns) go last.
    protected_tools: tuple[str, ...] = ()
    # The newest steps go last: this many, and as many more as fit in `protected_tokens`, up to `protected_share`.
    protected_turns: Count = 3
    protected_tokens: Count = 0
    protected_share: Share = 0.4
    # Lasting items are left alone until together they pass `lasting_share`. Then each group keeps its own share.
    lasting_share: Share = 0.6
    human_share: Share = 0.3
    skills_share: Share = 0.3
    startup: StartupPolicy = StartupPolicy()
    # False makes every part an ordinary step, to measure what the labels contribute.
    use_labels: bool = True

    def fingerprint(self, profile: object) -> str:
        return hashlib.sha256(msgspec.json.encode([POLICY_VERSION, self, profile])).hexdigest()[:12]

"""The start-up cost's part of the fold's state. It names tools and holds text within the budget, never a list."""

import msgspec

from keepline.pipeline.formats.habits import Habits


class Load(msgspec.Struct, array_like=True):
    """Tools that a result loads where it stands in the conversation."""

    block: int
    shown_id: str
    names: list[str]


class Sections(msgspec.Struct, array_like=True, frozen=True):
    """The system text that keepline adds."""

    tools: str = ""
    skills: str = ""
    memory: str = ""

    def __str__(self) -> str:
        return "\n\n".join(filter(None, (self.tools, self.skills, self.memory)))


class StartupState(msgspec.Struct, array_like=True):
    # All that the request costs besides its blocks and its work log, in counted tokens.
    cost: int = 0
    # Changes whenever `plan.opening` would give something else.
    version: int = 0
    # The positions of the lists in force.
    tools: int = 0
    skills: int = 0
    memory: int = 0
    # The cost without the session's tools, and what those that are loaded may take at most.
    base_cost: int = 0
    spare: int = 0
    # The tools that are always declared, and those that are declared now; None for all of them.
    upfront: list[str] | None = None
    listed: list[str] | None = None
    loads: list[Load] = []
    too_large: list[str] = []
    offers_load: bool = False
    sections: Sections = Sections()
    # Whether some facts are left to be recalled.
    recalls: bool = False
    warnings: list[str] = []
    # Tools that were called, and that were loaded since the last eviction; the latest last.
    called: list[str] = []
    loaded: list[str] = []
    # The tools of the latest turn that loaded any, best first, and that turn.
    fresh: list[str] = []
    fresh_turn: int = 0
    # The position of what a person last wrote, and whether facts are still to be recalled for it.
    request: int = 0
    recall_due: bool = False
    habits: Habits = Habits()

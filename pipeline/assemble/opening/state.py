"""What a prompt spends before its first word. It names tools and holds text within the budget, never a list."""

import msgspec


class Load(msgspec.Struct, frozen=True):
    """Tools that a result loads where it stands in the conversation."""

    # The key of the result's block, and the id of its call.
    block: tuple[int, int]
    shown_id: str
    names: list[str]


class Sections(msgspec.Struct, frozen=True):
    """The system text that keepline adds."""

    tools: str = ""
    skills: str = ""
    memory: str = ""

    def __str__(self) -> str:
        return "\n\n".join(filter(None, (self.tools, self.skills, self.memory)))


class Opening(msgspec.Struct, frozen=True, kw_only=True):
    # The positions of the lists that the model has been told of.
    tools: int
    skills: int
    memory: int
    sections: Sections
    offers_load: bool
    # Whether some facts are left to be recalled.
    recalls: bool
    warnings: list[str]
    # The cost without the session's tools, and what those that are loaded may take at most.
    base_cost: int
    spare: int
    # The tools that are always declared, and those that are declared now; None for all of them.
    upfront: list[str] | None
    listed: list[str] | None = None
    loads: tuple[Load, ...] = ()
    # Tools that were just loaded, and do not fit.
    too_large: list[str] = []
    # All that the request costs besides its blocks, in counted tokens.
    cost: int = 0

"""A part in the view that a provider ties to other parts, or that carries state. `fold/links.py` keeps them."""

import msgspec


class Link(msgspec.Struct, array_like=True):
    # The number of its block, and the position and index of its entry.
    block: int
    position: int
    index: int
    # As `formats.links.Links` has them.
    defines: str = ""
    needs: tuple[str, ...] = ()
    state: str = ""
    # False for a call that a program made, or its result: the rest of its group is valid without it.
    is_essential: bool = True
    # A result that came in a later turn than its call, which had stayed open.
    is_late: bool = False
    # Its group is no longer whole, so it is sent without its ties, or not at all.
    detached: bool = False

    @property
    def ids(self) -> set[str]:
        return {self.defines, *self.needs} - {""}

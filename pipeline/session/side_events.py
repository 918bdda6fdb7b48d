"""A session's account of its side events: shares, receipts, advice, erasures, briefs, and following a parent.

Workers add them at any moment, so nothing that an agent does may depend on whether one has just come.
"""

from typing import Protocol

from msgspec.structs import replace

from keepline.schemas.bodies import MAX_UNSETTLED_SHARES, RULE_ID
from keepline.schemas.headers import ID
from keepline.schemas.records import Item

SIDE_KINDS = frozenset({"share", "receipt", "summary", "score", "follow", "erase", "space", "brief", "withdraw"})


class SideState(Protocol):
    # The newest event that is not a side event.
    own_head: int
    # Outgoing shares that have no receipt yet.
    shares: list[int]
    # The newest `follow` event.
    follows: int


def with_head_resolved(state: SideState, item: Item) -> Item:
    """In an event's body, "head" passes over side events."""
    directive = item.reading.directive
    if directive is None or directive.ref != "head" or not 0 < state.own_head < item.position - 1:
        return item
    return replace(item, reading=replace(item.reading, directive=replace(directive, ref=str(state.own_head))))


def entered(state: SideState, item: Item) -> Item:
    """Take note of an item. A receipt of failure comes back refused, which is how a session reports trouble."""
    if item.position == 1:
        state.own_head, state.shares, state.follows = 0, [], 0
    kind: str = item.reading.kind
    directive = item.reading.directive
    if kind not in SIDE_KINDS and not item.headers.get(ID, "").startswith(RULE_ID):
        state.own_head = item.position
    elif kind == "follow" and not item.rejected:
        state.follows = item.position
    elif directive is None or not directive.ref:
        pass
    elif kind == "receipt":
        state.shares = [position for position in state.shares if str(position) != directive.ref]
        if directive.text:
            return replace(item, refused=f"the share at ref {directive.ref} was not delivered: {directive.text}")
    elif kind == "share" and not item.rejected:
        if len(state.shares) >= MAX_UNSETTLED_SHARES:
            return replace(item, refused=f"share: {MAX_UNSETTLED_SHARES} earlier shares still wait for a courier")
        state.shares = [*state.shares, item.position]
    return item

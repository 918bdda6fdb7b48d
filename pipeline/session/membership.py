"""A session's account of its space and of its briefs."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol

from msgspec.structs import replace

from keepline.pipeline.formats.bodies import checked, read_brief
from keepline.pipeline.session.log import Edit, SessionLog
from keepline.schemas import jsontext
from keepline.schemas.bodies import Join
from keepline.schemas.errors import KeeplineError, quoted
from keepline.schemas.headers import KIND
from keepline.schemas.records import Item


class MemberState(Protocol):
    # Empty if the session has joined none.
    space: str
    is_subagent: bool
    # The position of the newest brief, and the handles of the sessions whose words any of its briefs still holds.
    brief: int
    quoted: list[str]
    holds_erased: bool


def entered(state: MemberState, item: Item, log: SessionLog) -> tuple[Item, Edit | None]:
    """Take note of an item. A brief retracts the one before it."""
    if item.position == 1:
        # The space stays, so that a session which is being written anew is not missed meanwhile.
        state.brief, state.quoted = 0, []
    if item.rejected:
        return item, None
    if item.reading.kind == "space":
        join = checked(jsontext.loads_trusted(log.payload(item)), Join, "space")
        if state.space not in ("", join.name):
            return replace(item, refused=f"space: the session is in {quoted(state.space)}, and stays there"), None
        state.space, state.is_subagent = join.name, state.is_subagent or join.is_subagent
    elif item.reading.kind == "brief":
        brief, before, state.brief = read_brief(log.payload(item)), state.brief, item.position
        if brief.erases:
            state.holds_erased, state.quoted = state.holds_erased or bool(state.quoted), []
        state.quoted = list(dict.fromkeys([*state.quoted, *(source.handle for source in brief.sources)]))
        return item, Edit(item.position, "retract", before, before) if before else None
    return item, None


def space_in(headers: Mapping[str, str], body: bytes) -> str:
    """The space that an event would join, if it is such an event."""
    with suppress(KeeplineError):
        if headers.get(KIND) == "space":
            return checked(jsontext.loads(body), Join, "space").name
    return ""


def erases_briefs(body: bytes) -> bool:
    with suppress(KeeplineError):
        return read_brief(body).erases
    return False

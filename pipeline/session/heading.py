"""What a person knows a session by: its first request, and the folder that its host says it works in.

Both are users' text, so both come only from events that still count.
"""

from itertools import islice

import msgspec

from keepline.pipeline.session.log import Edit, Lineage, SessionLog
from keepline.schemas.bodies import CHILD_ID, RULE_ID
from keepline.schemas.headers import HALF_LIFE, ID
from keepline.schemas.records import Item

# A session with no request among so many events has no title. Hosts put a handful of their own before it.
MAX_EVENTS_BEFORE_A_TITLE = 64


class Heading(msgspec.Struct, frozen=True, omit_defaults=True):
    # The preview of the request, which is one printable line of at most 100 characters.
    title: str = ""
    folder: str = ""
    # How many events were read for it, and the position of the last.
    events: int = 0
    position: int = 0

    @property
    def is_settled(self) -> bool:
        return bool(self.title) or self.events >= MAX_EVENTS_BEFORE_A_TITLE


def heading_after(heading: Heading, item: Item) -> Heading:
    if heading.is_settled or item.rejected:
        return heading
    is_a_message = item.reading.kind == "message"
    texts = [part for part in item.reading.parts if is_a_message and part.kind == "text"]
    # A child begins with its parent's rules, which say nothing of its own work, and then its task, which does.
    is_given = item.headers.get(ID, "").startswith((CHILD_ID, RULE_ID))
    is_own = item.reading.role == "user" and (not is_given or item.headers.get(HALF_LIFE) == "task")
    title = next((part.preview for part in texts if is_own and part.labels.origin == "human" and part.preview), "")
    folder = heading.folder or next((part.evidence.home for part in texts if part.evidence and part.evidence.home), "")
    return Heading(title, folder, heading.events + 1, item.position)


def outlasts(heading: Heading, edit: Edit) -> bool:
    """Whether the edit leaves alone every event that the heading was read from."""
    if edit.kind == "rewind":
        return edit.last >= heading.position
    return edit.first > heading.position


def read_heading(log: SessionLog, head: int) -> Heading:
    """For a session whose tally has none: an earlier release stored it, or an edit has reached its start."""
    lineage, heading = Lineage(log.edits(), head), Heading()
    shown = lineage.shown(log)
    for position in islice(lineage.forwards(1, head), MAX_EVENTS_BEFORE_A_TITLE):
        if (heading := heading_after(heading, shown.item(position))).is_settled:
            break
    return heading

"""Where to start from when a rewind needs to know which calls were waiting at an earlier point.

Reading the session from its start would hold up the store's only writer. So that state is saved with every 64th item,
and with every rewind. A saved state knows of a retract only if a rewind has since gone over the history, so one that a
later retract reaches into is passed over.
"""

from collections.abc import Sequence

from keepline.pipeline.session.log import Edit, Lineage, SessionLog
from keepline.schemas.records import Item

SAVED_EVERY = 64


def nearest_saved(log: SessionLog, edits: Sequence[Edit], position: int) -> Item | None:
    """The newest item on the way to `position` whose saved state still holds there."""
    retracts = [edit for edit in edits if edit.kind == "retract" and edit.position <= position]
    rewinds = {edit.position: edit.last for edit in edits if edit.kind == "rewind"}
    for first, last in reversed(Lineage(edits, position).spans):
        # A span begins with its rewind, which took in the retracts up to its target.
        unseen = (edit.first for edit in retracts if edit.position > rewinds.get(first, 0))
        last = min(last, min(unseen, default=last + 1) - 1)
        for at in (*range(last - last % SAVED_EVERY, first, -SAVED_EVERY), first):
            if at <= last and (item := log.item(at)).join_state:
                return item
    return None

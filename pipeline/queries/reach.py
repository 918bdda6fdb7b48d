"""What a search or an expand may read.

A model reaches the conversation that it is in, and nothing that its host has taken out of it. An operator reaches every
event as it was published.
"""

from typing import Protocol

from keepline.pipeline.session.log import Lineage, SessionLog
from keepline.pipeline.session.quoting import Quoting
from keepline.pipeline.session.summary import still_holds
from keepline.schemas.records import Item


class Reach(Protocol):
    log: SessionLog
    head: int
    lineage: Lineage
    all_branches: bool

    def has(self, item: Item) -> bool: ...

    def place_of(self, position: int) -> int | None:
        """Where `log` shows the event that was published at a position. None if the history has lost it."""

    def may_read(self, item: Item, result: int | None) -> bool:
        """Whether `expand` may return the item or, if `result` is given, that one result in it."""

    def remark(self, item: Item) -> str:
        """Why a readable item is no longer part of the conversation. Empty if it still is."""


class AllBranches:
    all_branches = True

    def __init__(self, log: SessionLog, head: int) -> None:
        self.log, self.head, self.lineage = log, head, Lineage(log.edits(), head)

    def has(self, item: Item) -> bool:
        return True

    def place_of(self, position: int) -> int | None:
        return None if self.lineage.is_retracted(position) else position

    def may_read(self, item: Item, result: int | None) -> bool:
        return True

    def remark(self, item: Item) -> str:
        lineage, place = self.lineage, item.replaces or item.position
        if lineage.is_left_behind(item.position):
            return "left behind by a rewind"
        if (shown := lineage.replacements.get(place, place)) != item.position and shown != place:
            return f"replaced by ref {shown}"
        return "dropped" if lineage.is_removed(place) else ""


class OwnBranch:
    all_branches = False

    def __init__(self, log: SessionLog, head: int) -> None:
        self.head, self.lineage = head, Lineage(log.edits(), head)
        self._published, self.log = log, self.lineage.shown(log)
        self._places = {source: place for place, source in self.lineage.replacements.items()}
        self._quoting = Quoting(log, self.lineage)

    def has(self, item: Item) -> bool:
        reading, lineage = item.reading, self.lineage
        if reading.kind == "share" and reading.parts:
            # A rewind does not undo what a teammate sent, so a share stays readable on every branch.
            return not lineage.hides(item.position)
        if not lineage.includes(item.position):
            return False
        if reading.kind == "tools":
            return not any(later.reading.kind == "tools" for later in lineage.items(self.log, item.position))
        return reading.kind != "summary" or bool(item.rejected) or still_holds(self._published, item, lineage)

    def place_of(self, position: int) -> int | None:
        place = self._places.get(position, position)
        return place if position not in self.lineage.replacements and self.lineage.includes(place) else None

    def may_read(self, item: Item, result: int | None) -> bool:
        lineage, position = self.lineage, item.position
        is_hidden = lineage.hides(position, result) if result else lineage.hides_any_of(position)
        return self.has(item) and not is_hidden and not self._quoting.any_shows_hidden(item, result)

    def remark(self, item: Item) -> str:
        return ""

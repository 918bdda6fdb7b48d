"""The start of a history that a session is known to hold, which the next request need not compare again. No I/O.

Most requests only add to the one before. Their plan is made from the messages after that start. If that plan would do
anything but append, the whole history is compared with the whole branch after all.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from keepline.client.sync.copies import copies_of
from keepline.client.sync.matching import Handed, History
from keepline.client.sync.plan import Copy, Plan, plan_to_append
from keepline.client.sync.tree import MessageTree, Place, Revision, StoredMessage

# All that matching looks at. The bytes are left out, since hosts move cache markers from one request to the next.
_reading_of = attrgetter("fingerprint", "gist")


class Settled(NamedTuple):
    readings: Sequence[object] = ()
    # Where the start ends in the tree, and the drops and replacements that were in force.
    place: Place | None = None
    revision: Revision | None = None
    dates_matter: bool = False
    copies: Sequence[Copy] = ()
    # See `Plan`.
    dated: Sequence[tuple[StoredMessage, Handed]] = ()
    dates: str = ""

    def plan_for(self, tree: MessageTree, history: History) -> Plan | None:
        """None unless the session and the history have both only grown."""
        length = len(self.readings)
        if not self.place or tree.now.revision is not self.revision or history.dates_matter != self.dates_matter:
            return None
        if history.may_lack_messages or [*map(_reading_of, history.messages[:length])] != self.readings:
            return None
        branch = tree.branch(tree.head, after=self.place)
        if (branch[0].place.parent if branch else tree.now.place) is not self.place:
            return None
        if plan := plan_to_append(tree, branch, replace(history, start=length)):
            plan.dated, plan.dates = [*self.dated, *plan.dated], plan.dates or self.dates
            plan.earlier_copies = self.copies
        return plan

    def extended_by(self, plan: Plan, tree: MessageTree, history: History) -> "Settled":
        """It never ends with a turn of the model, since the messages that follow one may belong to it."""
        if history.may_lack_messages or not plan.only_appends_to(tree):
            return self
        ends = (pair for pair in reversed(plan.paired) if pair[0].label.role not in ("t", ""))
        if (end := next(ends, None)) is None:
            return self
        place, length = plan.branch[end[0].end - 1].place, end[1].span.stop
        later = {id(message) for message in history.messages[length:]}
        copies = copies_of(replace(plan, added=[]), plan.base)
        return Settled(
            [*self.readings, *map(_reading_of, history.messages[len(self.readings) : length])],
            place,
            tree.now.revision,
            history.dates_matter,
            copies[: bisect_right(copies, place.first.position, key=attrgetter("ref"))],
            [(stored, handed) for stored, handed in plan.dated if id(handed) not in later],
            plan.dates,
        )

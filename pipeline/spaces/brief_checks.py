"""Whether a session's brief still holds, and the event that takes its place if it does not."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from keepline.pipeline.formats.bodies import read_brief
from keepline.pipeline.queries.reach import OwnBranch
from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.session.log import Lineage, SessionLog
from keepline.pipeline.spaces.members import Space, SpaceStore
from keepline.pipeline.spaces.recap import sha_of
from keepline.schemas.spaces import Brief, Checked, Source

# Past this many quoted sessions a new brief erases the old ones, so that a ledger's list stays short.
_MOST_QUOTED = 256


class Verdict(NamedTuple):
    holds: bool
    # Something that it quotes was forgotten or erased, and must leave the log too.
    must_go: bool = False


def brief_in_force(ledger: Ledger, log: SessionLog) -> Brief | None:
    """None if the next prompt needs a new one. One that the agent has retracted is not made again."""
    if not ledger.brief:
        return None
    brief, lineage = read_brief(log.payload(log.item(ledger.brief))), Lineage(log.edits(), ledger.head)
    if lineage.is_retracted(ledger.brief):
        return Brief()
    return brief if lineage.includes(ledger.brief) and not brief.is_due else None


def check(store: SpaceStore, space: Space, sources: Sequence[Source]) -> Checked:
    checked = Checked()
    for handle in dict.fromkeys(source.handle for source in sources):
        for member in store.members(space, handle):
            log = store.log(ledger := store.ledger_of(member))
            reach = OwnBranch(log, ledger.head)
            for number, source in enumerate(sources):
                is_there = source.handle == handle and 0 < source.position <= ledger.head
                if is_there and sha_of(log.item(source.position)) == source.sha:
                    checked.stored.append(number)
                    place = reach.place_of(source.position)
                    checked.shown.extend([number] if place and not reach.lineage.hides_any_of(place) else [])
    return checked


def verdict_on(brief: Brief, answers: Sequence[Checked]) -> Verdict:
    """`answers` are those of every shard."""
    stored, shown = {n for one in answers for n in one.stored}, {n for one in answers for n in one.shown}
    return Verdict(len(shown) == len(brief.sources), len(stored) < len(brief.sources))


def successor(ledger: Ledger, brief: Brief, erases: bool) -> Brief:
    return replace(brief, erases=erases or len(ledger.quoted) > _MOST_QUOTED)


def withdrawal(ledger: Ledger, log: SessionLog) -> Brief:
    """It has no text, since an idle session that quoted newer ones would have to be written anew for each of them."""
    is_retracted = Lineage(log.edits(), ledger.head).is_retracted(ledger.brief)
    return Brief(erases=True, is_due=not is_retracted, quiet_since_ms=log.item(ledger.head).time_ms)

"""For each message of a session's branch, the host's own copy in the history that was just synced. No I/O."""

from keepline.client.sync.matching import HandedPiece, StoredPiece
from keepline.client.sync.plan import Copy, Plan
from keepline.client.sync.tree import DATES


def copies_of(plan: Plan, head: int) -> list[Copy]:
    """In the branch's order. `head` is the newest event once the plan is carried out."""
    branch, dropped = plan.branch, set(plan.dropped)
    spans: dict[int, range] = {}
    for stored, handed in plan.paired:
        # Most pieces go by their first key and have no recall round, and a long history has thousands of them.
        is_plain = not stored.hidden and handed.names[0] not in stored.last.label.keys[1:]
        if not is_plain and _has_more(plan, dropped, stored, handed):
            continue
        is_one_to_one = len(stored.shown) == len(handed.messages)
        for n, at in enumerate(stored.shown, handed.start):
            spans[at] = range(n, n + 1) if is_one_to_one else handed.span
    copies = [*plan.earlier_copies]
    for at, slot in enumerate(branch):
        first, shown = slot.place.first, slot.shown
        ref, thought = first.position, first.prompted and bool(first.label.rests)
        if entry := plan.replacements.get(ref):
            copies.append(Copy(ref, entry.copy or spans.get(at), entry.label.role == "t", thought))
        elif shown and ref not in dropped:
            # The host's system text has the dates of which such a note tells.
            span = range(0) if shown.fingerprint.digest == DATES else spans.get(at)
            copies.append(Copy(ref, span, shown.label.role == "t", thought))
    added = enumerate(plan.added, head - len(plan.added) + 1)
    return copies + [Copy(ref, entry.copy, entry.label.role == "t") for ref, entry in added]


def _has_more(plan: Plan, dropped: set[int], stored: StoredPiece, handed: HandedPiece) -> bool:
    """Whether the host's copy lacks the turn's recall calls, or has the thinking of the rounds before it."""
    slots = (plan.branch[at] for at in stored.hidden)
    rounds = [one.shown for one in slots if one.shown and one.ref not in dropped and one.ref not in plan.replacements]
    if rounds and (handed.names[0] not in stored.label.keys[:1] or any(one.label.rests for one in rounds)):
        return True
    # A recall call's result may be stored away from its turn, after other items of the same reply.
    return handed.is_own_turn and handed.names[0] in stored.label.keys[1:]

"""What a session keeps although its host's history lacks it. No I/O.

There are two such cases alone: the host has said that it trims, or it has put a summary there.
"""

from bisect import bisect_left
from collections.abc import Sequence

from keepline.client.sync.matching import HandedPiece, History, Matching, Pair
from keepline.client.sync.tree import Slot

_LONGEST_OPENING = 8


def match(branch: Sequence[Slot], history: History) -> Matching:
    matching = Matching(branch, history)
    if history.summary is not None and history.is_certain and matching.stored:
        _keep_summarised(matching, branch, history.summary)
    else:
        matching.pairs = matching.paired(0, 0)
        if history.keep_trimmed and history.is_certain:
            _keep_trimmed(matching)
    return matching


def _keep_summarised(matching: Matching, branch: Sequence[Slot], summary: range) -> None:
    """The history has a head, the summary and a tail. The originals are the stored pieces before the tail."""
    handed, starts = matching.handed, [piece.start for piece in matching.handed]
    first, end = bisect_left(starts, summary.start), bisect_left(starts, summary.stop)
    at, to = _start_of_tail(matching, branch, first, end)
    held, new = _places_of(matching, [*range(first), *range(end, to)], at)
    gone, instead = _changed(matching, held, [n for n in new if n < first], at)
    placed = {place: handed[n] for n, place in held.items()} | {place: handed[n] for n, place in instead.items()}
    pieces: list[HandedPiece] = []
    for place in range(at):
        if place not in gone:
            matching.pairs.append(Pair(place, len(pieces), is_kept=place not in placed))
        if place in placed:
            pieces.append(placed[place])
    inserted = [handed[n] for n in new if n not in instead]
    if first < end == to and 0 < at < len(matching.stored):
        # Emptied places between the originals and the tail are the tail's, unless pieces of the head now fill them.
        after = matching.stored[at].start if inserted else matching.stored[at - 1].end
        matching.summary = _digest(handed[end - 1]), branch[after].ref
    matching.handed = [*pieces, *inserted, *handed[to:]]
    matching.pairs += matching.paired(at, len(pieces) + len(inserted))


def _start_of_tail(matching: Matching, branch: Sequence[Slot], first: int, end: int) -> tuple[int, int]:
    """Its index among the stored pieces, and among the handed ones. A summary that has no tail begins one itself."""
    stored, handed = matching.stored, matching.handed
    if first == end:
        return len(stored), first
    labels, digest = (slot.place.first.label for slot in reversed(branch)), _digest(handed[end - 1])
    if ref := next((label.summary[1] for label in labels if label.summary and label.summary[0] == digest), 0):
        return bisect_left([branch[piece.start].ref for piece in stored], ref), end
    for to in range(end - 1, len(handed)):
        # People repeat themselves more than models do, so only the summary or a turn tells where the tail is.
        runs = ((matching.run(at, to), at) for at in matching.copies(to, 0))
        run, at = max(runs, default=(0, 0)) if to < end or handed[to].gist.is_turn else (0, 0)
        if run:
            start = end if to >= end else first
            while at and to > start and _may_be(matching, at - 1, to - 1):
                at, to = at - 1, to - 1
            return at, to
    return len(stored), first


def _may_be(matching: Matching, at: int, to: int) -> bool:
    """Whether a handed piece is a stored one, perhaps changed."""
    return matching.stored[at].label.role == matching.handed[to].gist.role or matching.is_same(at, to)


def _places_of(matching: Matching, pieces: Sequence[int], at: int) -> tuple[dict[int, int], list[int]]:
    """For those of some handed pieces that are among the originals, their places. Then the others."""
    places: dict[int, int] = {}
    taken, last = set[int](), -1
    for n in pieces:
        found = [one for one in {*matching.copies(n, 0), *matching.copies(n, last + 1)} - taken if one < at]
        if found := [place for place in found if matching.is_same(place, n)]:
            places[n] = last = min(found, key=lambda place: (place < last, place))
            taken.add(last)
    return places, [n for n in pieces if n not in places]


def _changed(matching: Matching, held: dict[int, int], new: Sequence[int], at: int) -> tuple[set[int], dict[int, int]]:
    """The originals that go, and the place among them of each new piece of the head that finds one.

    A new piece may be a changed original. Nothing tells which, so all of its kind between its neighbours go.
    """
    stored, taken = matching.stored, set(held.values())
    gone: set[int] = set()
    instead: dict[int, int] = {}
    if matching.handed and matching.handed[0].gist.is_system:
        # No summary stands for the opening system text.
        opening = next((place for place in range(at) if stored[place].label.role != "s"), at)
        gone.update(set(range(opening)) - taken)
    for n in new:
        gist = matching.handed[n].gist
        start = next((held[before] + 1 for before in reversed(range(n)) if before in held), 0)
        between = range(start, min((place for place in taken if place >= start), default=at))
        alike = [place for place in between if stored[place].label.role == gist.role]
        if gist.answers:
            alike = [place for place in alike if gist.cleared_key in stored[place].label.keys] or alike[:1]
        # An older release's labels have no role.
        alike = alike or [place for place in between if not stored[place].label.role and place not in gone][:1]
        gone.update(alike)
        if free := [place for place in alike if place not in instead.values()]:
            instead[n] = free[0]
    return gone, instead


def _digest(piece: HandedPiece) -> str:
    return piece.messages[-1].fingerprint.digest


def _keep_trimmed(matching: Matching) -> None:
    """What the history lacks before the first turn that it has, unless it may have changed something there."""
    pairs = matching.pairs
    if pairs and pairs[-1].stored == len(matching.stored) - 1:
        # Models repeat themselves, so the first turn of a trimmed history may have been paired with an older one.
        # Only a history that goes on from the session's end is read so: any other may have gone back.
        for n in reversed(range(len(pairs) - 1)):
            later, handed = pairs[n + 1], pairs[n].handed
            is_opening = not any(piece.gist.is_turn for piece in matching.handed[: min(handed + 1, _LONGEST_OPENING)])
            if not is_opening and handed == later.handed - 1 and matching.is_same(later.stored - 1, handed):
                pairs[n] = Pair(later.stored - 1, handed)
    first = next((n for n, pair in enumerate(pairs) if matching.handed[pair.handed].gist.is_turn), len(pairs) - 1)
    if first < 0:
        return
    opening, end, handed = pairs[: first + 1], pairs[first].stored, pairs[first].handed
    paired = {pair.stored: pair for pair in opening}
    known = {pair.handed for pair in opening}
    if any(n not in known and not matching.handed[n].gist.is_system for n in range(handed)):
        return
    lacking = [m for m in range(end) if m not in paired and matching.stored[m].label.role != "s"]
    is_note = bool(lacking) and all(matching.stored[m].label.role == "u" for m in lacking)
    if is_note and any(matching.stored[m].label.role == "u" for m in paired if m < lacking[0]):
        return
    kept = (Pair(m, next(pair.handed for pair in opening if pair.stored > m), True) for m in lacking)
    matching.pairs = sorted([*kept, *pairs])

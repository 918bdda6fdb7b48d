"""One session's history, as the pure code reads it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from operator import itemgetter
from typing import Literal, Protocol

import msgspec
from msgspec.structs import replace

from keepline.pipeline.classify.join import result_labels
from keepline.schemas.records import Item, Part


class Edit(msgspec.Struct, frozen=True, array_like=True):
    """An event that changes which earlier ones count, with its ref resolved.

    A `retract` holds on every branch. A `drop`, and a message that replaces another, belong to the branch on which
    they were published, so a rewind to before them undoes them.
    """

    position: int
    kind: Literal["retract", "rewind", "drop", "replace"]
    first: int
    last: int
    result: int | None = None


class SessionLog(Protocol):
    def item(self, position: int) -> Item: ...

    def items(self, first: int, last: int) -> Iterator[Item]: ...

    def payload(self, item: Item) -> bytes: ...

    def edits(self) -> Sequence[Edit]: ...


class Lineage:
    """Which events count at `head`: those that no rewind has left behind, and that nothing hides."""

    def __init__(self, edits: Sequence[Edit], head: int) -> None:
        made = [edit for edit in edits if edit.position <= head]
        self.last_edit = made[-1].position if made else 0
        self.spans = _spans([edit for edit in made if edit.kind == "rewind"], head)
        retracts = [edit for edit in made if edit.kind == "retract"]
        own = [edit for edit in made if edit.kind in ("drop", "replace") and _within(self.spans, edit.position)]
        self._changes = [*retracts, *own]
        self._hidden_results = {(edit.first, edit.result) for edit in retracts if edit.result is not None}
        self._retracted = _merged([(edit.first, edit.last) for edit in retracts if edit.result is None])
        # For each message that was replaced, the position of the event that is shown in its place.
        self.replacements = {
            place: source for place, source in _last_replacements(own).items() if not self.is_retracted(source)
        }
        # A replacement is shown in another's place, and so not in its own.
        gone = [(edit.first, edit.last) for edit in own]
        self._removed = _merged([*gone, *((edit.position, edit.position) for edit in own if edit.kind == "replace")])

    def is_retracted(self, position: int, result: int | None = None) -> bool:
        return _within(self._retracted, position) or (position, result) in self._hidden_results

    def is_removed(self, position: int) -> bool:
        """Whether this branch has dropped the event, or shows it in another's place."""
        return position not in self.replacements and _within(self._removed, position)

    def hides(self, position: int, result: int | None = None) -> bool:
        return self.is_retracted(position, result) or self.is_removed(position)

    def retracts_any_of(self, position: int) -> bool:
        return self.is_retracted(position) or any(position == hidden for hidden, _ in self._hidden_results)

    def hides_any_of(self, position: int) -> bool:
        return self.retracts_any_of(position) or self.is_removed(position)

    def extend_to(self, head: int) -> None:
        """For a later head, with no edit in between."""
        self.spans[-1] = (self.spans[-1][0], head)

    def spans_within(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        """The parts of a range that no rewind has left behind."""
        for start, end in self.spans[bisect_left(self.spans, first, key=itemgetter(1)) :]:
            if start > last:
                return
            yield max(start, first), min(end, last)

    def count(self, first: int, last: int) -> int:
        return sum(end - start + 1 for start, end in self.spans_within(first, last))

    def forwards(self, first: int, last: int) -> Iterator[int]:
        """The positions in a range that count."""
        for start, end in self.spans_within(first, last):
            yield from filterfalse(self.hides, range(start, end + 1))

    def backwards(self, last: int) -> Iterator[int]:
        """The positions that count, from `last` down."""
        for start, end in reversed(self.spans[: bisect_right(self.spans, last, key=itemgetter(0))]):
            yield from filterfalse(self.hides, range(min(end, last), start - 1, -1))

    def up_to(self, position: int) -> tuple[int, list[Edit]]:
        """Equal for two branches of a session on which the same events count up to a position.

        It is the branch's last position that is no later, with the later edits that reach back to that.
        """
        spans = bisect_right(self.spans, position, key=itemgetter(0))
        last = min(self.spans[spans - 1][1], position) if spans else 0
        later = [edit for edit in self._changes if edit.position > last]
        # Retracting a replacement empties the place in which that was shown.
        sources = [edit.position for edit in self._changes if edit.kind == "replace" and edit.first <= last]
        return last, [
            edit
            for edit in later
            if edit.first <= last or (edit.kind == "retract" and any(edit.first <= at <= edit.last for at in sources))
        ]

    def includes(self, position: int) -> bool:
        return _within(self.spans, position) and not self.hides(position)

    def is_left_behind(self, position: int) -> bool:
        return not _within(self.spans, position)

    def changes_to(self, first: int, last: int) -> set[Edit]:
        """The retracts, drops and replacements in force that touch a range."""
        return {edit for edit in self._changes if edit.first <= last and first <= edit.last}

    def shown(self, log: SessionLog) -> SessionLog:
        """`log` with each replacement in its place, and with no result quoting a call that is hidden or replaced."""
        return _Edited(log, self) if self._changes and not isinstance(log, _Edited) else log

    def items(self, log: SessionLog, after: int = 0) -> Iterator[Item]:
        log = self.shown(log)
        for first, last in self.spans:
            if last > after:
                yield from (item for item in log.items(max(first, after + 1), last) if not self.hides(item.position))


class _Edited:
    def __init__(self, log: SessionLog, lineage: Lineage) -> None:
        self._log, self._lineage = log, lineage

    def item(self, position: int) -> Item:
        return self._in_place_of(self._log.item(position))

    def items(self, first: int, last: int) -> Iterator[Item]:
        return map(self._in_place_of, self._log.items(first, last))

    def payload(self, item: Item) -> bytes:
        return self._log.payload(item)

    def edits(self) -> Sequence[Edit]:
        return self._log.edits()

    def _in_place_of(self, item: Item) -> Item:
        if (source := self._lineage.replacements.get(item.position)) is not None:
            new = self._log.item(source)
            turn = (item.turn or item.position) if new.reading.role == "assistant" else 0
            item = replace(new, position=item.position, step=item.step, turn=turn, replaces=0)
        if any(map(self._has_an_edited_call, item.reading.parts)):
            parts = (self._joined_again(one) if self._has_an_edited_call(one) else one for one in item.reading.parts)
            item = replace(item, reading=replace(item.reading, parts=tuple(parts)))
        return item

    def _has_an_edited_call(self, part: Part) -> bool:
        return part.call_at > 0 and (part.call_at in self._lineage.replacements or self._lineage.hides(part.call_at))

    def _joined_again(self, result: Part) -> Part:
        """A result was stored with its call's labels, which quote the arguments as they were then."""
        if not self._lineage.hides(result.call_at):
            for part in self._log.item(self._lineage.replacements[result.call_at]).reading.parts:
                if part.kind == "call" and part.call_id == result.call_id:
                    return replace(result, joined=result_labels(result.own, part.labels))
        return replace(result, joined=replace(result.labels, summary=""))


def _last_replacements(edits: Sequence[Edit]) -> dict[int, int]:
    """Of each place, unless it was dropped since."""
    sources = {edit.first: edit.position for edit in edits if edit.kind == "replace"}
    places = sorted(sources)
    for drop in (edit for edit in edits if edit.kind == "drop"):
        for place in places[bisect_left(places, drop.first) : bisect_right(places, drop.last)]:
            if sources.get(place, drop.position) < drop.position:
                del sources[place]
    return sources


def _spans(rewinds: Sequence[Edit], head: int) -> list[tuple[int, int]]:
    spans = []
    for rewind in reversed(rewinds):
        if rewind.position <= head:
            spans.append((rewind.position, head))
            head = rewind.last
    spans.append((1, head))
    return [(first, last) for first, last in reversed(spans) if first <= last]


def _merged(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        else:
            merged.append((first, last))
    return merged


def _within(ranges: list[tuple[int, int]], position: int) -> bool:
    after = bisect_right(ranges, position, key=itemgetter(0))
    return after > 0 and position <= ranges[after - 1][1]


def result_indexes(item: Item) -> list[int]:
    return [index for index, part in enumerate(item.reading.parts) if part.kind == "result"]


def part_ref(item: Item, index: int) -> str:
    """The shortest ref that expands to a part: its event's, unless it is a result among other parts."""
    parts = item.reading.parts
    if len(parts) == 1 or parts[index].kind != "result":
        return str(item.position)
    return f"{item.position}.{sum(part.kind == 'result' for part in parts[: index + 1])}"

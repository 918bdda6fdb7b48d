"""One session's history, as the pure code reads it."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Literal, Protocol

import msgspec

from keepline.schemas.records import Item


class Edit(msgspec.Struct, frozen=True, array_like=True):
    """A `retract` or `rewind` event, with its ref resolved."""

    position: int
    kind: Literal["retract", "rewind"]
    first: int
    last: int
    result: int | None = None


class SessionLog(Protocol):
    def item(self, position: int) -> Item: ...

    def items(self, first: int, last: int) -> Iterator[Item]: ...

    def payload(self, item: Item) -> bytes: ...

    def edits(self) -> Sequence[Edit]: ...


class Lineage:
    """Which events count at `head`: those that no rewind has left behind and no retract hides."""

    def __init__(self, edits: Sequence[Edit], head: int) -> None:
        in_force = [edit for edit in edits if edit.position <= head]
        self.last_edit = in_force[-1].position if in_force else 0
        retracts = self._retracts = [edit for edit in in_force if edit.kind == "retract"]
        self._hidden_results = {(edit.first, edit.result) for edit in retracts if edit.result is not None}
        self._hidden = _merged([(edit.first, edit.last) for edit in retracts if edit.result is None])
        self.spans = _spans([edit for edit in in_force if edit.kind == "rewind"], head)

    def hides(self, position: int, result: int | None = None) -> bool:
        return _within(self._hidden, position) or (position, result) in self._hidden_results

    def hides_any_of(self, position: int) -> bool:
        return self.hides(position) or any(position == hidden for hidden, _ in self._hidden_results)

    def hides_before(self, position: int) -> bool:
        return bool(self._hidden) and self._hidden[0][0] < position

    def extend_to(self, head: int) -> None:
        """For a later head, with no edit in between."""
        self.spans[-1] = (self.spans[-1][0], head)

    def includes(self, position: int) -> bool:
        return _within(self.spans, position) and not self.hides(position)

    def covers(self, first: int, last: int, since: int) -> bool:
        """Whether a range is as it was at the position `since`: no retract after that has hidden any of it."""
        return not any(edit.position > since and edit.first <= last and first <= edit.last for edit in self._retracts)

    def items(self, log: SessionLog, after: int = 0) -> Iterator[Item]:
        for first, last in self.spans:
            if last > after:
                yield from (item for item in log.items(max(first, after + 1), last) if not self.hides(item.position))


def eras(edits: Sequence[Edit], head: int) -> Iterator[tuple[int, int]]:
    """Newest first: each edit's position, then 0, with the position up to which later edits changed nothing."""
    untouched = head
    for edit in reversed([edit for edit in edits if edit.position <= head]):
        yield edit.position, untouched
        untouched = min(untouched, edit.last if edit.kind == "rewind" else edit.first - 1)
    yield 0, untouched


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
    after = bisect_right(ranges, position, key=lambda bounds: bounds[0])
    return after > 0 and position <= ranges[after - 1][1]


def result_indexes(item: Item) -> list[int]:
    return [index for index, part in enumerate(item.reading.parts) if part.kind == "result"]


def part_ref(item: Item, index: int) -> str:
    """The shortest ref that expands to a part: its event's, unless it is a result among other parts."""
    parts = item.reading.parts
    if len(parts) == 1 or parts[index].kind != "result":
        return str(item.position)
    return f"{item.position}.{sum(part.kind == 'result' for part in parts[: index + 1])}"

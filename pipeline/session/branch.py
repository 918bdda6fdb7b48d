"""The events of a session that count at one head, as the record and the prompt read them."""

from collections.abc import Iterator

from msgspec.structs import replace

from keepline.pipeline.formats.bodies import brief_message, delivered_message, read_brief, read_delivered
from keepline.pipeline.formats.messages import part_text
from keepline.pipeline.formats.neutral import Message
from keepline.pipeline.formats.unknown import message_of
from keepline.pipeline.session.log import Lineage, SessionLog, result_indexes
from keepline.pipeline.session.quoting import Quoting
from keepline.schemas.records import Item, Labels, Part
from keepline.schemas.refs import Ref, parse_ref

# A step's items and messages are wanted by several readers, one soon after the other, and then not for long.
_ITEMS_KEPT, _MESSAGES_KEPT, _LARGEST_KEPT_BYTES = 12, 8, 64 * 1024


class Branch:
    """It stays true as events are added, until the session's next edit."""

    def __init__(self, log: SessionLog, head: int, use_labels: bool = True) -> None:
        """Without `use_labels`, every part is an ordinary one. That measures what the labels contribute."""
        self.lineage, self.use_labels = Lineage(log.edits(), head), use_labels
        self.log, self._quoting = self.lineage.shown(log), Quoting(log, self.lineage)
        self._items: dict[int, Item] = {}
        self._messages: dict[int, Message] = {}

    def items(self, first: int, last: int) -> Iterator[Item]:
        """Those in a range of positions that count and are sound."""
        lineage = self.lineage
        if last > lineage.spans[-1][1]:
            lineage.extend_to(last)
        for start, end in lineage.spans_within(first, last):
            is_known = start in self._items and end in self._items
            for item in (
                map(self.item, range(start, end + 1)) if is_known else map(self._kept, self.log.items(start, end))
            ):
                if not item.rejected and not (lineage.last_edit and lineage.hides(item.position)):
                    yield item

    def item(self, position: int) -> Item:
        return self._items.get(position) or self._kept(self.log.item(position))

    def _kept(self, item: Item) -> Item:
        if len(self._items) == _ITEMS_KEPT:
            del self._items[next(iter(self._items))]
        item = self._items[item.position] = item if self.use_labels else _unlabelled(item)
        return item

    def indexes_at(self, ref: Ref) -> list[int]:
        """The parts that a `pin` or an `unpin` with this ref means. Thinking belongs to its turn, and is not one."""
        item = self.log.item(ref.first)
        if item.rejected or self.lineage.hides(ref.first):
            return []
        named = range(len(item.reading.parts)) if ref.result is None else result_indexes(item)[ref.result - 1 :][:1]
        return [index for index, part in self.parts(item) if index in named and part.kind != "thinking"]

    def parts(self, item: Item) -> list[tuple[int, Part]]:
        """Each with its index, less the results that were retracted or that quote something hidden."""
        if not self.lineage.last_edit:
            return list(enumerate(item.reading.parts))
        parts, results = [], 0
        for index, part in enumerate(item.reading.parts):
            results += part.kind == "result"
            if part.kind != "result" or not (
                self.lineage.is_retracted(item.position, results) or self._quoting.shows_hidden(item, index)
            ):
                parts.append((index, part))
        return parts

    def shares_passed_by(self, rewind: Item) -> list[Item]:
        """An agent takes back its own history. What teammates sent meanwhile was still sent."""
        assert rewind.reading.directive
        target, shares = parse_ref(rewind.reading.directive.ref, rewind.position - 1).last, [rewind]
        while shares[-1].share_before > target:
            shares.append(self.log.item(shares[-1].share_before))
        return [one for one in reversed(shares[1:]) if not one.rejected and not self.lineage.hides(one.position)]

    def message(self, position: int, item: Item | None = None) -> Message:
        """A caller that has the item saves reading it again."""
        if (message := self._messages.get(position)) is None:
            item = item or self.item(position)
            message = _message_in(item, self.log.payload(item))
            if item.bytes > _LARGEST_KEPT_BYTES:
                return message
            if len(self._messages) == _MESSAGES_KEPT:
                del self._messages[next(iter(self._messages))]
            self._messages[position] = message
        return message

    def text(self, position: int, index: int, item: Item | None = None) -> str:
        return part_text(self.message(position, item).parts[index])


def _message_in(item: Item, payload: bytes) -> Message:
    if item.reading.kind == "share":
        return delivered_message(read_delivered(payload))
    return brief_message(read_brief(payload)) if item.reading.kind == "brief" else message_of(item.reading, payload)


def _unlabelled(item: Item) -> Item:
    parts = (
        replace(part, joined=Labels(part.labels.origin, tool=part.labels.tool, summary=part.labels.summary))
        for part in item.reading.parts
    )
    return replace(item, reading=replace(item.reading, parts=tuple(parts)))

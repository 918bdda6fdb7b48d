"""The blocks that a layout chooses from: the newest ones, and any older one that the record names."""

from itertools import islice

from msgspec.structs import replace

from keepline.pipeline.assemble import quotes, wording
from keepline.pipeline.assemble.blocks import PIN, Block
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.grouping import Grouping
from keepline.pipeline.assemble.layout import shorten
from keepline.pipeline.assemble.layout.supersede import with_later_events, without_replaced
from keepline.pipeline.assemble.ties import needed_by
from keepline.pipeline.record.lasting import Keep, Mark, Place
from keepline.pipeline.record.sizes import weight_of
from keepline.pipeline.record.structure import Structure

# How many events are read in search of a step's other end.
_LONGEST_STEP = 4096


class Sources:
    def __init__(self, structure: Structure, frame: Frame) -> None:
        self.structure, self.frame = structure, frame
        self._grouping = Grouping(frame, structure)
        for position in self._newest_positions():
            self._grouping.add(frame.item(position))
        open_at, blocks = self._grouping.open_at, self._grouping.blocks
        self._open = None if open_at is None else blocks[open_at].key
        self._current_from = len(blocks) - 1 if open_at is None else open_at
        # The parts that the newest blocks are tied to. They stay, whatever their age.
        self.held = needed_by(blocks[self._current_from :], structure.links, frame.format)
        self.keeps = keeps_in(structure, frame)
        for place in self.held:
            self.keeps[place] = "state"

    def is_open(self, block: Block) -> bool:
        return block.key == self._open and block.shape == "step"

    def newest(self) -> tuple[list[Block], list[Block]]:
        """The earlier ones, and those that the model is about to answer: from the open step on, or else the last."""
        blocks = with_later_events([marked(block, self.keeps) for block in self._grouping.blocks])
        blocks = [self._unless_repeated(without_replaced(self.frame, block)) for block in blocks]
        earlier, current = blocks[: self._current_from], blocks[self._current_from :]
        return [one for one in earlier if not one.is_opening], [one for one in current if not one.is_opening]

    def holding(self, place: Place) -> Block:
        """The block of an older part: its whole step, if it belongs to one."""
        frame, item = self.frame, self.frame.item(place[0])
        call_at = item.reading.parts[place[1]].call_at
        if start := item.turn or (call_at and frame.item(call_at).turn):
            grouping = self._new_grouping()
            for position in islice(frame.branch.lineage.forwards(start, self.structure.head), _LONGEST_STEP):
                later = frame.item(position)
                if grouping.blocks and (grouping.open_at != 0 or later.turn not in (0, start)):
                    break
                if not later.rejected:
                    grouping.add(later)
            for block in grouping.blocks:
                if any(entry.place == place for entry in block.entries):
                    return marked(block, self.keeps)
        return marked(self._alone(place), self.keeps)

    def _alone(self, place: Place) -> Block:
        grouping, item = self._new_grouping(), self.frame.item(place[0])
        grouping.add(item)
        for block in grouping.blocks:
            if any(entry.place == place for entry in block.entries):
                return block
        # A share is only announced, unless it is pinned.
        ref, entries = str(item.position), self.frame.entries(item)
        return quotes.quote(self.frame, (item.position, PIN), ref, wording.pinned_again(ref), entries)

    def _new_grouping(self) -> Grouping:
        """Its calls get ids that no other block of this layout has."""
        grouping = Grouping(self.frame, self.structure)
        grouping.call_ids = self._grouping.call_ids
        return grouping

    def _newest_positions(self) -> list[int]:
        """From the start of a step that lies further back than any that could stay whole."""
        frame, positions, weight, turns, beyond = self.frame, [], 0, 0, 0
        enough, protected = frame.policy.low_water * frame.budget, max(frame.policy.protected_turns, 1)
        for position in frame.branch.lineage.backwards(self.structure.head):
            if (item := frame.item(position)).rejected:
                continue
            positions.append(position)
            if item.reading.kind == "message":
                weight += sum([one.cost for one in frame.entries(item)])
            else:
                weight += weight_of(item.reading, frame.branch.parts(item), frame.format)
            turns += item.turn == position
            beyond += weight > enough
            if beyond > _LONGEST_STEP or (beyond and item.turn == position and turns >= protected):
                break
        return positions[::-1]

    def _unless_repeated(self, block: Block) -> Block:
        if block.is_lasting or block.is_opening or not self.structure.exchanges.is_a_repeat(block.first):
            return block
        return replace(block, why_gone="a later request and its outcome say the same")


def system_text(structure: Structure, frame: Frame) -> list[Block]:
    """The opening messages that always stay."""
    grouping, why = Grouping(frame, structure), "a newer one replaces it"
    marks, end = structure.lasting.marks, structure.opened_at or structure.head + 1
    keeps = _keeps_among({place: marks[place] for place in marks if place[0] < end}, structure.turns, frame)
    for position in sorted({position for (position, _), keep in keeps.items() if keep == "opening"}):
        grouping.add(frame.item(position))
    blocks = (marked(block, keeps) for block in grouping.blocks)
    return [
        block.with_entries(shorten.to_the_least(frame, block, entry, why) for entry in block.entries if not entry.keep)
        for block in blocks
    ]


def keeps_in(structure: Structure, frame: Frame) -> dict[Place, Keep]:
    """The parts that last in this format, and why."""
    return _keeps_among(structure.lasting.marks, structure.turns, frame)


def _keeps_among(marks: dict[Place, Mark], turns: int, frame: Frame) -> dict[Place, Keep]:
    usable = (None, frame.format)
    return {place: mark.keep for place, mark in marks.items() if mark.only_in in usable and not mark.has_expired(turns)}


def marked(block: Block, keeps: dict[Place, Keep]) -> Block:
    changed = [
        replace(entry, keep=keep) for entry in block.entries if (keep := keeps.get(entry.place, "")) != entry.keep
    ]
    return block.with_entries(changed)

"""Turning items into blocks, one item at a time. Nothing here changes a closed block."""

from collections.abc import Sequence

from msgspec.structs import replace

from keepline.pipeline.assemble import quotes, wording
from keepline.pipeline.assemble.blocks import INPUT, PIN, Block, Entry, cost_of, entries_in, media_in
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.formats.family import OWN_ID_PREFIX
from keepline.pipeline.record.structure import Structure
from keepline.schemas.limits import MAX_MESSAGE_PARTS
from keepline.schemas.records import Item, Reading
from keepline.schemas.refs import parse_ref

_LARGE_NATIVE_TOKENS = 64


class Grouping:
    """`structure` must have taken in each item before the grouping does."""

    def __init__(self, frame: Frame, structure: Structure, blocks: Sequence[Block] = (), open_at: int | None = None):
        self._frame, self._structure = frame, structure
        self.blocks, self.cost, self.media = list(blocks), cost_of(blocks), media_in(entries_in(blocks))
        # The place in `blocks` of the step that still takes results.
        self.open_at = open_at
        self.call_ids = {entry.shown_id for entry in entries_in(blocks) if entry.kind == "call"}

    def add(self, item: Item) -> None:
        reading = item.reading
        if reading.kind == "share":
            self._announce(item)
        elif reading.kind == "brief" and (entries := self._frame.entries(item)):
            self.append(quotes.quote(self._frame, (item.position, 0), str(item.position), "", entries, "brief"))
        elif reading.kind == "rewind":
            for share in self._frame.branch.shares_passed_by(item):
                self._announce(share)
        elif reading.kind == "message":
            entries = self._frame.entries(item)
            self.media += media_in(entries)
            others = [entry for entry in entries if entry.kind != "result"]
            if reading.role != "assistant":
                self._add_results([entry for entry in entries if entry.kind == "result"])
            if others and reading.role == "assistant":
                self._add_turn(item, others)
            elif others and reading.role == "tool" and self.open_at is not None:
                # What keepline does not know of an answer stays with the step that it follows.
                self._extend_step(item.position, others, 0, self.blocks[self.open_at].unanswered)
            elif others:
                self._add_input(item, others)

    def append(self, block: Block) -> None:
        self.blocks.append(block)
        self.cost += block.cost

    def show_again(self, pin: Item) -> None:
        """What a pin names comes back at the end unless it is shown whole, so earlier messages keep their bytes."""
        assert pin.reading.directive
        frame, ref = self._frame, parse_ref(pin.reading.directive.ref, pin.position - 1)
        shown = {one.index for one in entries_in(self.blocks) if one.position == ref.first and one.level == "full"}
        missing, item = set(frame.branch.indexes_at(ref)) - shown, frame.item(ref.first)
        if not (entries := [entry for entry in frame.entries(item) if entry.index in missing]):
            return
        self.media += media_in(entries)
        if item.reading.role in ("system", "user") and all(part.kind != "result" for part in item.reading.parts):
            entries[0], overhead = self._with_its_message(entries[0])
            self.append(Block((pin.position, PIN), "input", pin.position, tuple(entries), overhead))
        else:
            self.append(quotes.quote(frame, (pin.position, PIN), str(ref), wording.pinned_again(str(ref)), entries))

    def _announce(self, share: Item) -> None:
        if (directive := share.reading.directive) and not directive.ref:
            ref = str(share.position)
            lead = wording.shared(ref, directive.text)
            self.append(quotes.quote(self._frame, (share.position, 0), ref, lead, notice="share"))

    def _add_input(self, item: Item, entries: list[Entry]) -> None:
        if any(entry.labels.origin == "human" for entry in entries):
            self.open_at = None
        entries[0], overhead = self._with_its_message(entries[0])
        is_opening = self._structure.is_opening(item.position)
        self.append(Block((item.position, INPUT), "input", item.position, tuple(entries), overhead, is_opening))
        if is_opening:
            # A share may come before its receiver has started, whose system text still opens the prompt.
            self.blocks.sort(key=lambda block: not block.is_opening)

    def _add_turn(self, item: Item, entries: list[Entry]) -> None:
        if not self._goes_on(item):
            self.open_at = len(self.blocks)
            self.blocks.append(Block((item.position, 0), "step", item.position))
        assert self.open_at is not None
        entries = [self._named(entry) if entry.kind == "call" else entry for entry in entries]
        calls = [entry for entry in entries if entry.kind == "call"]
        overhead = self._frame.pricer.message(entries[0].item.reading) + sum(map(self._stand_in_cost, calls))
        self._extend_step(item.position, entries, overhead, (*self.blocks[self.open_at].unanswered, *calls))

    def _goes_on(self, item: Item) -> bool:
        """Whether the open step takes another event of its turn. A share may come between two, and must not cut it."""
        if self.open_at is None:
            return False
        step, later = self.blocks[self.open_at], self.blocks[self.open_at + 1 :]
        last, reading = step.entries[-1], item.reading
        if last.item.turn != item.turn or last.item.reading.format != reading.format or last.level != "full":
            return False
        is_unfinished = last.kind in ("call", "thinking") or bool(reading.prompt)
        has_room = len(step.entries) < MAX_MESSAGE_PARTS
        return has_room and (not later or (is_unfinished and all(block.notice for block in later)))

    def _named(self, call: Entry) -> Entry:
        own = call.shown_id
        if own in self.call_ids or own.startswith(OWN_ID_PREFIX) or not self._frame.writer.accepts_call_id(own):
            call = self._with_id(call, f"{OWN_ID_PREFIX}{call.position}_{call.index}")
        self.call_ids.add(call.shown_id)
        return call

    def _with_id(self, entry: Entry, shown_id: str) -> Entry:
        if shown_id == entry.shown_id:
            return entry
        size = replace(entry.size, framing=self._frame.count(shown_id))
        cost = self._frame.pricer.part(entry.kind, size, entry.item.reading.format)
        return replace(entry, shown_id=shown_id, size=size, cost=cost)

    def _add_results(self, results: list[Entry]) -> None:
        step = None if self.open_at is None else self.blocks[self.open_at]
        unanswered, answers, refund = list(step.unanswered if step else ()), list[Entry](), 0
        for result in results:
            wanted = (result.part.call_at, result.part.call_id)
            if call := next((one for one in unanswered if (one.position, one.part.call_id) == wanted), None):
                unanswered.remove(call)
                answers.append(self._with_id(result, call.shown_id))
                refund += self._stand_in_cost(call)
            elif step and _answers_what_is_unread(step, result):
                answers.append(result)
            else:
                lead = wording.quoted_result(result)
                self.append(quotes.quote(self._frame, result.place, result.ref, lead, [result]))
        if answers:
            answers[0], overhead = self._with_its_message(answers[0])
            self._extend_step(answers[0].position, answers, overhead - refund, tuple(unanswered))

    def _extend_step(self, position: int, entries: list[Entry], overhead: int, unanswered: tuple[Entry, ...]) -> None:
        assert self.open_at is not None
        step = self.blocks[self.open_at]
        self.cost += overhead + sum([entry.cost for entry in entries])
        self.blocks[self.open_at] = replace(
            step,
            last=position,
            entries=(*step.entries, *entries),
            overhead=step.overhead + overhead,
            unanswered=unanswered,
        )

    def _with_its_message(self, first: Entry) -> tuple[Entry, int]:
        """A message's first entry, and what the message costs beside its entries."""
        reading, price = first.item.reading, self._frame.pricer.message
        if reading.native_tokens <= _LARGE_NATIVE_TOKENS:
            return first, price(reading)
        bare = price(replace(reading, native_tokens=0))
        return replace(first, cost=first.cost + price(reading) - bare, carries_message=True), bare

    def _stand_in_cost(self, call: Entry) -> int:
        frame, text = self._frame, wording.stand_in(call.labels)
        return frame.remembered(("stand-in", text), _price_of_result, frame, text) + call.size.framing


def _price_of_result(frame: Frame, text: str) -> int:
    return frame.pricer.message(Reading(role="tool")) + frame.price_own("result", frame.count(text))


def _answers_what_is_unread(step: Block, result: Entry) -> bool:
    """The join found its call in a block of a new type, and so knows no tool's name."""
    at = result.part.call_at
    return not result.labels.tool and any(entry.position == at and entry.kind == "thinking" for entry in step.entries)

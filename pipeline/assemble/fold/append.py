"""Adding a message to the view. Nothing here changes a closed block."""

from msgspec.structs import replace

from keepline.pipeline.assemble import eviction_rules as rules
from keepline.pipeline.assemble.eviction_rules import Keep
from keepline.pipeline.assemble.state import quotes, wording
from keepline.pipeline.assemble.state.blocks import Block, Entry
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.formats.fields import json_text
from keepline.pipeline.formats.messages import part_text
from keepline.pipeline.session.log import Lineage, part_ref
from keepline.pipeline.session.standing_rules import lasts_whole
from keepline.schemas.headers import KEEP_UNKNOWN
from keepline.schemas.limits import MAX_MESSAGE_PARTS
from keepline.schemas.records import Item, Labels, Reading

_LARGE_NATIVE_TOKENS = 64
_KEEP_BY_TOPIC: dict[str, Keep] = {
    "system": "system",
    "instructions": "instructions",
    "constraint": "constraint",
    "request": "human",
    "skill": "skill",
    "plan": "plan",
}


def add_message(view: View, frame: Frame, item: Item, lineage: Lineage) -> None:
    entries = entries_of(frame, item)
    results = [entry for entry in entries if entry.kind == "result"]
    results = [entry for number, entry in enumerate(results, 1) if not lineage.hides(item.position, number)]
    others = [entry for entry in entries if entry.kind != "result"]
    if item.reading.role == "assistant":
        if others:
            _add_turn(view, frame, item, others)
        return
    _hear_rules(view, frame, item, [*results, *others])
    if results:
        _add_results(view, frame, item, results, lineage)
    step = view.open_step()
    if others and item.reading.role == "tool" and step and step.shape == "step":
        # What keepline does not know of an answer stays with the step that it follows.
        step.last = item.position
        for entry in others:
            view.add_entry(step, entry)
    elif others:
        add_input(view, frame, item, others)


def entries_of(frame: Frame, item: Item) -> list[Entry]:
    reading = item.reading
    entries = []
    for index, part in enumerate(reading.parts):
        labels = part.labels if frame.policy.use_labels else _unlabelled(part.labels)
        cost = frame.pricer.part(part.kind, part.size, reading.format)
        ref = part_ref(item, index)
        entry = Entry(
            item.position, index, ref, part.kind, reading.format, part.size, labels, part.preview, part.strings,
            part.digest, cost, call_id=part.call_id,
        )  # fmt: skip
        if labels.half_life != "step" and part.kind not in ("call", "thinking"):
            entry.keep = _keep(labels)
        entries.append(entry)
    return entries


def add_input(view: View, frame: Frame, item: Item, entries: list[Entry], position: int = 0) -> None:
    from_person = [entry for entry in entries if entry.labels.origin == "human"]
    if from_person and not position:
        view.open = 0
        _note_first_request(view, from_person)
    view.opening = view.opening and item.reading.role == "system"
    if not position and view.exchange_has_step and (from_person or _follows_an_answer(view, entries)):
        view.exchange, view.exchange_has_step = view.numbered + 1, False
    block = view.add_block("input", position or item.position)
    block.asks = item.reading.role == "user" and not view.exchange_has_step and not position
    block.opening = view.opening
    if block.opening and view.blocks[-2:-1] and not view.blocks[-2].opening:
        # Ahead of the shares that were delivered before it.
        view.blocks.sort(key=lambda other: not other.opening)
        view.log.place += 1
    _add_message_overhead(view, frame, block, item.reading, entries[0])
    for entry in entries:
        if block.opening and (entry.keep in ("system", "snapshot") or not frame.policy.use_labels):
            entry.keep = "opening"
        view.add_entry(block, entry)


def add_quoted(view: View, frame: Frame, block: Block, entry: Entry) -> None:
    entry.cost = quoted_cost(frame, entry)
    view.add_entry(block, entry)


def forget_hidden_call(result: Entry, lineage: Lineage) -> None:
    """A result's summary quotes its call. Shown apart from it, the call may be one that was retracted."""
    if result.kind == "result" and lineage.hides_before(result.position):
        result.labels = replace(result.labels, summary="")


def quoted_cost(frame: Frame, entry: Entry) -> int:
    return frame.pricer.part("result", replace(entry.size, framing=0, native=0), None)


def stand_in_cost(frame: Frame, call: Entry) -> int:
    framing = call.size.framing if call.shown_id == call.call_id else frame.count(call.shown_id)
    return frame.stand_in_cost(wording.stand_in(call.labels)) + framing


def _unlabelled(labels: Labels) -> Labels:
    return Labels(labels.origin, tool=labels.tool, summary=labels.summary)


def _keep(labels: Labels) -> Keep:
    if labels.half_life == "snapshot":
        return "snapshot"
    if labels.topic in ("request", "constraint") and labels.origin == "human":
        return "constraint" if lasts_whole(labels) else "human"
    if labels.topic == "request" and labels.half_life == "session":
        return "constraint"
    return _KEEP_BY_TOPIC.get(labels.topic) or ("pinned" if labels.half_life == "session" else "plan")


def _add_turn(view: View, frame: Frame, item: Item, entries: list[Entry]) -> None:
    view.opening, view.exchange_has_step = False, True
    step = view.open_step()
    if step is None or not _is_uninterrupted(view, step, item.reading) or not _continues(step, item.reading):
        view.turns += 1
        step = view.add_block("step", item.position)
        step.prompt, view.open = item.reading.prompt, step.number
    step.last = item.position
    view.add_overhead(step, frame.pricer.message(item.reading))
    for entry in entries:
        view.uses_thinking |= entry.kind == "thinking" and entry.format == frame.format
        if entry.kind == "call":
            _name_call(view, frame, entry)
            entry.cost += stand_in_cost(frame, entry)
        view.add_entry(step, entry)


def _is_uninterrupted(view: View, step: Block, reading: Reading) -> bool:
    """A share may be delivered between two events of one turn, and must not cut it in two."""
    later = view.blocks[view.open_at() + 1 :]
    unfinished = step.entries[-1].kind in ("call", "thinking") or (bool(step.prompt) and step.prompt == reading.prompt)
    return not later or (unfinished and all(block.shape == "quote" and not block.entries for block in later))


def _continues(step: Block, reading: Reading) -> bool:
    """One Responses turn is several events, and some hosts log an Anthropic turn block by block.

    An answer to another prompt is another turn: its thinking was made under a prefix that holds this step.
    """
    last = step.entries[-1]
    return (
        step.shape == "step"
        and reading.prompt in ("", step.prompt)
        and reading.format != "openai-chat"
        and last.format == reading.format
        and all(entry.kind != "result" for entry in step.entries)
        and last.level == "full"
        and len(step.entries) < MAX_MESSAGE_PARTS
    )


def _name_call(view: View, frame: Frame, call: Entry) -> None:
    shown = call.call_id
    if shown in view.shown_ids or shown.startswith(quotes.ID_PREFIX) or not frame.writer.accepts_call_id(shown):
        shown = f"{quotes.ID_PREFIX}{call.position}_{call.index}"
    call.shown_id = shown
    view.shown_ids.add(shown)
    _price_with_id(frame, call)


def _price_with_id(frame: Frame, entry: Entry) -> None:
    if entry.shown_id != entry.call_id:
        entry.size = replace(entry.size, framing=frame.count(entry.shown_id))
        entry.cost = frame.pricer.part(entry.kind, entry.size, entry.format)


def _add_results(view: View, frame: Frame, item: Item, results: list[Entry], lineage: Lineage) -> None:
    view.opening = False
    step = view.open_step()
    unanswered: dict[str, list[Entry]] = {}
    for entry in reversed(step.entries if step else []):
        if entry.kind == "call" and not entry.answered:
            unanswered.setdefault(entry.call_id, []).append(entry)
    for result in results:
        if step and not unanswered.get(result.call_id) and _may_answer_unread(frame, step, result):
            result.shown_id, step.last = result.call_id, item.position
            view.add_entry(step, result)
            continue
        if step is None or not unanswered.get(result.call_id):
            forget_hidden_call(result, lineage)
            lead = wording.quoted_result(result)
            block = quotes.add_quote(view, frame, item.position, quotes.expand_arguments(result.ref), lead)
            add_quoted(view, frame, block, result)
            continue
        call = unanswered[result.call_id].pop()
        call.answered, result.shown_id = True, call.shown_id
        if step.shape == "quote":
            add_quoted(view, frame, step, result)
        else:
            refund = stand_in_cost(frame, call)
            call.cost -= refund
            view.charge(step, -refund)
            _price_with_id(frame, result)
            if step.last != item.position:
                _add_message_overhead(view, frame, step, item.reading, result)
            view.add_entry(step, result)
        step.last = item.position


def _may_answer_unread(frame: Frame, step: Block, result: Entry) -> bool:
    """Whether a proxy's step may hold its call unseen: in a block of a new type that has its id, or in a reference."""
    for entry in step.entries if step.shape == "step" else ():
        is_unread = entry.kind == "thinking" and entry.format == result.format
        if is_unread and KEEP_UNKNOWN in frame.log.item(entry.position).headers:
            block = frame.part(entry).native or {}
            is_reference = bool(block.get("id")) and block.get("type") in (None, "item_reference")
            if is_reference or json_text(result.call_id) in json_text(block):
                return True
    return False


def _add_message_overhead(view: View, frame: Frame, block: Block, reading: Reading, first: Entry) -> None:
    cost = frame.pricer.message(reading)
    if reading.native_tokens > _LARGE_NATIVE_TOKENS:
        bare = frame.pricer.message(replace(reading, native_tokens=0))
        first.cost, first.carries_message, cost = first.cost + cost - bare, True, bare
    view.add_overhead(block, cost)


def _follows_an_answer(view: View, entries: list[Entry]) -> bool:
    """A host without function calling hands results back as user messages, and one that compacts its history goes
    on with the same work. Neither starts an exchange."""
    last = next((block for block in reversed(view.blocks) if block.shape == "step"), None)
    starts = (entry.labels.origin != "tool" and entry.labels.slot != "compaction" for entry in entries)
    return last is not None and last.is_answer and any(starts)


def _hear_rules(view: View, frame: Frame, item: Item, entries: list[Entry]) -> None:
    for entry in entries:
        if entry.labels.origin == "human" and entry.kind != "media" and frame.policy.use_labels:
            text = part_text(frame.message(item).parts[entry.index])
            for position in view.rules.hear(item.position, text, entry.labels):
                view.note_gave_way(str(position))


def _note_first_request(view: View, from_person: list[Entry]) -> None:
    if not view.first_request and any(len(entry.preview) >= rules.SUBSTANTIAL_CHARS for entry in from_person):
        view.first_request = from_person[0].position

"""From a block to the neutral messages that show it. Payloads are read here, for what is shown only."""

from itertools import groupby

from msgspec.structs import replace

from keepline.pipeline.assemble import wording
from keepline.pipeline.assemble.blocks import Block, Entry
from keepline.pipeline.assemble.excerpt import excerpt
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.formats.family import OWN_ID_PREFIX
from keepline.pipeline.formats.messages import part_text
from keepline.pipeline.formats.neutral import Call, Media, Message, NeutralPart, Result, Text, Thinking
from keepline.pipeline.session.item_text import expanded_part


def show(block: Block, frame: Frame, with_reasoning: bool = True) -> list[Message]:
    if block.shape == "outcome":
        return [Message("assistant", (Text(block.lead),))]
    entries = [entry for entry in block.entries if entry.level != "folded"]
    events = [list(group) for _, group in groupby(entries, key=lambda entry: entry.position)]
    if block.shape == "quote":
        return _quote(block, frame, events)
    stand_ins = [Message("tool", (Result(call.shown_id, wording.stand_in(call.labels)),)) for call in block.unanswered]
    return [*(_message(frame, group, with_reasoning) for group in events), *stand_ins]


def _message(frame: Frame, entries: list[Entry], with_reasoning: bool) -> Message:
    if all(entry.kind == "result" and entry.level == "pointer" for entry in entries):
        return Message("tool", tuple(Result(entry.shown_id, entry.pointer) for entry in entries))
    source = frame.branch.message(entries[0].position, entries[0].item)
    parts = [_part(frame, entry, source.parts[entry.index]) for entry in entries]
    if not with_reasoning:
        parts = [part for part in parts if not (isinstance(part, Thinking) and part.is_reasoning)]
    if len(parts) == len(source.parts) and all(new is old for new, old in zip(parts, source.parts, strict=True)):
        return source
    if any(entry.carries_message and entry.level != "full" for entry in entries):
        return Message(source.role, tuple(parts))
    return replace(source, parts=tuple(parts))


def _part(frame: Frame, entry: Entry, part: NeutralPart) -> NeutralPart:
    if entry.level != "full":
        text = _shortened(frame, entry, part)
        if isinstance(part, Result):
            return Result(entry.shown_id, text, is_error=part.is_error, edited=True)
        return Text(text, edited=True)
    if isinstance(part, Call) and part.id != entry.shown_id:
        return replace(part, id=entry.shown_id)
    if isinstance(part, Result) and part.call_id != entry.shown_id:
        return replace(part, call_id=entry.shown_id)
    return part


def _shortened(frame: Frame, entry: Entry, part: NeutralPart) -> str:
    if entry.level == "pointer" or entry.quotes_rules:
        return entry.pointer
    whole = expanded_part(part, entry.part)
    note = f"\n{wording.media_left_out(entry.ref)}" if entry.size.media else ""
    return excerpt(whole, entry.ref, entry.allowance - frame.count(note), frame.profile.vocabulary) + note


def _quote(block: Block, frame: Frame, events: list[list[Entry]]) -> list[Message]:
    texts, media = [block.lead] if block.lead else [], list[Media]()
    for entries in events:
        source = frame.branch.message(entries[0].position, entries[0].item)
        for entry in entries:
            part = source.parts[entry.index]
            if entry.level != "full":
                texts.append(_shortened(frame, entry, part))
            elif isinstance(part, Media):
                media.append(replace(part, native=None))
            else:
                texts.append(part_text(part))
                media += [replace(one, native=None) for one in part.media] if isinstance(part, Result) else []
    call_id = OWN_ID_PREFIX + ("index" if block.notice == "work log" else "q{}_{}".format(*block.key))
    call, result = Call(call_id, block.tool, block.arguments), Result(call_id, "\n".join(texts), tuple(media))
    return [Message("assistant", (call,)), Message("tool", (result,))]

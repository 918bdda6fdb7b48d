"""From a block of the view to the neutral messages that show it. Payloads are read here, for what is shown only."""

from itertools import groupby

from msgspec.structs import replace

from keepline.pipeline.assemble.render.excerpt import excerpt
from keepline.pipeline.assemble.state import quotes, wording
from keepline.pipeline.assemble.state.blocks import Block, Entry
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.formats.messages import part_text
from keepline.pipeline.formats.neutral import Call, Media, Message, NeutralPart, Result, Text, Thinking
from keepline.pipeline.session.item_text import expanded_part


def quote_messages(name: str, tool: str, arguments: str, text: str, media: tuple[Media, ...] = ()) -> list[Message]:
    call_id = quotes.ID_PREFIX + name
    return [Message("assistant", (Call(call_id, tool, arguments),)), Message("tool", (Result(call_id, text, media),))]


def show(block: Block, frame: Frame, with_reasoning: bool = True) -> list[Message]:
    if block.shape == "outcome":
        return [Message("assistant", (Text(block.lead),))] if block.lead else []
    entries = [entry for entry in block.entries if entry.level != "folded"]
    events = [list(group) for _, group in groupby(entries, key=lambda entry: entry.position)]
    if block.shape == "quote":
        return _quote(block, frame, events)
    messages = [_message(frame, group, with_reasoning) for group in events]
    return messages + [
        Message("tool", (Result(entry.shown_id, wording.stand_in(entry.labels)),))
        for entry in entries
        if entry.kind == "call" and not entry.answered
    ]


def _message(frame: Frame, entries: list[Entry], with_reasoning: bool) -> Message:
    if all(entry.kind == "result" and entry.level == "pointer" for entry in entries):
        return Message("tool", tuple(Result(entry.shown_id, entry.pointer) for entry in entries))
    source = frame.message(frame.log.item(entries[0].position))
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
    if isinstance(part, Result) and entry.shown_id and part.call_id != entry.shown_id:
        return replace(part, call_id=entry.shown_id)
    return part


def _shortened(frame: Frame, entry: Entry, part: NeutralPart) -> str:
    if entry.level == "pointer" or entry.quotes_rules:
        return entry.pointer
    key = (entry.position, entry.index, entry.allowance)
    text = frame.excerpts.get(key)
    if text is None:
        whole = expanded_part(part, frame.log.item(entry.position).reading.parts[entry.index])
        note = f"\n{wording.media_left_out(entry.ref)}" if entry.size.media else ""
        text = excerpt(whole, entry.ref, entry.allowance - frame.count(note), frame.profile.vocabulary) + note
        frame.excerpts.put(key, text, entry.allowance)
    return text


def _quote(block: Block, frame: Frame, events: list[list[Entry]]) -> list[Message]:
    texts, media = [block.lead], list[Media]()
    for entries in events:
        source = frame.message(frame.log.item(entries[0].position))
        for entry in entries:
            part = source.parts[entry.index]
            if entry.level != "full":
                texts.append(_shortened(frame, entry, part))
            elif isinstance(part, Media):
                media.append(replace(part, native=None))
            else:
                texts.append(part_text(part))
                media += [replace(one, native=None) for one in part.media] if isinstance(part, Result) else []
    return quote_messages(f"q{block.number}", block.tool, block.arguments, "\n".join(texts), tuple(media))

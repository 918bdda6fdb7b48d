"""The texts of an item that `search` looks in, and who or what each is from."""

from collections.abc import Iterator
from enum import IntEnum, auto
from typing import NamedTuple

from keepline.pipeline.formats.bodies import read_facts
from keepline.pipeline.formats.messages import part_text
from keepline.pipeline.formats.neutral import Call
from keepline.pipeline.formats.unknown import message_of
from keepline.pipeline.session.item_text import item_text
from keepline.pipeline.session.log import SessionLog, part_ref
from keepline.pipeline.text.plain import plain_json
from keepline.schemas.records import Item, Part


class Sort(IntEnum):
    PERSON = auto()
    # What the agent said, which is an answer unless a call follows.
    SAID = auto()
    # The rest of an assistant's message, such as its thinking.
    WORK = auto()
    # Any part of a message that has a call.
    CALL = auto()
    FACT = auto()
    TOOLS = auto()
    SHARE = auto()
    OTHER = auto()


class Searched(NamedTuple):
    ref: str
    text: str
    source: str
    sort: Sort
    part: Part | None = None
    # Where the text starts in what `expand` gives for the ref. None if it is not there in this form.
    offset: int | None = 0
    # Which of its event's results it is, counted from 1.
    result: int = 0


def texts_of(item: Item, log: SessionLog) -> list[Searched]:
    """Summaries are left out, since they only repeat other items."""
    kind, ref = item.reading.kind, str(item.position)
    if kind == "summary":
        return []
    if kind == "memory" and not item.rejected:
        return list(_facts(item, log))
    if item.reading.rejected or kind in ("tools", "skills", "memory", "share"):
        sort = Sort.TOOLS if kind == "tools" else Sort.SHARE if kind == "share" and item.reading.parts else Sort.OTHER
        return [Searched(ref, item_text(item, log.payload(item)), "rejected event" if item.rejected else kind, sort)]
    return list(_parts(item, log)) if kind == "message" else []


def is_recall(searched: Searched) -> bool:
    """A recall only repeats other items, so it is never a hit."""
    return searched.part is not None and searched.part.labels.topic == "recall"


def _facts(item: Item, log: SessionLog) -> Iterator[Searched]:
    offset = 0
    for fact in read_facts(log.payload(item)):
        yield Searched(str(item.position), fact.text, "memory", Sort.FACT, offset=offset)
        offset += len(fact.text) + 1


def _parts(item: Item, log: SessionLog) -> Iterator[Searched]:
    message, results = message_of(item.reading, log.payload(item)), 0
    has_call = any(known.kind == "call" for known in item.reading.parts)
    for index, (part, known) in enumerate(zip(message.parts, item.reading.parts, strict=True)):
        results += known.kind == "result"
        text, offset = part_text(part), 0 if len(message.parts) == 1 or known.kind == "result" else None
        if isinstance(part, Call):
            text, offset = f"{part.name} {plain_json(part.arguments)}", None
        elif message.speaker and known.kind == "text":
            text = f"{message.speaker}: {text}"
        source, result = _source(item, known, message.speaker), results if known.kind == "result" else 0
        yield Searched(part_ref(item, index), text, source, _sort(item, known, has_call), known, offset, result)


def _sort(item: Item, part: Part, has_call: bool) -> Sort:
    if part.labels.origin == "human":
        return Sort.PERSON
    is_assistant = item.reading.role == "assistant"
    if is_assistant and has_call:
        return Sort.CALL
    if part.kind == "text" and part.labels.origin == "agent":
        return Sort.SAID
    return Sort.WORK if is_assistant else Sort.OTHER


def _source(item: Item, part: Part, speaker: str) -> str:
    labels = part.labels
    if part.kind == "result":
        return f"{'error from' if labels.error else 'result of'} {labels.summary or 'a tool'}"
    if part.kind == "call":
        return f"call to {labels.tool or part.name}"
    role = "host" if item.reading.role == "user" and labels.origin == "host" else str(item.reading.role)
    who = f"{role} {speaker}" if speaker else role
    return f"{who} thinking" if part.kind == "thinking" and role == "assistant" else who

"""Tags stay in the log as they were written, so one from an earlier release is brought up to date as it is admitted."""

from contextlib import suppress

from msgspec.structs import replace

from keepline.pipeline.classify.calls import purpose_under
from keepline.pipeline.classify.event import classify
from keepline.pipeline.classify.evidence import evidence_in_result, evidence_in_text
from keepline.pipeline.classify.fit import fitted
from keepline.pipeline.classify.rules import load_rules
from keepline.pipeline.formats.fields import arguments_object
from keepline.pipeline.formats.messages import read_message
from keepline.pipeline.formats.neutral import Call, NeutralPart, Result, Text, Thinking
from keepline.pipeline.formats.unknown import message_of
from keepline.pipeline.session.log import SessionLog
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import EDITION, Item, Part, Role

# The first release took these types for unknown blocks, which it filed as thinking. They are a person's text, or media.
_READ_SINCE = (b'"agent_message"', b'"context_compaction"', b'"resource"', b'"resource_link"', b'"audio"')


def as_read_now(item: Item, log: SessionLog) -> Item:
    return _with_purposes_and_evidence(_with_newer_blocks(item, log), log)


def _with_purposes_and_evidence(item: Item, log: SessionLog) -> Item:
    """The labels stay as they are, since an operator's rules may have given them."""
    reading = item.reading
    if reading.kind != "message" or reading.rejected or reading.edition >= EDITION:
        return item
    try:
        message = message_of(reading, log.payload(item))
    except KeeplineError:
        return item
    if len(message.parts) != len(reading.parts):
        return item
    parts = [_read_again(*pair, message.role) for pair in zip(reading.parts, message.parts, strict=True)]
    with suppress(KeeplineError):
        reading = replace(reading, parts=fitted(parts), edition=EDITION)
    return replace(item, reading=reading)


def _read_again(known: Part, part: NeutralPart, role: Role) -> Part:
    rules = load_rules()
    if isinstance(part, Call):
        return replace(known, purpose=purpose_under(known.own, part.name, arguments_object(part.arguments), rules))
    if isinstance(part, Result):
        return replace(known, evidence=evidence_in_result(part, known.own.error, rules))
    return replace(known, evidence=evidence_in_text(part.text, role, rules)) if isinstance(part, Text) else known


def _with_newer_blocks(item: Item, log: SessionLog) -> Item:
    reading, thoughts = item.reading, sum(part.kind == "thinking" for part in item.reading.parts)
    if not thoughts or (reading.role, reading.format) == ("assistant", "openai-chat"):
        return item
    try:
        payload = log.payload(item)
        if not any(map(payload.__contains__, _READ_SINCE)):
            return item
        message = read_message(reading.format, payload)
    except KeeplineError:
        return item
    # Asked before classifying, which would load a tokenizer into every externalizer.
    if (message.role, sum(isinstance(part, Thinking) for part in message.parts)) == (reading.role, thoughts):
        return item
    now = classify(item.headers, payload, load_rules())
    # Results keep the labels that the operator's rules gave them.
    parts = tuple(old if old.kind == "result" else new for old, new in zip(reading.parts, now.parts, strict=False))
    return item if now.rejected else replace(item, reading=replace(now, parts=parts, edition=reading.edition))

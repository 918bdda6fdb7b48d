"""Describes each part of a message: its labels, preview, exact strings and digest, and its purpose or evidence."""

from msgspec.structs import replace

from keepline.pipeline.classify import reasons
from keepline.pipeline.classify.arguments import values
from keepline.pipeline.classify.calls import MAX_NAME_CHARS, read_call
from keepline.pipeline.classify.evidence import evidence_in_result, evidence_in_text
from keepline.pipeline.classify.results import label_result
from keepline.pipeline.classify.rules import Rules
from keepline.pipeline.classify.strings import exact_strings
from keepline.pipeline.classify.texts import label_user_text, label_words
from keepline.pipeline.formats.fields import arguments_object
from keepline.pipeline.formats.neutral import Call, Media, Message, NeutralPart, Result, Text
from keepline.pipeline.text.brief import bounded_key, digest, one_line
from keepline.pipeline.text.plain import plain
from keepline.schemas.headers import Envelope
from keepline.schemas.records import Labels, Part, Role, Size

_PREVIEW_CHARS = 100
_CALL_ID_BYTES = 64
_BY_ROLE: dict[Role, Labels] = {
    "system": Labels("host", "session", reasons=("system",), topic="system"),
    "user": Labels("human", "task", reasons=("person",), topic="request"),
    "assistant": Labels("agent", reasons=("assistant",)),
    "tool": Labels("tool", reasons=(reasons.DEFAULT,)),
}
_REPORT = Labels("agent", reasons=("subagent-report",))
_FOR_ONE_TURN = Labels("host", reasons=("clear-at",))
_HOST_MEDIA = Labels("host", reasons=("attachment",))


def describe_parts(message: Message, sizes: list[Size], envelope: Envelope, rules: Rules) -> list[Part]:
    parts = [
        _describe(part, size, message.role, envelope, rules) for part, size in zip(message.parts, sizes, strict=True)
    ]
    if message.from_agent:
        parts = [replace(part, own=_REPORT) for part in parts]
    if message.role == "system" and (message.native or {}).get("clear_at") == "next_user_message":
        parts = [replace(part, own=_FOR_ONE_TURN) for part in parts]
    if message.role == "user" and len(parts) > 1:
        origins = {part.own.origin for part in parts if part.kind != "media"}
        if origins and "human" not in origins:
            parts = [replace(part, own=_HOST_MEDIA) if part.kind == "media" else part for part in parts]
    if envelope.key or envelope.origin or envelope.half_life or envelope.idempotency or envelope.error is not None:
        parts = [
            replace(part, own=_with_headers(part.own, source, message.role, envelope, rules))
            for part, source in zip(parts, message.parts, strict=True)
        ]
    return parts


def _describe(part: NeutralPart, size: Size, role: Role, envelope: Envelope, rules: Rules) -> Part:
    if isinstance(part, Result):
        content = digest(part.text, *(media.base64 or media.url for media in part.media))
        text = plain(part.text)
        preview = one_line(text, _PREVIEW_CHARS) or " ".join(media.kind for media in part.media[:4])
        labels = label_result(text, part.is_error, rules)
        evidence = evidence_in_result(part, labels.error or bool(envelope.error), rules)
        return Part("result", size, labels, preview, _strings(text), content, _call_id(part.call_id), evidence=evidence)
    if isinstance(part, Call):
        arguments = arguments_object(part.arguments)
        labels, purpose = read_call(part.name, arguments, rules)
        strings, content = _strings("\n".join(values(arguments))), digest(part.name, part.arguments)
        name = one_line(part.name, MAX_NAME_CHARS)
        return Part("call", size, labels, labels.summary, strings, content, _call_id(part.id), name, purpose=purpose)
    if isinstance(part, Text):
        labels, telling = label_user_text(part.text, rules) if role == "user" else (_BY_ROLE[role], part.text)
        preview = one_line(plain(telling), _PREVIEW_CHARS)
        notices = evidence_in_text(part.text, role, rules)
        return Part("text", size, labels, preview, _strings(part.text), digest(part.text), evidence=notices)
    if isinstance(part, Media):
        preview = one_line(f"{part.kind} {part.media_type[:100]} {part.url[:400]}", _PREVIEW_CHARS)
        return Part("media", size, _BY_ROLE[role], preview, _strings(part.url[:400]), digest(part.base64 or part.url))
    return Part("thinking", size, _BY_ROLE["assistant"], digest=digest(part.text))


def _strings(text: str) -> str:
    return " ".join(exact_strings(text))


def _call_id(call_id: str) -> str:
    return bounded_key(call_id, _CALL_ID_BYTES)


def _with_headers(labels: Labels, part: NeutralPart, role: Role, envelope: Envelope, rules: Rules) -> Labels:
    names: list[str] = []
    # A call's labels are its result's, and who wrote the call says nothing of who writes that.
    if envelope.origin and not isinstance(part, Call):
        labels = labels if role == "system" else _as_written_by(labels, part, envelope, rules)
        labels = replace(labels, origin=envelope.origin)
        names.append(reasons.HEADER_ORIGIN)
    if envelope.key:
        labels = replace(labels, half_life="snapshot", slot=f"key:{envelope.key}")
        names.append(reasons.HEADER_KEY)
    if envelope.half_life:
        keeps_slot = envelope.key or envelope.half_life == "snapshot"
        slot = labels.slot or (f"tool:{labels.tool}" if labels.tool else f"role:{role}")
        labels = replace(labels, half_life=envelope.half_life, slot=slot if keeps_slot else "")
        names.append(reasons.HEADER_HALF_LIFE)
    if envelope.idempotency and isinstance(part, Call | Result):
        labels = replace(labels, idempotency=envelope.idempotency)
        names.append(reasons.HEADER_IDEMPOTENCY)
    if envelope.error is not None and isinstance(part, Result):
        labels = replace(labels, error=envelope.error)
        names.append(reasons.HEADER_ERROR)
    return replace(labels, reasons=(*labels.reasons, *names))


def _as_written_by(labels: Labels, part: NeutralPart, envelope: Envelope, rules: Rules) -> Labels:
    """A text lasts because a person wrote it, so a header that changes that changes its half-life too."""
    if envelope.origin == "human" and labels.origin != "human":
        words = label_words(part.text if isinstance(part, Text | Result) else "", rules)
        return replace(words, error=labels.error, reasons=labels.reasons if isinstance(part, Result) else words.reasons)
    if envelope.origin != "human" and labels.origin == "human":
        return Labels(labels.origin)
    if envelope.origin == "tool":
        return Labels("tool", error=labels.error, reasons=labels.reasons)
    return labels

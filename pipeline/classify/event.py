"""The classifier: a pure function of one event."""

from collections.abc import Mapping

from keepline.pipeline.classify.directives import read_directive
from keepline.pipeline.classify.fit import fitted
from keepline.pipeline.classify.parts import describe_parts
from keepline.pipeline.classify.rules import Rules
from keepline.pipeline.formats.bodies import read_facts, read_skills
from keepline.pipeline.formats.measure import measure
from keepline.pipeline.formats.messages import read_message
from keepline.pipeline.formats.tools import read_tools
from keepline.pipeline.formats.unknown import any_message_from, has_unknown
from keepline.pipeline.formats.unread import check_all_read
from keepline.pipeline.text import tokens
from keepline.pipeline.text.brief import one_line
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.headers import Envelope, read_envelope
from keepline.schemas.limits import MAX_EVENT_BYTES
from keepline.schemas.records import EDITION, Reading
from keepline.schemas.vocabulary import Kind

_CAUSE_CHARS = 500


def classify(headers: Mapping[str, str], body: bytes, rules: Rules) -> Reading:
    """Read an event, given the output of `own_headers`. Bad input gives a rejected reading, never an exception."""
    envelope = Envelope()
    try:
        envelope = read_envelope(headers)
        return _read(envelope, body, rules)
    except KeeplineError as error:
        return Reading(envelope.kind, envelope.format, rejected=one_line(error.message, _CAUSE_CHARS))


def _read(envelope: Envelope, body: bytes, rules: Rules) -> Reading:
    kind = envelope.kind
    if len(body) > MAX_EVENT_BYTES:
        raise KeeplineError("too_large", f"the event is {len(body)} bytes; the limit is {MAX_EVENT_BYTES}")
    jsontext.check_values(body, "the event")
    if kind != "task" and (not body or body.isspace()):
        raise bad_request(f"the body of this {kind} event is empty")
    if kind == "message":
        return _read_message(envelope, body, rules)
    if kind in ("tools", "skills", "memory"):
        return Reading(kind, envelope.format, key=envelope.key, list_tokens=_list_tokens(kind, body))
    directive, parts = read_directive(kind, body)
    return Reading(kind, envelope.format, parts=parts, key=envelope.key, directive=directive)


def _read_message(envelope: Envelope, body: bytes, rules: Rules) -> Reading:
    if envelope.keeps_unknown:
        message = any_message_from(envelope.format, jsontext.loads(body))
    else:
        check_all_read(message := read_message(envelope.format, body))
    sizes, native_tokens = measure(message)
    return Reading(
        format=envelope.format,
        role=message.role,
        parts=fitted(describe_parts(message, sizes, envelope, rules)),
        native_tokens=native_tokens,
        key=envelope.key,
        prompt=envelope.prompt,
        input_tokens=envelope.input_tokens,
        has_unknown=envelope.keeps_unknown and has_unknown(message),
        edition=EDITION,
    )


def _list_tokens(kind: Kind, body: bytes) -> int:
    if kind == "tools":
        schemas = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in read_tools(body)]
        texts = [jsontext.dumps_well_formed(schema).decode() for schema in schemas]
    elif kind == "skills":
        texts = [f"{skill.name}\n{skill.description}\n{skill.body}" for skill in read_skills(body)]
    else:
        texts = [fact.text for fact in read_facts(body)]
    return tokens.count("\n".join(texts))

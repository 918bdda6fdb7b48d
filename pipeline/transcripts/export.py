"""keepline's own export: JSON Lines that hold each event's headers and exact bytes."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from keepline.pipeline.transcripts.copies import call_id
from keepline.pipeline.transcripts.model import (
    Builder,
    Json,
    LocatedValue,
    TranscriptEvent,
    as_object,
    located,
)
from keepline.pipeline.transcripts.usage import ModelCall
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.headers import ID, PART, TIME, USAGE, asked_of, own_headers, time_text, usage_of
from keepline.schemas.usage import Asked

EXPORT_VERSION = 1


def export_header(agent: str, session: str) -> bytes:
    """The first line of an export, with its line feed."""
    return jsontext.dumps({"keepline_export": EXPORT_VERSION, "agent": agent, "session": session}) + b"\n"


def export_line(ref: str, headers: Mapping[str, str], body: bytes, stored_ms: int = 0) -> bytes:
    """One event, with its line feed. One that states no time gets the time when it was stored, if that is known."""
    timed = {TIME: time_text(stored_ms)} if stored_ms else {}
    line: Json = {"ref": ref, "headers": {**timed, **headers}, "sha256": hashlib.sha256(body).hexdigest()}
    try:
        line["body"] = body.decode()
    except UnicodeDecodeError:
        line["body_base64"] = base64.b64encode(body).decode()
    return jsontext.dumps(line) + b"\n"


def recognises(record: Json) -> bool:
    return "keepline_export" in record


def read(records: Sequence[LocatedValue], builder: Builder) -> None:
    thread, sessions = builder.thread(), 0
    for where, value in records:
        with located(where):
            if recognises(as_object(value)):
                _check_version(value["keepline_export"])
                sessions += 1
                thread = builder.thread(str(sessions) if sessions > 1 else "")
                continue
            headers = own_headers(value["headers"])
            # This header says that the event was once sent in pieces. The import decides that afresh.
            headers.pop(PART, None)
            original_id = headers.pop(ID, "")
            thread.add(_body(value), headers, id=original_id)
            _note_call(thread.events, builder)


def _note_call(events: list[TranscriptEvent], builder: Builder) -> None:
    # An event with invalid headers was rejected when it was published, and will be again, so its usage is ignored.
    with suppress(KeeplineError):
        if usage := usage_of(events[-1].headers):
            asked = asked_of(events[-1].headers) or Asked()
            event, model = events[-1], asked.answered_by or asked.model
            id = asked.call or call_id(event.id, event.headers.get(TIME), usage)
            events[-1] = replace(event, call=ModelCall(id, model, usage))
            builder.paid_aside(jsontext.loads(event.headers.get(USAGE, "{}")), model, id)
            # The events of one reply repeat its usage.
            if len(events) > 1 and (before := events[-2].call) and before.usage.prompt == usage.prompt:
                events[-2] = replace(events[-2], call=None)


def _check_version(version: object) -> None:
    if version != EXPORT_VERSION:
        raise KeeplineError(
            "unsupported_version",
            f"the export has version {quoted(version)}; this keepline reads version {EXPORT_VERSION}, so upgrade it",
        )


def _body(line: Json) -> bytes:
    try:
        body: bytes = (
            base64.b64decode(line["body_base64"], validate=True) if "body_base64" in line else line["body"].encode()
        )
    except ValueError as error:
        raise bad_request(f"the body cannot be decoded: {error}") from None
    if hashlib.sha256(body).hexdigest() != line["sha256"]:
        raise KeeplineError("corrupt", f"the body of event {quoted(line.get('ref'))} does not match its sha256")
    return body

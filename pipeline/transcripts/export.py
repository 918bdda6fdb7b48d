"""keepline's own export: JSON Lines that hold each event's headers and exact bytes."""

import base64
import hashlib
from collections.abc import Mapping, Sequence

from keepline.pipeline.transcripts.model import Builder, Entry, Json, as_object, located
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.headers import ID, PART, own_headers

EXPORT_VERSION = 1


def export_header(agent: str, session: str) -> bytes:
    """The first line of an export, with its line feed."""
    return jsontext.dumps({"keepline_export": EXPORT_VERSION, "agent": agent, "session": session}) + b"\n"


def export_line(ref: str, headers: Mapping[str, str], body: bytes) -> bytes:
    """One event, with its line feed."""
    line: Json = {"ref": ref, "headers": dict(headers), "sha256": hashlib.sha256(body).hexdigest()}
    try:
        line["body"] = body.decode()
    except UnicodeDecodeError:
        line["body_base64"] = base64.b64encode(body).decode()
    return jsontext.dumps(line) + b"\n"


def recognises(record: Json) -> bool:
    return "keepline_export" in record


def read(records: Sequence[Entry], builder: Builder) -> None:
    thread, sessions = builder.thread(), 0
    for where, value in records:
        with located(where):
            if recognises(as_object(value)):
                _check_version(value["keepline_export"])
                sessions += 1
                thread = builder.thread(str(sessions) if sessions > 1 else "")
                continue
            headers = own_headers(value["headers"])
            # How the event once travelled says nothing about how it will now.
            headers.pop(PART, None)
            original_id = headers.pop(ID, "")
            thread.add(_body(value), headers, id=original_id)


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

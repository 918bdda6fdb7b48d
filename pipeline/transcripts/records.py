"""The JSON values of a file as people have it: one document, several, or JSON Lines that are still being written."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from keepline.pipeline.transcripts.packed import unpack
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.textfiles import decode_text

MAX_FILE_BYTES = 1024**3

_REMEDY = "name the file's encoding with --encoding, as in --encoding cp1252, or save it as UTF-8"
_CUT = "the compressed file is cut short, so its end is missing"
# Files that were joined have byte order marks in the middle, DOS tools end a file with Ctrl-Z, and a crash can leave
# NULs.
_PADDING = " \t\n\ufeff\x1a\x00"
_CONTENT = re.compile(f"[^{_PADDING}]")
_DOCUMENTS = json.JSONDecoder()


class ValueAtLine(NamedTuple):
    line: int
    value: Any


def read_records(
    data: bytes, encoding: str | None = None, unreadable: Callable[[KeeplineError], None] | None = None
) -> tuple[list[ValueAtLine], list[str]]:
    """The values of a JSON or JSON Lines file, each with the line it starts on, and notes on what is missing.

    The error of a malformed line of JSON Lines is passed to `unreadable`, if that is given, and reading goes on.
    """
    check_size(len(data))
    data, is_cut = unpack(data, MAX_FILE_BYTES)
    try:
        records, notes = _read_text(data, encoding, unreadable)
    except KeeplineError as error:
        raise KeeplineError(error.code, f"{_CUT}: {error.message}" if is_cut else error.message) from None
    return records, [_CUT] * is_cut + notes


def _read_text(
    data: bytes, encoding: str | None, unreadable: Callable[[KeeplineError], None] | None
) -> tuple[list[ValueAtLine], list[str]]:
    text = decode_text(data, encoding, remedy=_REMEDY, may_be_cut=True)
    lines = [
        ValueAtLine(number, content)
        for number, line in enumerate(text.split("\n"), 1)
        if (content := line.strip(_PADDING))
    ]
    if len(lines) > 1 and (_is_container(lines[0].value) or _has_bad_first_line(lines)):
        return _read_lines(lines, text.endswith("\n"), unreadable)
    return _read_documents(text), []


def check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise KeeplineError("too_large", f"the file is larger than the limit of {MAX_FILE_BYTES:,} bytes; split it")


def _is_container(line: str) -> bool:
    try:
        return isinstance(jsontext.loads_trusted(line), dict | list)
    except (ValueError, RecursionError):
        return False


def _has_bad_first_line(lines: list[ValueAtLine]) -> bool:
    """Whether this is JSON Lines despite its first line.

    A single document cannot end with two lines of whole objects.
    """
    return len(lines) > 2 and all(_is_container(line.value) for line in lines[-2:])


def _read_lines(
    lines: list[ValueAtLine], terminated: bool, unreadable: Callable[[KeeplineError], None] | None
) -> tuple[list[ValueAtLine], list[str]]:
    records = []
    for line in lines:
        rest = line.value
        while rest:
            try:
                records.append(ValueAtLine(line.line, jsontext.loads(rest)))
                break
            except KeeplineError as error:
                fault, problem = _syntax_error(rest), bad_request(f"line {line.line}: {error.message}")
            if fault and fault.msg == "Extra data" and rest[0] == "{" == rest[fault.pos :].lstrip(_PADDING)[:1]:
                # A host that resumes a log may append without a line feed, which leaves two records on one line.
                records += [ValueAtLine(line.line, value) for _, value in _read_documents(rest[: fault.pos])]
                rest = rest[fault.pos :].lstrip(_PADDING)
            elif fault and line is lines[-1] and rest[0] in "{[" and _is_cut_short(fault, terminated):
                return records, [f"line {line.line} is cut short and was left out; import again once it is complete"]
            else:
                problem = _malformed(fault, line.line, len(line.value) - len(rest)) if fault else problem
                if unreadable is None:
                    raise problem
                unreadable(problem)
                break
    return records, []


def _syntax_error(text: str) -> json.JSONDecodeError | None:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return error
    except (ValueError, RecursionError):
        pass
    return None


def _is_cut_short(fault: json.JSONDecodeError, terminated: bool) -> bool:
    if fault.pos >= len(fault.doc) or fault.msg.startswith("Unterminated string"):
        return True
    # A cut inside an escape, a number or `false` is reported where that began.
    return not terminated and not fault.doc.endswith(("}", "]")) and len(fault.doc) - fault.pos <= len("ud83d\\ude00")


def _malformed(fault: json.JSONDecodeError, line: int, offset: int = 0) -> KeeplineError:
    cause = fault.msg.removesuffix(" at").removesuffix(" starting")
    return bad_request(f"line {line}, column {offset + fault.colno}: malformed JSON: {cause}")


def _read_documents(text: str) -> list[ValueAtLine]:
    """One document, or several in a row as `jq` prints them."""
    records, position, line = [], 0, 1
    while content := _CONTENT.search(text, position):
        start = content.start()
        line += text.count("\n", position, start)
        try:
            position = _DOCUMENTS.raw_decode(text, start)[1]
        except json.JSONDecodeError as error:
            raise _malformed(error, error.lineno) from None
        except (ValueError, RecursionError):
            # The document is nested too deeply or has too long a number. The parser below gives an error that says
            # which.
            position = len(text)
        try:
            records.append(ValueAtLine(line, jsontext.loads(text[start:position])))
        except KeeplineError as error:
            raise bad_request(f"line {line}: {error.message}") from None
        line += text.count("\n", start, position)
    return records

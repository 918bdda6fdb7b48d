"""Text and JSON records from files as people have them: any encoding, any line ending, perhaps still being written."""

import codecs
import json
import re
from typing import Any, NamedTuple

from keepline.pipeline.transcripts.codepages import legacy_code_page
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError, bad_request

MAX_FILE_BYTES = 1024**3

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_ARCHIVES = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz"}
# Joined files bring their marks along; DOS tools end a file with Ctrl-Z, and a crash can leave NULs.
_PADDING = " \t\n\ufeff\x1a\x00"
_CONTENT = re.compile(f"[^{_PADDING}]")
_DOCUMENTS = json.JSONDecoder()


class Record(NamedTuple):
    line: int
    value: Any


def decode_text(data: bytes) -> str:
    """The text of a file, with LF line endings and no byte order mark. Raises `bad_request` instead of guessing."""
    return _decode(data, may_be_torn=False)[0]


def read_records(data: bytes) -> tuple[list[Record], list[str]]:
    """The values of a JSON or JSON Lines file, each with the line it starts on, and notes for the user."""
    text, notes = _decode(data, may_be_torn=True)
    lines = [
        Record(number, content) for number, line in enumerate(text.split("\n"), 1) if (content := line.strip(_PADDING))
    ]
    if len(lines) > 1 and (_is_container(lines[0].value) or _has_bad_first_line(lines)):
        records, torn = _read_lines(lines, terminated=text.endswith("\n"))
        return records, notes + torn
    return _read_documents(text), notes


def check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise KeeplineError("too_large", f"the file is larger than the limit of {MAX_FILE_BYTES:,} bytes; split it")


def _decode(data: bytes, may_be_torn: bool) -> tuple[str, list[str]]:
    check_size(len(data))
    for magic, name in _ARCHIVES.items():
        if data.startswith(magic):
            raise bad_request(f"this is a {name} file, not text; unpack it first")
    declared = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None) or _wide_encoding(data)
    encoding = declared or "utf-8"
    try:
        text = codecs.getincrementaldecoder(encoding)("surrogatepass").decode(data, final=not may_be_torn)
    except UnicodeDecodeError as error:
        legacy = None if declared else legacy_code_page(data)
        if legacy is None:
            raise _undecodable(data, encoding, error.start) from None
        return _with_line_feeds(data.decode(legacy)), [f"the file is not UTF-8; it was read as {legacy}"]
    return _with_line_feeds(text.lstrip("\ufeff")), []


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _wide_encoding(data: bytes) -> str | None:
    """UTF-16 and UTF-32 without a mark show in where their zero bytes fall."""
    sample = data[:4096]
    quarters = [sample[offset::4] for offset in range(4)]
    zeros = [quarter.count(0) / max(len(quarter), 1) for quarter in quarters]
    if zeros[3] == 1 and zeros[2] > 0.5 > zeros[0]:
        return "utf-32-le"
    if zeros[0] == 1 and zeros[1] > 0.5 > zeros[3]:
        return "utf-32-be"
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    # Text that is mostly Chinese has few zeros, but starts with a bracket or a key all the same.
    common = max(even, odd) > len(sample) / 8
    if odd > 4 * even and (common or sample[1:4:2] == b"\0\0"):
        return "utf-16-le"
    if even > 4 * odd and (common or sample[0:3:2] == b"\0\0"):
        return "utf-16-be"
    return None


def _undecodable(data: bytes, encoding: str, offset: int) -> KeeplineError:
    line = _with_line_feeds(data[:offset].decode(encoding, "replace")).count("\n") + 1
    return bad_request(
        f"line {line}: byte 0x{data[offset]:02X} is not valid {encoding.upper()}, and no other encoding is certain; "
        "save the file as UTF-8 (iconv -f ENCODING -t UTF-8)"
    )


def _is_container(line: str) -> bool:
    try:
        return isinstance(jsontext.loads_trusted(line), dict | list)
    except (ValueError, RecursionError):
        return False


def _has_bad_first_line(lines: list[Record]) -> bool:
    """No line of a JSON document but its first can be followed by whole objects up to the end."""
    return len(lines) > 2 and all(_is_container(line.value) for line in lines[-2:])


def _read_lines(lines: list[Record], terminated: bool) -> tuple[list[Record], list[str]]:
    records = []
    for line in lines:
        try:
            records.append(Record(line.line, jsontext.loads(line.value)))
        except KeeplineError as error:
            fault = _syntax_error(line.value)
            if fault is None:
                raise bad_request(f"line {line.line}: {error.message}") from None
            if line is lines[-1] and line.value[0] in "{[" and _is_cut_short(fault, terminated):
                return records, [f"line {line.line} is cut short and was left out; import again once it is complete"]
            raise _malformed(fault, line.line) from None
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


def _malformed(fault: json.JSONDecodeError, line: int) -> KeeplineError:
    cause = fault.msg.removesuffix(" at").removesuffix(" starting")
    return bad_request(f"line {line}, column {fault.colno}: malformed JSON: {cause}")


def _read_documents(text: str) -> list[Record]:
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
            # Too deep, or a number too long: the parser below names which.
            position = len(text)
        try:
            records.append(Record(line, jsontext.loads(text[start:position])))
        except KeeplineError as error:
            raise bad_request(f"line {line}: {error.message}") from None
        line += text.count("\n", start, position)
    return records

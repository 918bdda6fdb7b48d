"""Telling whether two copies of a message say the same."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from keepline.schemas.vocabulary import SYSTEM_ROLES, THINKING_TYPES

_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:t|tember)?|Oct(?:ober)?"
    r"|Nov(?:ember)?|Dec(?:ember)?)\.?"
)
_WEEKDAY = r"(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs?)?|Fri|Sat(?:ur)?|Sun)(?:day)?\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_ZONE = r"(?:Z|[+-]\d\d:?\d\d|UTC|GMT|[A-Z]{1,3}[SDE]T)\b"
_TIME = rf"(?<![.:])\d\d?:[0-5]\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp][Mm])?(?: ?{_ZONE})?"
_CALENDAR = "|".join(
    [
        r"(?:19|20)\d\d[-/.]\d{1,2}[-/.]\d{1,2}",
        r"\d{1,2}[-/.]\d{1,2}[-/.](?:19|20)\d\d",
        r"\d\d/\d\d/\d\d",
        r"\d{4} ?[年년] ?\d{1,2} ?[月월] ?\d{1,2} ?[日일](?: ?(?:星期|周).)?",
        rf"{_MONTH} {{1,2}}{_DAY}(?: {_TIME})?,? \d{{4}}",
        rf"(?:{_DAY}[ -](?:of )?)?{_MONTH},?[ -]\d{{4}}",
    ]
)
_DATE = re.compile(
    rf"(?<![0-9A-Za-z])(?:(?:{_WEEKDAY},? )?(?:{_CALENDAR})(?:,? \(?{_WEEKDAY}\)?)?"
    rf"(?:(?:T|,? |,? at ){_TIME})?|{_TIME})(?!\d)"
)
_CHARS_AROUND_A_DATE = 60
_INCIDENTAL = frozenset({"cache_control", "reasoning", "reasoning_content", "reasoning_details"})


class Fingerprint(NamedTuple):
    # Of everything but a system message's dates and times.
    digest: str
    # Of those dates and times; empty if there are none.
    dates: str = ""


def fingerprint_of(message: Any) -> Fingerprint:
    """Hosts move cache markers, drop old thinking and empty fields, and reorder keys. None of that is a change."""
    is_system = isinstance(message, dict) and message.get("role") in SYSTEM_ROLES
    if is_system and (dates := [date for text in _texts(message) for date in _DATE.findall(text)]):
        undated = [_DATE.sub("\0", text) for text in _texts(message)]
        return Fingerprint(short_hash(["undated", message["role"], undated]), short_hash(dates))
    return Fingerprint(short_hash(without_incidentals(message)))


def dated_phrases(message: Any) -> list[str]:
    """Each date or time in a message, with the words around it on its line."""
    phrases = []
    for line in (line for text in _texts(message) for line in text.splitlines()):
        for date in _DATE.finditer(line):
            start, end = max(date.start() - _CHARS_AROUND_A_DATE, 0), date.end() + _CHARS_AROUND_A_DATE
            before, after = "…" if start else "", "…" if end < len(line) else ""
            phrases.append(f"{before}{line[start:end].strip()}{after}")
    return list(dict.fromkeys(phrases))


def short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def _texts(message: dict[str, Any]) -> Iterator[str]:
    content = message.get("content")
    for block in content if isinstance(content, list) else [content]:
        text = block.get("text") if isinstance(block, dict) else block
        yield text if isinstance(text, str) else json.dumps(block, sort_keys=True)


def _is_thinking(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") in THINKING_TYPES


def without_incidentals(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    kept = {key: inner for key, inner in value.items() if key not in _INCIDENTAL and inner not in (None, "", [], {})}
    for key in ("content", "tool_calls"):
        if isinstance(kept.get(key), list):
            kept[key] = [without_incidentals(block) for block in kept[key] if not _is_thinking(block)]
    match kept.get("content"):
        case [{"type": "text", "text": text, **rest}] if not rest:
            kept["content"] = text
    return kept

"""Getting things back: bounded pages that always advance and join to the original."""

import base64
import re

from keepline.pipeline import tokens
from keepline.pipeline.caches import SizedCache
from keepline.pipeline.item_text import item_text, listing_line
from keepline.pipeline.ledger import existing_ref
from keepline.pipeline.log import Lineage, SessionLog
from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.records import Item
from keepline.schemas.refs import Ref
from keepline.schemas.wire import ExpandRequest, Page

_MAX_PAGE_CHARS = 4 * 1024 * 1024
_MAX_PAGE_LINES = 5000
_WORTH_CACHING = 256 * 1024
_CURSOR = re.compile(r"([0-9]{1,15})(?:\+([0-9]{1,6}))?")


class Expander:
    def __init__(self, cache_bytes: int) -> None:
        # Without it, each page of a large item would decompress, check and parse all of it.
        self._large: SizedCache[tuple[object, ...], str | bytes] = SizedCache(cache_bytes)

    def page(self, log: SessionLog, head: int, request: ExpandRequest) -> Page:
        ref = existing_ref(str(request.ref), head, log)
        start, within = _read_cursor(request.cursor)
        if ref.is_range:
            if request.raw:
                raise bad_request("raw reads one event, not a range")
            return _listing_page(log, head, ref, start or ref.first, within, request.max_tokens)
        whole = self._content(log, log.item(ref.first), ref.result, request.raw)
        if within or start > len(whole):
            raise bad_request(f"the cursor {quoted(request.cursor)} is not one of ref {ref}, of length {len(whole)}")
        if isinstance(whole, bytes):
            # A byte of base64 is about a token. Whole groups of three keep padding out of all pages but the last.
            end = start + max(request.max_tokens // 3 * 3, 3)
            text = base64.b64encode(whole[start:end]).decode()
        else:
            text = _start_of(whole[start : start + min(_MAX_PAGE_CHARS, 64 * request.max_tokens)], request.max_tokens)
            end = start + len(text)
        return Page(text, str(end) if end < len(whole) else None)

    def _content(self, log: SessionLog, item: Item, result: int | None, raw: bool) -> str | bytes:
        reading = item.reading
        key = (item.sha256, raw, result, reading.kind, reading.format, bool(reading.rejected))
        content = self._large.get(key)
        if content is None:
            payload = log.payload(item)
            content = payload if raw else item_text(item, payload, result)
            if item.bytes >= _WORTH_CACHING:
                self._large.put(key, content, content.__sizeof__())
        return content


def _read_cursor(cursor: str | None) -> tuple[int, int]:
    match = _CURSOR.fullmatch(cursor or "0")
    if not match:
        raise bad_request(f"{quoted(cursor)} is not a cursor; pass the `next` of the page before")
    return int(match[1]), int(match[2] or 0)


def _start_of(text: str, max_tokens: int) -> str:
    return tokens.head(text, max_tokens) or text[:1]


def _line_in_listing(item: Item, lineage: Lineage) -> str:
    if lineage.hides_any_of(item.position):
        return f"{item.position} (retracted)\n"
    return listing_line(item, "" if lineage.includes(item.position) else ", left behind by a rewind")


def _listing_page(log: SessionLog, head: int, ref: Ref, start: int, within: int, max_tokens: int) -> Page:
    if not ref.first <= start <= ref.last:
        raise bad_request(f"the cursor {start} is outside the range {ref}")
    lineage = Lineage(log.edits(), head)
    lines: list[str] = []
    for item in log.items(start, ref.last):
        line = _line_in_listing(item, lineage)[within:]
        max_tokens -= (cost := tokens.count(line))
        if max_tokens < 0 or len(lines) == _MAX_PAGE_LINES:
            if lines:
                return Page("".join(lines), str(item.position))
            shown = _start_of(line, max_tokens + cost)
            if shown != line:
                return Page(shown, f"{item.position}+{within + len(shown)}")
        lines.append(line)
        within = 0
    return Page("".join(lines), None)

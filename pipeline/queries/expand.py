"""Returns stored items in bounded pages. Each page makes progress, and the pages together are the original."""

import base64
import re
from collections.abc import Iterator

from keepline.pipeline.caches import SizedCache
from keepline.pipeline.formats.unknown import message_of
from keepline.pipeline.queries.range_outline import outline_entries
from keepline.pipeline.queries.reach import Reach
from keepline.pipeline.session.item_text import item_text, listing_line
from keepline.pipeline.session.ledger import existing_ref
from keepline.pipeline.session.log import SessionLog
from keepline.pipeline.session.quoting import LONGEST_LISTED
from keepline.pipeline.session.tally import time_of
from keepline.pipeline.text import tokens
from keepline.pipeline.text.plain import reader_for, stretches
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.headers import day_text
from keepline.schemas.jsontext import well_formed
from keepline.schemas.records import Item
from keepline.schemas.refs import Ref
from keepline.schemas.requests import ExpandRequest, Page

_MAX_PAGE_CHARS = 4 * 1024 * 1024
_MAX_PAGE_EVENTS = 5000
_PLAIN_STRETCH_CHARS = 600
# A range of up to this many events gives the text of each message that keeps to its share of this many tokens.
_SHORT_RANGE, _SHORT_RANGE_TOKENS = 12, 6000
_WORTH_CACHING = 256 * 1024
_CURSOR = re.compile(r"([0-9]{1,15})(?:\+([0-9]{1,6}))?")

# Each with the position at which it starts.
_Entries = Iterator[tuple[int, str]]


class Expander:
    def __init__(self, cache_bytes: int) -> None:
        # Without this cache, each page of a large item would decompress, check and parse the whole item.
        self._large: SizedCache[tuple[object, ...], str | bytes] = SizedCache(cache_bytes)

    def page(self, reach: Reach, request: ExpandRequest) -> Page:
        log = reach.log
        ref = existing_ref(str(request.ref), reach.head, log)
        start, within = read_cursor(request.cursor)
        if ref.is_range:
            if request.raw:
                raise bad_request("raw reads one event, not a range")
            return _range_page(reach, ref, start or ref.first, within, request)
        item = log.item(ref.first)
        if not reach.may_read(item, ref.result):
            raise KeeplineError("not_found", f"ref {ref} is no longer part of this conversation")
        whole = self._content(log, item, ref.result, request.raw)
        if within or start > len(whole):
            raise bad_request(f"the cursor {quoted(request.cursor)} is not one of ref {ref}, of length {len(whole)}")
        if isinstance(whole, bytes):
            # A byte of base64 is about a token. Whole groups of three keep padding out of all pages but the last.
            end = start + max(request.max_tokens // 3 * 3, 3)
            text = base64.b64encode(whole[start:end]).decode()
        elif request.plain:
            text, end = _plain_page(whole, start, request.max_tokens)
        else:
            text = _start_of(whole[start : start + min(_MAX_PAGE_CHARS, 64 * request.max_tokens)], request.max_tokens)
            end = start + len(text)
        return Page(text, str(end) if end < len(whole) else None)

    def _content(self, log: SessionLog, item: Item, result: int | None, raw: bool) -> str | bytes:
        reading = item.reading
        key = (item.sha256, raw, result, reading.kind, reading.format, bool(reading.rejected), _writes(item))
        content = self._large.get(key)
        if content is None:
            payload = log.payload(item)
            content = payload if raw else item_text(item, payload, result)
            if item.bytes >= _WORTH_CACHING:
                self._large.put(key, content, content.__sizeof__())
        return content


def _writes(item: Item) -> tuple[tuple[str, ...], ...]:
    """This is part of the cache's key.

    An edit is shown as a change, and new rules can alter which calls count as edits.
    """
    return tuple(part.labels.writes for part in item.reading.parts)


def _plain_page(whole: str, start: int, max_tokens: int) -> tuple[str, int]:
    """A page without escapes, and where it ends.

    The end is an offset in the original, so a cursor works for plain pages and exact pages alike.
    """
    readable, shown, room, end = reader_for(whole), list[str](), max_tokens, start
    for first, last in stretches(whole, _PLAIN_STRETCH_CHARS, start):
        text = readable(whole[first:last])
        room -= tokens.count(well_formed(text))
        if room < 0 and not shown:
            original = _start_of(whole[first:last], max_tokens)
            return readable(original), first + len(original)
        if room < 0 or first - start >= _MAX_PAGE_CHARS:
            break
        shown.append(text)
        end = last
    return "".join(shown), end


def read_cursor(cursor: str | None) -> tuple[int, int]:
    match = _CURSOR.fullmatch(cursor or "0")
    if not match:
        raise bad_request(f"{quoted(cursor)} is not a cursor; pass the `next` of the page before")
    return int(match[1]), int(match[2] or 0)


def _start_of(text: str, max_tokens: int) -> str:
    return tokens.head(text, max_tokens) or text[:1]


def _listing(reach: Reach, ref: Ref, start: int, with_text: bool = False, plain: bool = False) -> _Entries:
    log, share = reach.log, _SHORT_RANGE_TOKENS // (ref.last - ref.first + 1)
    for item in log.items(start, ref.last):
        if reach.lineage.retracts_any_of(item.position) and reach.has(item):
            yield item.position, f"{item.position} (retracted)\n"
            continue
        if not reach.may_read(item, None):
            yield item.position, f"{item.position} (no longer part of this conversation)\n"
            continue
        # A speaker's name is counted in `native_tokens`. Where that is 0 there is no name, and the payload need not be
        # read.
        may_be_named = item.reading.native_tokens and item.reading.role != "tool"
        speaker = message_of(item.reading, log.payload(item)).speaker if may_be_named else ""
        remark = reach.remark(item)
        if with_text and item.reading.kind == "message" and not item.rejected and item.tokens <= share:
            text = item_text(item, log.payload(item))
            yield item.position, _in_full(item, remark, speaker, reader_for(text)(text) if plain else text)
        else:
            yield item.position, listing_line(item, remark and f", {remark}", speaker)


def _in_full(item: Item, remark: str, speaker: str, text: str) -> str:
    """Its further lines are indented, so that no text can pass for the start of another event."""
    facts = ", ".join(filter(None, (f"{item.tokens} tokens", day_text(time_of(item)), remark)))
    # The text starts with its speaker's name.
    who = f"{item.reading.role}{'' if speaker else ':'}{' error' * any(one.labels.error for one in item.reading.parts)}"
    lines = "  ".join(well_formed(text).rstrip().splitlines(keepends=True))
    return f"{item.position} ({facts}) {who} {lines}\n"


def _entries(reach: Reach, ref: Ref, start: int, request: ExpandRequest) -> _Entries:
    if request.outline and ref.last - ref.first >= LONGEST_LISTED:
        return outline_entries(reach, ref, start)
    return _listing(reach, ref, start, request.outline and ref.last - ref.first < _SHORT_RANGE, request.plain)


def _range_page(reach: Reach, ref: Ref, start: int, within: int, request: ExpandRequest) -> Page:
    if not ref.first <= start <= ref.last:
        raise bad_request(f"the cursor {start} is outside the range {ref}")
    room = request.max_tokens
    shown: list[str] = []
    for position, entry in _entries(reach, ref, start, request):
        entry = entry[within:]
        room -= (cost := tokens.count(entry))
        if room < 0 or position - start >= _MAX_PAGE_EVENTS:
            if shown:
                return Page("".join(shown), str(position))
            piece = _start_of(entry, room + cost)
            if piece != entry:
                return Page(piece, f"{position}+{within + len(piece)}")
        shown.append(entry)
        within = 0
    return Page("".join(shown), None)

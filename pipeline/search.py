"""Search by substring, so that it needs no word boundaries and works in any script."""

import heapq
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from keepline.pipeline.classify.lists import read_facts
from keepline.pipeline.formats.neutral import Call
from keepline.pipeline.formats.read import part_text, read_message
from keepline.pipeline.item_text import item_text
from keepline.pipeline.log import Lineage, SessionLog, part_ref
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.records import Item
from keepline.schemas.wire import Hit, SearchReply, SearchRequest

# A request stops after this much, newest first, and says where to go on. Work is the bound, not the clock, so that
# every replica gives the same answer.
MAX_SEARCHED_EVENTS = 20_000
MAX_SEARCHED_BYTES = 64 * 1024 * 1024
_MAX_TERMS = 12
_BEFORE, _AFTER = 80, 200
_READ_BACKWARDS = 256
# A match this far in is not on `expand`'s first page.
_WORTH_A_CURSOR = 2000


class _Match(NamedTuple):
    # The whole phrase beats all of its words, which beat some of them; then newer beats older.
    quality: float
    position: int
    ref: str
    snippet: str
    offset: int


def search(log: SessionLog, head: int, request: SearchRequest) -> SearchReply:
    phrase = _folded(request.query.strip())
    if len(phrase) > 2 and phrase[0] == phrase[-1] == '"':
        terms = [phrase := phrase[1:-1]]
    else:
        terms = list(dict.fromkeys(phrase.split()))[:_MAX_TERMS]
    if not terms:
        raise bad_request("the query is blank")
    if request.cursor is not None and not re.fullmatch("[0-9]{1,15}", request.cursor):
        raise bad_request(f"{quoted(request.cursor)} is not a cursor; pass the `next` of the search before")
    start = min(head, int(request.cursor or head))
    lineage = Lineage(log.edits(), head)
    best: list[_Match] = []
    searched, resume, facts = 0, None, set[str]()
    for item in _backwards(log, start):
        if start - item.position >= MAX_SEARCHED_EVENTS or searched >= MAX_SEARCHED_BYTES:
            resume = str(item.position)
            break
        searched += item.bytes
        for ref, text, offset in _pieces(log, item, lineage, facts):
            if match := _match(text, phrase, terms, item.position, ref):
                match = match._replace(offset=offset + match.offset)
                (heapq.heappush if len(best) < request.limit else heapq.heappushpop)(best, match)
    hits = [Hit(match.ref, match.snippet, _cursor(log, match, phrase, terms)) for match in sorted(best, reverse=True)]
    return SearchReply(hits, resume)


def _cursor(log: SessionLog, match: _Match, phrase: str, terms: list[str]) -> str | None:
    """Cursors count in `expand`'s text, which keeps a call's escapes and holds every part of an event."""
    item, offset = log.item(match.position), match.offset
    parts = item.reading.parts
    if "." not in match.ref and (len(parts) > 1 or any(part.kind == "call" for part in parts)):
        again = _match(item_text(item, log.payload(item)), phrase, terms, match.position, match.ref)
        offset = again.offset if again else offset
    return str(offset) if offset > _WORTH_A_CURSOR else None


def _backwards(log: SessionLog, start: int) -> Iterator[Item]:
    for last in range(start, 0, -_READ_BACKWARDS):
        yield from reversed(list(log.items(max(last - _READ_BACKWARDS + 1, 1), last)))


def _pieces(log: SessionLog, item: Item, lineage: Lineage, seen: set[str]) -> Iterator[tuple[str, str, int]]:
    """Texts with where they start in their ref. Each fact is one, in the newest memory that has it."""
    if item.reading.kind != "memory" or item.rejected or lineage.hides(item.position):
        yield from ((ref, text, 0) for ref, text in _texts(log, item, lineage))
        return
    offset, mark = 0, " [no longer in memory]" if seen else ""
    for fact in read_facts(log.payload(item)):
        if fact.text not in seen:
            seen.add(fact.text)
            yield str(item.position), fact.text + mark, offset
        offset += len(fact.text) + 1
    # An empty memory has replaced the older ones too.
    seen.add("")


def _texts(log: SessionLog, item: Item, lineage: Lineage) -> Iterator[tuple[str, str]]:
    """Each ref of the item with its text. Summaries, earlier searches and retrievals are left out: they only echo."""
    reading = item.reading
    if lineage.hides(item.position) or reading.kind == "summary":
        return
    if reading.rejected or reading.kind != "message":
        if reading.rejected or reading.kind in ("tools", "skills", "memory", "share"):
            yield str(item.position), item_text(item, log.payload(item))
        return
    own, results = [], 0
    for index, part in enumerate(read_message(reading.format, log.payload(item)).parts):
        known = reading.parts[index]
        results += known.kind == "result"
        if known.labels.topic == "recall":
            continue
        if known.kind != "result":
            own.append(_call_text(part) if isinstance(part, Call) else part_text(part))
        elif not lineage.hides(item.position, results):
            yield part_ref(item, index), part_text(part)
    if own:
        yield str(item.position), "\n".join(own)


def _call_text(call: Call) -> str:
    """With the escapes in its arguments undone, since "\\u4e2d" is not what anybody searches for."""
    text = part_text(call)
    if "\\" not in text:
        return text
    try:
        return f"{call.name} {' '.join(_strings_in(jsontext.loads(call.arguments)))}"
    except KeeplineError:
        return text


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.items() if isinstance(value, dict) else value:
            yield from _strings_in(list(inner) if isinstance(inner, tuple) else inner)
    else:
        yield str(value)


def _folded(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()


def _match(text: str, phrase: str, terms: list[str], position: int, ref: str) -> _Match | None:
    folded = _folded(text)
    at, quality = folded.find(phrase), 2.0
    if at < 0:
        found = [(len(term), place) for term in terms if len(terms) > 1 and (place := folded.find(term)) >= 0]
        quality = sum(length for length, _ in found) / sum(map(len, terms))
        if quality < 0.5:
            return None
        at = max(found)[1]
    start = max(_original_offset(text, folded, at) - _BEFORE, 0)
    snippet = " ".join(text[start : start + _BEFORE + min(len(phrase), _AFTER) + _AFTER].split())
    return _Match(quality, position, ref, jsontext.well_formed(snippet), start)


def _original_offset(text: str, folded: str, at: int) -> int:
    """Folding can change a text's length ("ß", ligatures), and with it where a match stands."""
    if len(text) == len(folded):
        return at
    start, step = 0, 1 << 16
    while step:
        length = len(_folded(text[start : start + step]))
        if start < len(text) and length <= at:
            start, at = start + step, at - length
        else:
            step //= 16
    return start

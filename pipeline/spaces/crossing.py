"""What of a session the others in its space may read: its own conversation as it stands, without common secrets.

Secrets are taken out before a text is indexed or cut. Otherwise a search could test guesses against one, and the end of
a page could leave half of one that no pattern knows.
"""

from collections.abc import Container

from keepline.pipeline.queries.expand import read_cursor
from keepline.pipeline.queries.reach import OwnBranch
from keepline.pipeline.queries.searched_texts import Searched, is_recall, texts_of
from keepline.pipeline.session.ledger import existing_ref
from keepline.pipeline.session.log import SessionLog
from keepline.pipeline.session.tally import time_of
from keepline.pipeline.text import tokens
from keepline.pipeline.text.brief import digest, one_line
from keepline.pipeline.text.plain import reader_for
from keepline.schemas.bodies import CHILD_ID, RULE_ID
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.headers import ID, day_text
from keepline.schemas.jsontext import well_formed
from keepline.schemas.records import Item, Part
from keepline.schemas.redaction import redact_secrets
from keepline.schemas.refs import Ref, other_ref
from keepline.schemas.requests import Page

MAX_CROSSING_CHARS = 1_000_000
# Further than any secret that has a fixed end can reach.
_PAST_A_SECRET_CHARS = 4096
_IS_CUT = "\n[keepline: the rest is too long to be read from another session]"
# Of a longer range only the talk is listed.
_LONGEST_LISTED, _LINE_CHARS, _MOST_EVENTS_A_PAGE = 60, 300, 2000


def is_own_message(item: Item) -> bool:
    """System text is the agent's own affair. A parent's rules and shares may come from outside the space."""
    is_given = item.headers.get(ID, "").startswith((CHILD_ID, RULE_ID))
    return item.reading.kind == "message" and item.reading.role != "system" and not (item.rejected or is_given)


def crosses(part: Part) -> bool:
    """A recall only repeats other events, and must not come back as something new."""
    return part.kind != "thinking" and part.labels.origin != "host" and part.labels.topic != "recall"


def without_secrets(text: str, known: Container[int] = ()) -> str:
    """Readable too, since an escape inside a secret would hide it from the patterns.

    `known` has the digests of texts that this has returned before. A digest takes far less time than the patterns.
    """
    start = text[: MAX_CROSSING_CHARS + _PAST_A_SECRET_CHARS]
    readable = reader_for(start)(start)
    clean = readable if known and digest(readable) in known else well_formed(redact_secrets(readable))
    return clean if len(start) == len(text) else clean[:-_PAST_A_SECRET_CHARS] + _IS_CUT


def crossing_texts(item: Item, log: SessionLog, known: Container[int] = ()) -> list[Searched]:
    """One for each of `texts_of`. That which does not cross is empty."""
    if not is_own_message(item):
        return []
    texts, offset = list[Searched](), 0
    for one in texts_of(item, log):
        assert one.part
        text = without_secrets(one.text, known) if crosses(one.part) and not is_recall(one) else ""
        is_alone = one.part.kind == "result"
        texts.append(one._replace(text=text, source=_source(one, one.part), offset=0 if is_alone else offset))
        offset += len(text) + bool(text)
    return texts


def _source(searched: Searched, part: Part) -> str:
    """A result's usual title has the start of its call's arguments, and so perhaps the start of a secret."""
    labels = part.labels
    if part.kind != "result":
        return redact_secrets(searched.source)
    files = " ".join(labels.reads[:3]) if labels.shows_file else ""
    what = one_line(redact_secrets(f"{labels.tool or 'a tool'} {files}"), 200)
    return f"{'error from' if labels.error else 'result of'} {what}"


def page_of(reach: OwnBranch, handle: str, ref: str, cursor: str | None, max_tokens: int) -> Page:
    """`expand`, for another session of the space."""
    try:
        found = existing_ref(ref, reach.head, reach.log)
    except KeeplineError as error:
        raise KeeplineError(error.code, f"in the session {other_ref(handle, '')[:-1]}, {error.message}") from None
    start, within = read_cursor(cursor)
    if found.is_range:
        return _listing(reach, handle, found, start or found.first, max_tokens)
    item = reach.log.item(found.first)
    texts = _shown(reach, item) if reach.has(item) else []
    whole = "\n".join(one.text for one in texts if found.result in (None, one.result))
    if not whole:
        raise KeeplineError("not_found", f"ref {other_ref(handle, ref)} has nothing that another session may read")
    if within or start > len(whole):
        raise bad_request(f"the cursor {quoted(cursor)} is not one of ref {other_ref(handle, ref)}")
    text = tokens.head(whole[start : start + 64 * max_tokens], max_tokens) or whole[start : start + 1]
    return Page(text, str(start + len(text)) if start + len(text) < len(whole) else None)


def _shown(reach: OwnBranch, item: Item) -> list[Searched]:
    texts = crossing_texts(item, reach.log)
    return [one for one in texts if one.text and not reach.lineage.hides(item.position, one.result or None)]


def _listing(reach: OwnBranch, handle: str, ref: Ref, start: int, room: int) -> Page:
    if not ref.first <= start <= ref.last:
        raise bad_request(f"the cursor {start} is outside the range {ref}")
    only_talk, lines = ref.last - ref.first >= _LONGEST_LISTED, list[str]()
    last = min(ref.last, start + _MOST_EVENTS_A_PAGE - 1)
    for item in reach.log.items(start, last):
        is_work = any(part.kind in ("call", "result") for part in item.reading.parts)
        if not reach.has(item) or (only_talk and is_work):
            continue
        told = (f"{one.source}: {one_line(one.text, _LINE_CHARS)}" for one in _shown(reach, item))
        if not (what := " | ".join(told)):
            continue
        line = f"{other_ref(handle, item.position)} ({day_text(time_of(item))}) {one_line(what, 4 * _LINE_CHARS)}\n"
        if (room := room - tokens.count(line)) < 0 and lines:
            return Page("".join(lines), str(item.position))
        lines.append(line if room >= 0 else tokens.head(line, room + tokens.count(line)))
    if only_talk and start == ref.first:
        lines.append(f"[keepline: a range of up to {_LONGEST_LISTED} events also lists the calls and results]\n")
    return Page("".join(lines), str(last + 1) if last < ref.last else None)

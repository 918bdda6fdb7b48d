"""Keeping erased values out of a session.

An `erase` event says how to recognise a value. A client that knows of it puts a marker in the value's place before it
publishes. Any other client's event is in the log before anybody has read it, so the session is then written anew.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from msgspec.structs import replace

from keepline.pipeline.formats.bodies import checked
from keepline.pipeline.session.intake import LoggedEvent
from keepline.pipeline.session.log import SessionLog
from keepline.pipeline.session.membership import erases_briefs
from keepline.schemas import headers, jsontext
from keepline.schemas.bodies import Erased
from keepline.schemas.erasure import KINDS_WITHOUT_TEXT, text_without_erased, without_erased
from keepline.schemas.errors import KeeplineError
from keepline.schemas.limits import MAX_ERASED_VALUES
from keepline.schemas.records import Item

# The headers whose text a publisher chooses. keepline's own ids are hashes, in which a short value may stand by chance.
_FREE_HEADERS, _OWN_IDS = (headers.ID, headers.KEY, headers.HOST, headers.PROJECT), ("sync:", "erase:")


class ErasureState(Protocol):
    erased: list[Erased]
    # An event has one of those values. The session is not served until it has been written anew.
    holds_erased: bool


def entered(state: ErasureState, item: Item, log: SessionLog) -> Item:
    if item.position == 1:
        state.erased, state.holds_erased = [], False
    if state.erased and not state.holds_erased:
        payload = log.payload(item)
        state.holds_erased = _cleaned(item.headers, payload, state.erased) != (item.headers, payload)
    # Not by the tag: `cleaned` must come to the same list, and has no tags.
    is_erasure = item.headers.get(headers.KIND) == "erase"
    if is_erasure and (new := _erased_by(log.payload(item))) and new not in state.erased:
        if len(state.erased) >= MAX_ERASED_VALUES:
            return replace(item, refused=f"erase: a session may have {MAX_ERASED_VALUES} erased values")
        state.erased = [*state.erased, new]
    return item


def erasures_in(events: Sequence[LoggedEvent]) -> list[Erased]:
    bodies = (event.body for event in events if event.headers.get(headers.KIND) == "erase")
    return list(filter(None, map(_erased_by, bodies)))


def cleaned(events: Sequence[LoggedEvent], everywhere: Sequence[Erased] = ()) -> list[LoggedEvent]:
    """A session's events without the values in `everywhere`, and without those that an earlier event has erased.

    An agent can publish an `erase` event too, so by itself one changes nothing that came before it. A brief
    that erases takes the text out of the briefs before it.
    """
    briefs = [at for at, event in enumerate(events) if event.headers.get(headers.KIND) == "brief"]
    kept_from = max((at for at in briefs if erases_briefs(events[at].body)), default=0)
    own: list[Erased] = []
    result, identities = [], set[tuple[str, bytes]]()
    for at, event in enumerate(events):
        is_void = at < kept_from and event.headers.get(headers.KIND) == "brief"
        new_headers, body = _cleaned(event.headers, b"{}" if is_void else event.body, [*everywhere, *own])
        if event_id := new_headers.get(headers.ID):
            # An event that was sent again with the value was rejected for reusing an id. It must not become a mere
            # repeat, which would take no ref.
            while (identity := (event_id, hashlib.sha256(body).digest())) in identities:
                body += b" "
            identities.add(identity)
        if (new_headers, body) != (event.headers, event.body):
            event = event.with_body(body)._replace(headers=new_headers)
        result.append(event)
        own += [new for new in erasures_in([event]) if new not in own and len(own) < MAX_ERASED_VALUES]
    return result


def _erased_by(body: bytes) -> Erased | None:
    with suppress(KeeplineError):
        return checked(jsontext.loads(body), Erased, "erase")
    return None


def _cleaned(own_headers: dict[str, str], body: bytes, erased: Sequence[Erased]) -> tuple[dict[str, str], bytes]:
    free = {
        name: value for name, value in own_headers.items() if name in _FREE_HEADERS and not value.startswith(_OWN_IDS)
    }
    new_headers = own_headers | {name: text_without_erased(value, erased) for name, value in free.items()}
    return new_headers, body if own_headers.get(headers.KIND) in KINDS_WITHOUT_TEXT else without_erased(body, erased)

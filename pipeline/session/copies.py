"""What one session holds of another's text, by a share or by recall, and taking that out again.

A result of recall may quote anything that the session could read by then, an earlier copy included. So from the first
copy on, all such results go. The model can ask again for whatever is still there.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from keepline.pipeline.formats.bodies import checked
from keepline.pipeline.formats.neutral import Call, Result
from keepline.pipeline.formats.unknown import any_message_from
from keepline.pipeline.session.intake import LoggedEvent
from keepline.schemas import headers, jsontext
from keepline.schemas.bodies import DeliveredShare, OutgoingShare, Recipient, Withdrawal
from keepline.schemas.errors import KeeplineError
from keepline.schemas.refs import HANDLE_CHARS
from keepline.schemas.vocabulary import is_recall_tool

Body = TypeVar("Body")

REMOVED_SHARE = "[keepline: this was removed when the session that it came from was forgotten]"
REMOVED_RECALL = "[keepline: this was removed, since it may have quoted a session that is now forgotten. Ask again.]"

_HANDLE = re.compile(f"@([0-9a-f]{{{HANDLE_CHARS}}}):".encode())
# In each format: the field of a result that names its call, and the field with its text.
_RESULT_FIELDS = (("tool_call_id", "content"), ("tool_use_id", "content"), ("call_id", "output"))


def handles_in(payload: bytes) -> set[str]:
    return {handle.decode() for handle in _HANDLE.findall(payload)}


def recalled_from(events: Sequence[LoggedEvent], handle: str) -> list[int]:
    """The positions of the results that have been read from the session with this handle."""
    named = f"@{handle}:"
    return [at for at, call, result in _recalls(events) if named in call.arguments or named in result.text]


def shared_by(events: Sequence[LoggedEvent], sender: Recipient, positions: Collection[int] | None) -> list[int]:
    """The positions of the sender's shares: all, or those of the items that it has at `positions`."""
    return [
        at
        for at, share in _bodies(events, "share", DeliveredShare)
        if Recipient(share.sender.agent, share.sender.session) == sender
        and (positions is None or str(share.sender.ref).partition(".")[0] in map(str, positions))
    ]


def receivers(events: Sequence[LoggedEvent]) -> list[Recipient]:
    return list(dict.fromkeys(share.to for _, share in _bodies(events, "share", OutgoingShare)))


def emptied(events: Sequence[LoggedEvent], copies: Collection[int]) -> dict[int, bytes]:
    """By position, the new body of each event that changes if these copies go."""
    shares = {at: share for at, share in _bodies(events, "share", DeliveredShare) if share.text != REMOVED_SHARE}
    bodies = {at: jsontext.dumps(DeliveredShare(shares[at].sender, REMOVED_SHARE)) for at in copies if at in shares}
    recalls = list(_recalls(events))
    first = min([*bodies, *(at for at, _, _ in recalls if at in copies)], default=len(events) + 1)
    for at, call, _ in recalls:
        if at >= first:
            message = jsontext.loads_trusted(bodies.get(at, events[at - 1].body))
            bodies[at] = jsontext.dumps(_without_result(message, call.id))
    return bodies


def without_withdrawn(events: Sequence[LoggedEvent], ordered: Collection[str]) -> list[LoggedEvent]:
    """With the `withdraw` events carried out whose hashes are `ordered`. Each then names no refs, and so is done.

    An agent can publish such an event too, so by itself one changes nothing.
    """
    result = list(events)
    for at, order in _bodies(events, "withdraw", Withdrawal):
        if order.refs and events[at - 1].sha256.hex() in ordered:
            done = jsontext.dumps(Withdrawal(quiet_since_ms=order.quiet_since_ms))
            # The session is served until it is written anew, so a recall after the event may quote a copy too.
            for position, body in {**emptied(result, set(order.refs)), at: done}.items():
                result[position - 1] = result[position - 1].with_body(body)
    return result


def read_withdrawal(body: bytes) -> Withdrawal:
    return checked(jsontext.loads(body), Withdrawal, "withdraw")


def _bodies(events: Sequence[LoggedEvent], kind: str, shape: type[Body]) -> Iterator[tuple[int, Body]]:
    for at, event in enumerate(events, 1):
        with suppress(KeeplineError):
            if headers.read_envelope(event.headers).kind == kind:
                yield at, checked(jsontext.loads(event.body), shape, kind)


def _recalls(events: Sequence[LoggedEvent]) -> Iterator[tuple[int, Call, Result]]:
    """Each result of a search or an expand that still has its text.

    Logs reuse ids, so the nearest call before a result counts. A replacement stands in the place that it has taken.
    """
    calls: dict[str, dict[int, Call]] = {}
    for at, event in enumerate(events, 1):
        with suppress(KeeplineError):
            if (envelope := headers.read_envelope(event.headers)).kind != "message":
                continue
            replaced = event.headers.get(headers.REPLACES, "")
            place = int(replaced) if re.fullmatch("[0-9]{1,15}", replaced) else at
            for part in any_message_from(envelope.format, jsontext.loads(event.body)).parts:
                if isinstance(part, Call):
                    calls.setdefault(part.id, {})[place] = part
                elif isinstance(part, Result) and part.text != REMOVED_RECALL:
                    by_place = calls.get(part.call_id, {})
                    before = range(min(place, at) if by_place else 0, 0, -1)
                    call = next((by_place[one] for one in before if one in by_place), None)
                    yield from [(at, call, part)] if call and is_recall_tool(call.name) else ()


def _without_result(value: Any, call_id: str) -> Any:
    if isinstance(value, list):
        return [_without_result(block, call_id) for block in value]
    if not isinstance(value, dict):
        return value
    if field := next((text for name, text in _RESULT_FIELDS if value.get(name) == call_id), None):
        return value | {field: REMOVED_RECALL}
    return value | {"content": _without_result(value["content"], call_id)} if "content" in value else value

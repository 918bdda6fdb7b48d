"""The client's side of teams: waiting for a receipt, listing deliveries, and starting a child session."""

import hashlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple, Protocol

import anyio

from keepline.schemas import bodies, jsontext
from keepline.schemas import headers as names
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.refs import parse_ref
from keepline.schemas.requests import Logged, State

StateFrom = Callable[[int], Awaitable[State]]

_LONGEST_PAUSE = 0.25


class Named(Protocol):
    agent: str
    name: str


class Sender(Protocol):
    async def state(self) -> State: ...
    async def read_raw(self, ref: str) -> bytes: ...


Addressee = Named | tuple[str, str]


class Seed(NamedTuple):
    body: bytes
    headers: dict[str, str]


def recipient(to: Addressee) -> bodies.Recipient:
    given = to if isinstance(to, tuple | list) else (getattr(to, "agent", None), getattr(to, "name", None))
    match given:
        case (str(agent), str(session)):
            return bodies.Recipient(agent, session)
    raise bad_request(f"a teammate must be a session, or the names of an agent and its session, not {quoted(to)}")


async def events_from(state_from: StateFrom, position: int, seconds: float = 0) -> AsyncIterator[Logged]:
    """The session's events from `position` on, and those that come within `seconds`."""
    deadline, pause = time.monotonic() + seconds, 0.01
    while True:
        state = await state_from(position)
        for event in state.events:
            yield event
        position += len(state.events)
        if position > int(state.head):
            if time.monotonic() >= deadline:
                return
            await anyio.sleep(pause := min(pause * 1.5, _LONGEST_PAUSE))


async def await_receipt(session: Sender, state_from: StateFrom, share_id: str, start: int, seconds: float) -> None:
    """`start` was the session's next position before the share was published. Raises what kept it from arriving."""
    share = await _find(state_from, share_id, start) or await _find(state_from, share_id, 1)
    if share is None:
        raise KeeplineError("not_found", "the share is no longer in its session")
    if share.rejected:
        reasons = {one.ref: one.reason for one in (await session.state()).rejected}
        raise bad_request(reasons.get(share.ref, f"the share at ref {share.ref} was rejected"))
    async for event in events_from(state_from, int(share.ref) + 1, seconds):
        if event.kind == "receipt" and (event.id or "").startswith(f"{bodies.RECEIPT_ID}{share.ref}:"):
            if error := event.rejected and jsontext.loads_trusted(await session.read_raw(event.ref)).get("error"):
                raise KeeplineError(error["code"], f"the share was not delivered: {error['message']}")
            return
    raise KeeplineError(
        "unavailable",
        f"the share is stored at ref {share.ref}, but has no receipt after {seconds:g} s, and may yet be delivered. "
        "Is a courier running? `keepline up` starts one when the settings have `teams`",
    )


async def _find(state_from: StateFrom, event_id: str, start: int) -> Logged | None:
    found = [event async for event in events_from(state_from, start) if event.id == event_id]
    return found[-1] if found else None


async def received(state_from: StateFrom, after: str, seconds: float) -> list[str]:
    if after == "head":
        after = (await state_from(2**53)).head
    async for event in events_from(state_from, parse_ref(str(after), head=0).last + 1, seconds):
        if _is_delivery(event):
            return [one.ref async for one in events_from(state_from, int(event.ref)) if _is_delivery(one)]
    return []


def _is_delivery(event: Logged) -> bool:
    return event.kind == "share" and not event.rejected and (event.id or "").startswith(bodies.DELIVERY_ID)


def child_name(parent: Named, task: str) -> str:
    digest = hashlib.sha256(jsontext.dumps([parent.agent, parent.name, task])).hexdigest()[:12]
    return f"{parent.name[:40]}/{digest}"


def first_seed(parent: Named, task: str, parent_ref: str) -> Seed:
    """A `task` event that records where the child branched off, so that a repeat inherits the same."""
    origin = {"agent": parent.agent, "session": parent.name, "ref": parent_ref}
    body = jsontext.dumps({"title": task[:200], "parent": origin})
    return Seed(body, {names.KIND: "task", names.ID: f"{_first_id(parent, task)}{parent_ref}"})


def branched_at(state: State, parent: Named, task: str, name: str) -> str | None:
    """The parent's ref in a child's first event; None if it has none yet. `state` lists the child's first events."""
    if state.own_head == "0":
        return None
    prefix = _first_id(parent, task)
    for event in state.events:
        if event.id and event.id.startswith(prefix):
            return event.id.removeprefix(prefix)
    raise KeeplineError("conflict", f"the session {quoted(name)} exists, and is not this parent's child for this task")


def other_seeds(inherited: list[bodies.Inherited], task: str) -> list[Seed]:
    # The task is the child's request. The origin also tells `sync` that the host's history need not hold it.
    request = {"role": "user", "content": task}, {names.ORIGIN: "human", names.HALF_LIFE: "task"}
    seeds = []
    for message, headers in [*((one.message, one.headers) for one in inherited), request]:
        body = jsontext.dumps(message)
        # The id follows the content, so that a repeat after `replay --relabel` rejects nothing.
        seeds.append(
            Seed(
                body,
                {
                    **headers,
                    names.ID: bodies.CHILD_ID + hashlib.sha256(jsontext.dumps(headers) + body).hexdigest()[:24],
                },
            )
        )
    return seeds


def _first_id(parent: Named, task: str) -> str:
    return f"{bodies.CHILD_ID}{child_name(parent, task)[-12:]}@"

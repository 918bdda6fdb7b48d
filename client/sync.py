"""`Session.sync`: bringing a session in line with a host's whole history.

The log is the only record of what was published, so a new process, or a second one, picks up where another stopped.
Each event's id holds its message's mark, which lets the log be compared without reading its content.
"""

import asyncio
import hashlib
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from keepline.client import events
from keepline.client.branches import Branches, Node, Place, Plan
from keepline.client.message_marks import Mark, dated_phrases, mark_of, short_hash
from keepline.schemas import headers as names
from keepline.schemas import jsontext, pieces
from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.outline import Logged
from keepline.schemas.wire import State

_OWN_ID = re.compile(r"sync:(?P<digest>[0-9a-f]{24}|dates):(?P<dates>[0-9a-f]{24}|):[0-9]+")
_OWN_LIST_ID = re.compile(r"sync:(list-[0-9a-f]{24}):[0-9]+")
_LISTS = ("tools", "skills", "memory")
_DATES_KEY = "keepline-dates"
_MOST_DATES_TOLD = 20
_READS_AT_ONCE = 16


class _Event(NamedTuple):
    name: str
    body: bytes
    headers: Mapping[str, str]


class Synchronizer:
    def __init__(
        self,
        state_from: Callable[[int], Awaitable[State]],
        read_raw: Callable[[str], Awaitable[bytes]],
        store: Callable[[bytes, dict[str, str]], Awaitable[int]],
    ) -> None:
        self._state_from = state_from
        self._read_raw = read_raw
        self._store = store
        self._one_at_a_time = asyncio.Lock()
        self._branches = Branches()
        self._newest: Logged | None = None
        self._marks: dict[bytes, Mark] = {}
        self._list_names: dict[int, str] = {}

    async def sync(
        self, history: Iterable[Any], format: str, usage: Any, answering: str, tools: Iterable[Any] | None = None
    ) -> int:
        if isinstance(history, str | bytes | Mapping) or not isinstance(history, Iterable):
            raise bad_request(f"sync takes a list of messages, not {quoted(history)}")
        messages = [one for given in history for one in events.messages_of(given)[0]]
        bodies = [events.encode(message) for message in messages]
        marks = self._marks_of(bodies)
        lists = {} if tools is None else {"tools": events.encode(list(tools))}
        opening = next((n for n, body in enumerate(bodies) if _is_turn(body)), len(bodies))
        reply = {names.PROMPT: answering, names.USAGE: "" if usage is None else events.encode(usage).decode()}
        names.read_envelope({name: value for name, value in reply.items() if value})
        async with self._one_at_a_time:
            await self._catch_up()
            plan = self._branches.plan([mark.digest for mark in marks], opening)
            first = len(plan.stored)
            newest_turn = _newest_turn(bodies, first)
            if plan.rewind_to is not None and usage is None:
                # What is published again answered some older prompt.
                reply = {}
            due = [*_rewind(plan), *await self._lists(plan, lists), *await self._new_dates(plan, bodies, marks)]
            for n in range(first, len(bodies)):
                own = {names.FORMAT: format, **(reply if n in newest_turn else {})}
                due.append(_Event(f"{marks[n].digest}:{marks[n].dates}", bodies[n], own))
            # Two processes that do the same work at once give it the same ids, so it is stored once.
            for position, event in enumerate(due, self._branches.head + 1):
                headers = {name: value for name, value in event.headers.items() if value}
                await self._store(event.body, {**headers, names.ID: f"sync:{event.name}:{position}"})
            return len(bodies) - first

    def _marks_of(self, bodies: Sequence[bytes]) -> list[Mark]:
        # Hosts edit messages in place, so each is hashed again; only the slower mark is remembered.
        hashes = [hashlib.sha256(body).digest() for body in bodies]
        self._marks = {
            key: self._marks.get(key) or _checked_mark(body, number)
            for number, (key, body) in enumerate(zip(hashes, bodies, strict=True))
        }
        return [self._marks[key] for key in hashes]

    async def _catch_up(self) -> None:
        while True:
            state = await self._state_from(max(self._branches.head, 1))
            if self._newest is not None and state.events[:1] != [self._newest]:
                # The session was forgotten or restored since it was last read.
                self._branches, self._newest, self._list_names = Branches(), None, {}
                continue
            unread = state.events[self._newest is not None :]
            for start in range(0, len(unread), _READS_AT_ONCE):
                batch = unread[start : start + _READS_AT_ONCE]
                foreign = [event.ref for event in batch if _is_foreign_message(event)]
                bodies = dict(zip(foreign, await asyncio.gather(*map(self._read_raw, foreign)), strict=True))
                for event in batch:
                    self._note(event, bodies.get(event.ref))
                    self._newest = event
            if not unread or self._branches.head >= int(state.head):
                return

    def _note(self, event: Logged, body: bytes | None) -> None:
        branches, own = self._branches, _OWN_ID.fullmatch(event.id or "")
        place = branches.places[-1]
        if body is not None:
            branches.add_message(mark_of(jsontext.loads_trusted(body)), aside=_is_aside(event))
        elif own and own["digest"] == "dates":
            branches.add(place._replace(dates=own["dates"]))
        elif own:
            branches.add_message(Mark(own["digest"], own["dates"]), aside=False)
        elif event.rewinds_to is not None:
            branches.add(branches.places[int(event.rewinds_to)])
        elif event.kind in _LISTS and not event.rejected:
            # From the id where possible: what is stored may have been redacted.
            if named := _OWN_LIST_ID.fullmatch(event.id or ""):
                self._list_names[int(event.ref)] = named[1]
            branches.add(place._replace(lists={**place.lists, event.kind: int(event.ref)}))
        else:
            branches.add(place)

    async def _lists(self, plan: Plan, given: Mapping[str, bytes]) -> list[_Event]:
        """The lists that changed, and any that a rewind would leave behind: the host edited only its messages."""
        now, then = self._branches.places[-1].lists, self._place_after(plan).lists
        due = []
        for kind in _LISTS:
            if kind in given:
                name = _list_name(given[kind])
                if kind not in then or name != await self._name_of_list(then[kind]):
                    due.append(_Event(name, given[kind], {names.KIND: kind}))
            elif kind in now and now[kind] != then.get(kind):
                name, body = await self._name_of_list(now[kind]), await self._read_raw(str(now[kind]))
                due.append(_Event(name, body, {names.KIND: kind}))
        return due

    async def _name_of_list(self, position: int) -> str:
        if position not in self._list_names:
            self._list_names[position] = _list_name(await self._read_raw(str(position)))
        return self._list_names[position]

    def _place_after(self, plan: Plan) -> Place:
        return self._branches.places[-1 if plan.rewind_to is None else plan.rewind_to]

    async def _new_dates(self, plan: Plan, bodies: Sequence[bytes], marks: Sequence[Mark]) -> list[_Event]:
        """The stored system prompt keeps its bytes, and so the provider's cache. A note gives the new date."""
        dated = [(node, bodies[n], marks[n].dates) for n, node in enumerate(plan.stored) if marks[n].dates]
        changed = [(node, body, dates) for node, body, dates in dated if dates != node.mark.dates]
        dates = short_hash([dates for _, _, dates in changed]) if changed else ""
        if not dated or dates == self._place_after(plan).dates:
            return []
        phrases = []
        for node, body, _ in changed or dated:
            outdated = await self._stored_phrases(node) if changed else []
            phrases += [phrase for phrase in dated_phrases(jsontext.loads_trusted(body)) if phrase not in outdated]
        text = "\n".join(["The system prompt now reads:", *phrases[:_MOST_DATES_TOLD]])
        return [_Event(f"dates:{dates}", jsontext.dumps({"role": "system", "content": text}), {names.KEY: _DATES_KEY})]

    async def _stored_phrases(self, node: Node) -> list[str]:
        return dated_phrases(jsontext.loads_trusted(await self._read_raw(str(node.position))))


def _rewind(plan: Plan) -> list[_Event]:
    if plan.rewind_to is None:
        return []
    return [_Event(f"rewind-{plan.rewind_to}", jsontext.dumps({"ref": str(plan.rewind_to)}), {names.KIND: "rewind"})]


def _list_name(body: bytes) -> str:
    return f"list-{hashlib.sha256(body).hexdigest()[:24]}"


def _is_aside(event: Logged) -> bool:
    """A slot, a message with a stated origin, or what a child session starts with."""
    return bool(event.key or event.origin or (event.id or "").startswith("child/"))


def _checked_mark(body: bytes, number: int) -> Mark:
    pieces.check_event_size(len(body))
    message = jsontext.loads(body)
    if not isinstance(message, dict):
        raise bad_request(f"item {number} of the history is not a message: {quoted(message)}")
    return mark_of(message)


def _is_foreign_message(event: Logged) -> bool:
    return event.kind == "message" and not event.rejected and not _OWN_ID.fullmatch(event.id or "")


def _is_turn(body: bytes) -> bool:
    return events.is_assistant_turn(jsontext.loads_trusted(body))


def _newest_turn(bodies: Sequence[bytes], first: int) -> range:
    """The model's last turn among the new messages. In the Responses format it is several."""
    end = next((n + 1 for n in reversed(range(first, len(bodies))) if _is_turn(bodies[n])), first)
    start = next((n + 1 for n in reversed(range(first, end)) if not _is_turn(bodies[n])), first)
    return range(start, end)

"""`Session.sync`: publishes what makes a session hold a host's history.

Each event is published on the condition that nothing has come since the log was read. So two writers never mix their
messages on one branch: the later one reads again, and makes a new plan.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from keepline.client import events
from keepline.client.sync import carrying
from keepline.client.sync.copies import copies_of
from keepline.client.sync.echoes import Gist, gist_of, labels_of, strings_in
from keepline.client.sync.fingerprints import Fingerprint, dated_phrases, fingerprint_of, short_hash
from keepline.client.sync.matching import Handed, History
from keepline.client.sync.plan import Copy, Entry, Plan, entries_of, plan_for
from keepline.client.sync.reader import LISTS, TreeReader
from keepline.client.sync.settled import Settled
from keepline.client.sync.tree import DATES
from keepline.schemas import headers as names
from keepline.schemas import jsontext, pieces
from keepline.schemas.errors import KeeplineError, bad_request, quoted

_DATES_KEY = "keepline-dates"
_MOST_DATES_TOLD = 20
# Attempts in a row that other writers may spoil without the history getting any nearer to being stored.
_MOST_ATTEMPTS = 50
_MOST_SHORTENED = 8


class Parted(Exception):
    """The session is another conversation's."""


class Terms(NamedTuple):
    """On which a history that names no session may go on in one."""

    # What the session is to be found by from now on.
    path: str
    # See `History`.
    is_certain: bool
    # So many of its first messages may lack what the session has, but say nothing else, system text aside.
    known: int = 0


class Claim(Protocol):
    def terms(self, path: str, is_empty: bool) -> Terms:
        """For a session with this path. Raises `Parted`."""


class _Outgoing(NamedTuple):
    name: str
    body: bytes
    headers: Mapping[str, str]


class _Synced(NamedTuple):
    """How the last history left the session."""

    # Of the event at `head`. It is another once the session has been forgotten or written anew.
    seq: int
    path: str
    lists: Mapping[str, bytes]
    # The model's rounds in answer to it.
    rounds: Sequence[Gist] = ()


class Synchronizer:
    def __init__(
        self,
        reader: TreeReader,
        read_raw: Callable[[str], Awaitable[bytes]],
        store_if: Callable[[bytes, dict[str, str], int], Awaitable[int]],
        is_hidden: Callable[[str, int], Awaitable[bool]],
    ) -> None:
        self._reader, self._is_hidden = reader, is_hidden
        self._read_raw = read_raw
        self._store_if = store_if
        self._one_at_a_time = asyncio.Lock()
        self._readings: dict[bytes, tuple[Fingerprint, Gist]] = {}
        self._synced: _Synced | None = None
        # The newest event with which the session held that history and its replies.
        self.head = 0
        self._headers: Mapping[str, str] = {}
        # Headers for a session that has no message yet. Later they might bring back an erased value.
        self.introduction: Mapping[str, str] = {}
        self._settled = Settled()
        # Where the last history's messages are. The list is put together only for a caller that asks.
        self.copies: Callable[[], list[Copy]] = list

    def keep_unknown(self) -> None:
        """For a proxy, which can send its host's copy of a message that keepline cannot read."""
        self._headers, self._reader.renews_rejected = {names.KEEP_UNKNOWN: "true"}, True

    def read(self, history: Iterable[Any]) -> list[Handed]:
        """Hosts edit messages in place, so each is hashed again. Only the slower reading of it is remembered."""
        handed, self._readings = read_history(history, self._readings)
        return handed

    async def sync(
        self,
        history: History,
        format: str,
        usage: Any,
        answering: Mapping[str, str],
        tools: Iterable[Any] | None,
        claim: Claim | None = None,
    ) -> int:
        lists = {} if tools is None else {"tools": events.encode(list(tools))}
        reply, published = _reply_headers(answering, usage), 0
        # The last event of each branch that an attempt has left, with its sequence. Another writer's `sync` may end
        # what the log says is owed, though its history lacks messages that this one has.
        left: dict[int, int] = {}

        async def prepare() -> tuple[list[_Outgoing], str]:
            nonlocal published
            reader = self._reader
            sources = {*reader.owed, *(at for at, seq in left.items() if reader.seqs[at : at + 1] == [seq])}
            if sources:
                # Messages of the settled start may be owed an order too.
                self._settled = Settled()
            plan, path = await self._plan(history, lists, claim)
            if plan.base != reader.tree.head:
                left[reader.tree.head] = reader.seqs[-1]
                sources.add(reader.tree.head)
            # What is published again after a rewind answered some older prompt.
            headers = {} if plan.base != self._reader.tree.head and usage is None else reply
            published = len(plan.replacements) + len(plan.added)
            due = await self._events(plan, format, lists, headers)
            head = self._reader.tree.head + len(due)
            self.copies = partial(copies_of, plan, head)
            return await self._with_orders(due, plan, history, sorted(sources)) if sources else due, path

        async with self._one_at_a_time:
            await self._publish(prepare, lists, ())
            return published

    async def add_reply(
        self, messages: Iterable[Any], format: str, usage: Any, answering: Mapping[str, str], path: str = ""
    ) -> None:
        """Store messages after the last history, even if another process has moved the session since.

        The session gets the `path` only if no other request has changed the one that the history gave it.
        """
        handed, reply = read_history(messages, {})[0], _reply_headers(answering, usage)
        async with self._one_at_a_time:
            if (synced := self._synced) is None:
                raise bad_request("sync_reply follows a sync on the same handle")
            rounds = [*synced.rounds, *(message.gist for message in handed)]
            added = entries_of(handed, labels_of(rounds, from_history=False)[len(synced.rounds) :])

            async def prepare() -> tuple[list[_Outgoing], str]:
                tree = self._reader.tree
                if self._reader.seqs[self.head : self.head + 1] != [synced.seq]:
                    raise KeeplineError("conflict", "the session no longer holds the history that this reply answers")
                base = tree.head if tree.now.goes_on_from(tree.after_event[self.head]) else self.head
                own_path = path if self._reader.path == synced.path else ""
                return await self._events(Plan(base, added=added), format, synced.lists, reply), own_path

            await self._publish(prepare, synced.lists, rounds, keeps_path=synced.path)

    @property
    def kinds(self) -> set[str]:
        """Of the session's events, as far as they have been read."""
        return self._reader.kinds

    async def catch_up(self) -> None:
        async with self._one_at_a_time:
            await self._reader.catch_up()

    async def shown_positions(self) -> list[int]:
        """Of the messages on the session's branch, without its recall rounds."""
        await self.catch_up()
        shown = (slot.shown for slot in self._reader.tree.branch(self._reader.tree.head))
        return [one.position for one in shown if one and not one.label.hidden]

    async def holds_at(self, head: int) -> bool:
        """Whether the session, just after the event `head`, has the last history and no other writer's messages."""
        async with self._one_at_a_time:
            await self._reader.catch_up()
            states = self._reader.tree.after_event
            if not self.head <= head < len(states):
                return False
            then, now = states[self.head], states[head]
            return now.goes_on_from(then) and now.lists.get("tools") == then.lists.get("tools")

    async def only_grew(self, earlier: int, later: int) -> bool:
        """Whether all that the session held just after one event is still in force just after the other."""
        async with self._one_at_a_time:
            await self._reader.catch_up()
            tree = self._reader.tree
            if max(earlier, later) > tree.head or tree.after_event[earlier].lists != tree.after_event[later].lists:
                return False
            then = tree.branch(earlier)
            return [id(one.shown) for one in then] == [id(one.shown) for one in tree.branch(later)[: len(then)]]

    async def locate(self, history: History, tools: Iterable[Any], claim: Claim | None) -> tuple[int, int] | None:
        """An event after which the session held the start of a history, and that start's length. Stores nothing."""
        async with self._one_at_a_time:
            await self._reader.catch_up()
            lists = {"tools": events.encode(list(tools))}
            plan, _ = await self._plan(history, lists, claim)
            # A stranger's tools may tell of the stranger.
            may_show_tools = history.is_certain or not await self._lists(plan.base, lists)
            is_start = plan.added_from and not plan.replacements and not plan.dropped and may_show_tools
            self.copies = partial(copies_of, replace(plan, added=[]), plan.base)
            return (plan.base, plan.added_from) if is_start else None

    async def _plan(self, history: History, lists: Mapping[str, bytes], claim: Claim | None) -> tuple[Plan, str]:
        tree = self._reader.tree
        if claim is None:
            return await self._plan_for(history, False), ""
        terms = claim.terms(self._reader.path, tree.now.place.parent is None)
        has_other_tools = bool(await self._lists(tree.head, lists))
        history.is_certain = terms.is_certain
        plan = await self._plan_for(history, has_other_tools)
        changed = [piece for piece in plan.unknown if piece.start < terms.known and not piece.gist.is_system]
        if changed:
            if len(changed) > _MOST_SHORTENED:
                raise Parted
            old = [await self._read_raw(str(position)) for position in plan.lacking[-_MOST_SHORTENED:]]
            texts = [text for body in old for text in strings_in(jsontext.loads_trusted(body))]
            new = (jsontext.loads_trusted(message.body) for piece in changed for message in piece.messages)
            if not all(any(text in whole for whole in texts) for message in new for text in strings_in(message)):
                raise Parted
        return plan, terms.path

    async def _plan_for(self, history: History, has_other_tools: bool) -> Plan:
        tree = self._reader.tree
        while True:
            history.doubts.clear()
            start, is_right = self._settled, True
            if has_other_tools or (plan := start.plan_for(tree, history)) is None:
                history.doubts.clear()
                start, plan = Settled(), plan_for(tree, history, has_other_tools)
            for (stored, rest), text in history.doubts.items():
                own = gist_of(jsontext.loads_trusted(await self._read_raw(str(stored.position)))).rest or ""
                stored.fragments = {**(stored.fragments or {}), rest: own.endswith(text)}
                is_right = is_right and own.endswith(text)
            if is_right and not history.dates_count and len((await self._new_dates(plan))[1]) > _MOST_DATES_TOLD:
                history.dates_count = True
            elif is_right:
                self._settled = start.extended_by(plan, tree, history)
                return plan

    async def _publish(
        self,
        prepare: Callable[[], Awaitable[tuple[list[_Outgoing], str]]],
        lists: Mapping[str, bytes],
        rounds: Sequence[Gist],
        keeps_path: str | None = None,
    ) -> None:
        reader, attempts, fewest = self._reader, 0, float("inf")
        while True:
            await reader.catch_up()
            outgoing, path = await prepare()
            attempts, fewest = (0, len(outgoing)) if len(outgoing) < fewest else (attempts + 1, fewest)
            if attempts > _MOST_ATTEMPTS:
                raise KeeplineError("overloaded", "other writers keep changing this session; give each its own")
            head, seq, path = reader.tree.head, reader.seq, path if outgoing else ""
            try:
                for position, event in enumerate(outgoing, head + 1):
                    headers = {**event.headers, names.ID: f"sync:{event.name}:{position}"}
                    if position == head + 1 and "message" not in reader.kinds:
                        headers |= self.introduction
                    if path and position == head + 1:
                        headers[names.PATH] = path
                    seq = await self._store_if(event.body, headers, seq)
                break
            except KeeplineError as error:
                if error.code != "conflict":
                    raise
        self.head = head + len(outgoing)
        path = path or (reader.path if keeps_path is None else keeps_path)
        self._synced = _Synced(seq if outgoing else reader.seqs[head], path, lists, rounds)
        revisions = [at for at, event in enumerate(outgoing, head + 1) if _revises(event)]
        if revisions:
            await reader.catch_up()
            states = reader.tree.after_event
            if any(at < len(states) and states[at].revision is states[at - 1].revision for at in revisions):
                raise KeeplineError("unsupported_version", "a worker is too old to remove a message; upgrade them all")

    async def _events(
        self, plan: Plan, format: str, lists: Mapping[str, bytes], reply: Mapping[str, str]
    ) -> list[_Outgoing]:
        due = [] if plan.base == self._reader.tree.head else [_directive("rewind", str(plan.base))]
        due += await self._lists(plan.base, lists)
        for first, last, entry in plan.revisions():
            headers = {names.FORMAT: format, names.REPLACES: str(first)}
            due.append(await self._message(entry, headers) if entry else _directive("drop", f"{first}-{last}"))
        dates, phrases = await self._new_dates(plan)
        if phrases:
            note = jsontext.dumps({"role": "system", "content": "\n".join(["The system prompt now reads:", *phrases])})
            due.append(_Outgoing(f"{DATES}:{dates}", note, {names.KEY: _DATES_KEY}))
        newest_turn = _newest_turn(plan.added)
        for n, entry in enumerate(plan.added):
            due.append(await self._message(entry, {names.FORMAT: format, **(reply if n in newest_turn else {})}))
        return due

    async def _with_orders(
        self, due: list[_Outgoing], plan: Plan, history: History, sources: Sequence[int]
    ) -> list[_Outgoing]:
        """A plan's events, and then the orders that its messages had on the branches that end at `sources`."""
        reader, tree = self._reader, self._reader.tree
        head = tree.head + len(due)
        # Without a retract, only a result of recall can be hidden, for quoting what the host has removed.
        may_hide = reader.retracts or any(tree.after_event[at].revision for at in sources)
        pins = [*tree.after_event[sources[0]].pins, *(pin for at, pin in reader.pins.items() if at > sources[0])]
        orders = []
        if may_hide or pins:
            places = enumerate((event.headers.get(names.REPLACES) for event in due), tree.head + 1)
            replaced_at = {int(place): at for at, place in places if place}
            moves = carrying.moves_of(tree, sources, history, plan, replaced_at, head)
            results = [(one.source, one.old.ref, n) for one in moves if may_hide for n in one.result_numbers]
            quoting = {(ref, n) for at, ref, n in results if await self._is_hidden(f"{ref}.{n}", at)}
            orders = carrying.retractions(moves, reader.retracts, quoting)
            orders += carrying.pins(pins, tree.after_event[plan.base].pins, moves, plan, head)
        if not (orders or reader.owed):
            return due
        # Where nothing that was owed is left to give, a rewind to the newest event says so and changes nothing.
        due = [*due, *(_directive(*order) for order in orders or [("rewind", str(head))])]
        if plan.base != tree.head:
            due[0] = due[0]._replace(name=carrying.OWING + due[0].name)
        return [*due[:-1], due[-1]._replace(name=carrying.GIVEN + due[-1].name)]

    async def _message(self, entry: Entry, headers: Mapping[str, str]) -> _Outgoing:
        source, (digest, dates), label, _ = entry
        body = source if isinstance(source, bytes) else await self._read_raw(str(source))
        return _Outgoing(f"{digest}:{dates}:{label}", body, {**headers, **self._headers})

    async def _lists(self, base: int, given: Mapping[str, bytes]) -> list[_Outgoing]:
        """The lists that changed, and any that a rewind would leave behind: the host edited only its messages."""
        now, then = self._reader.tree.now.lists, self._reader.tree.after_event[base].lists
        due = []
        for kind in LISTS:
            if kind in given:
                name = _list_name(given[kind])
                if kind not in then or name != await self._name_of_list(then[kind]):
                    due.append(_Outgoing(name, given[kind], {names.KIND: kind}))
            elif kind in now and now[kind] != then.get(kind):
                name, body = await self._name_of_list(now[kind]), await self._read_raw(str(now[kind]))
                due.append(_Outgoing(name, body, {names.KIND: kind}))
        return due

    async def _name_of_list(self, position: int) -> str:
        known = self._reader.list_names
        if position not in known:
            known[position] = _list_name(await self._read_raw(str(position)))
        return known[position]

    async def _new_dates(self, plan: Plan) -> tuple[str, list[str]]:
        """The stored system prompt keeps its bytes, and so the provider's cache. A note gives the new dates.

        Returns their hash and the phrases that hold them, if the model has not been told yet.
        """
        changed = [(old, new) for old, new in plan.dated if new.fingerprint.dates != old.fingerprint.dates]
        dates = short_hash([new.fingerprint.dates for _, new in changed]) if changed else ""
        if not plan.dated or dates == plan.dates:
            return dates, []
        phrases = []
        for old, new in changed or plan.dated:
            outdated = dated_phrases(jsontext.loads_trusted(await self._read_raw(str(old.position))) if changed else {})
            phrases += [phrase for phrase in dated_phrases(jsontext.loads_trusted(new.body)) if phrase not in outdated]
        # Dates that have only changed places are in no new phrase.
        return dates, phrases or [
            phrase for _, new in changed for phrase in dated_phrases(jsontext.loads_trusted(new.body))
        ]


def read_history(
    messages: Iterable[Any], known: Mapping[bytes, tuple[Fingerprint, Gist]], start: int = 0
) -> tuple[list[Handed], dict[bytes, tuple[Fingerprint, Gist]]]:
    """Also returns what was read of each message, by its hash. One that is `known` is not read again.

    `start` is the first message's place in its history, for an error to name.
    """
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise bad_request(f"sync takes a list of messages, not {quoted(messages)}")
    handed, readings = [], {}
    for number, message in enumerate((one for given in messages for one in events.messages_of(given)[0]), start):
        body = events.encode(message)
        key = hashlib.sha256(body).digest()
        readings[key] = reading = known.get(key) or _checked_reading(body, number)
        handed.append(Handed(body, *reading))
    return handed, readings


def _directive(kind: str, ref: str) -> _Outgoing:
    return _Outgoing(f"{kind}-{ref}", jsontext.dumps({"ref": ref}), {names.KIND: kind})


def _revises(event: _Outgoing) -> bool:
    return names.REPLACES in event.headers or event.headers.get(names.KIND) == "drop"


def _list_name(body: bytes) -> str:
    return f"list-{hashlib.sha256(body).hexdigest()[:24]}"


def _checked_reading(body: bytes, number: int) -> tuple[Fingerprint, Gist]:
    pieces.check_event_size(len(body))
    message = jsontext.loads(body)
    if not isinstance(message, dict):
        raise bad_request(f"item {number} of the history is not a message: {quoted(message)}")
    return fingerprint_of(message), gist_of(message)


def _reply_headers(answering: Mapping[str, str], usage: Any) -> dict[str, str]:
    given = {**answering, names.USAGE: "" if usage is None else events.encode(usage).decode()}
    headers = {name: value for name, value in given.items() if value}
    names.read_envelope(headers)
    return headers


def _newest_turn(new: Sequence[Entry]) -> range:
    """The model's last turn among the new messages. In the Responses format it is several."""
    end = next((n + 1 for n in reversed(range(len(new))) if new[n].label.role == "t"), 0)
    return range(next((n + 1 for n in reversed(range(end)) if new[n].label.role != "t"), 0), end)

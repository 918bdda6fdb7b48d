"""`Session.sync`: reads the session's log into a tree, and publishes what a host's history adds to it."""

import asyncio
import hashlib
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from keepline.client import events
from keepline.client.sync.echoes import Gist, Label, gist_of, labels_of
from keepline.client.sync.fingerprints import Fingerprint, dated_phrases, fingerprint_of, short_hash
from keepline.client.sync.recognise import Entry, Handed, as_handed, recognise
from keepline.client.sync.tree import InForce, Match, MessageTree, StoredMessage
from keepline.schemas import headers as names
from keepline.schemas import jsontext, pieces
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.requests import Logged, State

_OWN_ID = re.compile(
    r"sync:(?P<digest>[0-9a-f]{24}|dates):(?P<dates>[0-9a-f]{24}|)(?::(?P<label>h?[0-9]{1,9}(?:\.[0-9a-f]{24})*))?:[0-9]+"
)
_OWN_LIST_ID = re.compile(r"sync:(list-[0-9a-f]{24}):[0-9]+")
_LISTS = ("tools", "skills", "memory")
_DATES_KEY = "keepline-dates"
_MOST_DATES_TOLD = 20
_READS_AT_ONCE = 16


class _Outgoing(NamedTuple):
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
        self._tree = MessageTree()
        self._newest: Logged | None = None
        self._readings: dict[bytes, tuple[Fingerprint, Gist]] = {}
        self._list_names: dict[int, str] = {}
        # The messages that were published by hand since the last that a host would hold.
        self._by_hand: list[tuple[StoredMessage, Gist]] = []
        # The last history, as digests, with its opening's length; and the model's rounds in answer to it.
        self._synced: tuple[list[str], int] | None = None
        self._rounds: list[Gist] = []
        self.head = 0

    async def sync(
        self,
        history: Iterable[Any],
        format: str,
        usage: Any,
        answering: Mapping[str, str],
        tools: Iterable[Any] | None = None,
        summary_at: int | None = None,
    ) -> int:
        handed, self._readings = self._read(history)
        lists = {} if tools is None else {"tools": events.encode(list(tools))}
        reply = _reply_headers(answering, usage)
        async with self._one_at_a_time:
            await self._catch_up()
            entries = recognise(self._tree, handed, summary_at)
            digests = [entry.fingerprint.digest for entry in entries]
            opening = next((n for n, entry in enumerate(entries) if entry.is_turn), len(entries))
            match = self._tree.match(digests, opening)
            if match.rewind_to is not None and usage is None:
                # What is published again answered some older prompt.
                reply = {}
            new = entries[len(match.stored) :]
            notes = [*await self._lists(match, lists), *await self._new_dates(match, entries)]
            await self._publish(match, [*notes, *await self._messages(new, format, reply)])
            self._synced, self._rounds = (digests, opening), []
            return len(new)

    async def add_reply(self, messages: Iterable[Any], format: str, usage: Any, answering: Mapping[str, str]) -> None:
        """Store messages after the last history, even if another process has moved the session since."""
        handed, _ = self._read(messages)
        reply = _reply_headers(answering, usage)
        async with self._one_at_a_time:
            if self._synced is None:
                raise bad_request("sync_reply follows a sync on the same handle")
            digests, opening = self._synced
            await self._catch_up()
            match = self._tree.match(digests, opening)
            if len(match.stored) < len(digests):
                raise KeeplineError("conflict", "the session no longer holds the history that this reply answers")
            rounds = [*self._rounds, *(message.gist for message in handed)]
            new = as_handed(handed, labels_of(rounds, from_history=False)[len(self._rounds) :])
            await self._publish(match, await self._messages(new, format, reply))
            self._synced, self._rounds = ([*digests, *(entry.fingerprint.digest for entry in new)], opening), rounds

    def _read(self, history: Iterable[Any]) -> tuple[list[Handed], dict[bytes, tuple[Fingerprint, Gist]]]:
        """Hosts edit messages in place, so each is hashed again. Only the slower reading of it is remembered."""
        if isinstance(history, str | bytes | Mapping) or not isinstance(history, Iterable):
            raise bad_request(f"sync takes a list of messages, not {quoted(history)}")
        handed, readings = [], {}
        for number, message in enumerate(one for given in history for one in events.messages_of(given)[0]):
            body = events.encode(message)
            key = hashlib.sha256(body).digest()
            readings[key] = reading = self._readings.get(key) or _checked_reading(body, number)
            handed.append(Handed(body, *reading))
        return handed, readings

    async def _messages(self, new: Sequence[Entry], format: str, reply: Mapping[str, str]) -> list[_Outgoing]:
        newest_turn, due = _newest_turn(new), []
        for n, (source, (digest, dates), label, _) in enumerate(new):
            body = source if isinstance(source, bytes) else await self._read_raw(str(source))
            name = f"{digest}:{dates}" if label in (Label(), Label(keys=(digest,))) else f"{digest}:{dates}:{label}"
            due.append(_Outgoing(name, body, {names.FORMAT: format, **(reply if n in newest_turn else {})}))
        return due

    async def _publish(self, match: Match, outgoing: Sequence[_Outgoing]) -> None:
        due = outgoing if match.rewind_to is None else [_rewind(match.rewind_to), *outgoing]
        # Two processes that do the same work at once give it the same ids, so it is stored once.
        for position, event in enumerate(due, self._tree.head + 1):
            await self._store(event.body, {**event.headers, names.ID: f"sync:{event.name}:{position}"})
        self.head = self._tree.head + len(due)

    async def _catch_up(self) -> None:
        while True:
            state = await self._state_from(max(self._tree.head, 1))
            if self._newest is not None and state.events[:1] != [self._newest]:
                # The session was forgotten or restored since it was last read.
                self._tree, self._newest, self._list_names = MessageTree(), None, {}
                self._by_hand = []
                continue
            unread = state.events[self._newest is not None :]
            for start in range(0, len(unread), _READS_AT_ONCE):
                batch = unread[start : start + _READS_AT_ONCE]
                foreign = [event.ref for event in batch if _is_foreign_message(event)]
                bodies = dict(zip(foreign, await asyncio.gather(*map(self._read_raw, foreign)), strict=True))
                for event in batch:
                    self._note(event, bodies.get(event.ref))
                    self._newest = event
            if not unread or self._tree.head >= int(state.head):
                return

    def _note(self, event: Logged, body: bytes | None) -> None:
        tree, own = self._tree, _OWN_ID.fullmatch(event.id or "")
        now = tree.after_event[-1]
        if body is not None:
            self._note_by_hand(jsontext.loads_trusted(body), _is_aside(event))
        elif own and own["digest"] == "dates":
            tree.add(now._replace(dates=own["dates"]))
        elif own:
            tree.add_message(Fingerprint(own["digest"], own["dates"]), False, Label.read(own["label"] or "1"))
        elif event.rewinds_to is not None:
            tree.add(tree.after_event[int(event.rewinds_to)])
        elif event.kind in _LISTS and not event.rejected:
            # From the id where possible: what is stored may have been redacted.
            if named := _OWN_LIST_ID.fullmatch(event.id or ""):
                self._list_names[int(event.ref)] = named[1]
            tree.add(now._replace(lists={**now.lists, event.kind: int(event.ref)}))
        else:
            tree.add(now)

    def _note_by_hand(self, message: dict[str, Any], aside: bool) -> None:
        """A turn may come as several events, and only the last shows whether it is a recall round."""
        node, run = self._tree.add_message(fingerprint_of(message), aside), self._by_hand
        if run and run[-1][0] is not node.parent:
            run.clear()
        run.append((node, gist_of(message)))
        for (each, _), label in zip(run, labels_of([gist for _, gist in run], from_history=False), strict=True):
            if label != each.label:
                self._tree.set_label(each, label)
        if not (run[-1][1].is_turn or node.label.hidden):
            run.clear()

    async def _lists(self, match: Match, given: Mapping[str, bytes]) -> list[_Outgoing]:
        """The lists that changed, and any that a rewind would leave behind: the host edited only its messages."""
        now, then = self._tree.after_event[-1].lists, self._in_force_after(match).lists
        due = []
        for kind in _LISTS:
            if kind in given:
                name = _list_name(given[kind])
                if kind not in then or name != await self._name_of_list(then[kind]):
                    due.append(_Outgoing(name, given[kind], {names.KIND: kind}))
            elif kind in now and now[kind] != then.get(kind):
                name, body = await self._name_of_list(now[kind]), await self._read_raw(str(now[kind]))
                due.append(_Outgoing(name, body, {names.KIND: kind}))
        return due

    async def _name_of_list(self, position: int) -> str:
        if position not in self._list_names:
            self._list_names[position] = _list_name(await self._read_raw(str(position)))
        return self._list_names[position]

    def _in_force_after(self, match: Match) -> InForce:
        return self._tree.after_event[-1 if match.rewind_to is None else match.rewind_to]

    async def _new_dates(self, match: Match, entries: Sequence[Entry]) -> list[_Outgoing]:
        """The stored system prompt keeps its bytes, and so the provider's cache. A note gives the new date."""
        dated = [
            (node, entry.source, entry.fingerprint.dates)
            for node, entry in zip(match.stored, entries, strict=False)
            if entry.fingerprint.dates and isinstance(entry.source, bytes)
        ]
        changed = [(node, body, dates) for node, body, dates in dated if dates != node.fingerprint.dates]
        dates = short_hash([dates for _, _, dates in changed]) if changed else ""
        if not dated or dates == self._in_force_after(match).dates:
            return []
        phrases = []
        for node, body, _ in changed or dated:
            stored = jsontext.loads_trusted(await self._read_raw(str(node.position))) if changed else {}
            outdated = dated_phrases(stored)
            phrases += [phrase for phrase in dated_phrases(jsontext.loads_trusted(body)) if phrase not in outdated]
        text = "\n".join(["The system prompt now reads:", *phrases[:_MOST_DATES_TOLD]])
        note = jsontext.dumps({"role": "system", "content": text})
        return [_Outgoing(f"dates:{dates}", note, {names.KEY: _DATES_KEY})]


def _rewind(position: int) -> _Outgoing:
    return _Outgoing(f"rewind-{position}", jsontext.dumps({"ref": str(position)}), {names.KIND: "rewind"})


def _list_name(body: bytes) -> str:
    return f"list-{hashlib.sha256(body).hexdigest()[:24]}"


def _is_aside(event: Logged) -> bool:
    """A slot, a message with a stated origin, or what a child session starts with."""
    return bool(event.key or event.origin or (event.id or "").startswith("child/"))


def _checked_reading(body: bytes, number: int) -> tuple[Fingerprint, Gist]:
    pieces.check_event_size(len(body))
    message = jsontext.loads(body)
    if not isinstance(message, dict):
        raise bad_request(f"item {number} of the history is not a message: {quoted(message)}")
    return fingerprint_of(message), gist_of(message)


def _is_foreign_message(event: Logged) -> bool:
    return event.kind == "message" and not event.rejected and not _OWN_ID.fullmatch(event.id or "")


def _reply_headers(answering: Mapping[str, str], usage: Any) -> dict[str, str]:
    given = {**answering, names.USAGE: "" if usage is None else events.encode(usage).decode()}
    headers = {name: value for name, value in given.items() if value}
    names.read_envelope(headers)
    return headers


def _newest_turn(new: Sequence[Entry]) -> range:
    """The model's last turn among the new messages. In the Responses format it is several."""
    end = next((n + 1 for n in reversed(range(len(new))) if new[n].is_turn), 0)
    return range(next((n + 1 for n in reversed(range(end)) if not new[n].is_turn), 0), end)

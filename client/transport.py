"""Publishing and asking, with retries."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import msgspec
from nats.aio.client import Client as Connection

from keepline.client.redaction import Redactor, redact_event
from keepline.client.requester import NoAnswer, Requester, read_ack
from keepline.schemas import conditions, jsontext, pieces
from keepline.schemas import headers as header_names
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.subjects import Scope
from keepline.schemas.wire import Request

Reply = TypeVar("Reply")

_PUBLISH_SECONDS = 2.0
# Above the time that an assembler waits for its store.
_REQUEST_SECONDS = 5.0
# The headers' first and last lines, a condition and its stamp, and what the server adds between accounts.
_FRAMING_BYTES = 1024
_NO_ACK = "the EVENTS stream did not acknowledge the event"
_WORTH_RETRYING = frozenset({"behind", "overloaded"})


class Transport:
    def __init__(self, connection: Connection, retry_for: float, redact: Redactor | None = None) -> None:
        self.connection = connection
        self._retry_for = retry_for
        self._redact = redact
        self._requesters: dict[str, Requester] = {}

    async def publish(self, scope: Scope, body: bytes, headers: dict[str, str], if_seq: int | None = None) -> int:
        """Store one event and return its sequence. Its Keepline-Id makes a retry harmless."""
        if if_seq is not None and (type(if_seq) is not int or not 0 <= if_seq < 2**63):
            raise bad_request(f"if_seq is {quoted(if_seq)}; it must be a sequence, or 0 for an empty session")
        pieces.check_event_size(len(body))
        if self._redact:
            body = redact_event(body, self._redact)
            pieces.check_event_size(len(body))
        # The server counts headers towards max_payload, and hangs up on a client that goes over.
        framing = _FRAMING_BYTES + sum(len(name) + len(value.encode()) + 4 for name, value in headers.items())
        if len(body) + framing <= self.connection.max_payload:
            return await self._store(scope, body, headers, if_seq)
        upload, sequences = secrets.token_hex(12), []
        for number, piece in enumerate(pieces.split(body, self.connection.max_payload), 1):
            name = {header_names.PART: str(pieces.PieceName(upload, number))}
            sequences.append(await self._store(scope, piece, name, if_seq))
            # Each piece moves the session on, so each is the next one's condition.
            if_seq = None if if_seq is None else sequences[-1]
        closing = pieces.Closing(len(sequences), hashlib.sha256(body).hexdigest(), sequences[0])
        closer = {**headers, header_names.PART: str(pieces.PieceName(upload, None))}
        return await self._store(scope, jsontext.dumps(closing), closer, if_seq)

    async def ask(self, scope: Scope, verb: str, request: Request, shape: type[Reply]) -> Reply:
        subject, body, requester = scope.subject(verb), jsontext.dumps(request), self._requester(scope)
        patience = _REQUEST_SECONDS

        async def attempt(seconds: float) -> Reply:
            nonlocal patience
            began = time.monotonic()
            try:
                return read_reply(await requester.ask(subject, body, None, min(seconds, patience)), shape)
            except NoAnswer:
                # Either its assembler died or the request is slow, so a time-out doubles the next one.
                patience = max(patience, 2 * (time.monotonic() - began))
                raise

        return await self._retrying(attempt, f"no assembler answered {verb}")

    async def _store(self, scope: Scope, body: bytes, headers: dict[str, str], if_seq: int | None) -> int:
        if if_seq is not None:
            return await self._store_if(scope, body, headers, if_seq)
        subject, requester = scope.subject("events"), self._requester(scope)

        async def attempt(seconds: float) -> int:
            return read_ack(await requester.ask(subject, body, headers, min(seconds, _PUBLISH_SECONDS)))

        return await self._retrying(attempt, _NO_ACK)

    async def _store_if(self, scope: Scope, body: bytes, headers: dict[str, str], if_seq: int) -> int:
        """The stream also refuses the retry of a message that it has stored, so a refusal alone settles nothing."""
        subject, requester = scope.subject("events"), self._requester(scope)
        mine, expected, may_be_stored = secrets.token_urlsafe(12), if_seq, False

        async def attempt(seconds: float) -> int:
            nonlocal expected, may_be_stored
            seconds = min(seconds, _PUBLISH_SECONDS)
            while True:
                conditional = {**headers, conditions.STAMP: mine, conditions.CONDITION: str(expected)}
                try:
                    return read_ack(await requester.ask(subject, body, conditional, seconds))
                except NoAnswer:
                    may_be_stored = True
                    raise
                except KeeplineError as refusal:
                    if refusal.code != "conflict":
                        raise
                try:
                    following = await self._following(scope, expected, seconds)
                except NoAnswer as silence:
                    if may_be_stored:
                        raise NoAnswer(f"no worker says whether an earlier attempt was stored: {silence}") from None
                    following = conditions.Following()
                if following.stamp == mine:
                    return following.seq
                if not following.stray:
                    raise KeeplineError("conflict", f"the session's last sequence is not {if_seq}; nothing was added")
                expected = following.seq

        seq = await self._retrying(attempt, _NO_ACK)
        if self._server_lets_races_through():
            await self._check_came_first(scope, expected, seq)
        return seq

    def _server_lets_races_through(self) -> bool:
        """In an older cluster, the leader judges a condition without the messages that it is still replicating."""
        version = self.connection.connected_server_version
        return "cluster" in self.connection._server_info and (version.major, version.minor) < (2, 11)

    async def _check_came_first(self, scope: Scope, after: int, seq: int) -> None:
        while after + 1 < seq:
            failure = f"the event is stored as sequence {seq}, but no worker said whether it came first"
            following = await self._retrying(partial(self._following, scope, after), failure)
            if following.seq == seq:
                return
            if not following.stray:
                race = f"another writer came first, but this NATS cluster stored the message too, as sequence {seq}"
                raise KeeplineError("conflict", race)
            after = following.seq

    async def _following(self, scope: Scope, after: int, seconds: float) -> conditions.Following:
        asked = jsontext.dumps(Request(after=after))
        reply = await self._requester(scope).ask(
            scope.subject(conditions.VERB), asked, None, min(seconds, _PUBLISH_SECONDS)
        )
        return read_reply(reply, conditions.Following)

    async def _retrying(self, attempt: Callable[[float], Awaitable[Reply]], failure: str) -> Reply:
        deadline, pause = time.monotonic() + self._retry_for, 0.02
        while True:
            try:
                return await attempt(max(deadline - time.monotonic(), 1.0))
            except NoAnswer as silence:
                error = KeeplineError("unavailable", f"{failure} in {self._retry_for:g} s: {silence}{self._hint()}")
            except KeeplineError as refusal:
                if refusal.code not in _WORTH_RETRYING:
                    raise
                error = refusal
            if time.monotonic() + pause > deadline:
                raise error
            # Jitter keeps a crowd of agents from coming back at the same moment.
            await asyncio.sleep(pause * (0.5 + secrets.randbelow(100) / 200))
            pause = min(pause * 2, 0.5)

    def _hint(self) -> str:
        return ". Are keepline's workers running?" if self.connection.is_connected else ""

    def _requester(self, scope: Scope) -> Requester:
        if scope.agent not in self._requesters:
            self._requesters[scope.agent] = Requester(self.connection, f"_INBOX.{scope.agent}")
        return self._requesters[scope.agent]


def read_reply(reply: bytes, shape: type[Reply]) -> Reply:
    if reply.startswith(b'{"error"'):
        problem = jsontext.loads_trusted(reply)["error"]
        raise KeeplineError(problem["code"], problem["message"])
    try:
        return msgspec.json.decode(reply, type=shape)
    except msgspec.DecodeError:
        return msgspec.convert(jsontext.loads_trusted(reply), shape)

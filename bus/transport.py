"""Publishing and asking, with retries."""

import hashlib
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import msgspec
from nats.aio.client import Client as Connection

from keepline.bus import tracing
from keepline.bus.requester import NoAnswer, NotNow, Requester, read_ack
from keepline.bus.retry import retry
from keepline.schemas import headers as header_names
from keepline.schemas import jsontext, pieces, requests
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.headers import CONDITION, STAMP
from keepline.schemas.requests import Request
from keepline.schemas.subjects import Scope

Reply = TypeVar("Reply")

# Above the time that an assembler waits for its store.
_REQUEST_SECONDS = 5.0
# The headers' first and last lines, a condition and its stamp, and what the server adds between accounts.
_FRAMING_BYTES = 1024
_MAX_INBOXES = 1024
_NO_ACK = "the EVENTS stream did not acknowledge the event"


class Transport:
    def __init__(
        self, connection: Connection, retry_for: float, redact: Callable[[bytes], bytes] | None = None
    ) -> None:
        self.connection = connection
        self._retry_for = retry_for
        self._redact = redact
        # By agent, the least recently used first. Each has a subscription.
        self._requesters: dict[str, Requester] = {}

    async def publish(self, scope: Scope, body: bytes, headers: dict[str, str], if_seq: int | None = None) -> int:
        """Store one event and return its sequence. Its Keepline-Id makes a retry harmless."""
        if if_seq is not None and (type(if_seq) is not int or not 0 <= if_seq < 2**63):
            raise bad_request(f"if_seq is {quoted(if_seq)}; it must be a sequence, or 0 for an empty session")
        pieces.check_event_size(len(body))
        if self._redact:
            body = self._redact(body)
            pieces.check_event_size(len(body))
        with tracing.child("send event", "producer") as span:
            span.set({"messaging.system": "nats", "messaging.message.body.size": len(body)})
            # No reader of the log takes in a header that is not Keepline's, so this one changes no prompt.
            sent = headers | span.headers()
            return await send_event(partial(self._store, scope), body, sent, if_seq, self.connection.max_payload)

    async def ask(self, scope: Scope, verb: str, request: msgspec.Struct, shape: type[Reply]) -> Reply:
        subject, body = scope.subject(verb), jsontext.dumps(request)
        patience = _REQUEST_SECONDS

        async def attempt(seconds: float) -> Reply:
            nonlocal patience
            began = time.monotonic()
            try:
                requester = await self._requester(scope)
                reply = await requester.ask(subject, body, span.headers() or None, min(seconds, patience))
                return read_reply(reply, shape)
            except NoAnswer:
                # Either its assembler died or the request is slow, so a time-out doubles the next one.
                patience = max(patience, 2 * (time.monotonic() - began))
                raise

        with tracing.child(f"ask {verb}", "client") as span:
            return await self._retrying(attempt, f"no assembler answered {verb}")

    async def _store(self, scope: Scope, body: bytes, headers: dict[str, str], if_seq: int | None) -> int:
        """A condition also fails for the retry of a message that was stored, so that refusal alone settles nothing."""
        subject = scope.subject("events")
        mine, expected, may_be_stored = secrets.token_urlsafe(12), if_seq, False

        async def attempt(seconds: float) -> int:
            nonlocal expected, may_be_stored
            while True:
                requester = await self._requester(scope)
                sent = headers if if_seq is None else {**headers, STAMP: mine, CONDITION: str(expected)}
                try:
                    return read_ack(await (await requester.publish(subject, body, sent, seconds)))
                except NoAnswer:
                    may_be_stored = True
                    raise
                except KeeplineError as refusal:
                    if refusal.code != "conflict":
                        raise
                try:
                    asked = (scope.subject(requests.FOLLOWING), jsontext.dumps(Request(after=expected)))
                    following = read_reply(await requester.ask(*asked, None, min(seconds, 2)), requests.Following)
                except NoAnswer as silence:
                    if may_be_stored:
                        raise NoAnswer(f"no worker says whether an earlier attempt was stored: {silence}") from None
                    following = requests.Following()
                if following.stamp == mine:
                    return following.seq
                if not following.stray:
                    raise KeeplineError("conflict", f"the session's last sequence is not {if_seq}; nothing was added")
                expected = following.seq

        return await self._retrying(attempt, _NO_ACK)

    async def _retrying(self, attempt: Callable[[float], Awaitable[Reply]], failure: str) -> Reply:
        """`attempt` is given the seconds that are left."""
        deadline = time.monotonic() + self._retry_for
        try:
            return await retry(lambda: attempt(max(deadline - time.monotonic(), 1.0)), self._retry_for, _may_pass)
        except NoAnswer as silence:
            hint = ". Are keepline's workers running?"
            if isinstance(silence, NotNow) or not self.connection.is_connected:
                hint = ""
            elif failure == _NO_ACK and silence.timed_out:
                hint = ". Is the server's disk full? See `keepline status`"
            raise KeeplineError("unavailable", f"{failure} in {self._retry_for:g} s: {silence}{hint}") from None

    async def _requester(self, scope: Scope) -> Requester:
        while scope.agent not in self._requesters and len(self._requesters) >= _MAX_INBOXES:
            idle = next((agent for agent, requester in self._requesters.items() if requester.is_idle), None)
            if idle is None:
                break
            await self._requesters.pop(idle).rest()
        requester = self._requesters.pop(scope.agent, None) or Requester(self.connection, f"_INBOX.{scope.agent}")
        self._requesters[scope.agent] = requester
        return requester


def _may_pass(error: KeeplineError) -> bool:
    return isinstance(error, NoAnswer) or error.code in ("behind", "overloaded")


async def send_event(
    store: Callable[[bytes, dict[str, str], int | None], Awaitable[int]],
    body: bytes,
    headers: dict[str, str],
    if_seq: int | None,
    max_payload: int,
) -> int:
    """Give `store` the event, in pieces if it is too large for one message. Returns the last sequence."""
    # The server counts headers towards max_payload, and hangs up on a client that goes over.
    framing = _FRAMING_BYTES + sum(len(name) + len(value.encode()) + 4 for name, value in headers.items())
    if len(body) + framing <= max_payload:
        return await store(body, headers, if_seq)
    # Cut and hashed a piece at a time, so that the caller's other sessions get their turns in between.
    upload, sequences, digest = secrets.token_hex(12), [], hashlib.sha256()
    for number, piece in enumerate(pieces.split(body, max_payload), 1):
        digest.update(piece)
        sequences.append(await store(piece, {header_names.PART: str(pieces.PieceName(upload, number))}, if_seq))
        # Each piece moves the session on, so each is the next one's condition.
        if_seq = None if if_seq is None else sequences[-1]
    closing = pieces.Closing(len(sequences), digest.hexdigest(), sequences[0])
    closer = {**headers, header_names.PART: str(pieces.PieceName(upload, None))}
    return await store(jsontext.dumps(closing), closer, if_seq)


def read_reply(reply: bytes, shape: type[Reply]) -> Reply:
    if reply.startswith(b'{"error"'):
        problem = jsontext.loads_trusted(reply)["error"]
        raise KeeplineError(problem["code"], problem["message"])
    try:
        return msgspec.json.decode(reply, type=shape)
    except msgspec.DecodeError:
        return msgspec.convert(jsontext.loads_trusted(reply), shape)

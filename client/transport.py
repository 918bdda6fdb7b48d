"""Publishing and asking, with retries."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from nats.aio.client import Client as Connection

from keepline.client.requester import NoAnswer, Requester, read_ack
from keepline.schemas import headers as header_names
from keepline.schemas import jsontext, pieces
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope
from keepline.schemas.wire import Request

Reply = TypeVar("Reply")

_PUBLISH_SECONDS = 2.0
_REQUEST_SECONDS = 10.0
_WORTH_RETRYING = frozenset({"behind", "overloaded"})


class Transport:
    def __init__(self, connection: Connection, retry_for: float) -> None:
        self.connection = connection
        self._retry_for = retry_for
        self._requesters: dict[str, Requester] = {}

    async def publish(self, scope: Scope, body: bytes, headers: dict[str, str], if_seq: int | None = None) -> int:
        """Store one event and return its sequence. Its Keepline-Id makes a retry harmless."""
        pieces.check_event_size(len(body))
        if if_seq is not None:
            headers = {**headers, "Nats-Expected-Last-Subject-Sequence": str(if_seq)}
        # The server counts headers towards max_payload, and hangs up on a client that goes over.
        framing = 64 + sum(len(name) + len(value.encode()) + 4 for name, value in headers.items())
        if len(body) + framing <= self.connection.max_payload:
            return await self._store(scope, body, headers)
        upload = secrets.token_hex(12)
        sequences = [
            await self._store(scope, piece, {header_names.PART: str(pieces.PieceName(upload, number))})
            for number, piece in enumerate(pieces.split(body, self.connection.max_payload), 1)
        ]
        closing = pieces.Closing(len(sequences), hashlib.sha256(body).hexdigest(), sequences[0])
        closer = {**headers, header_names.PART: str(pieces.PieceName(upload, None))}
        return await self._store(scope, jsontext.dumps(closing), closer)

    async def ask(self, scope: Scope, verb: str, request: Request, shape: type[Reply]) -> Reply:
        subject, body, requester = scope.subject(verb), jsontext.dumps(request), self._requester(scope)

        async def attempt(seconds: float) -> Reply:
            return read_reply(await requester.ask(subject, body, None, min(seconds, _REQUEST_SECONDS)), shape)

        return await self._retrying(attempt, f"no assembler answered {verb}")

    async def _store(self, scope: Scope, body: bytes, headers: dict[str, str]) -> int:
        subject, requester = scope.subject("events"), self._requester(scope)

        async def attempt(seconds: float) -> int:
            return read_ack(await requester.ask(subject, body, headers, min(seconds, _PUBLISH_SECONDS)))

        return await self._retrying(attempt, "the EVENTS stream did not acknowledge the event")

    async def _retrying(self, attempt: Callable[[float], Awaitable[Reply]], failure: str) -> Reply:
        deadline, pause = time.monotonic() + self._retry_for, 0.02
        while True:
            try:
                return await attempt(max(deadline - time.monotonic(), 1.0))
            except NoAnswer as silence:
                error = KeeplineError("unavailable", f"{failure} in {self._retry_for:g} s: {silence}")
            except KeeplineError as refusal:
                if refusal.code not in _WORTH_RETRYING:
                    raise
                error = refusal
            if time.monotonic() + pause > deadline:
                raise error
            # Jitter keeps a crowd of agents from coming back at the same moment.
            await asyncio.sleep(pause * (0.5 + secrets.randbelow(100) / 200))
            pause = min(pause * 2, 0.5)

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

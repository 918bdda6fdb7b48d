"""Requests under one inbox prefix, many at a time, with replies that may come in pieces."""

import asyncio
import itertools
import secrets

import msgspec
import nats.errors
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg

from keepline.client.connection import SteadyConnection
from keepline.schemas import headers as header_names
from keepline.schemas.errors import ErrorCode, KeeplineError

_STREAM_REFUSALS: dict[int, ErrorCode] = {10071: "conflict", 10077: "full", 10023: "full", 10054: "too_large"}


# Another message for the subject is on its way to the replicas, so the condition cannot be judged yet.
_SUBJECT_IS_BUSY = 10164


class NoAnswer(Exception):
    """Nobody answered, or not in time. Asking again may work."""


class _Refusal(msgspec.Struct):
    code: int = 0
    err_code: int = 0
    description: str = ""


class _Ack(msgspec.Struct):
    seq: int = 0
    error: _Refusal | None = None


_decode_ack = msgspec.json.Decoder(_Ack).decode


def read_ack(reply: bytes) -> int:
    """The sequence in JetStream's answer to a publish."""
    try:
        ack = _decode_ack(reply)
    except msgspec.MsgspecError:
        raise NoAnswer("the answer was not an ack from JetStream") from None
    if ack.error is None:
        return ack.seq
    code = _STREAM_REFUSALS.get(ack.error.err_code)
    if code is None and (ack.error.code >= 429 or ack.error.err_code == _SUBJECT_IS_BUSY):
        raise NoAnswer(ack.error.description)
    raise KeeplineError(code or "bad_request", f"the stream refused the message: {ack.error.description}")


class Requester:
    def __init__(self, connection: Connection, prefix: str = "_INBOX") -> None:
        self.connection = connection
        self._inbox = f"{prefix}.{secrets.token_hex(12)}."
        self._numbers = itertools.count()
        self._waiting: dict[str, asyncio.Future[bytes]] = {}
        self._pieces: dict[str, list[bytes]] = {}
        self._subjects: dict[str, str] = {}
        self._subscribed = False
        self._inbox_denied = False
        if isinstance(connection, SteadyConnection):
            connection.watchers.add(self)

    def on_denial(self, action: str, subject: str) -> None:
        if action == "subscription" and subject == f"{self._inbox}*".lower():
            self._inbox_denied = True
        for inbox, reply in self._waiting.items():
            asked = self._subjects[inbox]
            # The server names a subject as it stands after its mapping, which may have added a shard.
            if not reply.done() and (self._inbox_denied or f"{subject}.".startswith(f"{asked.lower()}.")):
                reply.set_exception(_forbidden(asked))

    def on_loss(self) -> None:
        self._inbox_denied = False
        for reply in self._waiting.values():
            _give_up(reply, "the connection to NATS broke")

    async def ask(self, subject: str, body: bytes, headers: dict[str, str] | None = None, seconds: float = 5) -> bytes:
        return await (await self.send(subject, body, headers, seconds))

    async def send(
        self, subject: str, body: bytes, headers: dict[str, str] | None = None, seconds: float = 5
    ) -> asyncio.Future[bytes]:
        """Send now, and return the future reply. It fails with `NoAnswer`."""
        if self._inbox_denied:
            raise _forbidden(subject)
        loop = asyncio.get_running_loop()
        inbox = f"{self._inbox}{next(self._numbers)}"
        reply = self._waiting[inbox] = loop.create_future()
        self._subjects[inbox] = subject
        timer = loop.call_later(seconds, _give_up, reply, f"no reply within {seconds:.3g} s")

        def forget(_: object) -> None:
            timer.cancel()
            del self._waiting[inbox], self._subjects[inbox]
            self._pieces.pop(inbox, None)

        reply.add_done_callback(forget)
        try:
            if not self.connection.is_connected and not self.connection.is_closed:
                # nats-py would buffer it and send it late, perhaps after the caller was told that it failed.
                trouble = getattr(self.connection, "trouble", "")
                _give_up(reply, f"not connected to NATS ({trouble})" if trouble else "not connected to NATS")
                return reply
            if not self._subscribed:
                self._subscribed = True
                await self.connection.subscribe(self._inbox + "*", cb=self._receive, pending_bytes_limit=1 << 30)
            await self.connection.publish(subject, body, reply=inbox, headers=headers)
        except nats.errors.ConnectionClosedError:
            reply.cancel()
            raise KeeplineError("unavailable", "the connection is closed") from None
        except (nats.errors.Error, OSError) as error:
            _give_up(reply, str(error))
        except BaseException:
            reply.cancel()
            raise
        return reply

    async def _receive(self, message: Msg) -> None:
        reply = self._waiting.get(message.subject)
        if reply is None or reply.done():
            return
        headers = message.headers
        if not headers:
            reply.set_result(message.data)
        elif headers.get("Status") == "503":
            _give_up(reply, "nothing is listening")
        elif header_names.PART not in headers:
            reply.set_result(message.data)
        else:
            pieces = self._pieces.setdefault(message.subject, [])
            pieces.append(message.data)
            number, _, count = headers[header_names.PART].partition("/")
            if number != str(len(pieces)):
                _give_up(reply, "a part of the reply was lost")
            elif number == count:
                reply.set_result(b"".join(pieces))


def _forbidden(subject: str) -> KeeplineError:
    return KeeplineError("forbidden", f"the server does not let this NATS user make requests on {subject}")


def _give_up(reply: asyncio.Future[bytes], why: str) -> None:
    if not reply.done():
        reply.set_exception(NoAnswer(why))

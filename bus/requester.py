"""Requests under one inbox prefix, many at a time, with replies that may come in pieces."""

import asyncio
import itertools
import secrets
import time
from contextlib import suppress

import msgspec
import nats.errors
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from keepline.bus.connection import SteadyConnection, skip_the_queue, write_now
from keepline.schemas import headers as header_names
from keepline.schemas.errors import ErrorCode, KeeplineError

_ACK_SECONDS = 2.0
_STREAM_REFUSALS: dict[int, ErrorCode] = {10071: "conflict", 10077: "full", 10054: "too_large"}
_LIMITS = {
    10002: "the NATS account has used up its storage; raise its limit, or forget sessions",
    10023: "nats-server's disk is full, or it has reached its max_file_store; make room, or forget sessions",
}
# Another message for the subject is on its way to the replicas, so the condition cannot be judged yet.
_SUBJECT_IS_BUSY = 10164
# A leader whose files are out of step with the other servers' says this, under the code of a full stream. It then
# gives up the lead and copies the stream from them.
_OUT_OF_STEP = "expected sequence does not match store"


class NoAnswer(KeeplineError):
    """Nobody answered, or not in time. Asking again may work. `timed_out` says that somebody may have heard."""

    def __init__(self, message: str, timed_out: bool = False) -> None:
        super().__init__("unavailable", message)
        self.timed_out = timed_out

    def __str__(self) -> str:
        # Without the code, because it is read as the cause inside another message.
        return self.message


class NotNow(NoAnswer):
    """The stream did not take a message, and said why."""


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
    if limit := _LIMITS.get(ack.error.err_code):
        raise KeeplineError("full", f"the stream refused the message: {limit}")
    if ack.error.description == _OUT_OF_STEP:
        raise NotNow(ack.error.description)
    code = _STREAM_REFUSALS.get(ack.error.err_code)
    if code is None and (ack.error.code >= 429 or ack.error.err_code == _SUBJECT_IS_BUSY):
        raise NotNow(ack.error.description)
    raise KeeplineError(code or "bad_request", f"the stream refused the message: {ack.error.description}")


class Requester:
    def __init__(self, connection: Connection, prefix: str = "_INBOX") -> None:
        self.connection = connection
        self._inbox = f"{prefix}.{secrets.token_hex(12)}."
        self._numbers = itertools.count()
        self._waiting: dict[str, tuple[str, asyncio.Future[bytes]]] = {}
        self._pieces: dict[str, list[bytes]] = {}
        self._subscribed = False
        self._subscription: Subscription | None = None
        self._inbox_denied = False
        self._last_wait = 0.0
        if isinstance(connection, SteadyConnection):
            connection.watchers.add(self)

    def on_denial(self, action: str, subject: str) -> None:
        if action == "subscription" and subject == f"{self._inbox}*".lower():
            self._inbox_denied = True
        for asked, reply in self._waiting.values():
            # The server names a subject as it stands after its mapping, which may have added a shard.
            if not reply.done() and (self._inbox_denied or f"{subject}.".startswith(f"{asked.lower()}.")):
                reply.set_exception(_forbidden(asked))

    def on_loss(self) -> None:
        self._inbox_denied = False
        for _, reply in self._waiting.values():
            _give_up(reply, "the connection to NATS broke")

    async def ask(self, subject: str, body: bytes, headers: dict[str, str] | None = None, seconds: float = 5) -> bytes:
        return await (await self.send(subject, body, headers, seconds))

    async def publish(
        self, subject: str, body: bytes, headers: dict[str, str] | None = None, seconds: float = 60
    ) -> asyncio.Future[bytes]:
        """`send`, to a stream. It waits twice as long as the last one did, since repeats would swamp a slow disk."""
        began = time.monotonic()
        ack = await self.send(subject, body, headers, min(seconds, max(_ACK_SECONDS, 2 * self._last_wait)))
        ack.add_done_callback(lambda _: setattr(self, "_last_wait", time.monotonic() - began))
        return ack

    async def send(
        self, subject: str, body: bytes, headers: dict[str, str] | None = None, seconds: float = 5
    ) -> asyncio.Future[bytes]:
        """Send now, and return the future reply. It fails with `NoAnswer`."""
        if self._inbox_denied:
            raise _forbidden(subject)
        loop = asyncio.get_running_loop()
        inbox, reply = f"{self._inbox}{next(self._numbers)}", loop.create_future()
        self._waiting[inbox] = subject, reply
        timer = loop.call_later(seconds, _give_up, reply, f"no reply within {seconds:.3g} s", True)

        def forget(_: object) -> None:
            timer.cancel()
            del self._waiting[inbox]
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
                self._subscription = await self.connection.subscribe(
                    self._inbox + "*", cb=self._receive, pending_bytes_limit=1 << 30
                )
                skip_the_queue(self.connection, self._subscription)
            await self.connection.publish(subject, body, reply=inbox, headers=headers)
            if len(self._waiting) == 1:
                write_now(self.connection)
        except nats.errors.ConnectionClosedError:
            reply.cancel()
            raise KeeplineError("unavailable", "the connection is closed") from None
        except nats.errors.MaxPayloadError:
            reply.cancel()
            limit = f"the server's max_payload is {self.connection.max_payload:,}"
            raise KeeplineError("too_large", f"the request is {len(body):,} bytes; {limit}") from None
        except (nats.errors.Error, OSError) as error:
            _give_up(reply, str(error))
        except BaseException:
            reply.cancel()
            raise
        return reply

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    async def rest(self) -> None:
        """Give up the inbox's subscription."""
        subscription, self._subscription, self._subscribed = self._subscription, None, False
        if subscription:
            with suppress(nats.errors.Error):
                await subscription.unsubscribe()

    async def _receive(self, message: Msg) -> None:
        _, reply = self._waiting.get(message.subject, ("", None))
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


def _give_up(reply: asyncio.Future[bytes], why: str, timed_out: bool = False) -> None:
    if not reply.done():
        reply.set_exception(NoAnswer(why, timed_out))

"""The host's side: the one response to its request."""

import time
from collections.abc import Callable
from datetime import UTC, datetime

import anyio
import httpx2
from starlette.types import Send

from keepline.gateway.errors import problem_of, status_of
from keepline.gateway.formats.reply import Reply
from keepline.gateway.limits import OverLimit
from keepline.gateway.over_limit import response_to
from keepline.gateway.upstream import RawHeaders, passed_on
from keepline.pipeline.formats.neutral import Json
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError

# Hosts and load balancers drop a stream that is silent for 30 s or more.
KEEP_ALIVE_SECONDS = 10.0
_JSON = (b"content-type", b"application/json")


class Downstream:
    def __init__(self, send: Send, is_anthropic: bool) -> None:
        self._send, self._is_anthropic = send, is_anthropic
        # 0 until the response has begun.
        self.status = 0
        # keepline's own, added to whatever is sent.
        self.headers: dict[bytes, bytes] = {}
        # Set while the response is a stream to which the gateway may add events of its own.
        self.reply: Reply | None = None
        # The response has begun with white space, and its JSON is still to come.
        self.is_padded = False
        # It has a status of success, and then an error.
        self.has_failed_late = False
        self._written_at = 0.0

    @property
    def is_streaming(self) -> bool:
        return bool(self.status) and not self.is_padded

    async def begin(self, status: int, headers: RawHeaders) -> None:
        self.status, self._written_at = status, time.monotonic()
        await self._send(
            {"type": "http.response.start", "status": status, "headers": [*headers, *self.headers.items()]}
        )

    async def write(self, data: bytes) -> None:
        if data:
            self._written_at = time.monotonic()
            await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end(self, data: bytes = b"") -> None:
        self.reply = None
        await self._send({"type": "http.response.body", "body": data})

    async def whole(self, status: int, headers: RawHeaders, body: bytes) -> None:
        if not self.is_padded:
            await self.begin(status, [*headers, (b"content-length", str(len(body)).encode())])
        self.has_failed_late |= status >= 400
        await self.end(body)

    async def pad(self, status: int, headers: RawHeaders, blanks: bytes) -> None:
        if not self.status:
            await self.begin(status, headers)
            self.is_padded = True
        if self.is_padded:
            await self.write(blanks)

    async def relay(self, response: httpx2.Response, on_chunk: Callable[[bytes], None]) -> None:
        """The provider's response, unchanged."""
        length = [(name, value) for name, value in response.headers.raw if name.lower() == b"content-length"]
        await self.begin(response.status_code, [*passed_on(response.headers.raw), *length])
        async for chunk in response.aiter_raw():
            on_chunk(chunk)
            await self.write(chunk)
        await self.end()

    async def fail(self, error: KeeplineError) -> None:
        """A response that the gateway only passes on is left unfinished, so the host sees its connection break."""
        if isinstance(error, OverLimit) and not self.status:
            headers, body = response_to(error, self._is_anthropic, datetime.now(UTC))
            await self.whole(error.status, [_JSON, *headers], jsontext.dumps(body))
        elif not self.is_streaming:
            status = status_of(error)
            headers = [_JSON, (b"retry-after", b"2")] if status == 503 else [_JSON]
            await self.whole(status, headers, jsontext.dumps({"type": "error", "error": problem_of(error)}))
        else:
            await self.fail_stream(problem_of(error))

    async def fail_stream(self, problem: Json) -> None:
        self.has_failed_late = True
        if self.reply:
            await self.end(self.reply.error_event(problem))

    async def keep_alive(self) -> None:
        """Runs until cancelled. Events are written whole, so one can be put between any two writes."""
        while True:
            await anyio.sleep(KEEP_ALIVE_SECONDS / 4)
            if self.reply and time.monotonic() - self._written_at > KEEP_ALIVE_SECONDS:
                await self.write(self.reply.keep_alive)

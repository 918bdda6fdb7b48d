"""The two ends of one request. Whatever goes to its provider goes through here, and is charged and traced."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx2

from keepline.bus import tracing
from keepline.gateway import bodies, spans
from keepline.gateway.downstream import Downstream
from keepline.gateway.errors import Refusal
from keepline.gateway.limits import QuotaMeter
from keepline.gateway.upstream import Upstreams, UpstreamTarget
from keepline.gateway.usage import Reported
from keepline.pipeline.formats.neutral import Json
from keepline.schemas import jsontext


class Call:
    """One round with the provider. Its reply is read for its usage only if a span or a limit needs that."""

    response: httpx2.Response

    def __init__(self, span: tracing.Span, meter: QuotaMeter | None, costs_tokens: bool, max_bytes: int) -> None:
        self._span, self._meter, self._max_bytes = span, meter, max_bytes
        self.is_read = costs_tokens and (span.is_recording or bool(meter and meter.counts_tokens))
        self._reported, self._unread = Reported(), bytearray()
        self._status, self._has_ended = 0, False

    def begin(self, response: httpx2.Response) -> None:
        self.response, self._status = response, response.status_code

    def take(self, data: Json) -> None:
        """An event of the reply, or all of it."""
        if self.is_read:
            self._reported.take(data)

    def take_chunk(self, chunk: bytes) -> None:
        """Of a reply that is only passed on."""
        if self.is_read and len(self._unread) < self._max_bytes:
            self._unread += chunk

    def end(self, error: BaseException | None = None) -> None:
        """Only the first call counts."""
        if self._has_ended:
            return
        self._has_ended, reported = True, self._reported
        if self._unread:
            reported.take_body(bytes(self._unread), self.response.headers, self._max_bytes)
        if self._meter:
            was_not_reached = not self._status and isinstance(error, Refusal) and error.status == 502
            used = 0 if self._status >= 400 or was_not_reached else reported.tokens(self._meter.charged)
            self._meter.end_round(used, reported.usage.prompt, reported.is_deferred)
        if self._span.is_recording:
            spans.note_reply(self._span, self._status, reported)
            self._span.end(error)


class RequestEnds:
    def __init__(
        self,
        upstreams: Upstreams,
        target: UpstreamTarget,
        body: bytes,
        host: Downstream,
        meter: QuotaMeter | None,
        max_bytes: int,
        *,
        costs_tokens: bool,
    ) -> None:
        """`meter` is None unless the request's key has limits."""
        self._upstreams, self.target, self.body, self.host = upstreams, target, body, host
        self.meter, self._max_bytes, self.costs_tokens = meter, max_bytes, costs_tokens
        self.max_budget = meter.max_budget if meter else None
        # The host's request, once it is known to be one for a model's reply.
        self.chat: Json | None = None
        self._rounds = 0

    @property
    def has_reached_the_provider(self) -> bool:
        return self._rounds > 0

    @asynccontextmanager
    async def ask(self, changed: Json | None, tokens: int | None) -> AsyncIterator[Call]:
        """With `changed` in place of the host's own bytes. `tokens` is None for a request that is only passed on."""
        if self.meter:
            await self.meter.begin_round(tokens)
        self._rounds += 1
        target, body = self.target, self.body
        if changed is not None:
            target, body = target.for_new_body(), jsontext.dumps(changed)
        span = spans.of_round(target, self.chat, self._rounds, tokens)
        call = Call(span, self.meter, self.costs_tokens, self._max_bytes)
        if call.is_read or tokens is not None:
            target = bodies.with_readable_reply(target)
        try:
            async with self._upstreams.ask(target.with_headers(span.headers()), body) as response:
                call.begin(response)
                yield call
        except BaseException as error:
            call.end(error)
            raise
        call.end()

    async def relay(self, changed: Json | None) -> None:
        """The host gets the provider's response as it comes."""
        async with self.ask(changed, None) as call:
            await self.host.relay(call.response, call.take_chunk)

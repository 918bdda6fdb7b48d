"""The rounds with the provider that make up one reply to the host."""

import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

import httpx2

from keepline.gateway import bodies, metrics, spans
from keepline.gateway.ends import RequestEnds
from keepline.gateway.errors import Refusal
from keepline.gateway.formats.reply import OTHER_SHAPE, Reply
from keepline.gateway.formats.wire import Wire
from keepline.gateway.prompts import Draft, Prompts
from keepline.gateway.rounds import Rounds
from keepline.gateway.sse import EventSplitter, ServerEvent, json_object
from keepline.gateway.upstream import passed_on
from keepline.pipeline.formats.neutral import Json
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError
from keepline.workers.settings import GatewaySettings

_MOST_BLANKS = 100_000

logger = logging.getLogger("keepline")


class Exchange:
    """`on_accepted` is called with each request that the provider has taken."""

    def __init__(
        self,
        settings: GatewaySettings,
        ends: RequestEnds,
        wire: Wire,
        prompts: Prompts,
        rounds: Rounds,
        on_accepted: Callable[[Draft], None],
    ) -> None:
        self._settings, self._ends, self._host, self._wire = settings, ends, ends.host, wire
        self._prompts, self._rounds, self._on_accepted = prompts, rounds, on_accepted
        self._recalls = 0
        # How much of a round's body the host has been given as white space.
        self._blanks = 0
        self._last_chance: Json = {}
        # Text from two rounds would be no JSON, or would not go on from the prefill. So only the last round is shown.
        self._shows_one_round = bool(wire.output_format()) or (wire.has_prefill() and _ends_with_a_turn(wire))

    async def serve(self, first: Draft) -> None:
        self._reply = self._reply_to(first)
        draft: Draft | None = first
        while draft:
            draft = await self._round(draft)

    def _reply_to(self, draft: Draft) -> Reply:
        return self._wire.reply_type(self._wire.body, self._prompts.tools.keeplines if draft.is_prompt else ())

    async def _round(self, draft: Draft) -> Draft | None:
        """The next round's request, or None once the host's response is over."""
        async with self._ends.ask(draft.body and draft.body | self._last_chance, draft.tokens) as self._call:
            response = self._call.response
            if not self._wire.has_one_choice() and response.is_success:
                self._on_accepted(draft)
                await self._host.relay(response, self._call.take_chunk)
                return None
            kind = response.headers.get("content-type", "")
            is_stream = "event-stream" in kind or (self._wire.body.get("stream") and "json" not in kind)
            if response.is_success and is_stream:
                return await self._stream(draft, response)
            return await self._whole(draft, response)

    async def _whole(self, draft: Draft, response: httpx2.Response) -> Draft | None:
        status, reply, host = response.status_code, self._reply, self._host
        raw = await bodies.read_within(self._with_blanks_passed_on(response), self._settings.max_body_bytes)
        given = json_object(plain := self._plain(response, raw))
        self._call.take(given)
        self._call.end()
        # Some providers report an error with the status 200.
        if not response.is_success or given.get("error"):
            if not self._settings.shadow and (again := await self._after_refusal(draft, status, plain)):
                return again
            host.has_failed_late = True
        elif not host.is_streaming:
            self._on_accepted(draft)
            reply.begin_round()
            with suppress(*OTHER_SHAPE):
                reply.read_whole(given)
            if self._goes_on():
                return await self._go_on(draft)
            await self._store(draft)
            if reply.round.is_whole and not reply.is_untouched:
                headers = passed_on(response.headers.raw, (b"content-encoding",))
                await self._host.whole(status, headers, jsontext.dumps(reply.whole(given)))
                return None
        if not host.is_streaming:
            await host.whole(status, passed_on(response.headers.raw), plain[self._blanks :] if host.is_padded else raw)
        elif isinstance(problem := given.get("error"), dict):
            # A stream that has begun has its status already, so there the error becomes an event.
            await self._host.fail_stream(problem)
        else:
            raise Refusal(502, f"the provider answered a later round with the status {status} and no stream")
        return None

    async def _with_blanks_passed_on(self, response: httpx2.Response) -> AsyncGenerator[bytes]:
        """Some providers send white space while the model works, without which the host would time out."""
        start, self._blanks = b"", 0
        may_be_blank = response.is_success
        async for chunk in response.aiter_raw():
            yield chunk
            may_be_blank = may_be_blank and len(start := start + chunk) < _MOST_BLANKS
            if may_be_blank and (plain := self._plain(response, start)) and (may_be_blank := plain.isspace()):
                headers = passed_on(response.headers.raw, (b"content-encoding",))
                await self._host.pad(response.status_code, headers, plain[self._blanks :])
                self._blanks = len(plain)

    def _plain(self, response: httpx2.Response, raw: bytes) -> bytes:
        with suppress(KeeplineError):
            return bodies.decompressed(raw, response.headers.get("content-encoding", ""), self._settings.max_body_bytes)
        return b""

    async def _stream(self, draft: Draft, response: httpx2.Response) -> Draft | None:
        host, reply = self._host, self._reply
        if not host.status:
            await host.begin(response.status_code, passed_on(response.headers.raw, (b"content-encoding",)))
        host.reply = reply if draft.is_prompt else None
        reply.begin_round()
        has_shown = False
        async with aclosing(self._events(response)) as batches:
            async for events in batches:
                shown = b"".join(self._shown(event, draft) for event in events)
                has_shown |= bool(shown)
                await host.write(shown)
                if reply.round.is_over:
                    break
            self._call.end(None if reply.round.is_whole or reply.round.failure else EOFError())
            if (failure := reply.round.failure) and draft.is_prompt and not has_shown:
                if again := await self._after_refusal(draft, response.status_code, failure):
                    reply.drop_round()
                    return again
            elif not failure:
                self._on_accepted(draft)
            if self._goes_on():
                return await self._go_on(draft)
            if not (reply.is_untouched or reply.round.is_whole or failure):
                raise Refusal(502, "the provider's stream ended before its reply did")
            host.has_failed_late = bool(failure)
            await self._store(draft)
            await host.write(reply.release())
            host.reply = None
            async for events in batches:
                await host.write(b"".join(event.raw for event in events))
        await host.end()
        return None

    def _shown(self, event: ServerEvent, draft: Draft) -> bytes:
        reply = self._reply
        self._call.take(event.data)
        reply.take(event)
        # Until a prompt's round has said something, the provider may still refuse it as too long.
        is_held = draft.is_prompt and (self._shows_one_round or reply.is_only_preamble())
        return b"" if is_held or reply.must_wait() else reply.release()

    async def _events(self, response: httpx2.Response) -> AsyncGenerator[list[ServerEvent]]:
        splitter, size = EventSplitter(), 0
        async for chunk in response.aiter_bytes():
            if (size := size + len(chunk)) > self._settings.max_body_bytes:
                raise bodies.too_large("the provider's reply", self._settings.max_body_bytes)
            yield splitter.feed(chunk)
        yield splitter.last()

    async def _after_refusal(self, draft: Draft, status: int, error: bytes) -> Draft | None:
        again = await self._prompts.after_refusal(draft, status, error[:20_000].decode(errors="replace"))
        if again:
            logger.warning("the provider refused %d tokens, so a prompt of %d is tried", draft.tokens, again.tokens)
            self._host.headers |= {b"keepline-sent": b"prompt", b"keepline-tokens": str(again.tokens).encode()}
            self._reply = self._reply if draft.is_prompt else self._reply_to(again)
        return again

    def _goes_on(self) -> bool:
        this = self._reply.round
        is_ours_alone = this.is_whole and not (this.calls_the_host or this.was_cut_short or this.failure)
        return is_ours_alone and self._recalls < self._settings.max_rounds and bool(self._rounds.calls_in(self._reply))

    async def _go_on(self, draft: Draft) -> Draft:
        metrics.RECALL_ROUNDS.inc()
        self._recalls += 1
        reply, wire = self._reply, self._wire
        is_last, must_call = self._recalls == self._settings.max_rounds, wire.must_call_a_tool()
        if not self._shows_one_round and self._host.is_streaming:
            await self._host.write(reply.release(is_last=False))
        with spans.of_recall([call.name for call in self._rounds.calls_in(reply)]):
            following = await self._rounds.go_on(draft, reply, with_recall=not (is_last and must_call))
        if is_last and not must_call and (following.body or {}).get("tools"):
            self._last_chance = {"tool_choice": wire.no_tool_choice}
        if self._shows_one_round:
            self._reply = reply.afresh()
        return following

    async def _store(self, draft: Draft) -> None:
        try:
            if self._reply.round.is_whole and not self._reply.round.failure:
                await self._rounds.end(draft, self._reply)
        except (KeeplineError, *OTHER_SHAPE) as error:
            # The reply has been paid for, and the host keeps it.
            logger.warning("a reply was not stored, so the host's copy will be, with its next request: %s", error)


def _ends_with_a_turn(wire: Wire) -> bool:
    return any(last.get("role") == "assistant" for last in wire.history()[-1:])

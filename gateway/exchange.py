"""The rounds with the provider that make up one reply to the host."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio
import httpx2

from keepline.client import Context, recall
from keepline.gateway import bodies, metrics
from keepline.gateway.downstream import Downstream
from keepline.gateway.errors import Refusal
from keepline.gateway.formats.wire import Json, Wire
from keepline.gateway.prompts import Prompts
from keepline.gateway.sse import EventSplitter, ServerEvent, json_object, named_event, unnamed_event
from keepline.gateway.upstream import RawHeaders, Target, Upstreams, passed_on
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError
from keepline.workers.settings import GatewaySettings

log = logging.getLogger("keepline")


class Exchange:
    """`on_prompt` is called with each prompt that the provider has accepted."""

    def __init__(
        self,
        settings: GatewaySettings,
        upstreams: Upstreams,
        target: Target,
        wire: Wire,
        host: Downstream,
        on_prompt: Callable[[Json], None],
    ) -> None:
        self._settings, self._upstreams, self._wire, self._host = settings, upstreams, wire, host
        self._target = target.for_new_body()
        self._on_prompt = on_prompt
        self._headers: RawHeaders = []

    async def turn(self, prompts: Prompts, context: Context) -> None:
        wire = self._wire
        last_chance: Json = {}
        while await self._round(context.request, last_chance):
            calls = [call for message in wire.round.messages for call in recall.recall_calls(message)]
            goes_on = bool(calls) and not (wire.round.calls_the_host or wire.round.was_cut_short)
            if not goes_on or len(wire.rounds) > self._settings.max_rounds:
                await self._store_last_round(prompts, calls)
                await self._finish()
                return
            metrics.RECALL_ROUNDS.inc()
            await prompts.store_round(calls)
            is_last, must_call = len(wire.rounds) == self._settings.max_rounds, wire.tool_choice() == "required"
            context = await prompts.next(with_recall=not (is_last and must_call))
            last_chance = {"tool_choice": wire.no_tool_choice} if is_last and not must_call else {}

    async def unstored(self, prompt: Json) -> None:
        """One round, of which the session learns nothing."""
        if not self._wire.has_one_choice():
            self._on_prompt(prompt)
            await self.relayed(prompt)
        elif await self._round(prompt, {}):
            await self._finish()

    async def relayed(self, prompt: Json) -> None:
        """The host gets the provider's response as it comes, unread."""
        async with self._upstreams.ask(self._target, jsontext.dumps(self._wire.with_prompt(prompt))) as response:
            await self._host.relay(response)

    async def _round(self, prompt: Json, overrides: Json) -> bool:
        """False if the host's response is over: it has been given the provider's error."""
        wire = self._wire
        async with self._upstreams.ask(self._target, jsontext.dumps(wire.with_prompt(prompt) | overrides)) as response:
            if not response.is_success:
                await self._pass_error(response)
                return False
            wire.begin_round()
            self._on_prompt(prompt)
            self._headers = passed_on(response.headers.raw, (b"content-encoding",))
            if wire.body.get("stream") and "json" not in response.headers.get("content-type", ""):
                return await self._read_stream(response)
            body = await self._read_body(response)
        if self._host.status or not (reply := json_object(body)) or reply.get("error"):
            # Some providers report an error with the status 200.
            await self._pass_body(response.status_code, body)
            return False
        with _understanding():
            wire.read_whole(wire.host_tools.for_the_host(reply))
        return True

    async def _read_stream(self, response: httpx2.Response) -> bool:
        wire, splitter, size = self._wire, EventSplitter(), 0
        if not self._host.status:
            await self._host.begin(response.status_code, self._headers, wire)
        async for chunk in response.aiter_bytes():
            if (size := size + len(chunk)) > self._settings.max_body_bytes:
                raise bodies.too_large("the provider's reply", self._settings.max_body_bytes)
            with _understanding():
                shown = b"".join(map(self._read_event, splitter.feed(chunk)))
            await self._host.write(shown)
        with _understanding():
            # The last event may lack its empty line.
            shown = b"".join(map(self._read_event, splitter.feed(b"\n\n")))
        if wire.round.has_failed:
            await self._host.end(shown)
            return False
        if not wire.round.is_whole:
            raise Refusal(502, "the provider's stream ended before its reply did")
        await self._host.write(shown + wire.end_of_stream())
        return True

    def _read_event(self, event: ServerEvent) -> bytes:
        tools = self._wire.host_tools
        if b'"name"' in event.raw and tools.own_names and (data := tools.for_the_host(event.data)) != event.data:
            event = ServerEvent(named_event(data) if "type" in data else unnamed_event(data), data)
        return self._wire.read_event(event)

    async def _read_body(self, response: httpx2.Response) -> bytes:
        return await bodies.read_within(response.aiter_bytes(), self._settings.max_body_bytes)

    async def _pass_error(self, response: httpx2.Response) -> None:
        if self._host.status:
            await self._pass_body(response.status_code, await self._read_body(response))
        else:
            await self._host.relay(response)

    async def _pass_body(self, status: int, body: bytes) -> None:
        """A stream that has begun has its status already, so there the error becomes an event."""
        if not self._host.status:
            await self._host.whole(status, self._headers, body)
        elif isinstance(problem := json_object(body).get("error"), dict):
            await self._host.fail_stream(problem)
        else:
            raise Refusal(502, f"the provider answered a later round with the status {status} and no stream")

    async def _store_last_round(self, prompts: Prompts, calls: list[recall.RecallCall]) -> None:
        """Before the host is told that the reply is over, so that its next request finds it at any gateway."""
        try:
            with anyio.CancelScope(shield=True):
                await prompts.store_round(calls, is_last=True)
        except KeeplineError as error:
            # The reply has been paid for, and the host keeps it.
            log.warning("a reply was not stored, so the host's copy will be, with its next request: %s", error)

    async def _finish(self) -> None:
        if self._host.status:
            await self._host.end(self._wire.ending())
        else:
            await self._host.whole(200, self._headers, jsontext.dumps(self._wire.whole()))


@contextmanager
def _understanding() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError) as error:
        raise Refusal(502, f"the provider's reply is not in the format of this path ({error!r:.80})") from None

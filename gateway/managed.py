"""A request whose history keepline's prompt replaces: finding its session, and what each kind of request does there."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote

from keepline.client import Context, Session
from keepline.client.sync.echoes import is_of_the_model
from keepline.client.sync.matching import History
from keepline.client.sync.synchronizer import Parted
from keepline.gateway.censor import Censor
from keepline.gateway.downstream import Downstream
from keepline.gateway.exchange import Exchange
from keepline.gateway.formats.wire import Json, Wire
from keepline.gateway.hosts import Caller, SortedRequest
from keepline.gateway.paths import Path
from keepline.gateway.prompts import Prompts, budget_for
from keepline.gateway.sessions import Sessions, new_names
from keepline.gateway.tally import tokens_in
from keepline.gateway.unreadable import check_readable
from keepline.schemas import jsontext
from keepline.schemas.erasure import without_erased
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.workers.settings import GatewaySettings

_MOST_SESSIONS_TRIED = 32


class HostRequest(NamedTuple):
    agent: str
    caller: Caller
    headers: Mapping[str, str]
    wire: Wire
    sorted: SortedRequest


class Managed:
    """Its methods return False if the request is to be passed on as it came."""

    def __init__(
        self,
        settings: GatewaySettings,
        sessions: Sessions,
        censor: Censor,
        request: HostRequest,
        host: Downstream,
        exchange: Exchange,
    ) -> None:
        self._sessions, self._censor, self._host, self._exchange = sessions, censor, host, exchange
        self._agent, self._caller, headers, self._wire, self._request = request
        self._budget = budget_for(headers, settings.budget, self._wire)
        may_choose = self._wire.tool_choice() in ("auto", "none", "required") and self._wire.has_one_choice()
        self._with_recall = settings.recall and may_choose
        keep_trimmed = _keep_trimmed(headers, settings.keep_trimmed)
        self._history = History(sessions.read(self._request.history), self._request.summary, keep_trimmed)
        self._path = None if self._caller.session else Path(self._history.pieces, self._caller.run)

    async def turn(self, on_first_prompt: Callable[[Session, Context], None]) -> bool:
        async def serve(prompts: Prompts) -> bool:
            context = await prompts.store(self._with_recall)
            self._censor.note(self._agent, self._caller.session, prompts.session.erased)
            on_first_prompt(prompts.session, context)
            if self._wire.has_one_choice():
                await self._exchange.turn(prompts, context)
            else:
                await self._exchange.unstored(context.request)
            return True

        return await self._in_its_session(serve, may_begin=True)

    async def extended(self) -> bool:
        added = await self._censored(self._request.added)

        async def serve(prompts: Prompts) -> bool:
            context = await prompts.store(with_recall=False, added=added)
            await self._exchange.unstored(self._wire.with_more(context.request, added))
            return True

        return await self._in_its_session(serve, may_begin=True)

    async def question(self) -> bool:
        async def serve(prompts: Prompts) -> bool:
            at, length = await prompts.locate() or (0, 0)
            unstored = self._request.history[length:]
            if not at or tokens_in(unstored, self._wire.format, self._wire.model) > self._budget // 2:
                return False
            added = await self._censored([*unstored, *self._request.added])
            context = await prompts.as_stored(at, False, added)
            await self._exchange.unstored(self._wire.with_more(context.request, added))
            return True

        return await self._in_its_session(serve, may_begin=False)

    async def count(self) -> bool:
        """A count of the whole history would make the host compact it. Hosts also count single texts, as they are."""

        async def serve(prompts: Prompts) -> bool:
            if located := await prompts.locate():
                await self._exchange.relayed((await prompts.as_stored(located[0], self._with_recall, [])).request)
            return located is not None

        has_reply = any(map(is_of_the_model, self._request.history))
        return has_reply and await self._in_its_session(serve, may_begin=False)

    async def _in_its_session(self, serve: Callable[[Prompts], Awaitable[bool]], may_begin: bool) -> bool:
        async def is_served_in(name: str, may_be_new: bool) -> bool:
            with self._sessions.borrow(self._agent, name) as borrowed, suppress(Parted):
                is_unseen = may_be_new and (self._path is not None or borrowed.session.synced_head == "0")
                if is_unseen and (await borrowed.session.state()).head == "0":
                    await self._begin(borrowed.session)
                self._host.headers[b"keepline-session"] = quote(name).encode()
                if await serve(Prompts(borrowed, self._wire, self._history, self._path, self._budget)):
                    return True
            self._host.headers.pop(b"keepline-session", None)
            return False

        if self._path is None:
            return await is_served_in(self._caller.session, may_begin)
        tried: set[str] = set()
        # Conversations that are alike so far may race for the same sessions. The losers look again.
        while len(tried) < _MOST_SESSIONS_TRIED:
            if not (
                found := [name for name in await self._sessions.find(self._agent, self._path) if name not in tried]
            ):
                break
            for name in found:
                tried.add(name)
                if await is_served_in(name, may_be_new=False):
                    return True
        for name in new_names(self._caller.run) if may_begin else ():
            if await is_served_in(name, may_be_new=True):
                return True
        return False

    async def _begin(self, session: Session) -> None:
        """What a session has before its history."""
        # A request that is passed through has no reply to know it by, so each would be stored as a new session.
        check_readable(self._wire)
        if parent := self._caller.parent:
            head = (await self._sessions.client.session(self._agent, parent).state()).head
            origin = {"agent": self._agent, "session": parent, "ref": head}
            try:
                await session.publish({"title": "", "parent": origin}, kind="task", id="gateway:parent", if_seq=0)
            except KeeplineError as error:
                # A conflict means that another request has begun the session.
                if error.code != "conflict":
                    raise
        inherited = list(await self._sessions.erased(self._agent, parent)) if parent else []
        if not self._caller.session or any(message.gist.is_turn for message in self._history.messages):
            # It may be a fork of a session from which a value was erased.
            bodies = [jsontext.dumps(self._wire.tools), *(message.body for message in self._history.messages)]
            for erased in await self._sessions.erased(self._agent, ""):
                if erased not in inherited and any(without_erased(body, [erased]) != body for body in bodies):
                    inherited.append(erased)
        for erased in inherited:
            await session.publish(erased, kind="erase", id=f"erase:{erased.salt}")

    async def _censored(self, messages: Sequence[Json]) -> list[Json]:
        clean = await self._censor.cleaner(self._agent, self._caller)
        return list(clean({"messages": list(messages)})["messages"] if clean else messages)


def _keep_trimmed(headers: Mapping[str, str], configured: bool) -> bool:
    if (given := headers.get("keepline-keep-trimmed")) is None:
        return configured
    if given.lower() not in ("true", "1", "false", "0"):
        raise bad_request(f"Keepline-Keep-Trimmed is {quoted(given)}; it must be true or false")
    return given.lower() in ("true", "1")

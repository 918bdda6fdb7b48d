"""A request that holds a whole history: finding its session, and what each kind of request does there."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote

import anyio

from keepline.client import Session
from keepline.client.sync.echoes import is_of_the_model
from keepline.client.sync.matching import History
from keepline.client.sync.synchronizer import Parted
from keepline.gateway.beginning import begin
from keepline.gateway.censor import Censor
from keepline.gateway.counting import Counter
from keepline.gateway.ends import RequestEnds
from keepline.gateway.exchange import Exchange
from keepline.gateway.formats.wire import Wire
from keepline.gateway.hosts import Caller, SortedRequest, circle_of
from keepline.gateway.paths import Path
from keepline.gateway.prompts import Choice, Draft, Prompts
from keepline.gateway.refusals import Lesson
from keepline.gateway.rounds import Rounds
from keepline.gateway.sessions import Borrowed, Parents, SessionPool, SharedSession, new_names
from keepline.gateway.setting_aside import set_aside_the_original
from keepline.gateway.ties import PARENT, ties_of
from keepline.gateway.totals import RequestTotals
from keepline.gateway.wishes import wishes_of
from keepline.schemas import jsontext
from keepline.schemas.bodies import Join, Recipient
from keepline.schemas.errors import KeeplineError, quoted
from keepline.workers.settings import GatewaySettings

_MOST_SESSIONS_TRIED = 32


class HostRequest(NamedTuple):
    agent: str
    caller: Caller
    headers: Mapping[str, str]
    wire: Wire
    sorted: SortedRequest


class Managed:
    """Its methods return False if the request has no session, and is to be passed on as it came."""

    def __init__(
        self,
        settings: GatewaySettings,
        sessions: SessionPool,
        censor: Censor,
        totals: RequestTotals,
        request: HostRequest,
        ends: RequestEnds,
    ) -> None:
        self._settings, self._sessions, self._censor, self._totals, self._ends = (
            settings,
            sessions,
            censor,
            totals,
            ends,
        )
        self._agent, self._caller, headers, self._wire, self._request = request
        self._ties = ties_of(self._agent, self._caller, headers, sessions.teams)
        self._host, self._wishes = ends.host, wishes_of(headers, settings, ends.max_budget, self._ties.teammates)
        handed = sessions.histories.read(self._request.history)
        self._counter = Counter(sessions.counts, self._wire, self._request.history, handed)
        self._history = History(handed, self._request.summary, self._wishes.keep_trimmed)
        circle = circle_of(self._caller, self._ties.parent)
        self._path = None if self._caller.session else Path(self._history.pieces, circle, bool(self._caller.space))

    async def stored(self, on_ready: Callable[[Session, Draft], None]) -> bool:
        """A turn, or a request that is `extended`, of which only the history is stored."""

        async def serve(borrowed: Borrowed, prompts: Prompts) -> bool:
            session, lock = borrowed
            async with lock:
                # A session that has another parent, or is in another space, must take nothing of this request's.
                parents = await self._as_a_follower(session)
                if self._caller.session:
                    await self._join(session)
                session.introduce(self._caller.introduction())
                await session.hold(self._history, prompts.tools_to_store(), self._wire.format, self._path)
                # Only now is a session that no header names known to be this conversation's.
                await self._join(session)
                if parents and parents.linked and parents.followed != parents.linked:
                    await session.start_following(parents.linked)
                self._censor.note(self._agent, self._caller.session, session.erased)
                choice = await prompts.first(self._settings.shadow)
            if self._ties.parent:
                self._host.headers[b"keepline-rules"] = _rules_in(choice.sent, is_follower=parents is not None)
            on_ready(session, choice.ours)
            await self._exchange(borrowed, prompts, choice)
            return True

        if self._ties.parent:
            # It stands if the request passes through.
            self._host.headers[b"keepline-rules"] = b"not-followed"
        return await self._in_its_session(serve, may_begin=True)

    async def question(self) -> bool:
        async def serve(borrowed: Borrowed, prompts: Prompts) -> bool:
            if not await self._locate(borrowed, prompts):
                return False
            try:
                choice = await prompts.first(self._settings.shadow)
            except KeeplineError as error:
                # Too much of it is not in the session.
                if error.code != "budget_too_small":
                    raise
                return False
            await self._exchange(borrowed, prompts, choice)
            return True

        return await self._in_its_session(serve, may_begin=False)

    async def count(self) -> bool:
        """A count of the whole history would make the host compact it. Hosts also count single texts, as they are."""

        async def serve(borrowed: Borrowed, prompts: Prompts) -> bool:
            if is_located := await self._locate(borrowed, prompts):
                prompts.leave_out_what_is_not_stored()
                await self._ends.relay((await prompts.first()).sent.body)
            return is_located

        has_reply = any(map(is_of_the_model, self._request.history))
        return has_reply and not self._settings.shadow and await self._in_its_session(serve, may_begin=False)

    async def _join(self, session: SharedSession) -> None:
        if self._caller.space:
            await session.be_in(Join(self._caller.space, is_subagent=self._ties.parent is not None))

    async def _as_a_follower(self, session: SharedSession) -> Parents | None:
        """None unless it is to follow the request's parent. A session keeps the parent with which it began."""
        if not self._ties.may_follow:
            return None
        if (parents := await session.parents()).linked == self._ties.parent:
            return parents
        if self._path:
            raise Parted
        if self._ties.must_follow:
            had = f"the parent {quoted(parents.linked.session)}" if parents.linked else "no parent"
            had += f" of the agent {quoted(parents.linked.agent)}" if parents.linked else ""
            raise KeeplineError("conflict", f"{PARENT}: the session began with {had}; start a new session")
        return None

    async def _locate(self, borrowed: Borrowed, prompts: Prompts) -> bool:
        if located := await borrowed.session.locate(self._history, prompts.tools_to_store(), self._path):
            prompts.only_stored_until(*located)
        return located is not None

    async def _exchange(self, borrowed: Borrowed, prompts: Prompts, choice: Choice) -> None:
        headers, is_counted = self._host.headers, False
        headers[b"keepline-sent"] = b"prompt" if choice.sent.is_prompt else b"as-it-came"
        headers[b"keepline-tokens"] = str(choice.sent.tokens).encode()
        if self._settings.shadow:
            headers[b"keepline-shadow-tokens"] = str(choice.ours.tokens).encode()

        def on_accepted(draft: Draft) -> None:
            nonlocal is_counted
            ours = choice.ours if self._settings.shadow else draft
            if not is_counted:
                self._totals.add_request(choice.hosts_tokens, ours.is_prompt)
                self._totals.add_session(self._agent, borrowed.session.name)
            is_counted = True
            self._totals.add_round(ours.tokens)
            if prompts.lesson != Lesson():
                self._sessions.lessons[self._agent, borrowed.session.name, self._wire.model] = prompts.lesson

        are_stored = self._request.kind == "turn"
        rounds = Rounds(borrowed, self._wire, prompts, self._path, self._wishes.teammates, are_stored)
        await Exchange(self._settings, self._ends, self._wire, prompts, rounds, on_accepted).serve(choice.sent)

    async def _in_its_session(self, serve: Callable[[Borrowed, Prompts], Awaitable[bool]], may_begin: bool) -> bool:
        async def is_served_in(name: str, may_be_new: bool) -> bool:
            with self._sessions.borrow(self._agent, name) as borrowed, suppress(Parted):
                # A follower that was forgotten since its last request needs its link again.
                is_unseen = self._path is not None or self._ties.may_follow or borrowed.session.synced_head == "0"
                # A share may have come before the session's first request.
                if may_be_new and is_unseen and (await borrowed.session.state()).own_head == "0":
                    await self._begin(borrowed.session)
                self._host.headers[b"keepline-session"] = quote(name).encode()
                lesson = self._sessions.lessons.get((self._agent, name, self._wire.model), Lesson())
                asked = (self._wire, self._request, self._wishes, self._counter, self._censor, lesson)
                if await serve(borrowed, Prompts(borrowed.session, *asked)):
                    return True
            self._host.headers.pop(b"keepline-session", None)
            return False

        if self._counter.is_slow():
            history, tools = self._request.history, self._wire.tools
            await anyio.to_thread.run_sync(self._counter.request, history, tools, abandon_on_cancel=True)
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
        if not may_begin:
            return False
        # What a summary stands for, or a host has trimmed and asks to keep, has not been taken back.
        if not self._history.may_lack_messages:
            await set_aside_the_original(self._sessions, self._agent, self._path)
        for name in new_names(self._caller.run):
            # A worker may be in its parent's run, and come first.
            if Recipient(self._agent, name) != self._ties.parent and await is_served_in(name, may_be_new=True):
                return True
        return False

    async def _begin(self, session: SharedSession) -> None:
        messages, forked = self._history.messages, []
        if not self._caller.session or any(message.gist.is_turn for message in messages):
            forked = [jsontext.dumps(self._wire.tools), *(message.body for message in messages)]
        await begin(self._sessions, session, self._ties, self._path, forked)


def _rules_in(sent: Draft, is_follower: bool) -> bytes:
    """For the header Keepline-Rules."""
    if not is_follower or sent.blocks is None:
        return b"not-followed"
    return b"followed" if sent.blocks.has_newest_rules else b"incomplete"

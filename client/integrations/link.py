"""What the integrations share: their options, and what they do when keepline cannot be reached."""

import os
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, TypeVar, get_args

from keepline.bus.connection import DEFAULT_URL
from keepline.client import teammates
from keepline.client.blocking import BlockingSession
from keepline.client.integrations.connections import Server, connections
from keepline.client.recall import ToolResult
from keepline.client.spaces import check_space
from keepline.client.teammates import Teammate
from keepline.client.turn import Call, Conversation, Json, logger
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.limits import MAX_BUDGET
from keepline.schemas.recall_tools import DEFINITIONS
from keepline.schemas.vocabulary import SHARE_TOOL

Value = TypeVar("Value")
OnUnreachable = Literal["raise", "pass_through"]

_UNREACHABLE = frozenset({"unavailable", "behind", "overloaded"})
# Without a rest, each step of an outage would wait out the whole time-out.
REST_SECONDS = 30.0
_EXCUSE = "Error: keepline cannot be reached. The whole conversation is in the prompt; look there."


class Options(TypedDict, total=False):
    """What every integration takes besides its budget."""

    url: str | None
    model: str | None
    pinned_tools: Collection[str]
    on_unreachable: OnUnreachable
    timeout: float
    connect_options: Mapping[str, Any]
    follow: Teammate | None
    share_with: Sequence[Teammate]
    keep_trimmed: bool
    space: str | None


@dataclass(frozen=True)
class Link:
    """Its methods return futures, which a thread can wait for and a coroutine can wrap."""

    budget: int
    url: str | None = None
    model: str | None = None
    pinned_tools: Collection[str] = ()
    on_unreachable: OnUnreachable = "raise"
    timeout: float = 10.0
    connect_options: Mapping[str, Any] = field(default_factory=dict)
    follow: Teammate | None = None
    share_with: Sequence[Teammate] = ()
    keep_trimmed: bool = False
    space: str | None = None

    def __post_init__(self) -> None:
        if type(self.budget) is not int or not 1 <= self.budget <= MAX_BUDGET:
            raise bad_request(f"budget is {quoted(self.budget)}; it must be a whole number from 1 to {MAX_BUDGET:,}")
        if self.on_unreachable not in get_args(OnUnreachable):
            raise bad_request(f"on_unreachable is {quoted(self.on_unreachable)}; it must be raise or pass_through")
        if not isinstance(self.timeout, int | float) or not self.timeout > 0:
            raise bad_request(f"timeout is {quoted(self.timeout)}; it must be a positive number of seconds")
        if isinstance(self.pinned_tools, str):
            raise bad_request(f"pinned_tools must be a list of names, not the string {quoted(self.pinned_tools)}")
        if not isinstance(self.share_with, list | tuple):
            raise bad_request(f"share_with must be a list of teammates, not {quoted(self.share_with)}")
        if not isinstance(self.keep_trimmed, bool):
            raise bad_request(f"keep_trimmed is {quoted(self.keep_trimmed)}; it must be true or false")
        if self.space is not None:
            check_space(self.space)
        teammates.check("share_with", self.share_with)
        teammates.check("follow", [] if self.follow is None else [self.follow])

    @property
    def tools(self) -> list[Json]:
        """The definitions of the tools that `run_tool` answers."""
        offered = teammates.by_agent(self.share_with, "")
        return [*DEFINITIONS.values(), *([teammates.share_tool(offered)] if offered else [])]

    def session(self, agent: str, name: str) -> BlockingSession:
        return BlockingSession(
            connections.loop, connections.loop.run(self._server.conversation(agent, name, self.space)).session
        )

    def prompt(self, call: Call) -> Future[Json | None]:
        """The request to send, or None if the host is to send its own."""

        async def request(conversation: Conversation) -> Json | None:
            parent = None if self.follow is None else teammates.address(self.follow, call.session)
            # The options may be those of a whole group of agents, of which the parent is one.
            parent = None if parent == (call.agent, call.session) else parent
            counted = call._replace(model=self.model or call.model, parent=parent)
            pinned = [*self.pinned_tools, SHARE_TOOL]
            return (await conversation.prompt(counted, self.budget, pinned, self.keep_trimmed)).request

        return self.run(call.agent, call.session, request, None)

    def replied(self, call: Call, usage: Any, reply: Sequence[Json]) -> Future[None]:
        """With an empty `reply`, the turn is published when one of its calls starts, or with the next history."""
        return connections.submit(self._replied(call, usage, reply))

    def run_tool(self, agent: str, session: str, name: str, arguments: Any) -> Future[ToolResult]:
        async def result(conversation: Conversation) -> ToolResult:
            if name == SHARE_TOOL:
                offered = teammates.by_agent(self.share_with, session)
                newest = range(int(conversation.newest_ref or 0), 0, -1)
                return await teammates.share(conversation.session, offered, arguments, newest, self.timeout)
            return await conversation.run_tool(name, arguments)

        return self.run(agent, session, result, ToolResult(_EXCUSE, failed=True))

    def run(
        self, agent: str, session: str, work: Callable[[Conversation], Awaitable[Value]], instead: Value
    ) -> Future[Value]:
        """The outcome of `work`, or `instead` if keepline cannot be reached and the host may go on without it."""
        return connections.submit(self._or_instead(agent, session, work, instead))

    @property
    def _server(self) -> Server:
        url = self.url or os.environ.get("KEEPLINE_URL") or DEFAULT_URL
        return connections.server(url, self.timeout, self.connect_options)

    async def _or_instead(
        self, agent: str, session: str, work: Callable[[Conversation], Awaitable[Value]], instead: Value
    ) -> Value:
        server, may_pass = self._server, self.on_unreachable == "pass_through"
        if not may_pass or time.monotonic() >= server.resting_until:
            try:
                return await work(await server.conversation(agent, session, self.space))
            except KeeplineError as error:
                if not may_pass or error.code not in _UNREACHABLE:
                    raise
                server.resting_until, server.failure = time.monotonic() + REST_SECONDS, error.message
        logger.warning(
            "keepline cannot be reached, so the host's own history is sent, with no budget: %s", server.failure
        )
        return instead

    async def _replied(self, call: Call, usage: Any, reply: Sequence[Json]) -> None:
        try:
            conversation = await self._server.conversation(call.agent, call.session, self.space)
            await conversation.replied(call, usage, reply)
        except KeeplineError as error:
            # The reply has been paid for, and the host keeps it.
            logger.warning("keepline did not get the model's reply; it is published with the next call: %s", error)


def wait(outcome: Future[Value]) -> Value:
    try:
        return outcome.result()
    finally:
        outcome.cancel()


def missing_extra(extra: str, error: ImportError) -> ImportError:
    return ImportError(f"{error}. Install keepline with its extra `{extra}`: pip install '.[{extra}]' in its folder")

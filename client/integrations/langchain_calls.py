"""Running LangGraph's tool calls so that one with side effects is not repeated unseen.

After a crash, LangGraph runs the unfinished calls of its last checkpoint again, and asks nobody. So a call is published
just as it starts: one that the session already shows without a result has started before. A call that pauses with
`interrupt` is meant to start again, and so is given a result that says it has paused.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from cachetools import LRUCache
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from keepline.client import interruptions
from keepline.client.integrations import langchain_messages as convert
from keepline.client.integrations.link import Link, wait
from keepline.client.turn import Conversation, Json
from keepline.schemas.vocabulary import OWN_TOOLS, Format

Outcome = ToolMessage | Command[Any]

_MOST_REMEMBERED = 256


class _Start(NamedTuple):
    session: str
    turn: AIMessage
    request: ToolCallRequest

    @property
    def call_id(self) -> str:
        return self.request.tool_call["id"] or ""

    @property
    def format(self) -> Format:
        return "anthropic" if self.turn.response_metadata.get("model_provider") == "anthropic" else "openai-chat"

    def result(self, text: str, **fields: Any) -> ToolMessage:
        return ToolMessage(text, tool_call_id=self.call_id, name=self.request.tool_call["name"], **fields)


class CallGuard:
    def __init__(self, link: Link, agent: str, session_name: Callable[[], str]) -> None:
        self._link = link
        self._agent = agent
        self._session_name = session_name
        # Calls' runtimes, by `id`. One that comes again is another middleware's deliberate retry.
        self._started: LRUCache[int, object] = LRUCache(_MOST_REMEMBERED)
        self._lock = threading.Lock()

    def run(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Outcome]) -> Outcome:
        if (start := self._start_of(request)) is None:
            return handler(request)
        if not wait(self._may_run(start)):
            return start.result(interruptions.NOT_RUN_AGAIN, status="error")
        try:
            outcome = handler(request)
        except GraphBubbleUp as pause:
            wait(self._ended(start, pause))
            raise
        wait(self._ended(start, outcome))
        return outcome

    async def run_async(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Outcome]]
    ) -> Outcome:
        if (start := self._start_of(request)) is None:
            return await handler(request)
        if not await asyncio.wrap_future(self._may_run(start)):
            return start.result(interruptions.NOT_RUN_AGAIN, status="error")
        try:
            outcome = await handler(request)
        except GraphBubbleUp as pause:
            await asyncio.wrap_future(self._ended(start, pause))
            raise
        await asyncio.wrap_future(self._ended(start, outcome))
        return outcome

    def _start_of(self, request: ToolCallRequest) -> _Start | None:
        """None for a call that needs no guard, or whose turn the graph's state does not hold."""
        if request.tool_call["name"] in OWN_TOOLS or request.tool is None:
            return None
        state = request.state
        messages = state.get("messages", ()) if isinstance(state, dict) else getattr(state, "messages", state)
        for message in reversed(messages if isinstance(messages, list) else []):
            if isinstance(message, AIMessage) and request.tool_call["id"] in _call_ids(message):
                return _Start(self._session_name(), message, request)
        return None

    def _may_run(self, start: _Start) -> Future[bool]:
        hints = getattr(start.request.tool, "metadata", None) or {}
        with self._lock:
            is_retry = id(start.request.runtime) in self._started
            self._started[id(start.request.runtime)] = start.request.runtime

        async def may_run(conversation: Conversation) -> bool:
            format = conversation.format or start.format
            is_new = await conversation.may_run(
                start.call_id, _write(start.turn, format), format, _call_ids(start.turn)
            )
            return is_new or is_retry or hints.get("idempotentHint") is True

        return self._link.run(self._agent, start.session, may_run, True)

    def _ended(self, start: _Start, outcome: Outcome | GraphBubbleUp) -> Future[None]:
        """Most results are published with the next history. These two may not be followed by one."""
        result = None
        if isinstance(outcome, GraphBubbleUp):
            result = start.result(interruptions.PAUSED)
        elif isinstance(outcome, ToolMessage) and getattr(start.request.tool, "return_direct", False):
            result = outcome

        async def publish(conversation: Conversation) -> None:
            if result is not None:
                format = conversation.format or start.format
                await conversation.session.publish(_write(result, format), format=format)

        return self._link.run(self._agent, start.session, publish, None)


def _call_ids(turn: AIMessage) -> list[str]:
    return [call["id"] or "" for call in turn.tool_calls]


def _write(message: BaseMessage, format: Format) -> Json:
    return convert.to_anthropic(message) if format == "anthropic" else convert.to_chat(message)

"""What happens around a model call when a host keeps the history, whatever the host is.

Before the call, the host's messages and tools are published and a prompt is assembled. After it, the reply and its
usage are published, and so a call is in the log before it runs.
"""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import anyio

from keepline.client import interruptions, recall, teams
from keepline.client.context import Context
from keepline.client.session import Session
from keepline.schemas.errors import quoted
from keepline.schemas.requests import PendingCall
from keepline.schemas.vocabulary import RECALL_TOOLS, Format

Json = dict[str, Any]

# Stands for a structured output's schema in the tool list, so that the budget covers it.
OUTPUT_SCHEMA = "keepline_output_schema"
_VALID_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")

logger = logging.getLogger("keepline")


class Call(NamedTuple):
    """A model call as the host would have made it."""

    agent: str
    session: str
    format: Format
    model: str | None
    messages: list[Json]
    tools: list[Json]
    recall: bool = True
    # The session whose rules this one follows.
    parent: teams.Addressee | None = None


class Conversation:
    """A session that follows a host's history. Its methods raise what `Session`'s do."""

    def __init__(self, session: Session) -> None:
        self.session = session
        # The host's format, and the last message that it showed. Unknown until this process has made a prompt.
        self.format: Format | None = None
        self.newest_ref = ""
        # Held from publishing a history until its prompt is assembled.
        self._lock = anyio.Lock()
        self._budget, self._keep_trimmed = 0, False
        self._is_following = False
        # Of the model's last reply, until that reply is published.
        self._usage: Any = None
        self._warned: list[str] = []
        # The model call whose reply waits for `may_run`, and the calls of a published reply that have yet to start.
        self._unpublished: Call | None = None
        self._unstarted: set[str] = set()
        # Calls that the host has dropped, of which the model has yet to be told.
        self._dropped: list[PendingCall] = []

    async def prompt(
        self, call: Call, budget: int, pinned_tools: Collection[str] = (), keep_trimmed: bool = False
    ) -> Context:
        """Publish what is new in `call`, and assemble the prompt to send in its place."""
        tools = [
            {**tool, "pinned": True} if tool_name(tool) in (*pinned_tools, OUTPUT_SCHEMA) else tool
            for tool in call.tools
            if tool_name(tool) not in RECALL_TOOLS
        ]
        async with self._lock:
            self._keep_trimmed = keep_trimmed
            await self._sync(call, tools)
            if call.parent and not self._is_following:
                await self.session.follow(call.parent)
                self._is_following = True
            context = await self.session.assemble(budget, format=call.format, model=call.model, recall=call.recall)
        for warning in context.warnings:
            if warning not in self._warned:
                logger.warning("keepline, session %s: %s", quoted(call.session), warning)
        self._warned, self._budget = context.warnings, budget
        return context

    async def replied(self, call: Call, usage: Any, reply: Sequence[Json]) -> None:
        """Publish the model's reply to `call`. With an empty `reply`, `usage` waits for the next history."""
        async with self._lock:
            self._usage, self._unpublished = usage, call
            if reply:
                await self._publish_reply(call, reply)

    async def may_run(self, call_id: str, turn: Json, format: Format, turns_calls: Collection[str]) -> bool:
        """For a host that says when a call starts: publish the call's `turn`, unless that is done.

        False if the call has side effects and was started once before, by this process or by one that died.
        """
        async with self._lock:
            if call_id not in self._unstarted:
                # Ids may be reused, so a call from before the prompt that this turn answers is another one.
                since = int(self.newest_ref) if self._unpublished else 0
                pending = (await self.session.state()).pending_calls
                if earlier := [one for one in pending if one.id == call_id and int(one.ref) > since]:
                    return not interruptions.at_risk(earlier)
                if self._unpublished:
                    await self._publish_reply(self._unpublished, [turn])
                else:
                    # The run had paused, and goes on in this process.
                    await self.session.publish(turn, format=format)
                self._unstarted = set(turns_calls)
            self._unstarted.discard(call_id)
            return True

    async def run_tool(self, name: str, arguments: Any) -> recall.ToolResult:
        """Answer one call to a keepline tool."""
        return await recall.run_tool(self.session, name, arguments, recall.page_tokens(self._budget))

    async def _publish_reply(self, call: Call, reply: Sequence[Json]) -> None:
        whole = [*call.messages, *reply]
        await self.session.sync(whole, format=call.format, usage=self._usage, keep_trimmed=self._keep_trimmed)
        self._usage = self._unpublished = None

    async def _sync(self, call: Call, tools: list[Json]) -> None:
        usage, self._usage, self._unpublished, self._unstarted = self._usage, None, None, set()
        before = await self.session.state()
        new = await self.session.sync(
            call.messages, tools=tools, format=call.format, usage=usage, keep_trimmed=self._keep_trimmed
        )
        after = await self.session._state_from(int(before.head) + 1)
        self.format, self.newest_ref = call.format, after.own_head
        published = call.messages[len(call.messages) - new :]
        self._dropped += interruptions.dropped(interruptions.at_risk(before.pending_calls), after.events, published)
        if self._dropped:
            notice = interruptions.notice(self._dropped)
            await self.session.publish(notice, format="openai-chat", origin="host", half_life="task")
            self._dropped = []


def tool_name(tool: Mapping[str, Any]) -> str:
    inner = tool.get(tool.get("type") or "")
    return str((inner if isinstance(inner, Mapping) else tool).get("name") or "")


def is_offered(name: str, declared: Collection[str]) -> bool:
    """A tool that keepline had to rename, or that has no name, cannot be told from the others, so it always is."""
    return name in declared or not _VALID_NAME.fullmatch(name)


def with_tools_declared(prompt: Json) -> Json:
    """A Responses prompt for a host that cannot load a tool in the conversation."""
    loaded = [tool for item in prompt["input"] if item.get("type") == "additional_tools" for tool in item["tools"]]
    if not loaded:
        return prompt
    tools = {tool_name(tool) or str(tool): tool for tool in (*prompt.get("tools", ()), *loaded)}
    items = [item for item in prompt["input"] if item.get("type") != "additional_tools"]
    return {**prompt, "input": items, "tools": list(tools.values())}


def marked_as_system(text: str) -> str:
    """For a user message, where a host takes system text only at the start."""
    return f"<system>\n{text}\n</system>"


def output_schema_tool(schema: Json) -> Json:
    return {"name": OUTPUT_SCHEMA, "inputSchema": schema}

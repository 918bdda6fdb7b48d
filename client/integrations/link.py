"""What every integration does around a model call, whatever the framework."""

import logging
import os
import re
import time
from collections.abc import Collection, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypedDict, TypeVar, get_args

from keepline.client.connection import DEFAULT_URL
from keepline.client.integrations.connections import Server, connections
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.limits import MAX_BUDGET
from keepline.schemas.vocabulary import RECALL_TOOLS, Format

Value = TypeVar("Value")
Json = dict[str, Any]
OnUnreachable = Literal["raise", "pass_through"]

_UNREACHABLE = frozenset({"unavailable", "behind", "overloaded"})
# Without a rest, each step of an outage would wait out the whole time-out.
REST_SECONDS = 30.0
_VALID_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
# Stands for a structured output's schema in the tool list, so that the budget covers it.
OUTPUT_SCHEMA = "keepline_output_schema"
_OPENING_MESSAGES = 2
_REWRITES_WORTH_A_WARNING = 3
_ALWAYS_CHANGING = (
    "the history's first message changes on every call, so all of it is stored again each time and the provider's "
    "cache is never used. Keep the system prompt fixed, and put what changes in a message at the end"
)

log = logging.getLogger("keepline")


class Options(TypedDict, total=False):
    """What every integration takes besides its budget."""

    url: str | None
    model: str | None
    pinned_tools: Collection[str]
    on_unreachable: OnUnreachable
    timeout: float
    connect_options: Mapping[str, Any]


class Call(NamedTuple):
    """A model call as the host would have made it."""

    agent: str
    session: str
    format: Format
    model: str | None
    messages: list[Json]
    tools: list[Json]
    recall: bool = True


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

    def __post_init__(self) -> None:
        if type(self.budget) is not int or not 1 <= self.budget <= MAX_BUDGET:
            raise bad_request(f"budget is {quoted(self.budget)}; it must be a whole number from 1 to {MAX_BUDGET:,}")
        if self.on_unreachable not in get_args(OnUnreachable):
            raise bad_request(f"on_unreachable is {quoted(self.on_unreachable)}; it must be raise or pass_through")
        if not isinstance(self.timeout, int | float) or not self.timeout > 0:
            raise bad_request(f"timeout is {quoted(self.timeout)}; it must be a positive number of seconds")
        if isinstance(self.pinned_tools, str):
            raise bad_request(f"pinned_tools must be a list of names, not the string {quoted(self.pinned_tools)}")

    def prompt(self, call: Call) -> Future[Json | None]:
        """The request to send, or None if the host is to send its own."""
        return connections.submit(self._or_instead(self._prompt, call, None))

    def replied(self, call: Call, usage: Any, final: Sequence[Json]) -> Future[None]:
        """`final` is a reply that ends the run. One with calls is published with its results, as the host kept it."""
        return connections.submit(self._replied(call, usage, final))

    def run_tool(self, agent: str, session: str, name: str, arguments: Any) -> Future[str]:
        async def run(server: Server, _: None) -> str:
            return await (await server.conversation(agent, session)).session.run_tool(name, arguments)

        excuse = "Error: keepline cannot be reached. The whole conversation is in the prompt; look there."
        return connections.submit(self._or_instead(run, None, excuse))

    @property
    def _server(self) -> Server:
        url = self.url or os.environ.get("KEEPLINE_URL") or DEFAULT_URL
        return connections.server(url, self.timeout, self.connect_options)

    async def _or_instead(self, work: Any, given: Any, instead: Value) -> Value:
        server, may_pass = self._server, self.on_unreachable == "pass_through"
        if not may_pass or time.monotonic() >= server.resting_until:
            attempt: Coroutine[Any, Any, Value] = work(server, given)
            try:
                return await attempt
            except KeeplineError as error:
                if not may_pass or error.code not in _UNREACHABLE:
                    raise
                server.resting_until, server.failure = time.monotonic() + REST_SECONDS, error.message
        log.warning("keepline cannot be reached, so the host's own history is sent, with no budget: %s", server.failure)
        return instead

    async def _prompt(self, server: Server, call: Call) -> Json:
        conversation = await server.conversation(call.agent, call.session)
        tools = [
            {**tool, "pinned": True} if tool_name(tool) in (*self.pinned_tools, OUTPUT_SCHEMA) else tool
            for tool in call.tools
            if tool_name(tool) not in RECALL_TOOLS
        ]
        async with conversation.lock:
            usage, conversation.usage = conversation.usage, None
            new = await conversation.session.sync(call.messages, tools=tools, format=call.format, usage=usage)
            conversation.rewrites = conversation.rewrites + 1 if new == len(call.messages) > _OPENING_MESSAGES else 0
            if conversation.rewrites == _REWRITES_WORTH_A_WARNING:
                log.warning("keepline, session %s: %s", quoted(call.session), _ALWAYS_CHANGING)
            context = await conversation.session.assemble(
                self.budget, format=call.format, model=self.model or call.model, recall=call.recall
            )
        for warning in context.warnings:
            if warning not in conversation.warned:
                log.warning("keepline, session %s: %s", quoted(call.session), warning)
        conversation.warned = context.warnings
        return context.request

    async def _replied(self, call: Call, usage: Any, final: Sequence[Json]) -> None:
        try:
            conversation = await self._server.conversation(call.agent, call.session)
            async with conversation.lock:
                conversation.usage = usage
                if final:
                    await conversation.session.sync([*call.messages, *final], format=call.format, usage=usage)
                    conversation.usage = None
        except KeeplineError as error:
            # The reply has been paid for, and the host keeps it.
            log.warning("keepline did not get the model's reply; it is published with the next call: %s", error)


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


def wait(outcome: Future[Value]) -> Value:
    try:
        return outcome.result()
    finally:
        outcome.cancel()


def missing_extra(extra: str, error: ImportError) -> ImportError:
    return ImportError(f"{error}. Install keepline with its extra `{extra}`: pip install '.[{extra}]' in its folder")

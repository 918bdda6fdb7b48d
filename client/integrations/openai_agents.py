"""keepline for the OpenAI Agents SDK."""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, Unpack

from keepline.client import events
from keepline.client.blocking import BlockingSession
from keepline.client.integrations import handoffs, link
from keepline.client.integrations.agents_reasoning import like_real_turns
from keepline.client.integrations.link import Link, Options
from keepline.client.turn import Call, Json, is_offered, output_schema_tool, tool_name, with_tools_declared
from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.vocabulary import OWN_TOOLS

try:
    from agents import (
        Agent,
        FunctionTool,
        ItemHelpers,
        Model,
        ModelProvider,
        ModelResponse,
        MultiProvider,
        OpenAIResponsesModel,
        Usage,
    )
except ImportError as error:
    raise link.missing_extra("agents", error) from error

__all__ = ["attach", "session_of"]

Context = TypeVar("Context")

# What the runner passes to a model, in order. It passes some by position and some by name.
_ARGUMENTS = ("system_instructions", "input", "model_settings", "tools", "output_schema", "handoffs", "tracing")
_COUNTS = ("input_tokens", "output_tokens", "input_tokens_details")


def attach(
    agent: Agent[Context],
    *,
    budget: int,
    session: str | Callable[[], str],
    model_provider: ModelProvider | None = None,
    **options: Unpack[Options],
) -> Agent[Context]:
    """Put `agent`, and the agents that it hands off to, on keepline. Changes them in place and returns `agent`.

    No request exceeds `budget` tokens. Each agent keeps its own log under its own name. `session` may be a function,
    which is called for every request. `model_provider` makes the models that are given by name. `options` are those of
    every integration; a wrong one raises `bad_request`. A run raises `KeeplineError` if there is no prompt.
    """
    shared = Link(budget, **options)
    session_name = session if callable(session) else lambda: session
    waiting: list[Agent[Any]] = [agent]
    done: set[int] = set()
    while waiting:
        each = waiting.pop()
        if id(each) in done:
            continue
        done.add(id(each))
        own = each.model.given if isinstance(each.model, _KeeplineModel) else each.model
        model = each.model = _KeeplineModel(own, model_provider, shared, each.name, session_name)
        model.hands_off = each is not agent or bool(each.handoffs)
        each.tools = [tool for tool in each.tools if tool.name not in OWN_TOOLS] + model.own_tools()
        waiting += [target for target in each.handoffs if isinstance(target, Agent)]
    return agent


def session_of(agent: Agent[Any]) -> BlockingSession:
    """The present session of `agent`: for skills, memory, `task`, `pin`, `share` and the rest.

    Raises `bad_request` if the agent is not attached, and `unavailable` if keepline cannot be reached.
    """
    if not isinstance(agent.model, _KeeplineModel):
        raise bad_request(f"the agent {quoted(agent.name)} is not on keepline; call attach first")
    return agent.model.keepline_session()


class _Step(NamedTuple):
    # None if the host's own history is being sent.
    call: Call | None
    arguments: Json


class _KeeplineModel(Model):
    def __init__(
        self,
        given: str | Model | None,
        provider: ModelProvider | None,
        shared: Link,
        agent: str,
        session: Callable[[], str],
    ) -> None:
        self.given = given
        # Whether its history may go to another agent, or has come from one.
        self.hands_off = False
        self._provider = provider
        self._link = shared
        self._agent = agent
        self._session = session

    @cached_property
    def _inner(self) -> Model:
        # Not before the first run, since making a model from its name needs the provider's key.
        if isinstance(self.given, Model):
            return self.given
        return (self._provider or MultiProvider()).get_model(self.given)

    def keepline_session(self) -> BlockingSession:
        return self._link.session(self._agent, self._session())

    def own_tools(self) -> list[FunctionTool]:
        def tool(name: str, description: str, parameters: Json) -> FunctionTool:
            async def run(_: Any, arguments: str) -> str:
                result = self._link.run_tool(self._agent, self._session(), name, arguments)
                text = (await asyncio.wrap_future(result)).text
                return handoffs.signed(name, text, self._agent) if self.hands_off else text

            return FunctionTool(name, description, parameters, run, strict_json_schema=False)

        return [tool(**definition) for definition in self._link.tools]

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        step = await self._step(dict(zip(_ARGUMENTS, args, strict=False)) | kwargs)
        response = await self._inner.get_response(**step.arguments)
        await self._replied(step, response.output, response.usage)
        return response

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        step = await self._step(dict(zip(_ARGUMENTS, args, strict=False)) | kwargs)
        stream = self._inner.stream_response(**step.arguments)
        try:
            async for event in stream:
                if event.type == "response.completed":
                    await self._replied(step, event.response.output, event.response.usage)
                yield event
        finally:
            if close := getattr(stream, "aclose", None):
                await close()

    def get_default_model_settings(self) -> Any:
        return self._inner.get_default_model_settings()

    def get_retry_advice(self, request: Any) -> Any:
        return self._inner.get_retry_advice(request)

    async def close(self) -> None:
        await self._inner.close()

    def _get_request_settings(self, *args: Any, **kwargs: Any) -> Any:
        return self._inner._get_request_settings(*args, **kwargs)

    async def _cleanup_on_run_end(self, owner: object) -> None:
        await self._inner._cleanup_on_run_end(owner)

    def __getattr__(self, name: str) -> Any:
        # The runner looks for a model's name and abilities by attribute.
        if name.startswith("__") or name in ("given", "_inner"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    async def _step(self, asked: Json) -> _Step:
        if asked.get("previous_response_id") or asked.get("conversation_id"):
            raise bad_request(
                "keepline cannot budget a history that the provider keeps: run without previous_response_id and "
                "conversation_id, and keep the history in a session or with to_input_list()"
            )
        instructions = asked["system_instructions"]
        messages: list[Any] = [{"role": "system", "content": instructions}] if instructions else []
        messages += handoffs.for_agent(self._agent, ItemHelpers.input_to_new_input_list(asked["input"]))
        self.hands_off = self.hands_off or bool(asked["handoffs"]) or handoffs.was_handed_to(self._agent, messages)
        name = getattr(self._inner, "model", None)
        model = name if isinstance(name, str) else None
        call = Call(self._agent, self._session(), "openai-responses", model, messages, _definitions(asked))
        prompt = await asyncio.wrap_future(self._link.prompt(call))
        if prompt is None:
            return _Step(None, asked | {"tools": [tool for tool in asked["tools"] if tool.name not in OWN_TOOLS]})
        if not isinstance(self._inner, OpenAIResponsesModel):
            prompt = with_tools_declared(prompt)
            prompt["input"] = like_real_turns(prompt["input"], messages)
        items, declared = prompt["input"], prompt.get("tools") or ()
        if instructions and items[0].get("role") == "system" and isinstance(items[0].get("content"), str):
            instructions, items = items[0]["content"], items[1:]
        else:
            instructions = None
        names = {tool_name(tool) for tool in declared}
        tools = [t for t in asked["tools"] if not _is_deferrable(t) or is_offered(t.name, names)]
        return _Step(call, asked | {"system_instructions": instructions, "input": items, "tools": tools})

    async def _replied(self, step: _Step, output: list[Any], counts: Any) -> None:
        if step.call is None:
            return
        items: list[Any] = ModelResponse(output, Usage(), None).to_input_items()
        # These calls have no side effects, and a handoff's result never reaches this agent's log.
        harmless = OWN_TOOLS | {handoff.tool_name for handoff in step.arguments["handoffs"]}
        called = {item.get("name") for item in items if events.is_assistant_turn(item) and item.get("call_id")}
        usage = None
        if counts and counts.input_tokens:
            usage = {name: events.plain(getattr(counts, name)) for name in _COUNTS}
        await asyncio.wrap_future(self._link.replied(step.call, usage, [] if called and called <= harmless else items))


def _is_deferrable(tool: Any) -> bool:
    """Tools that the SDK itself defers or groups are left to it."""
    return isinstance(tool, FunctionTool) and not tool.defer_loading and tool.qualified_name == tool.name


def _definitions(asked: Json) -> list[Json]:
    def function(name: str, description: str, parameters: Json) -> Json:
        return {"type": "function", "name": name, "description": description, "parameters": parameters}

    tools = []
    for tool in asked["tools"]:
        if not isinstance(tool, FunctionTool):
            own = {"description": str(getattr(tool, "tool_config", "")), "pinned": True}
            tools.append(function(tool.name, "", {}) | own)
        elif not tool.defer_loading:
            definition = function(tool.qualified_name, tool.description, tool.params_json_schema)
            definition["strict"] = tool.strict_json_schema
            if not _is_deferrable(tool) or tool.name == asked["model_settings"].tool_choice:
                definition["pinned"] = True
            if tool.mcp_annotations:
                definition["annotations"] = events.plain(tool.mcp_annotations)
            tools.append(definition)
    for handoff in asked["handoffs"]:
        tools.append(
            function(handoff.tool_name, handoff.tool_description, handoff.input_json_schema) | {"pinned": True}
        )
    if asked["output_schema"] and not asked["output_schema"].is_plain_text():
        tools.append(output_schema_tool(asked["output_schema"].json_schema()))
    return tools

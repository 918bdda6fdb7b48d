"""keepline for LangChain agents and LangGraph graphs."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Unpack

from keepline.client.blocking import BlockingSession
from keepline.client.integrations import link
from keepline.client.integrations.link import Link, Options, wait
from keepline.client.recall import ToolResult
from keepline.client.turn import Call, Json, is_offered, output_schema_tool, tool_name
from keepline.schemas.errors import bad_request
from keepline.schemas.vocabulary import OWN_TOOLS

try:
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, SystemMessage, convert_to_messages
    from langchain_core.runnables import Runnable, RunnableLambda, ensure_config
    from langchain_core.tools import BaseTool, StructuredTool
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langgraph.prebuilt import ToolNode
    from langgraph.prebuilt.tool_node import ToolCallRequest
except ImportError as error:
    raise link.missing_extra("langchain", error) from error

from keepline.client.integrations import langchain_messages as convert
from keepline.client.integrations.langchain_calls import CallGuard, Outcome

__all__ = ["KeeplineMiddleware"]


class KeeplineMiddleware(AgentMiddleware[Any, Any]):
    """Sends the model keepline's prompt in place of the whole history. The graph's own state is left as it is.

    List it last, so that it sees what other middleware adds.
    """

    def __init__(
        self, *, budget: int, agent: str = "langchain", session: str | None = None, **options: Unpack[Options]
    ) -> None:
        """No request exceeds `budget` tokens. The log is `agent`'s `session`, or else the run's `thread_id`.

        `options` are those of every integration; a wrong one raises `bad_request`.
        """
        self._link = Link(budget, **options)
        self._agent = agent
        self._session = session
        self.tools = [self._own_tool(definition) for definition in self._link.tools]
        self._guard = CallGuard(self._link, agent, self._session_name)
        self._has_tool_node = False

    def session(self, name: str | None = None) -> BlockingSession:
        """This agent's session called `name`, or that of the run under way: for skills, memory, `pin` and the rest.

        Raises `bad_request` if there is neither, and `unavailable` if keepline cannot be reached.
        """
        return self._link.session(self._agent, self._session_name() if name is None else name)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        """Called by LangChain: hands `handler` the `request` with keepline's prompt, or raises `KeeplineError`."""
        return self._call_model(request, handler, sees_calls=True)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        """`wrap_model_call`, for a `request` whose `handler` is a coroutine function."""
        return await self._call_model_async(request, handler, sees_calls=True)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Outcome]) -> Outcome:
        """Called by LangChain: publishes the call in `request`, and has `handler` run it unless it has run before."""
        return self._guard.run(request, handler)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Outcome]]
    ) -> Outcome:
        """`wrap_tool_call`, for a `request` whose `handler` is a coroutine function."""
        return await self._guard.run_async(request, handler)

    def tool_node(self, tools: Sequence[Any] = (), **settings: Any) -> ToolNode:
        """For a graph of your own: a `ToolNode` with `settings`, for `tools` and keepline's.

        When a run is resumed, it does not repeat a call that had side effects and was cut short.
        """
        self._has_tool_node = True
        return ToolNode(
            [*tools, *self.tools], wrap_tool_call=self.wrap_tool_call, awrap_tool_call=self.awrap_tool_call, **settings
        )

    def bind(self, model: BaseChatModel, tools: Sequence[Any] = (), **settings: Any) -> Runnable[Any, BaseMessage]:
        """For a graph of your own: `model` with `tools` and `settings` bound, as `bind_tools` would, on keepline.

        Run its calls with `tool_node`. Invoking the result raises `KeeplineError` if there is no prompt.
        """

        def request_of(messages: Any) -> ModelRequest[Any]:
            history: list[Any] = convert_to_messages([messages] if isinstance(messages, str) else messages)
            choice = settings.get("tool_choice")
            return ModelRequest(model=model, messages=history, tools=[*tools, *self.tools], tool_choice=choice)

        def bound(request: ModelRequest[Any]) -> Runnable[Any, Any]:
            return model.bind_tools(request.tools, **settings) if request.tools else model

        def ask(request: ModelRequest[Any]) -> ModelResponse[Any]:
            return ModelResponse([bound(request).invoke(_history(request))])

        async def ask_async(request: ModelRequest[Any]) -> ModelResponse[Any]:
            return ModelResponse([await bound(request).ainvoke(_history(request))])

        def invoke(messages: Any) -> BaseMessage:
            return self._call_model(request_of(messages), ask, self._has_tool_node).result[0]

        async def invoke_async(messages: Any) -> BaseMessage:
            return (await self._call_model_async(request_of(messages), ask_async, self._has_tool_node)).result[0]

        return RunnableLambda(invoke, invoke_async, name="keepline")

    def _call_model(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]], sees_calls: bool
    ) -> ModelResponse[Any]:
        step = self._step(request)
        prompt = wait(self._link.prompt(step.call))
        response = handler(step.request_for(prompt))
        if prompt is not None:
            wait(self._replied(step, response, sees_calls))
        return response

    async def _call_model_async(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
        sees_calls: bool,
    ) -> ModelResponse[Any]:
        step = self._step(request)
        prompt = await asyncio.wrap_future(self._link.prompt(step.call))
        response = await handler(step.request_for(prompt))
        if prompt is not None:
            await asyncio.wrap_future(self._replied(step, response, sees_calls))
        return response

    def _session_name(self) -> str:
        name = self._session or ensure_config().get("configurable", {}).get("thread_id")
        if name is None:
            raise bad_request(
                'keepline needs a name for this conversation: run with config={"configurable": {"thread_id": ...}}, '
                "or give KeeplineMiddleware a session"
            )
        return str(name)

    def _step(self, request: ModelRequest[Any]) -> "_Step":
        model = request.model
        is_anthropic = getattr(model, "_llm_type", "").startswith("anthropic")
        write = convert.to_anthropic if is_anthropic else convert.to_chat
        name = next(
            (n for key in ("model_name", "model", "model_id") if isinstance(n := getattr(model, key, 0), str)), None
        )
        tools = [_definition(tool) for tool in request.tools]
        names = [tool_name(tool) for tool in tools]
        forced = tool_name(request.tool_choice) if isinstance(request.tool_choice, dict) else request.tool_choice
        tools = [{**tool, "pinned": True} if tool_name(tool) == forced else tool for tool in tools]
        if (schema := getattr(request.response_format, "schema", None)) is not None:
            tools.append(output_schema_tool(_output_schema(request.response_format, schema)))
        messages = [write(message) for message in _history(request)]
        format: Any = "anthropic" if is_anthropic else "openai-chat"
        return _Step(request, Call(self._agent, self._session_name(), format, name, messages, tools), names, write)

    def _replied(self, step: "_Step", response: ModelResponse[Any], sees_calls: bool) -> Future[None]:
        """Where we see calls start, a turn is published only then, so that one which awaits approval has not run."""
        turn = next((message for message in response.result if isinstance(message, AIMessage)), None)
        called = {call["name"] for call in turn.tool_calls} if turn and response.structured_response is None else set()
        waits = called and (sees_calls or called <= OWN_TOOLS)
        reply = [] if waits else [*map(step.write, response.result)]
        return self._link.replied(step.call, convert.usage_of(turn) if turn else None, reply)

    def _own_tool(self, definition: Json) -> BaseTool:
        def start(arguments: Json) -> Future[ToolResult]:
            return self._link.run_tool(self._agent, self._session_name(), definition["name"], arguments)

        def run(**arguments: Any) -> str:
            return wait(start(arguments)).text

        async def run_async(**arguments: Any) -> str:
            return (await asyncio.wrap_future(start(arguments))).text

        return StructuredTool(
            name=definition["name"],
            description=definition["description"],
            args_schema=definition["parameters"],
            func=run,
            coroutine=run_async,
        )


@dataclass(frozen=True)
class _Step:
    request: ModelRequest[Any]
    call: Call
    tool_names: list[str]
    write: Callable[[BaseMessage], Json]

    def request_for(self, prompt: Json | None) -> ModelRequest[Any]:
        named = list(zip(self.tool_names, self.request.tools, strict=True))
        if prompt is None:
            return self.request.override(tools=[tool for name, tool in named if name not in OWN_TOOLS])
        declared = {tool_name(tool): tool for tool in prompt.get("tools") or ()}
        tools = [tool for name, tool in named if is_offered(name, declared)]
        if self.call.format == "anthropic":
            messages = convert.from_anthropic(prompt)
            tools = [
                declared[name] if declared.get(name, {}).get("defer_loading") else tool
                for name, tool in named
                if is_offered(name, declared)
            ]
        else:
            messages = convert.from_chat(prompt["messages"], _history(self.request), self.call.messages)
        system = messages[0] if isinstance(messages[0], SystemMessage) else None
        return self.request.override(system_message=system, messages=messages[system is not None :], tools=tools)


def _history(request: ModelRequest[Any]) -> list[AnyMessage]:
    return [request.system_message, *request.messages] if request.system_message else request.messages


def _definition(tool: Any) -> Json:
    if isinstance(tool, dict) and (tool.get("type") not in (None, "function") or "name" not in tool):
        # A provider's own tool, such as {"google_search": {}}, which keepline can only count.
        if "function" in tool:
            return tool
        name = tool.get("name") or f"hosted {tool.get('type') or next(iter(tool), '')}"
        return {"name": name, "inputSchema": {"properties": {}, "description": str(tool)}, "pinned": True}
    definition = convert_to_openai_tool(tool)
    hints = {key: value for key, value in (getattr(tool, "metadata", None) or {}).items() if key.endswith("Hint")}
    return {**definition, "annotations": hints} if hints else definition


def _output_schema(strategy: Any, schema: Any) -> Json:
    specs = getattr(strategy, "schema_specs", None) or [getattr(strategy, "schema_spec", None)]
    if specs[0] is None:
        from langchain.agents.structured_output import ToolStrategy

        specs = ToolStrategy(schema).schema_specs
    return {"anyOf": [spec.json_schema for spec in specs]}

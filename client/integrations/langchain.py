"""keepline for LangChain agents and LangGraph graphs."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Unpack

from keepline.client.integrations import link
from keepline.client.integrations.link import Call, Json, Link, Options, tool_name, wait
from keepline.schemas.errors import bad_request
from keepline.schemas.recall_tools import DEFINITIONS
from keepline.schemas.vocabulary import RECALL_TOOLS

try:
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, SystemMessage, convert_to_messages
    from langchain_core.runnables import Runnable, RunnableLambda, ensure_config
    from langchain_core.tools import BaseTool, StructuredTool
    from langchain_core.utils.function_calling import convert_to_openai_tool
except ImportError as error:
    raise link.missing_extra("langchain", error) from error

from keepline.client.integrations import langchain_messages as convert

__all__ = ["KeeplineMiddleware"]


class KeeplineMiddleware(AgentMiddleware[Any, Any]):
    """Sends the model keepline's prompt in place of the whole history. The graph's own state is left as it is.

    List it last, so that it sees what other middleware adds. The session is the run's `thread_id`, unless given.
    """

    def __init__(
        self, *, budget: int, agent: str = "langchain", session: str | None = None, **options: Unpack[Options]
    ) -> None:
        self._link = Link(budget, **options)
        self._agent = agent
        self._session = session
        self.tools = [self._recall_tool(definition) for definition in DEFINITIONS.values()]

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        step = self._step(request)
        prompt = wait(self._link.prompt(step.call))
        response = handler(step.request_for(prompt))
        if prompt is not None:
            wait(self._replied(step, response))
        return response

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        step = self._step(request)
        prompt = await asyncio.wrap_future(self._link.prompt(step.call))
        response = await handler(step.request_for(prompt))
        if prompt is not None:
            await asyncio.wrap_future(self._replied(step, response))
        return response

    def bind(self, model: BaseChatModel, tools: Sequence[Any] = (), **settings: Any) -> Runnable[Any, BaseMessage]:
        """For a graph of your own: use it as you would `model.bind_tools(tools)`, and add `.tools` to the tool node."""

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
            return self.wrap_model_call(request_of(messages), ask).result[0]

        async def invoke_async(messages: Any) -> BaseMessage:
            return (await self.awrap_model_call(request_of(messages), ask_async)).result[0]

        return RunnableLambda(invoke, invoke_async, name="keepline")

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
            tools.append(link.output_schema_tool(_output_schema(request.response_format, schema)))
        messages = [write(message) for message in _history(request)]
        format: Any = "anthropic" if is_anthropic else "openai-chat"
        return _Step(request, Call(self._agent, self._session_name(), format, name, messages, tools), names, write)

    def _replied(self, step: "_Step", response: ModelResponse[Any]) -> Future[None]:
        turn = next((message for message in response.result if isinstance(message, AIMessage)), None)
        counts = turn.usage_metadata if turn else None
        # LangChain's input_tokens includes cached tokens for every provider.
        usage = counts and {"prompt_tokens": counts["input_tokens"], "completion_tokens": counts["output_tokens"]}
        goes_on = turn is not None and turn.tool_calls and response.structured_response is None
        return self._link.replied(step.call, usage, [] if goes_on else [*map(step.write, response.result)])

    def _recall_tool(self, definition: Json) -> BaseTool:
        def start(arguments: Json) -> Future[str]:
            return self._link.run_tool(self._agent, self._session_name(), definition["name"], arguments)

        def run(**arguments: Any) -> str:
            return wait(start(arguments))

        async def run_async(**arguments: Any) -> str:
            return await asyncio.wrap_future(start(arguments))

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
            return self.request.override(tools=[tool for name, tool in named if name not in RECALL_TOOLS])
        declared = {tool_name(tool): tool for tool in prompt.get("tools") or ()}
        tools = [tool for name, tool in named if link.is_offered(name, declared)]
        if self.call.format == "anthropic":
            messages = convert.from_anthropic(prompt)
            tools = [
                declared[name] if declared.get(name, {}).get("defer_loading") else tool
                for name, tool in named
                if link.is_offered(name, declared)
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

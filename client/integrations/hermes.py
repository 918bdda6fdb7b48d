"""keepline as a Hermes plug-in: a context engine, and the middleware through which it sees each request.

Hermes gives an engine neither the tool schemas nor a say in single requests. Its `llm_execution` middleware has both.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, replace
from typing import Any, NoReturn

from keepline.client.integrations import link
from keepline.client.integrations.hermes_requests import (
    FORMATS,
    calls_tools,
    final_answer,
    history_of,
    request_with,
    turn_of,
    usage_of,
)
from keepline.client.integrations.link import Link, wait
from keepline.client.turn import Call, Json, tool_name
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.limits import MAX_BUDGET
from keepline.schemas.recall_tools import DEFINITIONS
from keepline.schemas.vocabulary import EXPAND_TOOL, OWN_TOOLS

try:
    from agent.context_engine import ContextEngine
    from hermes_cli.config import load_config
except ImportError as error:
    raise link.missing_extra("hermes", error) from error

__all__ = ["register"]

_WINDOW_FRACTION = 0.5
_MOST_OPEN_TURNS = 256


def register(ctx: Any) -> None:
    """Hermes calls this with its plug-in context, `ctx`, when `plugins.enabled` lists keepline."""
    plugin = _Plugin(load_config().get("keepline") or {})
    ctx.register_context_engine(_Engine(plugin))
    ctx.register_middleware("llm_execution", plugin.call_model)
    ctx.register_middleware("tool_execution", plugin.call_tool)
    ctx.register_hook("post_llm_call", plugin.end_turn)


class _Plugin:
    def __init__(self, settings: Any) -> None:
        self._settings = settings
        # Filled once Hermes has chosen this engine. Until then the plug-in changes nothing.
        self.windows: dict[str, int] = {}
        self._open_turns: dict[str, tuple[Call, Json | None, list[Json]]] = {}

    @property
    def _agent(self) -> str:
        return str(self._settings.get("agent", "hermes"))

    def link(self, model: str = "") -> Link:
        """Checked on use: Hermes would drop a plug-in that failed to load, and carry on without it."""
        known = ["agent", *(field.name for field in fields(Link))]
        if not isinstance(self._settings, Mapping):
            raise bad_request(f"`keepline` in Hermes' config.yaml must be a mapping, not {quoted(self._settings)}")
        if unknown := [key for key in self._settings if key not in known]:
            raise bad_request(f"keepline.{unknown[0]} in Hermes' config.yaml is not one of {', '.join(known)}")
        window = self.windows.get(model) or min(self.windows.values(), default=MAX_BUDGET)
        given = {key: value for key, value in self._settings.items() if key != "agent"}
        configured = Link(**{"budget": int(window * _WINDOW_FRACTION), **given})
        return replace(configured, budget=min(configured.budget, window))

    def call_model(
        self, request: Json, next_call: Callable[[Any], Any], session_id: str, model: str, api_mode: str, **_: Any
    ) -> Any:
        if not self.windows:
            return next_call(request)
        self._open_turns.pop(session_id, None)
        try:
            if api_mode not in FORMATS:
                raise bad_request(f"keepline does not speak Hermes' API mode {quoted(api_mode)}")
            format, tools, shared = FORMATS[api_mode], request.get("tools") or [], self.link(model)
            recall = any(tool_name(tool).endswith(EXPAND_TOOL) for tool in tools)
            call = Call(self._agent, session_id, format, model, history_of(request, format), tools, recall)
            prompt = wait(shared.prompt(call))
        except KeeplineError as error:
            return next_call(_Refusal(error))
        if prompt is None:
            return next_call(request)
        response = next_call(request_with(prompt, request, format))
        usage, turn = usage_of(response), turn_of(response, call)
        # Calls are published before they run. An answer waits for the turn's end, since Hermes may yet ask again.
        wait(shared.replied(call, usage, turn if calls_tools(turn) else []))
        self._open_turns[session_id] = call, usage, turn
        for stale in list(self._open_turns)[:-_MOST_OPEN_TURNS]:
            self._open_turns.pop(stale, None)
        return response

    def end_turn(self, session_id: str, assistant_response: str, **_: Any) -> None:
        if waiting := self._open_turns.pop(session_id, None):
            call, usage, turn = waiting
            wait(self.link().replied(call, usage, final_answer(turn, assistant_response)))

    def call_tool(self, tool_name: str, args: Json, next_call: Callable[[Any], Any], session_id: str, **_: Any) -> Any:
        """An engine's result must be JSON, which would escape an original's quotes and line ends a second time."""
        if not self.windows or tool_name not in OWN_TOOLS:
            return next_call(args)
        try:
            return self.run_tool(session_id, tool_name, args)
        except KeeplineError as error:
            return json.dumps({"error": f"keepline: {error}"})

    def run_tool(self, session_id: str, name: str, arguments: Json) -> str:
        return wait(self.link().run_tool(self._agent, session_id, name, arguments)).text


class _Engine(ContextEngine):  # type: ignore[misc]
    """Hermes' own history is never compressed: each request gets its prompt from keepline."""

    name = "keepline"

    def __init__(self, plugin: _Plugin) -> None:
        self._plugin = plugin
        self._session_id = ""

    def __deepcopy__(self, memo: Any) -> "_Engine":
        # Hermes copies the engine for each agent. The copies share the plug-in.
        copy = _Engine(self._plugin)
        copy.__dict__.update(self.__dict__)
        return copy

    def update_model(self, model: str, context_length: int, *args: Any, **kwargs: Any) -> None:
        super().update_model(model, context_length)
        self._plugin.windows[model] = context_length

    def on_session_start(self, session_id: str, **_: Any) -> None:
        self._session_id = session_id

    def update_from_response(self, usage: Json) -> None:
        self.last_prompt_tokens = usage.get("prompt_tokens", 0)
        self.last_completion_tokens = usage.get("completion_tokens", 0)
        self.last_total_tokens = usage.get("total_tokens", 0)

    def should_compress(self, prompt_tokens: int | None = None) -> bool:
        return False

    def has_content_to_compress(self, messages: list[Json]) -> bool:
        return False

    def compress(self, messages: list[Json], *args: Any, **kwargs: Any) -> list[Json]:
        return messages

    def get_tool_schemas(self) -> list[Json]:
        try:
            return self._plugin.link().tools
        except KeeplineError:
            # The first model call reports what is wrong with the settings.
            return list(DEFINITIONS.values())

    def handle_tool_call(self, name: str, args: Json, **_: Any) -> str:
        return json.dumps({"result": self._plugin.run_tool(self._session_id, name, args)}, ensure_ascii=False)


class KeeplineFailed(ValueError):
    """Hermes reports a ValueError from a model call at once, and does not retry it."""


class _Refusal(Mapping[str, Any]):
    """A request that cannot be sent. Hermes ignores a middleware's own exceptions and sends the whole history, but it
    reports those of the call itself, so the error is raised from there."""

    def __init__(self, error: KeeplineError) -> None:
        self._error = error

    def _fail(self) -> NoReturn:
        raise KeeplineFailed(f"keepline: {self._error}")

    def __getitem__(self, key: str) -> Any:
        self._fail()

    def __iter__(self) -> Iterator[str]:
        self._fail()

    def __len__(self) -> int:
        self._fail()

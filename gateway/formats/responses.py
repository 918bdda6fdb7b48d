"""OpenAI's Responses."""

from typing import Any

from keepline.gateway.formats.reply import Reply
from keepline.gateway.formats.wire import Wire, field
from keepline.gateway.sse import ServerEvent, named_event
from keepline.pipeline.formats.neutral import Json

_KEPT_BY_THE_PROVIDER = ("previous_response_id", "conversation", "background", "prompt")
_PREAMBLE = (None, "response.created", "response.queued", "response.in_progress")
_ENDINGS = ("response.completed", "response.incomplete")


class ResponsesReply(Reply):
    # Of the last event that the provider sent, and of the host's next one once events are rewritten.
    _theirs = -1
    _ours: int | None = None

    def begin_round(self) -> None:
        # The host's index for this round's first item.
        self._offset = len(self.shown())
        super().begin_round()
        self._done: dict[int, Json] = {}
        # The items that the host is not given: their ids, by the provider's index.
        self._left_out: dict[int, Any] = {}
        self._is_preamble = True

    def is_only_preamble(self) -> bool:
        return self._is_preamble

    def _read(self, event: ServerEvent) -> None:
        data, kind, this = event.data, event.data.get("type"), self.round
        self._theirs = data.get("sequence_number", self._theirs)
        self._is_preamble &= kind in _PREAMBLE
        this.id = this.id or str(field(data, "response", "id") or "")
        if kind in ("error", "response.failed"):
            this.failure += event.raw
        elif kind in _ENDINGS:
            this.is_closing = this.is_over = True
            # Some endpoints leave the items out of the closing event.
            self._read_response(data["response"], [self._done[index] for index in sorted(self._done)])
        elif isinstance(item := data.get("item"), dict):
            index = data.setdefault("output_index", len(self._done))
            if self._is_hidden(item):
                self._left_out[index], self.is_untouched = item.get("id"), False
            if kind == "response.output_item.done":
                self._done[index] = item

    def _rewritten(self, event: ServerEvent, is_last: bool) -> bytes:
        data, kind = event.data, event.data.get("type")
        if not kind:
            return event.raw if is_last or not event.is_done else b""
        if self._ours is None:
            self._ours = data.get("sequence_number", 0)
        if kind in _ENDINGS:
            return self._numbered({**data, "response": self.whole(data["response"], True)}) if is_last else b""
        if "response" in data:
            if len(self.rounds) > 1 and kind in _PREAMBLE:
                return b""
            return self._numbered({**data, "response": self._as_asked(data["response"], [], True)})
        index = data.get("output_index")
        if index in self._left_out or (data.get("item_id") and data["item_id"] in self._left_out.values()):
            return b""
        if index is not None:
            data = data | {"output_index": self._offset + index - sum(other < index for other in self._left_out)}
        return self._numbered(data)

    def read_whole(self, reply: Json) -> None:
        self.round.id = str(reply.get("id") or "")
        self._read_response(reply, [])

    def shown(self) -> list[Json]:
        return [item for each in self.rounds for item in each.messages if not self._is_hidden(item)]

    def whole(self, last: Json, is_streamed: bool = False) -> Json:
        return {**self._as_asked(last, self.shown(), is_streamed), "usage": self._usage()}

    def error_event(self, problem: Json) -> bytes:
        """Both forms, since some clients act on only one of them."""
        error = {"code": problem.get("code") or problem.get("type"), "message": problem.get("message")}
        own_id = self.rounds[0].id if self.rounds else None
        failed: Json = {"id": own_id, "object": "response", "status": "failed", "output": [], "error": error}
        first = self._numbered({"type": "error", **error, "param": None, "error": problem})
        return first + self._numbered({"type": "response.failed", "response": failed})

    def _read_response(self, response: Json, streamed: list[Json]) -> None:
        this, items = self.round, streamed or list(response["output"] or ())
        this.calls_the_host = _awaits_an_answer([item for item in items if not self._is_hidden(item)])
        this.messages, this.usage, this.is_whole = items, response.get("usage"), True
        this.was_cut_short = response.get("status") in ("incomplete", "failed")
        self.is_untouched &= not any(map(self._is_hidden, items))

    def _is_hidden(self, item: Json) -> bool:
        return item.get("type") == "function_call" and item.get("name") in self._hidden

    def _as_asked(self, response: Json, output: list[Json], is_streamed: bool) -> Json:
        """A response repeats its request's tools. A stream keeps the id that it began with."""
        asked = {"tools": self._request.get("tools") or [], "tool_choice": self._request.get("tool_choice") or "auto"}
        asked |= {"id": self.rounds[0].id} if is_streamed and self.rounds[0].id else {}
        return {**response, **{name: value for name, value in asked.items() if name in response}, "output": output}

    def _numbered(self, data: Json) -> bytes:
        number = self._theirs + 1 if self._ours is None else self._ours
        self._ours = number + 1
        return named_event({**data, "sequence_number": number})


class ResponsesWire(Wire):
    format = "openai-responses"
    reply_type = ResponsesReply
    list_key = "input"
    system_key = "instructions"
    text_type = "input_text"

    def why_unmanaged(self) -> str:
        return "provider-has-history" if any(self.body.get(name) for name in _KEPT_BY_THE_PROVIDER) else ""

    def output_format(self) -> Any:
        return None if field(self.body, "text", "format", "type") in (None, "text") else self.body["text"]["format"]

    def without_reasoning(self, message: Json) -> Json | None:
        return None if message.get("type") == "reasoning" else message

    def provider_defers_tools(self) -> bool:
        return any(tool.get("type") == "tool_search" for tool in self.tools)

    def provider_keeps_reply(self) -> bool:
        return self.body.get("store") is not False

    def previous_id(self) -> str:
        return str(self.body.get("previous_response_id") or "")

    def after(self, previous_id: str, results: list[Json]) -> Json:
        given = self.history()[bool(self.body.get(self.system_key)) :]
        return self.body | {"previous_response_id": previous_id, "input": [*results, *given]}


def _awaits_an_answer(items: list[Json]) -> bool:
    """Whether some item asks what no other answers. The provider answers the calls that it runs in the same reply."""
    waiting: set[str] = set()
    for item in items:
        answered = item.get("approval_request_id") or item.get("call_id") or item.get("id")
        if str(answered) in waiting:
            waiting.remove(str(answered))
        elif item.get("type") == "mcp_approval_request" or _is_for_the_host(item):
            waiting.add(str(answered))
    return bool(waiting)


def _is_for_the_host(item: Json) -> bool:
    """A type that keepline does not know is, if it has a call's id."""
    kind = str(item.get("type"))
    is_the_providers = item.get("execution") == "server" or kind == "program" or kind.endswith("_output")
    return bool(item.get("call_id")) and not is_the_providers

"""OpenAI's Responses."""

from keepline.gateway.formats.wire import Json, Wire
from keepline.gateway.sse import ServerEvent, named_event
from keepline.schemas.vocabulary import RECALL_TOOLS

_KEPT_BY_THE_PROVIDER = ("previous_response_id", "conversation", "background", "prompt")


class ResponsesWire(Wire):
    format = "openai-responses"
    list_key = "input"

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self._id: str | None = None
        # The last reply that was not streamed, or the event that closed the last stream.
        self._last: Json = {}
        self._events_sent = 0
        self._items_shown = 0

    def history(self) -> list[Json]:
        given, instructions = self.body.get("input"), self.body.get("instructions")
        items = [{"role": "user", "content": given}] if isinstance(given, str) else super().history()
        return [*([{"role": "system", "content": instructions}] if instructions else []), *items]

    def with_prompt(self, prompt: Json) -> Json:
        request = super().with_prompt(prompt)
        if not request.pop("instructions", None):
            return request
        # It goes back where it came from, since ChatGPT's endpoint takes system text nowhere else.
        first = next((item for item in request["input"] if item.get("role") == "system"), None)
        if first is None or not isinstance(first["content"], str):
            return request
        rest = [item for item in request["input"] if item is not first]
        return {**request, "instructions": first["content"], "input": rest}

    def cannot_be_managed(self) -> bool:
        return any(self.body.get(name) for name in _KEPT_BY_THE_PROVIDER)

    def begin_round(self) -> None:
        super().begin_round()
        # For each of the provider's indexes, the host's; None if the item is hidden.
        self._indexes: dict[int, int | None] = {}
        self._hidden_ids: set[str] = set()
        self._done: dict[int, Json] = {}

    def read_event(self, event: ServerEvent) -> bytes:
        data, kind = event.data, event.data.get("type")
        if not kind:
            return b"" if b"[DONE]" in event.raw else event.raw
        if kind in ("response.completed", "response.incomplete"):
            self._last, self.round.is_whole = data, True
            # Some endpoints leave the items out of the closing event.
            self._read_response(data["response"], [self._done[index] for index in sorted(self._done)])
            return b""
        self.round.has_failed |= kind in ("error", "response.failed")
        if "response" in data:
            self._id = self._id or data["response"].get("id")
            if len(self.rounds) > 1 and not self.round.has_failed:
                return b""
            return self._numbered({**data, "response": self._as_asked(data["response"], [])})
        if "item" in data or "output_index" in data:
            return self._read_item_event(event)
        return b"" if data.get("item_id") in self._hidden_ids else self._numbered(data, event.raw)

    def read_whole(self, reply: Json) -> None:
        self._last = reply
        self._read_response(reply, [])

    def shown(self) -> list[Json]:
        return [item for each in self.rounds for item in each.messages if not _is_hidden(item)]

    def ending(self) -> bytes:
        return self._numbered({**self._last, "response": self._joined(self._last["response"])})

    def whole(self) -> Json:
        return self._joined(self._last)

    def error_event(self, problem: Json) -> bytes:
        """Both forms, since some clients act on only one of them."""
        error = {"code": problem.get("code") or problem.get("type"), "message": problem.get("message")}
        failed: Json = {"id": self._id, "object": "response", "status": "failed", "output": [], "error": error}
        first = self._numbered({"type": "error", **error, "param": None, "error": problem})
        return first + self._numbered({"type": "response.failed", "response": failed})

    def _read_item_event(self, event: ServerEvent) -> bytes:
        data, item = event.data, event.data.get("item") or {}
        theirs = data.get("output_index", len(self._done))
        if theirs not in self._indexes:
            if _is_hidden(item):
                self._indexes[theirs] = None
                self._hidden_ids.add(item.get("id") or "")
            else:
                self._indexes[theirs], self._items_shown = self._items_shown, self._items_shown + 1
        if data["type"] == "response.output_item.done":
            self._done[theirs] = item
        if (ours := self._indexes[theirs]) is None:
            return b""
        return self._numbered(data, event.raw) if ours == theirs else self._numbered({**data, "output_index": ours})

    def _read_response(self, response: Json, streamed: list[Json]) -> None:
        self.round.messages = streamed or list(response.get("output") or ())
        self.round.usage = response.get("usage")
        self.round.was_cut_short = response.get("status") in ("incomplete", "failed")
        self.round.calls_the_host = any(_needs_the_host(item) for item in self.round.messages)

    def _joined(self, response: Json) -> Json:
        return {**self._as_asked(response, self.shown()), "usage": self.usage("output_tokens")}

    def _as_asked(self, response: Json, output: list[Json]) -> Json:
        """A response repeats its request's tools, among which the host must not find keepline's."""
        asked = {"tools": self.tools, "tool_choice": self.body.get("tool_choice") or "auto", "id": self._id}
        own = {name: value for name, value in asked.items() if name in response and value is not None}
        return {**response, **own, "output": output}

    def _numbered(self, data: Json, raw: bytes = b"") -> bytes:
        """`raw` is the event as it came, to be sent if its number is right."""
        number, self._events_sent = self._events_sent, self._events_sent + 1
        if raw and data.get("sequence_number", number) == number:
            return raw
        return named_event({**data, "sequence_number": number})


def _is_hidden(item: Json) -> bool:
    return item.get("type") == "function_call" and item.get("name") in RECALL_TOOLS


def _needs_the_host(item: Json) -> bool:
    is_call = bool(item.get("call_id")) and item.get("execution") != "server" and not _is_hidden(item)
    return is_call or item.get("type") == "mcp_approval_request"

"""Anthropic's Messages."""

from typing import Any, ClassVar

from keepline.gateway.formats.wire import Json, Wire
from keepline.gateway.sse import ServerEvent, json_object, named_event
from keepline.schemas.vocabulary import RECALL_TOOLS


class AnthropicWire(Wire):
    format = "anthropic"
    keep_alive = named_event({"type": "ping"})
    no_tool_choice: ClassVar[Any] = {"type": "none"}

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self._shown: list[Json] = []
        # The last reply that was not streamed, or the last `message_delta`.
        self._last: Json = {}

    def history(self) -> list[Json]:
        system = self.body.get("system")
        return [*([{"role": "system", "content": system}] if system else []), *super().history()]

    def continues_its_last_message(self) -> bool:
        return True

    def with_prompt(self, prompt: Json) -> Json:
        request = super().with_prompt(prompt)
        if not isinstance(mark := request.get("cache_control"), dict):
            return request
        # This asks for a cache mark on the last block, and Anthropic refuses it if keepline's have another lifetime.
        messages = [{**each, "content": _remarked(each["content"], mark)} for each in request["messages"]]
        opening = {name: _remarked(request[name], mark) for name in ("system", "tools") if name in request}
        return request | opening | {"messages": messages}

    def with_more(self, prompt: Json, messages: list[Json]) -> Json:
        # keepline has placed the cache markers, and a request may have only four.
        more = [{**each, "content": [_unmarked(block) for block in _blocks(each)]} for each in messages]
        *before, last = prompt["messages"]
        if more and more[0].get("role") == last["role"]:
            last = {**last, "content": [*_blocks(last), *more.pop(0)["content"]]}
        return {**prompt, "messages": [*before, last, *more]}

    def begin_round(self) -> None:
        super().begin_round()
        self._content: list[Json] = []
        self.round.messages = [{"role": "assistant", "content": self._content}]
        # By the provider's index: each block, with its index for the host, and the text of its input so far.
        self._open: dict[int, tuple[Json, int | None, list[str]]] = {}

    def read_event(self, event: ServerEvent) -> bytes:
        data = event.data
        match data.get("type"):
            case "message_start":
                self.round.usage = data["message"].get("usage")
                return event.raw if len(self.rounds) == 1 else b""
            case "content_block_start" | "content_block_delta" | "content_block_stop":
                index = self._read_block_event(data)
                if index is None:
                    return b""
                return event.raw if index == data["index"] else named_event({**data, "index": index})
            case "message_delta":
                self._last = data
                given = {name: value for name, value in (data.get("usage") or {}).items() if value is not None}
                self.round.usage = (self.round.usage or {}) | given
                self._note_stop(data["delta"].get("stop_reason"))
                return b""
            case "message_stop":
                self.round.is_whole = True
                return b""
            case "error":
                self.round.has_failed = True
        return event.raw

    def read_whole(self, reply: Json) -> None:
        for block in reply["content"]:
            self._add(block)
        self._last, self.round.usage = reply, reply.get("usage")
        self._note_stop(reply.get("stop_reason"))

    def shown(self) -> list[Json]:
        return [{"role": "assistant", "content": self._shown}]

    def ending(self) -> bytes:
        delta = self._without_hidden_stop(self._last.get("delta") or {})
        usage = self._last.get("usage") if len(self.rounds) == 1 else self.usage("output_tokens")
        closing = {**self._last, "type": "message_delta", "delta": delta, "usage": usage}
        return named_event(closing) + named_event({"type": "message_stop"})

    def whole(self) -> Json:
        return self._without_hidden_stop({**self._last, "content": self._shown, "usage": self.usage("output_tokens")})

    def error_event(self, problem: Json) -> bytes:
        return named_event({"type": "error", "error": problem})

    def _add(self, block: Json) -> int | None:
        """The block's index for the host, or None if it is hidden."""
        self._content.append(block)
        if block.get("type") == "tool_use":
            if block.get("name") in RECALL_TOOLS:
                return None
            self.round.calls_the_host = True
        self._shown.append(block)
        return len(self._shown) - 1

    def _read_block_event(self, data: Json) -> int | None:
        if data["type"] == "content_block_start":
            block = dict(data["content_block"])
            self._open[data["index"]] = (block, self._add(block), [])
        block, index, arguments = self._open[data["index"]]
        if data["type"] == "content_block_stop" and arguments:
            block["input"] = json_object("".join(arguments))
        for name, value in (data.get("delta") or {}).items():
            if name == "partial_json":
                arguments.append(value)
            elif name == "citation":
                block["citations"] = [*(block.get("citations") or ()), value]
            elif name != "type":
                block[name] = (block.get(name) or "") + value if isinstance(value, str) else value
        return index

    def _note_stop(self, reason: str | None) -> None:
        self.round.was_cut_short = reason in ("max_tokens", "refusal", "model_context_window_exceeded")

    def _without_hidden_stop(self, holder: Json) -> Json:
        is_hidden = holder.get("stop_reason") == "tool_use" and not self.round.calls_the_host
        return {**holder, "stop_reason": "end_turn"} if is_hidden else holder


def _blocks(message: Json) -> list[Any]:
    content = message.get("content")
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _remarked(blocks: list[Json] | str, mark: Json) -> list[Json] | str:
    if isinstance(blocks, str):
        return blocks
    return [block | {"cache_control": mark} if "cache_control" in block else block for block in blocks]


def _unmarked(block: Any) -> Any:
    return {name: value for name, value in block.items() if name != "cache_control"} if type(block) is dict else block

"""Anthropic's Messages."""

from typing import Any, ClassVar

from keepline.gateway.formats.reply import Reply
from keepline.gateway.formats.wire import Wire, field
from keepline.gateway.sse import ServerEvent, json_object, named_event
from keepline.pipeline.formats.fields import block_type
from keepline.pipeline.formats.neutral import Json
from keepline.schemas.vocabulary import THINKING_TYPES

_CUT_SHORT = ("max_tokens", "refusal", "model_context_window_exceeded", "server_timeout")


class AnthropicReply(Reply):
    keep_alive = named_event({"type": "ping"})

    def begin_round(self) -> None:
        # The host's index for this round's first block.
        self._offset = len(self.shown()[0]["content"])
        super().begin_round()
        self._content: list[Json] = []
        self.round.messages = [{"role": "assistant", "content": self._content}]
        # By the provider's index: each block, with the text of its input so far.
        self._open: dict[int, tuple[Json, list[str]]] = {}
        # The provider's indexes of the blocks that the host has not been given.
        self._left_out: set[int] = set()

    def _read(self, event: ServerEvent) -> None:
        data, this = event.data, self.round
        match data.get("type"):
            case "message_start":
                this.id, this.usage = str(data["message"].get("id") or ""), data["message"].get("usage")
            case "content_block_start":
                self._content.append(block := dict(data["content_block"]))
                self._open[data["index"]] = (block, [])
                self.is_untouched &= not self._is_hidden(block)
            case "content_block_delta":
                _add_delta(*self._open[data["index"]], data["delta"])
            case "content_block_stop":
                block, arguments = self._open.pop(data["index"])
                if data.get("incomplete"):
                    # It is no part of the reply, and the next block takes its index.
                    self._content[:] = [other for other in self._content if other is not block]
                elif arguments:
                    block["input"] = json_object("".join(arguments))
            case "message_delta":
                this.is_closing = True
                given = {name: value for name, value in (data.get("usage") or {}).items() if value is not None}
                this.usage = (this.usage or {}) | given
                this.was_cut_short = data["delta"].get("stop_reason") in _CUT_SHORT
                self._note_calls()
            case "message_stop":
                this.is_closing = this.is_whole = this.is_over = True
                self._note_calls()
            case "error":
                this.failure = event.raw

    def _rewritten(self, event: ServerEvent, is_last: bool) -> bytes:
        data, kind = event.data, event.data.get("type")
        if kind == "message_start":
            return event.raw if len(self.rounds) == 1 else b""
        if kind in ("message_delta", "message_stop") and not is_last:
            return b""
        if kind == "message_delta":
            usage = data.get("usage") if len(self.rounds) == 1 else self._usage()
            return named_event({**data, "delta": self._without_hidden_stop(data["delta"]), "usage": usage})
        if "index" not in data:
            return event.raw
        index = data["index"]
        if kind == "content_block_start":
            (self._left_out.add if self._is_hidden(data["content_block"]) else self._left_out.discard)(index)
        if index in self._left_out:
            return b""
        return named_event({**data, "index": self._offset + index - sum(other < index for other in self._left_out)})

    def read_whole(self, reply: Json) -> None:
        this = self.round
        self._content += reply["content"]
        this.id, this.usage = str(reply.get("id") or ""), reply.get("usage")
        this.was_cut_short = reply.get("stop_reason") in _CUT_SHORT
        self._note_calls()
        self.is_untouched &= not any(map(self._is_hidden, self._content))
        this.is_whole = True

    def shown(self) -> list[Json]:
        blocks = (block for each in self.rounds for block in each.messages[0]["content"])
        return [{"role": "assistant", "content": [block for block in blocks if not self._is_hidden(block)]}]

    def whole(self, last: Json) -> Json:
        return self._without_hidden_stop({**last, "content": self.shown()[0]["content"], "usage": self._usage()})

    def error_event(self, problem: Json) -> bytes:
        return named_event({"type": "error", "error": problem})

    def _is_hidden(self, block: Json) -> bool:
        return block.get("type") == "tool_use" and block.get("name") in self._hidden

    def _note_calls(self) -> None:
        calls = (block for block in self._content if block.get("type") == "tool_use")
        self.round.calls_the_host = not all(map(self._is_hidden, calls))

    def _without_hidden_stop(self, holder: Json) -> Json:
        is_hidden = holder.get("stop_reason") == "tool_use" and not self.round.calls_the_host
        return {**holder, "stop_reason": "end_turn"} if is_hidden else holder


class AnthropicWire(Wire):
    format = "anthropic"
    reply_type = AnthropicReply
    system_key = "system"
    no_tool_choice: ClassVar[Any] = {"type": "none"}

    def why_unmanaged(self) -> str:
        return "provider-has-history" if field(self.body, "thread", "type") not in (None, "create") else ""

    def has_prefill(self) -> bool:
        return not self.resumes_a_reply()

    def resumes_a_reply(self) -> bool:
        last = (self.history() or [{}])[-1]
        has_token = field(self.body, "resumption", "token") or self.body.get("fallback_credit_token")
        is_paused = any(block_type(block) not in ("text", *THINKING_TYPES) for block in _blocks(last))
        return last.get("role") == "assistant" and bool(has_token or is_paused)

    def output_format(self) -> Any:
        return field(self.body, "output_config", "format") or self.body.get("output_format")

    def without_reasoning(self, message: Json) -> Json | None:
        kept = [block for block in _blocks(message) if block_type(block) not in THINKING_TYPES]
        return message if len(kept) == len(_blocks(message)) else {**message, "content": kept} if kept else None

    def provider_defers_tools(self) -> bool:
        return True

    def provider_keeps_reply(self) -> bool:
        return bool(self.body.get("thread"))

    def previous_id(self) -> str:
        return str(field(self.body, "thread", "previous_message_id") or "")

    def after(self, previous_id: str, results: list[Json]) -> Json:
        blocks, messages = [block for result in results for block in _blocks(result)], self.body.get("messages") or []
        if blocks and messages and messages[0].get("role") == "user":
            messages = [{**messages[0], "content": blocks + _blocks(messages[0])}, *messages[1:]]
        elif blocks:
            messages = [{"role": "user", "content": blocks}, *messages]
        return self.body | {"thread": self.body["thread"] | {"previous_message_id": previous_id}, "messages": messages}


def _blocks(message: Json) -> list[Any]:
    content = message.get("content")
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _add_delta(block: Json, arguments: list[str], delta: Json) -> None:
    for name, value in delta.items():
        if name == "partial_json":
            arguments.append(value)
        elif name == "citation":
            block["citations"] = [*(block.get("citations") or ()), value]
        elif name in ("text", "thinking"):
            block[name] = (block.get(name) or "") + value
        elif name != "type":
            block[name] = value

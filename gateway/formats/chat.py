"""OpenAI's Chat Completions."""

from dataclasses import dataclass
from typing import Any

from keepline.gateway.formats.reply import Reply
from keepline.gateway.formats.wire import Wire, field
from keepline.gateway.sse import ServerEvent, json_object, unnamed_event
from keepline.pipeline.formats.fields import CHAT_REASONING, without
from keepline.pipeline.formats.neutral import Json

_BETWEEN_ROUNDS = "\n\n"
# Some providers repeat these in every delta. Other strings come in pieces.
_WHOLE_STRINGS = frozenset({"role", "id", "type", "format"})
# Under this key, a piece of a call that has been read holds its `_ArrivingCall`.
_OWNER = "keepline_call"


@dataclass
class _ArrivingCall:
    """A call whose pieces are arriving."""

    index: Any
    whole: Json

    @property
    def name(self) -> str:
        return _name_of(self.whole)

    @property
    def arguments(self) -> str:
        return str(field(self.whole, "function", "arguments") or "")


class ChatReply(Reply):
    output_key = "completion_tokens"

    def begin_round(self) -> None:
        super().begin_round()
        self._message: Json = {"role": "assistant", "content": None}
        self.round.messages = [self._message]
        self._calls: list[_ArrivingCall] = []
        self._needs_a_break = any(each.messages[0].get("content") for each in self.rounds[:-1])

    def must_wait(self) -> bool:
        """A name may come in pieces, so a call waits for as long as it may become one of keepline's."""
        open_names = (call.name for call in self._calls if not (call.name and call.arguments))
        return super().must_wait() or any(name.startswith(start) for start in open_names for name in self._hidden)

    def _read(self, event: ServerEvent) -> None:
        data, this = event.data, self.round
        if event.is_done:
            this.is_closing = this.is_over = True
            self._finish(None)
        elif data.get("error"):
            this.failure = event.raw
        this.id, this.usage = this.id or str(data.get("id") or ""), data.get("usage") or this.usage
        if not data.get("choices"):
            return
        choice = data["choices"][0]
        delta = choice.get("delta") or {}
        _merge(self._message, without(delta, ("tool_calls",)))
        for piece in delta.get("tool_calls") or ():
            piece[_OWNER] = self._read_call(piece)
        if choice.get("finish_reason") or this.is_closing:
            this.is_closing = True
            self._finish(choice.get("finish_reason"))

    def _read_call(self, piece: Json) -> _ArrivingCall:
        call = next((call for call in reversed(self._calls) if call.index == piece.get("index")), None)
        if call is None or _begins_another(piece, call):
            self._calls.append(call := _ArrivingCall(piece.get("index"), {"type": "function"}))
            self._message.setdefault("tool_calls", []).append(call.whole)
        added = without(piece, ("index", "id") if call.whole.get("id") else ("index",))
        if call.name and _name_of(piece) == call.name and "function" in piece:
            added["function"] = {**piece["function"], "name": ""}
        _merge(call.whole, added)
        self.is_untouched &= not (call.arguments and call.name in self._hidden)
        return call

    def _finish(self, reason: str | None) -> None:
        calls = self._message.get("tool_calls") or ()
        self.round.is_whole = True
        self.round.was_cut_short |= reason in ("length", "content_filter")
        self.round.calls_the_host = bool(self._hosts_calls())
        self.is_untouched &= len(self._hosts_calls()) == len(calls)

    def _rewritten(self, event: ServerEvent, is_last: bool) -> bytes:
        data, is_first = event.data, len(self.rounds) == 1
        if event.is_done:
            return event.raw if is_last else b""
        if not data or data.get("error"):
            return event.raw
        data = data | {"id": self.rounds[0].id} if data.get("id") and self.rounds[0].id else data
        if not data.get("choices"):
            is_ending = data.get("usage") and self.round.is_closing
            return unnamed_event(self._closed(data)) if (is_last if is_ending else is_first) else b""
        choice = data["choices"][0] | {"delta": self._shown_delta(data["choices"][0].get("delta") or {})}
        if not is_last:
            data, choice = without(data, ("usage",)), choice | {"finish_reason": None}
        says_anything = any(choice["delta"].values()) or choice.get("finish_reason") or data.get("usage")
        return unnamed_event(self._closed(data | {"choices": [choice]})) if says_anything else b""

    def _shown_delta(self, given: Json) -> Json:
        delta = without(given, ("tool_calls",) if len(self.rounds) == 1 else ("tool_calls", "role"))
        if self._needs_a_break and delta.get("content") and isinstance(delta["content"], str):
            delta["content"], self._needs_a_break = _BETWEEN_ROUNDS + delta["content"], False
        hidden = {call.index for call in self._calls if call.name in self._hidden and isinstance(call.index, int)}
        for piece in given.get("tool_calls") or ():
            if (call := piece.pop(_OWNER)).name not in self._hidden:
                if isinstance(call.index, int):
                    piece["index"] -= sum(index < call.index for index in hidden)
                delta.setdefault("tool_calls", []).append(piece)
        return delta

    def read_whole(self, reply: Json) -> None:
        choice = reply["choices"][0]
        self.round.usage = reply.get("usage")
        self._message.update(choice["message"])
        self._finish(choice.get("finish_reason"))

    def shown(self) -> list[Json]:
        message: Json = {}
        for each in self.rounds:
            for name, value in without(each.messages[0], ("tool_calls",)).items():
                message[name] = _across_rounds(name, message.get(name), value)
        calls = self._hosts_calls()
        return [message | {"tool_calls": calls} if calls else message]

    def whole(self, last: Json) -> Json:
        return self._closed({**last, "choices": [last["choices"][0] | {"message": self.shown()[0]}]})

    def error_event(self, problem: Json) -> bytes:
        return unnamed_event({"error": problem})

    def _hosts_calls(self) -> list[Json]:
        return [call for call in self._message.get("tool_calls") or () if _name_of(call) not in self._hidden]

    def _closed(self, holder: Json) -> Json:
        closed: Json = holder | {"usage": self._usage()} if holder.get("usage") else dict(holder)
        for choice in holder.get("choices") or ():
            if choice.get("finish_reason") == "tool_calls" and not self.round.calls_the_host:
                closed["choices"] = [{**choice, "finish_reason": "stop"}]
        return closed


class ChatWire(Wire):
    format = "openai-chat"
    reply_type = ChatReply

    def why_unmanaged(self) -> str:
        return "legacy-functions" if self.body.get("functions") else ""

    def has_prefill(self) -> bool:
        # Mistral and DeepSeek, Kimi and Qwen, and vLLM each have their own flag for it.
        flags = (last.get(name) for last in self.history()[-1:] for name in ("prefix", "partial"))
        return any(flags) or bool(self.body.get("continue_final_message"))

    def output_format(self) -> Any:
        return None if field(self.body, "response_format", "type") in (None, "text") else self.body["response_format"]

    def without_reasoning(self, message: Json) -> Json | None:
        return without(message, CHAT_REASONING)

    def refuses_tools(self) -> bool:
        effort, rule = self.body.get("reasoning_effort"), self.profile.chat_tools_refused
        return not self.tools and effort != "none" and (rule == "unless-effort-is-none" or bool(rule and effort))


def _name_of(call: Json) -> str:
    return str(field(call, "function", "name") or field(call, "custom", "name") or "")


def _across_rounds(name: str, earlier: Any, later: Any) -> Any:
    """Words and lists add up. Any other field, which may be a signature, has its latest value."""
    if not (earlier and later):
        return earlier or later
    if isinstance(earlier, list) and isinstance(later, list):
        return earlier + later
    is_words = name in ("content", "refusal", *CHAT_REASONING) and isinstance(earlier, str) and isinstance(later, str)
    return earlier + _BETWEEN_ROUNDS + later if is_words else later


def _begins_another(piece: Json, call: _ArrivingCall) -> bool:
    """Some providers give every call the index 0, and some give every piece of one call a new id."""
    if not _name_of(piece) or not call.name or piece.get("id") in (None, "", call.whole.get("id")):
        return False
    return _name_of(piece) != call.name or call.arguments.strip() == "{}" or bool(json_object(call.arguments))


def _merge(whole: Json, delta: Json) -> None:
    """Add a delta, unknown fields included. `whole` gets copies, so the delta can still be sent on."""
    for name, value in delta.items():
        before = whole.get(name)
        if isinstance(value, dict):
            whole[name] = inner = dict(before) if isinstance(before, dict) else {}
            _merge(inner, value)
        elif isinstance(value, list):
            whole[name] = entries = before if isinstance(before, list) else []
            for entry in value:
                if not (entries and _is_more_of(entries[-1], entry)):
                    entries.append({} if isinstance(entry, dict) else entry)
                if isinstance(entry, dict):
                    _merge(entries[-1], entry)
        elif isinstance(value, str) and isinstance(before, str) and name not in _WHOLE_STRINGS:
            whole[name] += value
        elif value or (value is not None and before is None):
            whole[name] = value


def _is_more_of(earlier: Any, entry: Any) -> bool:
    """An entry of a list, such as a thought, comes in pieces that share its index. Its signature or data ends it."""
    is_same = all(field(earlier, name) == field(entry, name) for name in ("index", "type"))
    is_sealed = field(earlier, "signature") or field(earlier, "data")
    return is_same and not is_sealed and (field(entry, "index") is not None or field(entry, "type") == "thinking")

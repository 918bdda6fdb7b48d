"""OpenAI's Chat Completions."""

from dataclasses import dataclass, field

from keepline.gateway.formats.wire import Json, Wire
from keepline.gateway.sse import ServerEvent, unnamed_event
from keepline.schemas.vocabulary import RECALL_TOOLS

_BETWEEN_ROUNDS = "\n\n"
# Some providers repeat these in every delta. Other strings come in pieces.
_WHOLE_STRINGS = frozenset({"role", "id", "type", "format"})


@dataclass
class _Call:
    """A call whose deltas are arriving."""

    whole: Json = field(default_factory=dict)
    # For the host. It has none while the call is held back.
    index: int | None = None

    @property
    def name(self) -> str:
        return _name_of(self.whole)


class ChatWire(Wire):
    format = "openai-chat"

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        # The first chunk, whose id all others get, or the last reply that was not streamed.
        self._envelope: Json = {}
        self._has_spoken = False

    def cannot_be_managed(self) -> bool:
        return bool(self.body.get("functions"))

    def continues_its_last_message(self) -> bool:
        # Mistral and DeepSeek, Kimi and Qwen, and vLLM each have their own flag for it.
        flags = (last.get(name) for last in self.history()[-1:] for name in ("prefix", "partial"))
        return any(flags) or bool(self.body.get("continue_final_message"))

    def begin_round(self) -> None:
        super().begin_round()
        self._message: Json = {"role": "assistant", "content": None}
        self.round.messages = [self._message]
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}
        self._calls_shown = 0
        self._needs_a_break = self._has_spoken
        # The chunks from the one with a finish reason on, without their deltas.
        self._closing: list[Json] = []

    def read_event(self, event: ServerEvent) -> bytes:
        data = event.data
        if data.get("error"):
            self.round.has_failed = True
            return event.raw
        if not data:
            is_done = event.raw.strip().endswith(b"[DONE]")
            self.round.is_whole |= is_done
            return b"" if is_done else event.raw
        self.round.usage = data.get("usage") or self.round.usage
        if not data.get("choices"):
            if self.round.is_whole or data.get("usage"):
                self._closing.append(data)
                return b""
            return event.raw if len(self.rounds) == 1 else b""
        self._envelope = self._envelope or data
        choice = data["choices"][0]
        given = choice.get("delta") or {}
        delta = self._read_delta(given)
        if choice.get("finish_reason") or self.round.is_whole:
            self._note_finish(choice.get("finish_reason"))
            self._closing.append({**data, "choices": [{**choice, "delta": {}}]})
            return self._chunk(delta) if any(delta.values()) else b""
        if delta == given and len(self.rounds) == 1:
            return event.raw
        return unnamed_event(self._with_one_id({**data, "choices": [{**choice, "delta": delta}]})) if delta else b""

    def end_of_stream(self) -> bytes:
        if self._calls:
            self._message["tool_calls"] = [{"type": "function"} | call.whole for call in self._calls]
        held = [self._show(call) for call in self._calls if call.index is None and call.name not in RECALL_TOOLS]
        return self._chunk({"tool_calls": held}) if held else b""

    def read_whole(self, reply: Json) -> None:
        choice = reply["choices"][0]
        self._envelope, self.round.usage = reply, reply.get("usage")
        self._message.update(choice["message"])
        self._note_finish(choice.get("finish_reason"))
        self.round.calls_the_host = bool(_hosts_calls(self._message))

    def shown(self) -> list[Json]:
        last = {name: value for name, value in self._message.items() if name != "tool_calls"}
        for name in ("content", "reasoning_content"):
            texts = [text for each in self.rounds if (text := each.messages[0].get(name)) and isinstance(text, str)]
            if texts:
                last[name] = _BETWEEN_ROUNDS.join(texts)
        calls = _hosts_calls(self._message)
        return [last | {"tool_calls": calls} if calls else last]

    def ending(self) -> bytes:
        return b"".join([*(unnamed_event(self._with_one_id(self._closed(each))) for each in self._closing), _DONE])

    def whole(self) -> Json:
        return self._closed(
            {**self._envelope, "choices": [self._envelope["choices"][0] | {"message": self.shown()[0]}]}
        )

    def error_event(self, problem: Json) -> bytes:
        return unnamed_event({"error": problem})

    def _read_delta(self, given: Json) -> Json:
        delta = {name: value for name, value in given.items() if name != "tool_calls"}
        _merge(self._message, delta)
        if len(self.rounds) > 1:
            delta.pop("role", None)
        if delta.get("content") and isinstance(delta["content"], str):
            delta["content"] = _BETWEEN_ROUNDS * self._needs_a_break + delta["content"]
            self._has_spoken, self._needs_a_break = True, False
        calls = [shown for piece in given.get("tool_calls") or () if (shown := self._read_call(piece))]
        return delta | {"tool_calls": calls} if calls else delta

    def _read_call(self, piece: Json) -> Json | None:
        """A name may come in pieces, so a call is held back for as long as it may be one of keepline's."""
        call = self._by_index.get(piece.get("index"))
        # Some providers number every call 0, or none at all.
        if call is None or (piece.get("id") and call.whole.get("id") not in (None, piece["id"])):
            call = self._by_index[piece.get("index")] = _Call()
            self._calls.append(call)
        added = {name: value for name, value in piece.items() if name != "index"}
        if call.name and _name_of(piece) == call.name and "function" in piece:
            added["function"] = {**piece["function"], "name": ""}
        _merge(call.whole, added)
        if call.index is not None:
            return {**piece, "index": call.index}
        return None if any(name.startswith(call.name) for name in RECALL_TOOLS) else self._show(call)

    def _show(self, call: _Call) -> Json:
        call.index, self._calls_shown = self._calls_shown, self._calls_shown + 1
        self.round.calls_the_host = True
        return {"index": call.index, **call.whole}

    def _note_finish(self, reason: str | None) -> None:
        self.round.is_whole = True
        self.round.was_cut_short |= reason in ("length", "content_filter")

    def _chunk(self, delta: Json) -> bytes:
        envelope = {name: value for name, value in self._envelope.items() if name != "usage"}
        return unnamed_event({**envelope, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]})

    def _with_one_id(self, chunk: Json) -> Json:
        return chunk | {"id": self._envelope["id"]} if "id" in self._envelope else chunk

    def _closed(self, holder: Json) -> Json:
        closed: Json = holder | {"usage": self.usage("completion_tokens")} if holder.get("usage") else dict(holder)
        for choice in holder.get("choices") or ():
            if choice.get("finish_reason") == "tool_calls" and not self.round.calls_the_host:
                closed["choices"] = [{**choice, "finish_reason": "stop"}]
        return closed


_DONE = b"data: [DONE]\n\n"


def _name_of(call: Json) -> str:
    return str((call.get("function") or call.get("custom") or {}).get("name") or "")


def _hosts_calls(message: Json) -> list[Json]:
    return [call for call in message.get("tool_calls") or () if _name_of(call) not in RECALL_TOOLS]


def _merge(whole: Json, delta: Json) -> None:
    """Add a delta, unknown fields included. `whole` gets copies, so the delta can still be sent on."""
    for name, value in delta.items():
        before = whole.get(name)
        if isinstance(value, dict):
            whole[name] = inner = dict(before) if isinstance(before, dict) else {}
            _merge(inner, value)
        elif isinstance(value, str | list) and type(before) is type(value) and name not in _WHOLE_STRINGS:
            whole[name] += value
        elif value or (value is not None and before is None):
            whole[name] = value

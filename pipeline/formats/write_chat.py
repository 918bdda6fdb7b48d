"""Writes OpenAI Chat Completions messages."""

import re
from collections.abc import Sequence

from keepline.pipeline.formats import wording
from keepline.pipeline.formats.arguments import FREE_FORM_KEY
from keepline.pipeline.formats.base import BaseWriter, data_url, file_name, flagged_text, is_free_form
from keepline.pipeline.formats.content import is_block_list
from keepline.pipeline.formats.fields import CHAT_REASONING, json_text, without
from keepline.pipeline.formats.media import detail_of
from keepline.pipeline.formats.neutral import Call, Json, Media, Message, Result, Thinking
from keepline.pipeline.formats.tools import safe_name
from keepline.pipeline.formats.writer import Warn

_MAX_CALLS = 128
# Google documents this value for calls that Gemini did not make.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class ChatWriter(BaseWriter):
    format = "openai-chat"
    call_id_pattern = re.compile(r".{1,40}", re.DOTALL)

    def block(self, messages: Sequence[Message], warn: Warn) -> list[Json]:
        self._warn_of_lost_fields(messages, warn)
        turns: list[Json] = []
        results: list[Json] = []
        inputs: list[Json] = []
        moved: list[Json] = []
        for message in messages:
            written = self._message(message, warn)
            if message.role != "assistant":
                inputs.append(written)
            elif turns and (not self._own(message) or _cannot_stand_alone(turns[-1])):
                # Other formats spread one turn over several messages.
                turns[-1] = _joined(turns[-1], written)
            else:
                turns.append(written)
            for result in (part for part in message.parts if isinstance(part, Result)):
                results.append(self._result(message, result))
                if media := self._media_blocks(message, result, warn):
                    warn("media in tool results follows them in a user message: openai-chat takes only text there")
                    moved += [self._text_block(wording.moved_output(result.call_id), "user"), *media]
        step = self._answered([turn for turn in turns if turn.get("content") or turn.get("tool_calls")], results)
        return step + [each for each in ({"role": "user", "content": moved}, *inputs) if each.get("content")]

    def _message(self, message: Message, warn: Warn) -> Json:
        own = self._own(message) if message.role != "tool" else {}
        role = "user" if message.role == "tool" else message.role
        written = {key: value for key, value in own.items() if not (key in CHAT_REASONING and value)}
        written.setdefault("role", role)
        blocks, calls = [], []
        for part in message.parts:
            if isinstance(part, Call):
                calls.append(self._call(message, part))
            elif isinstance(part, Thinking) and own and part.native and "type" not in part.native:
                written |= part.native
            elif not isinstance(part, Result) and (block := self._content_block(message, part, role, warn)):
                blocks.append(block)
        if blocks or not own or own.get("content") not in (None, ""):
            written["content"] = _content(blocks, own, role)
        if calls:
            written["tool_calls"] = calls
        elif written.get("tool_calls") is not None:
            del written["tool_calls"]
        return written

    def _call(self, message: Message, call: Call) -> Json:
        source, name = self._source(message, call), safe_name(call.name)
        if source.get("type") == "custom":
            return {**source, "id": call.id, "custom": {**source["custom"], "name": name, "input": call.arguments}}
        arguments = json_text({FREE_FORM_KEY: call.arguments}) if is_free_form(call) else call.arguments
        function = {**source.get("function", {}), "name": name, "arguments": arguments}
        return {**source, "id": call.id, "type": "function", "function": function}

    def _result(self, message: Message, result: Result) -> Json:
        own = self._own(message) if message.role == "tool" else {}
        content = own.get("content")
        is_text_blocks = content and is_block_list(content) and all(block["type"] == "text" for block in content)
        if result.edited or not is_text_blocks:
            content = flagged_text(result, message)
        kept = without(own, ("tool_calls",)) if own.get("tool_calls") is not None else own
        return {**kept, "role": "tool", "tool_call_id": result.call_id, "content": content}

    def _answered(self, turns: list[Json], results: list[Json]) -> list[Json]:
        if not turns or not turns[-1].get("tool_calls"):
            return turns + results
        *written, turn = turns
        calls = turn["tool_calls"]
        for start in range(0, len(calls), _MAX_CALLS):
            batch = calls[start : start + _MAX_CALLS]
            ids = {call["id"] for call in batch}
            written.append(self._with_calls({"role": "assistant", "content": None} if start else turn, batch))
            written += [result for result in results if result["tool_call_id"] in ids]
        return written

    def _with_calls(self, turn: Json, calls: list[Json]) -> Json:
        if self.profile.needs_thought_signature and not calls[0].get("extra_content"):
            calls = [{**calls[0], "extra_content": _NO_SIGNATURE}, *calls[1:]]
        if self.profile.needs_reasoning_content and turn.get("reasoning_content") is None:
            turn = {**turn, "reasoning_content": ""}
        return {**turn, "tool_calls": calls}

    def _text_block(self, text: str, role: str) -> Json:
        return {"type": "text", "text": text}

    def _media_block(self, media: Media, is_own: bool, role: str) -> Json | None:
        if role != "user":
            return None
        if is_own and media.native:
            is_bare_url = isinstance(media.native.get("image_url"), str)
            return {**media.native, "image_url": {"url": media.native["image_url"]}} if is_bare_url else media.native
        if media.kind == "image" and (url := data_url(media)):
            detail = {"detail": detail_of(media)} if detail_of(media) in ("low", "high") else {}
            return {"type": "image_url", "image_url": {"url": url, **detail}}
        if media.media_type == "application/pdf" and media.base64:
            return {"type": "file", "file": {"filename": file_name(media), "file_data": data_url(media)}}
        if media.media_type in ("audio/wav", "audio/mp3") and media.base64:
            return {"type": "input_audio", "input_audio": {"data": media.base64, "format": media.media_type[6:]}}
        return None


def _content(blocks: list[Json], own: Json, role: str) -> str | list[Json] | None:
    """A string wherever one will do: many compatible servers take nothing else."""
    if not blocks:
        return None
    is_plain = all(block.keys() == {"type", "text"} and block["type"] == "text" for block in blocks)
    keeps_list = bool(own.get("content")) and isinstance(own["content"], list)
    if is_plain and not keeps_list and (len(blocks) == 1 or role != "user"):
        return "\n\n".join(block["text"] for block in blocks)
    return blocks


def _cannot_stand_alone(turn: Json) -> bool:
    """Nothing may come between calls and their results, and reasoning is not content."""
    return bool(turn.get("tool_calls") or (not turn.get("content") and any(map(turn.get, CHAT_REASONING))))


def _joined(earlier: Json, later: Json) -> Json:
    joined = later | {key: value for key, value in earlier.items() if value is not None}
    for key in ("content", "tool_calls", *CHAT_REASONING):
        first, second = earlier.get(key), later.get(key)
        if not (first and second):
            if first or second:
                joined[key] = first or second
        elif isinstance(first, str) and isinstance(second, str):
            joined[key] = f"{first}\n\n{second}"
        else:
            joined[key] = _as_list(first) + _as_list(second)
    return joined


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [{"type": "text", "text": value} if isinstance(value, str) else value]

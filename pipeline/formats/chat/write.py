"""Writes OpenAI Chat Completions messages."""

import re
from collections.abc import Sequence
from typing import Any

from keepline.pipeline.formats import wording
from keepline.pipeline.formats.content import is_block_list
from keepline.pipeline.formats.fields import CHAT_REASONING, without
from keepline.pipeline.formats.media import detail_of
from keepline.pipeline.formats.neutral import Call, Json, Media, Message, Result, Thinking
from keepline.pipeline.formats.profiles import Profile
from keepline.pipeline.formats.tools import safe_name
from keepline.pipeline.formats.writer import Warn, Writer, arguments_text, data_url, file_name, flagged_text

_STANDARD_FIELDS = ("role", "content", "tool_calls", "tool_call_id")
_NOT_IN_A_NAME = re.compile(r"[\s<|\\/>]")
# Google documents this value for calls that Gemini did not make.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class ChatWriter(Writer):
    format = "openai-chat"

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self.call_id_pattern = re.compile(rf".{{1,{profile.max_id_chars}}}", re.DOTALL)

    def mark(self, ending: Sequence[Json]) -> Json | None:
        """A breakpoint is placed only if the host places its own, as hosts do that reach Claude through this format."""
        message = ending[-1]
        if not self.profile.cache_ttl or self.profile.strict_fields or not message.get("content"):
            return None
        *others, last = _as_list(message["content"])
        return {**message, "content": [*others, last | self._breakpoint]} if last["type"] == "text" else None

    def _merged(self, earlier: Json, later: Json) -> list[Json]:
        return [_joined(earlier, later)]

    def _shows_speaker(self, message: Message) -> bool:
        return self.profile.shows_names and message.format == self.format

    def _block(self, messages: Sequence[Message], warn: Warn) -> list[Json]:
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
        step += [each for each in ({"role": "user", "content": moved}, *inputs) if each.get("content")]
        step = [self._accepted(each, warn) for each in step]
        return [*map(self._with_reasoning, step)] if self._may_add_reasoning(messages) else step

    def _accepted(self, written: Json, warn: Warn) -> Json:
        """The message without what the model's family refuses."""
        written = _standard(_unmarked(written), warn) if self.profile.strict_fields else _unmarked(written)
        if self.profile.refuses_empty_text and written.get("content") == "":
            written["content"] = None if written.get("tool_calls") else wording.NO_OUTPUT
        return written

    def _with_reasoning(self, written: Json) -> Json:
        profile, calls = self.profile, written.get("tool_calls")
        if profile.needs_thought_signature and calls and not calls[0].get("extra_content"):
            written = {**written, "tool_calls": [{**calls[0], "extra_content": _NO_SIGNATURE}, *calls[1:]]}
        must_reason = profile.reasoning_on == "turns" or (profile.reasoning_on and calls)
        if must_reason and written["role"] == "assistant" and not written.get(profile.reasoning_field):
            written = {**written, profile.reasoning_field: wording.NO_REASONING}
        return written

    def _message(self, message: Message, warn: Warn) -> Json:
        own = self._own(message) if message.role != "tool" else {}
        role = "user" if message.role == "tool" else message.role
        written = {key: value for key, value in own.items() if not (key in CHAT_REASONING and value)}
        written.setdefault("role", role)
        if isinstance(name := written.get("name"), str) and role != "system":
            # If the message no longer has a speaker, the name was moved into the text, and the field would repeat it.
            written = (
                {**written, "name": _NOT_IN_A_NAME.sub("_", name)} if message.speaker else without(written, ("name",))
            )
        if written["role"] == "developer" and self.profile.system_messages != "any" and not self.profile.copies_habits:
            written["role"] = "system"
        blocks, calls = [], []
        for part in message.parts:
            if isinstance(part, Call):
                calls.append(self._call(message, part, warn))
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

    def _call(self, message: Message, call: Call, warn: Warn) -> Json:
        source, name = self._source(message, call), safe_name(call.name)
        if source.get("type") == "custom" and not self.profile.strict_fields:
            return {**source, "id": call.id, "custom": {**source["custom"], "name": name, "input": call.arguments}}
        if source and not isinstance(source.get("function"), dict) and not self.profile.strict_fields:
            return {**source, "id": call.id}  # A type that keepline does not know.
        function = {**source.get("function", {}), "name": name, "arguments": arguments_text(call, warn)}
        return {**source, "id": call.id, "type": "function", "function": function}

    def _result(self, message: Message, result: Result) -> Json:
        own = self._own(message) if message.role == "tool" else {}
        content = own.get("content")
        is_text_blocks = content and is_block_list(content) and all(map(_is_text, content))
        if result.edited or not is_text_blocks or self.profile.strict_fields:
            content = flagged_text(result, message)
        kept = without(own, ("tool_calls",)) if own.get("tool_calls") is not None else own
        return {**kept, "role": "tool", "tool_call_id": result.call_id, "content": content}

    def _answered(self, turns: list[Json], results: list[Json]) -> list[Json]:
        if not turns or not turns[-1].get("tool_calls"):
            return turns + results
        *written, turn = turns
        calls = turn["tool_calls"]
        for start in range(0, len(calls), self.profile.max_calls):
            batch = calls[start : start + self.profile.max_calls]
            ids = {call["id"] for call in batch}
            written.append(({"role": "assistant", "content": None} if start else turn) | {"tool_calls": batch})
            written += [result for result in results if result["tool_call_id"] in ids]
        # Through the gateway, a result may answer a call of a type that only the host's own copy of the turn has.
        known = {call["id"] for call in calls}
        return written + [result for result in results if result["tool_call_id"] not in known]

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
    """Content is a plain string wherever possible, because many compatible servers accept nothing else."""
    if not blocks:
        return None
    is_plain = all(block.keys() == {"type", "text"} and block["type"] == "text" for block in blocks)
    keeps_list = bool(own.get("content")) and isinstance(own["content"], list)
    if is_plain and not keeps_list and (len(blocks) == 1 or role != "user"):
        return "\n\n".join(block["text"] for block in blocks)
    return blocks


def _is_text(block: Json) -> bool:
    return block["type"] == "text" and isinstance(block.get("text"), str)


def _unmarked(message: Json) -> Json:
    """A copy without the host's cache breakpoints, which would add up to more than a request may have."""
    unmarked = without(message, ("cache_control",))
    for key in ("content", "tool_calls"):
        if isinstance(message.get(key), list):
            unmarked[key] = [without(each, ("cache_control",)) for each in message[key]]
    return unmarked


def _standard(message: Json, warn: Warn) -> Json:
    kept = {key: message[key] for key in _STANDARD_FIELDS if message.get(key) is not None}
    kept.setdefault("content", None)
    if message["role"] == "tool" and isinstance(message.get("name"), str):
        kept["name"] = safe_name(message["name"])
    if "tool_calls" in kept:
        kept["tool_calls"] = [{key: call[key] for key in ("id", "type", "function")} for call in kept["tool_calls"]]
    for key in (key for key in CHAT_REASONING if message.get(key)):
        warn(f"this model takes no {key} field; left out")
    return kept


def _cannot_stand_alone(turn: Json) -> bool:
    """Whether the next assistant message must be merged into this one.

    Nothing may come between calls and their results, and a message with only reasoning counts as empty.
    """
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


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [{"type": "text", "text": value} if isinstance(value, str) else value]

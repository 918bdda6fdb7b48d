"""Writes OpenAI Responses input items."""

import re
from collections.abc import Sequence
from itertools import groupby

from keepline.pipeline.formats.arguments import FREE_FORM_KEY
from keepline.pipeline.formats.base import BaseWriter, data_url, file_name, flagged_text, is_free_form
from keepline.pipeline.formats.content import OWN_TYPES, is_block_list
from keepline.pipeline.formats.fields import json_text, without
from keepline.pipeline.formats.media import detail_of
from keepline.pipeline.formats.neutral import Call, Json, Media, Message, NeutralPart, Result, Thinking
from keepline.pipeline.formats.tools import safe_name
from keepline.pipeline.formats.writer import Warn

_MAX_OUTPUT_CHARS = 10_485_760
# The calls whose output is any text. Every other kind has an output with a shape of its own.
_TEXT_CALLS = {"function_call": "arguments", "custom_tool_call": "input"}
_OUTPUT_TYPES = {"tool_search_call": "tool_search_output"}
_BARE_REASONING = "a reasoning item is left out because the item that followed it is missing or was rewritten"

# The results of a step, by call id, each with the message that holds it.
_Answers = dict[str, tuple[Message, Result]]


class ResponsesWriter(BaseWriter):
    """Deferred tools are not declared, since that would keep their descriptions in the prompt.

    The result that loads one is followed by an `additional_tools` item, which leaves the cached prefix alone.
    """

    format = "openai-responses"
    call_id_pattern = re.compile(r".{1,64}", re.DOTALL)
    list_key = "input"

    def block(self, messages: Sequence[Message], warn: Warn) -> list[Json]:
        self._warn_of_lost_fields(messages, warn)
        answers = {p.call_id: (m, p) for m in messages for p in m.parts if isinstance(p, Result)}
        turn = self._turn([message for message in messages if message.role == "assistant"], answers, warn)
        types = {item["call_id"]: item["type"] for item in turn if _is_call(item)}
        outputs = [self._output(m, p, types.get(p.call_id, "function_call"), warn) for m, p in answers.values()]
        inputs = [item for m in messages if m.role != "assistant" for item in self._items(m, answers, warn)]
        items = [*turn, *outputs, *self._additional_tools(answers, warn), *inputs]
        # SDK objects dump a null status, which the provider refuses.
        return [without(item, ("status",)) if item.get("status", "") is None else item for item in items]

    def _turn(self, messages: list[Message], answers: _Answers, warn: Warn) -> list[Json]:
        """The provider refuses a reasoning item without the item that followed it, and the reverse."""
        items: list[Json] = []
        reasoning: list[Json] = []
        lost_reasoning = False
        for message in messages:
            own, written = self._own(message), self._items(message, answers, warn)
            if own.get("type") == "reasoning":
                reasoning += written
                lost_reasoning |= not written
                continue
            if own and written and written[0].get("type") == own.get("type") and not lost_reasoning:
                items += reasoning
            elif reasoning:
                warn(_BARE_REASONING)
            if lost_reasoning:
                written = [without(item, ("id",)) if _id_is_optional(item) else item for item in written]
            items += written
            reasoning, lost_reasoning = [], False
        if reasoning:
            warn(_BARE_REASONING)
        return items

    def _items(self, message: Message, answers: _Answers, warn: Warn) -> list[Json]:
        items: list[Json] = []
        for is_content, parts in groupby(message.parts, key=lambda part: _is_content(message, part)):
            if is_content:
                items += self._message(message, list(parts), warn)
                continue
            for part in parts:
                if isinstance(part, Call):
                    items.append(self._call(message, part, answers.get(part.id)))
                elif isinstance(part, Thinking) and (item := self._content_block(message, part, message.role, warn)):
                    items.append(item)
        return items

    def _additional_tools(self, answers: _Answers, warn: Warn) -> list[Json]:
        loaded = [tool for _, result in answers.values() for tool in result.definitions]
        tools = [each for _, each in self._declarations(loaded, warn)] if self.profile.deferred_tools else []
        return [{"type": "additional_tools", "role": "developer", "tools": tools}] if tools else []

    def _message(self, message: Message, parts: list[NeutralPart], warn: Warn) -> list[Json]:
        own = self._own(message)
        if (own.get("type") or "message") != "message":
            own = {}
        role = "user" if message.role == "tool" else message.role
        content = (part for part in parts if not isinstance(part, Call | Result))
        blocks = [block for part in content if (block := self._content_block(message, part, role, warn))]
        if not blocks:
            return []
        is_text = all(block["type"] in ("input_text", "output_text") for block in blocks)
        if is_text and not isinstance(own.get("content"), list) and (len(blocks) == 1 or role != "user"):
            text = "\n\n".join(block["text"] for block in blocks)
            return [{"role": role, **own, "content": text}] if text else []
        return [{"role": role, **own, "content": [_typed_for(role, block) for block in blocks]}]

    def _call(self, message: Message, call: Call, answer: tuple[Message, Result] | None) -> Json:
        source = self._source(message, call)
        kind = source.get("type", "")
        if kind in _TEXT_CALLS:
            return {**source, "call_id": call.id, "name": safe_name(call.name), _TEXT_CALLS[kind]: call.arguments}
        if kind and answer and not answer[1].edited and self._source(*answer).get("type") == _output_type(kind):
            return {**source, "call_id": call.id}
        # A pointer or a stand-in is text, so a built-in tool's call that has one is shown as a function's.
        arguments = json_text({FREE_FORM_KEY: call.arguments}) if is_free_form(call) else call.arguments
        return {"type": "function_call", "call_id": call.id, "name": safe_name(call.name), "arguments": arguments}

    def _output(self, message: Message, result: Result, call_type: str, warn: Warn) -> Json:
        source, kind = self._source(message, result), _output_type(call_type)
        if source.get("type") != kind:
            source = {}
        if call_type not in _TEXT_CALLS:
            return {**source, "call_id" if "call_id" in source else "id": result.call_id}
        output = source.get("output")
        is_own = output and is_block_list(output) and all(each["type"] in OWN_TYPES[self.format] for each in output)
        if result.edited or not is_own:
            text, media = flagged_text(result, message), self._media_blocks(message, result, warn)
            pieces = [text[at : at + _MAX_OUTPUT_CHARS] for at in range(0, len(text), _MAX_OUTPUT_CHARS)]
            output = [self._text_block(piece, "user") for piece in pieces] + media if media or pieces[1:] else text
        return {**source, "type": kind, "call_id": result.call_id, "output": output}

    def _text_block(self, text: str, role: str) -> Json:
        if role == "assistant":
            return {"type": "output_text", "text": text, "annotations": []}
        return {"type": "input_text", "text": text}

    def _media_block(self, media: Media, is_own: bool, role: str) -> Json | None:
        if role == "assistant":
            return None
        if is_own and media.native and media.native["type"] != "computer_screenshot":
            return media.native
        if media.kind == "image" and (url := data_url(media)):
            return {"type": "input_image", "image_url": url, "detail": detail_of(media) or "auto"}
        if media.kind == "document" and media.base64:
            return {"type": "input_file", "filename": file_name(media), "file_data": data_url(media)}
        return {"type": "input_file", "file_url": media.url} if media.kind == "document" and media.url else None


def _is_content(message: Message, part: NeutralPart) -> bool:
    """Whether the part belongs inside a message item, as opposed to being an item."""
    return not (isinstance(part, Call | Result) or (isinstance(part, Thinking) and part.native == message.native))


def _output_type(call_type: str) -> str:
    return _OUTPUT_TYPES.get(call_type, f"{call_type}_output")


def _typed_for(role: str, block: Json) -> Json:
    if role == "assistant" and block["type"] == "input_text":
        return {**block, "type": "output_text", "annotations": []}
    if role != "assistant" and block["type"] == "output_text":
        return {"type": "input_text", "text": block["text"]}
    return block


def _is_call(item: Json) -> bool:
    return isinstance(item.get("call_id"), str) and str(item.get("type")).endswith("_call")


def _id_is_optional(item: Json) -> bool:
    return item.get("type") in (None, "message", *_TEXT_CALLS)

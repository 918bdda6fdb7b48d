"""Writes OpenAI Responses input items."""

import re
from collections.abc import Sequence
from itertools import groupby

from keepline.pipeline.formats import family, wording
from keepline.pipeline.formats.content import is_block_list, read_result_blocks
from keepline.pipeline.formats.fields import without
from keepline.pipeline.formats.links import handling_of
from keepline.pipeline.formats.media import detail_of
from keepline.pipeline.formats.neutral import Call, Json, Media, Message, NeutralPart, Result, Text, Thinking, Tool
from keepline.pipeline.formats.tools import safe_name
from keepline.pipeline.formats.writer import Warn, Writer, arguments_text, data_url, file_name, flagged_text
from keepline.pipeline.text.brief import digest

_MAX_OUTPUT_CHARS = 10_485_760
# The types of call whose output may be any text, each with the field for its arguments. Every other type has an output
# with a shape of its own.
_TEXT_CALLS = {"function_call": "arguments", "custom_tool_call": "input"}
_OUTPUT_TYPES = {"tool_search_call": "tool_search_output"}
_BARE_REASONING = "a reasoning item is left out because the item that followed it is missing or was rewritten"

# The results of a step, by call id, each with the message that holds it.
_Answers = dict[str, tuple[Message, Result]]


class ResponsesWriter(Writer):
    """Deferred tools are not declared, since that would keep their descriptions in the prompt.

    The result that loads one is followed by an `additional_tools` item, which leaves the cached prefix alone.
    """

    format = "openai-responses"
    call_id_pattern = re.compile(r".{1,64}", re.DOTALL)
    list_key = "input"

    def role_of(self, written: Json) -> str | None:
        return "tool" if str(written.get("type")).endswith("_call_output") else written.get("role")

    def tools(self, loaded: Sequence[Tool], deferred: Sequence[Tool], warn: Warn) -> list[Json]:
        tools = _in_namespaces(self._declarations(loaded, warn))
        kept = [tool for tool in tools if tool["type"] != "tool_search" or tool.get("execution") == "client"]
        if len(kept) < len(tools):
            warn("the provider's tool_search is left out, since keepline declares no deferred tool for it to find")
        return kept

    def _merged(self, earlier: Json, later: Json) -> list[Json]:
        contents = earlier.get("content"), later.get("content")
        # An item with an id is the provider's own, and must come back as it is.
        if "id" in earlier or "id" in later or not all(one and isinstance(one, str | list) for one in contents):
            return [earlier, later]
        if all(isinstance(content, str) for content in contents):
            return [{**later, "content": f"{earlier['content']}\n\n{later['content']}"}]
        blocks = [[self._text_block(c, later["role"])] if isinstance(c, str) else c for c in contents if c]
        return [{**later, "content": blocks[0] + blocks[1]}]

    def _shows_speaker(self, message: Message) -> bool:
        return family.is_item(message)

    def _block(self, messages: Sequence[Message], warn: Warn) -> list[Json]:
        answers = {p.call_id: (m, p) for m in messages for p in m.parts if isinstance(p, Result)}
        turn = self._turn([message for message in messages if message.role == "assistant"], answers, warn)
        calls = {item["call_id"]: item for item in turn if _is_call(item)}
        may_add = calls and self.profile.reasoning_on and self._may_add_reasoning(messages)
        if may_add and all(item.get("type") != "reasoning" for item in turn):
            turn.insert(0, _empty_reasoning(next(iter(calls))))
        outputs = [self._output(m, p, calls.get(p.call_id), warn) for m, p in answers.values()]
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
                    items.append(self._call(message, part, answers.get(part.id), warn))
                elif isinstance(part, Result) or (handling_of(part) == "last" and self._own(message)):
                    continue
                elif item := self._content_block(message, part, message.role, warn):
                    items.append(item)
        return items

    def _additional_tools(self, answers: _Answers, warn: Warn) -> list[Json]:
        loaded = [tool for _, result in answers.values() for tool in result.definitions]
        tools = _in_namespaces(self._declarations(loaded, warn)) if self.profile.deferred_tools else []
        return [{"type": "additional_tools", "role": "developer", "tools": tools}] if tools else []

    def _message(self, message: Message, parts: list[NeutralPart], warn: Warn) -> list[Json]:
        own = without(self._own(message), ("name",))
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

    def _call(self, message: Message, call: Call, answer: tuple[Message, Result] | None, warn: Warn) -> Json:
        source = self._source(message, call)
        kind = source.get("type", "")
        if kind in _TEXT_CALLS:
            given = arguments_text(call, warn) if kind == "function_call" else call.arguments
            return {**source, "call_id": call.id, "name": safe_name(call.name), _TEXT_CALLS[kind]: given}
        if kind and answer and not answer[1].edited and self._source(*answer).get("type") == _output_type(kind):
            return {**source, "call_id": call.id}
        # A built-in tool's output cannot be plain text. So when a pointer or a stand-in replaces it, the call is
        # written as a function call.
        arguments = arguments_text(call, warn)
        written = {"type": "function_call", "call_id": call.id, "name": safe_name(call.name), "arguments": arguments}
        return written | _caller_of(source)

    def _output(self, message: Message, result: Result, call: Json | None, warn: Warn) -> Json:
        """`call` is None for a late result of a call that stayed open."""
        source = self._source(message, result)
        call_type = call["type"] if call else source.get("type", "function_call").removesuffix("_output")
        kind = _output_type(call_type)
        if source.get("type") != kind:
            source = _caller_of(call or {})
        if call_type not in _TEXT_CALLS:
            return {**source, "call_id" if "call_id" in source else "id": result.call_id}
        output = source.get("output")
        if result.edited or not (output and is_block_list(output) and self._takes_whole(output)):
            text, media = flagged_text(result, message), self._media_blocks(message, result, warn)
            pieces = [text[at : at + _MAX_OUTPUT_CHARS] for at in range(0, len(text), _MAX_OUTPUT_CHARS)]
            output = [self._text_block(piece, "user") for piece in pieces] + media if media or pieces[1:] else text
        return {**source, "type": kind, "call_id": result.call_id, "output": output}

    def _takes_whole(self, blocks: list[Json]) -> bool:
        parts = (
            family.taken_media(p, self.profile) if isinstance(p, Media) else p
            for p in read_result_blocks(self.format, blocks)
        )
        return all(part and part.native and part.native["type"].startswith("input_") for part in parts)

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
        if media.kind == "audio" and media.base64:
            return {"type": "input_audio", "audio_url": data_url(media)}
        if media.kind == "document" and media.base64:
            return {"type": "input_file", "filename": file_name(media), "file_data": data_url(media)}
        return {"type": "input_file", "file_url": media.url} if media.kind == "document" and media.url else None


def _is_content(message: Message, part: NeutralPart) -> bool:
    """Whether the part belongs inside a message item, as opposed to being an item."""
    is_whole_item = isinstance(part, Thinking | Text) and part.native is not None and part.native == message.native
    return not (isinstance(part, Call | Result) or is_whole_item)


def _in_namespaces(declared: list[tuple[Tool, Json]]) -> list[Json]:
    """Each namespace stands where its first tool does."""
    tools: list[Json] = []
    namespaces: dict[str, Json] = {}
    for tool, written in declared:
        if tool.namespace is None:
            tools.append(written)
            continue
        if tool.namespace["name"] not in namespaces:
            tools.append(namespaces.setdefault(tool.namespace["name"], {**tool.namespace, "tools": []}))
        group = namespaces[tool.namespace["name"]]
        group["description"] = tool.namespace["description"] or group["description"] or group["name"]
        group["tools"].append(written)
    return tools


def _caller_of(call: Json) -> Json:
    """A call that a program made names that program as its `caller`, and the call's output must do the same."""
    return {"caller": call["caller"]} if call.get("caller") else {}


def _empty_reasoning(call_id: str) -> Json:
    content = [{"type": "reasoning_text", "text": wording.NO_REASONING}]
    return {"type": "reasoning", "id": f"rs_{digest(call_id) % 10**12}", "summary": [], "content": content}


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

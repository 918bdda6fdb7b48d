"""Writes Anthropic Messages."""

import re
from collections.abc import Sequence
from typing import Any

from keepline.pipeline.formats import wording
from keepline.pipeline.formats.arguments import FREE_FORM_KEY, arguments_object
from keepline.pipeline.formats.base import BaseWriter, is_free_form
from keepline.pipeline.formats.content import is_block_list, read_content
from keepline.pipeline.formats.fields import ANTHROPIC_ENVELOPE, without
from keepline.pipeline.formats.media import image_dimensions
from keepline.pipeline.formats.neutral import Call, Json, Media, Message, NeutralPart, Result, Text, Tool
from keepline.pipeline.formats.tools import safe_name
from keepline.pipeline.formats.writer import Warn

_BREAKPOINT = {"cache_control": {"type": "ephemeral"}}
_CAN_HOLD_BREAKPOINT = ("text", "image", "document", "search_result", "tool_use", "tool_result")
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_MAX_IMAGE_CHARS = 10 * 1024 * 1024
_MAX_IMAGE_EDGE = 8000


class AnthropicWriter(BaseWriter):
    format = "anthropic"
    call_id_pattern = re.compile(r"[a-zA-Z0-9_-]{1,128}")

    def opening(self, system: Sequence[Message], warn: Warn) -> tuple[Any, list[Json]]:
        self._warn_of_lost_fields(system, warn)
        blocks = []
        for message in system:
            for part in message.parts:
                blocks += [_as_text(block, part) for block in self._blocks(message, part, "system", warn)]
        return [block for block in blocks if not _is_blank(block)] or None, []

    def block(self, messages: Sequence[Message], warn: Warn) -> list[Json]:
        self._warn_of_lost_fields(messages, warn)
        written: list[Json] = []
        for message in messages:
            if each := self._message(message, warn):
                merged = self.merge(written[-1], each) if written else None
                written[-1:] = [merged] if merged else [*written[-1:], each]
        # No thinking can be shown for a call that Claude did not make, so its turn is ended instead.
        foreign = (part for message in messages if message.format != self.format for part in message.parts)
        if self.profile.manual_thinking and any(isinstance(part, Call) for part in foreign):
            written[-1] = _turn_ended(written[-1])
        return written

    def merge(self, earlier: Json, later: Json) -> Json | None:
        if earlier["role"] != later["role"]:
            return None
        return {**later, **earlier, "content": _results_first(_content_of(earlier) + _content_of(later))}

    def finish(self, last: list[Json], warn: Warn, *, turn_lacks_thinking: bool = False) -> list[Json]:
        *others, final = super().finish(last, warn)
        return [*others, _turn_ended(final) if turn_lacks_thinking and self.profile.manual_thinking else final]

    def tools(self, loaded: Sequence[Tool], deferred: Sequence[Tool], warn: Warn) -> list[Json]:
        declared = self._declarations([*loaded, *deferred], warn)
        # The provider refuses a list in which every tool is deferred.
        kept = max(1, sum(not tool.hosted or tool.form == self.format for tool in loaded))
        return [each if at < kept else {**each, "defer_loading": True} for at, (_, each) in enumerate(declared)]

    def mark_opening(self, system: Any, tools: list[Json]) -> tuple[Any, list[Json]]:
        if system:
            return _marked(_content_of({"content": system}), -1), tools
        loaded = [at for at, tool in enumerate(tools) if not tool.get("defer_loading")]
        return system, _marked(tools, loaded[-1]) if loaded else tools

    def mark(self, message: Json) -> Json | None:
        blocks = _content_of(message)
        holders = [at for at, block in enumerate(blocks) if block["type"] in _CAN_HOLD_BREAKPOINT]
        # The next request may not hold the filler, and would then miss what was cached up to it.
        holders = [at for at in holders if blocks[at].get("text") != wording.CARRY_ON] or holders
        return {**message, "content": _marked(blocks, holders[-1])} if holders else None

    def _message(self, message: Message, warn: Warn) -> Json | None:
        role = "assistant" if message.role == "assistant" else "user"
        blocks = [block for part in message.parts for block in self._blocks(message, part, role, warn)]
        if not blocks:
            return None
        own = without(self._own(message), ANTHROPIC_ENVELOPE)
        if message.role == "system":
            # Few models take a system message here, and only between certain neighbours, which evictions change.
            warn("system text after the start of the conversation is sent as marked user text")
            own, blocks = {}, _marked_as_system(blocks)
        is_string = not isinstance(own.get("content"), list) and [set(each) for each in blocks] == [{"type", "text"}]
        return {**own, "role": role, "content": blocks[0]["text"] if is_string else _results_first(blocks)}

    def _blocks(self, message: Message, part: NeutralPart, role: str, warn: Warn) -> list[Json]:
        if isinstance(part, Call):
            return [self._call(message, part)]
        if isinstance(part, Result):
            return self._result(message, part, warn)
        block = self._content_block(message, part, role, warn)
        if block and block["type"] == "thinking" and not block.get("signature"):
            warn("thinking without a signature is left out")
            return []
        if block and block["type"] == "tool_reference":
            # It must name a tool of the request, and keepline decides which tools those are and which are deferred.
            warn("a published tool_reference is sent as text")
            return [_as_text(block, part)]
        return [] if block is None or _is_blank(block) else [_unmarked(block)]

    def _call(self, message: Message, call: Call) -> Json:
        source = _unmarked(self._source(message, call))
        given = {FREE_FORM_KEY: call.arguments} if is_free_form(call) else arguments_object(call.arguments)
        return {**source, "type": "tool_use", "id": call.id, "name": safe_name(call.name), "input": given}

    def _result(self, message: Message, result: Result, warn: Warn) -> list[Json]:
        """The result, then whatever it holds that the provider refuses inside it."""
        source = self._source(message, result)
        block = {**without(source, ("cache_control",)), "type": "tool_result", "tool_use_id": result.call_id}
        inside, outside = self._result_blocks(message, result, warn), []
        if result.loads and self.profile.deferred_tools:
            # References may not share a result with other content.
            inside, outside = [{"type": "tool_reference", "tool_name": name} for name in result.loads], inside
        elif result.is_error:
            block["is_error"] = True
            outside = [each for each in inside if each["type"] != "text"]
            inside = [each for each in inside if each["type"] == "text"] or [self._text_block(wording.NO_OUTPUT, "")]
        published = source.get("content")
        is_list = is_block_list(published) and not result.edited
        if not is_list and [set(each) for each in inside] == [{"type", "text"}]:
            block["content"] = inside[0]["text"]
        elif inside or is_list:
            block["content"] = inside
        elif published is not None or not source:
            block["content"] = ""
        elif "content" in block:
            del block["content"]
        return [block, self._text_block(wording.moved_output(result.call_id), ""), *outside] if outside else [block]

    def _result_blocks(self, message: Message, result: Result, warn: Warn) -> list[Json]:
        published = self._source(message, result).get("content")
        parts: Sequence[NeutralPart]
        if result.edited:
            parts = [Text(result.text)]
        elif is_block_list(published):
            parts = read_content(self.format, published)
        else:
            parts = [Text(result.text), *result.media]
        return [block for part in parts for block in self._blocks(message, part, "user", warn)]

    def _text_block(self, text: str, role: str) -> Json:
        return {"type": "text", "text": text}

    def _media_block(self, media: Media, is_own: bool, role: str) -> Json | None:
        if role != "user" or media.kind == "audio" or (media.kind == "image" and _is_oversized(media)):
            return None
        if is_own:
            return media.native
        if media.url:
            return {"type": media.kind, "source": {"type": "url", "url": media.url}}
        media_type = "image/jpeg" if media.media_type == "image/jpg" else media.media_type
        if media.base64 and media_type in (_IMAGE_TYPES if media.kind == "image" else ("application/pdf",)):
            return {"type": media.kind, "source": {"type": "base64", "media_type": media_type, "data": media.base64}}
        return None


def _is_oversized(image: Media) -> bool:
    return len(image.base64) > _MAX_IMAGE_CHARS or max(image_dimensions(image.base64)) > _MAX_IMAGE_EDGE


def _is_blank(block: Json) -> bool:
    return block["type"] == "text" and not block["text"].strip()


def _as_text(block: Json, part: NeutralPart) -> Json:
    return block if block["type"] == "text" else {"type": "text", "text": getattr(part, "text", "")}


def _content_of(message: Json) -> list[Json]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _results_first(blocks: list[Json]) -> list[Json]:
    return sorted(blocks, key=lambda block: block["type"] != "tool_result")


def _turn_ended(message: Json) -> Json:
    blocks = _content_of(message)
    if blocks[-1]["type"] != "tool_result":
        return message
    return {**message, "content": [*blocks, {"type": "text", "text": wording.CARRY_ON}]}


def _marked_as_system(blocks: list[Json]) -> list[Json]:
    if len(blocks) == 1 and blocks[0]["type"] == "text":
        return [{**blocks[0], "text": wording.SYSTEM_OPEN + blocks[0]["text"] + wording.SYSTEM_CLOSE}]
    return [{"type": "text", "text": wording.SYSTEM_OPEN}, *blocks, {"type": "text", "text": wording.SYSTEM_CLOSE}]


def _marked(blocks: list[Json], at: int) -> list[Json]:
    marked = list(blocks)
    marked[at] = blocks[at] | _BREAKPOINT
    return marked


def _unmarked(block: Json) -> Json:
    """A request may have four breakpoints, and keepline places all four."""
    block = without(block, ("cache_control",)) if block.get("cache_control") else block
    if block.get("type") == "search_result" and is_block_list(block.get("content")):
        return {**block, "content": [_unmarked(inner) for inner in block["content"]]}
    return block

"""Writes Anthropic Messages."""

import re
from collections.abc import Sequence
from typing import Any

from keepline.pipeline.formats import wording
from keepline.pipeline.formats.content import is_block_list, read_result_blocks
from keepline.pipeline.formats.fields import FREE_FORM_KEY, arguments_object, block_type, without
from keepline.pipeline.formats.media import image_header
from keepline.pipeline.formats.neutral import Call, Json, Media, Message, NeutralPart, Result, Text, Tool
from keepline.pipeline.formats.tools import safe_name
from keepline.pipeline.formats.writer import Warn, Writer, is_free_form
from keepline.schemas.vocabulary import THINKING_TYPES

_TOOL_CHANGES = ("tool_addition", "tool_removal")
_CAN_HOLD_BREAKPOINT = ("text", "image", "document", "search_result", "tool_use", "tool_result")
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_MAX_IMAGE_CHARS = 10 * 1024 * 1024
_MAX_IMAGE_EDGE = 8000


class AnthropicWriter(Writer):
    format = "anthropic"
    call_id_pattern = re.compile(r"[a-zA-Z0-9_-]{1,128}")
    ending_length = 2

    def opening(self, system: Sequence[Message], warn: Warn) -> tuple[Any, list[Json]]:
        self._warn_of_lost_fields(system, warn)
        blocks = []
        for message in system:
            for part in message.parts:
                blocks += [_as_text(block, part) for block in self._blocks(message, part, "system", warn)]
        return [block for block in blocks if not _is_blank(block)] or None, []

    def must_join(self, earlier: str | None, later: str | None) -> bool:
        is_misplaced = (later == "system" and earlier != "user") or (earlier == "system" and later != "assistant")
        return is_misplaced or super().must_join(earlier, later)

    def joined(self, earlier: Json | None, later: Json) -> list[Json]:
        if earlier is None and any(block_type(block) == "compaction" for block in _content_of(later)):
            # A compaction block replaces the start of the conversation, and the provider accepts nothing before a
            # signed one.
            return [later]
        role = later.get("role")
        if earlier and earlier.get("role") == role == "system" and {*earlier, *later} != {"role", "content"}:
            # Their settings differ, so they cannot be one message.
            return [earlier, *({"role": one, "content": wording.CARRY_ON} for one in ("assistant", "user")), later]
        if earlier is None or earlier.get("role") == role:
            return super().joined(earlier, later)
        # A system message must follow a user's, and only an assistant's may follow it.
        between = "user" if role == "system" else "assistant"
        return [earlier, {"role": between, "content": wording.CARRY_ON}, later]

    def finish(self, last: list[Json], warn: Warn, *, turn_lacks_thinking: bool = False) -> list[Json]:
        turn = next((message for message in reversed(last) if message.get("role") == "assistant"), None)
        if turn and _is_paused(turn):
            # The provider will resume running its own tool, and accepts nothing but results until that has ended.
            return list(last)
        *others, final = super().finish(last, warn)
        return [*others, _turn_ended(final) if turn_lacks_thinking and self.profile.manual_thinking else final]

    def tools(self, loaded: Sequence[Tool], deferred: Sequence[Tool], warn: Warn) -> list[Json]:
        declared = self._declarations([*loaded, *deferred], warn)
        # The provider refuses a list in which every tool is deferred.
        kept = max(1, sum(not tool.hosted or tool.form == self.format for tool in loaded))
        return [each if at < kept else {**each, "defer_loading": True} for at, (_, each) in enumerate(declared)]

    def mark_opening(self, system: Any, tools: list[Json]) -> tuple[Any, list[Json]]:
        if system:
            return self._marked(_content_of({"content": system}), -1), tools
        loaded = [at for at, tool in enumerate(tools) if not tool.get("defer_loading")]
        return system, self._marked(tools, loaded[-1]) if loaded else tools

    def mark(self, ending: Sequence[Json]) -> Json | None:
        message, blocks = ending[-1], _content_of(ending[-1])
        # The model never sees a call that its code made, or the result, so neither can end a cached prefix.
        unseen = {block["id"] for each in ending for block in _content_of(each) if _is_called_by_code(block)}
        holders = [
            at
            for at, block in enumerate(blocks)
            if block["type"] in _CAN_HOLD_BREAKPOINT and str(block.get("tool_use_id") or block.get("id")) not in unseen
        ]
        # The breakpoint goes before the filler. The next request may lack the filler, and would then miss the cache.
        holders = [at for at in holders if blocks[at].get("text") != wording.CARRY_ON] or holders
        return {**message, "content": self._marked(blocks, holders[-1])} if holders else None

    def _marked(self, blocks: list[Json], at: int) -> list[Json]:
        marked = list(blocks)
        marked[at] = blocks[at] | self._breakpoint
        return marked

    def _merged(self, earlier: Json, later: Json) -> list[Json]:
        first, second = _content_of(earlier), _content_of(later)
        if first and second and block_type(second[0]) in THINKING_TYPES and block_type(first[0]) not in THINKING_TYPES:
            # A message that has thinking must open with it, and signed thinking may not be moved.
            if second[0].get("signature") != "":
                return [earlier, {"role": "user", "content": wording.CARRY_ON}, later]
            first, second = [second[0], *first], second[1:]
        return [{**later, **earlier, "content": _results_first(first + second)}]

    def _takes_later(self, system: Message) -> bool:
        """Few models accept a system message within the conversation.

        So only a message that changes the tools stays a system message, since user text cannot do that.
        """
        changes_tools = any(self._source(system, part).get("type") in _TOOL_CHANGES for part in system.parts)
        return changes_tools and self.profile.tool_changes

    def _block(self, messages: Sequence[Message], warn: Warn) -> list[Json]:
        written: list[Json] = []
        for each in filter(None, (self._message(message, warn) for message in messages)):
            if written and written[-1]["role"] == each["role"]:
                each = {**each, "content": _results_first(_content_of(written.pop()) + _content_of(each))}
            written.append(each)
        calls = {b["id"]: b for one in written for b in _content_of(one) if b["type"] == "tool_use"}
        if not calls:
            return written
        turn = _content_of(written[0])
        may_add = self.profile.reasoning_on and self._may_add_reasoning(messages)
        if may_add and all(block["type"] not in THINKING_TYPES for block in turn):
            written[0]["content"] = [{"type": "thinking", "thinking": wording.NO_REASONING, "signature": ""}, *turn]
        for block in _content_of(written[-1]):
            # A pointer or a stand-in has no fields of its own, and a toolset's result must name its toolset.
            if block["type"] == "tool_result" and (toolset := calls.get(block["tool_use_id"], {}).get("toolset_name")):
                block["toolset_name"] = toolset
        # With thinking on, an unfinished turn must open with thinking. A call that Claude did not make has none, so its
        # turn is ended with a filler instead.
        foreign = (part for message in messages if message.format != self.format for part in message.parts)
        if self.profile.manual_thinking and any(isinstance(part, Call) for part in foreign):
            written[-1] = _turn_ended(written[-1])
        return written

    def _message(self, message: Message, warn: Warn) -> Json | None:
        role = "user" if message.role == "tool" else message.role
        blocks = [block for part in message.parts for block in self._blocks(message, part, role, warn)]
        if not blocks:
            return None
        # The provider refuses any other field, such as those of a whole reply.
        own = self._own(message)
        settings: Json = {key: own[key] for key in ("clear_at", "output_config") if key in own and role == "system"}
        is_string = not isinstance(own.get("content"), list) and [set(each) for each in blocks] == [{"type", "text"}]
        return {"role": role, "content": blocks[0]["text"] if is_string else _results_first(blocks), **settings}

    def _blocks(self, message: Message, part: NeutralPart, role: str, warn: Warn) -> list[Json]:
        if isinstance(part, Call):
            return [self._call(message, part, warn)]
        if isinstance(part, Result):
            return self._result(message, part, warn)
        block = self._content_block(message, part, role, warn)
        if block and block["type"] == "thinking" and not block.get("signature") and self.profile.signed_thinking:
            warn("thinking without a signature is left out")
            return []
        if block and (block["type"] == "tool_reference" or (block["type"] in _TOOL_CHANGES and role != "system")):
            warn(f"a {block['type']} that this request cannot hold is sent as text")
            return [_as_text(block, part)]
        return [] if block is None or _is_blank(block) else [_unmarked(block)]

    def _call(self, message: Message, call: Call, warn: Warn) -> Json:
        source = _unmarked(self._source(message, call))
        given = {FREE_FORM_KEY: call.arguments} if is_free_form(call) else arguments_object(call.arguments)
        if given == {FREE_FORM_KEY: call.arguments} and not is_free_form(call):
            warn(wording.ARGUMENTS_WRAPPED)
        return {**source, "type": "tool_use", "id": call.id, "name": safe_name(call.name), "input": given}

    def _result(self, message: Message, result: Result, warn: Warn) -> list[Json]:
        """The result, then whatever it holds that the provider refuses inside it."""
        source = self._source(message, result)
        block = {**without(source, ("cache_control",)), "type": "tool_result", "tool_use_id": result.call_id}
        if result.running != (block.get("status") == "running"):
            block = {**block, "status": "running"} if result.running else without(block, ("status",))
        inside, outside = self._result_blocks(message, result, warn), []
        if result.loads and self.profile.deferred_tools:
            # References may not share a result with other content.
            inside, outside = [{"type": "tool_reference", "tool_name": name} for name in result.loads], inside
        elif result.is_error:
            if not block.get("status"):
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
            parts = read_result_blocks(self.format, published)
        else:
            parts = [Text(result.text), *result.media]
        # The references to tools that the result loads are written with it.
        parts = [part for part in parts if not result.loads or (part.native or {}).get("tool_name") not in result.loads]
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
    return len(image.base64) > _MAX_IMAGE_CHARS or max(image_header(image.base64)[:2]) > _MAX_IMAGE_EDGE


def _is_blank(block: Json) -> bool:
    return block["type"] == "text" and not block["text"].strip()


def _as_text(block: Json, part: NeutralPart) -> Json:
    return block if block["type"] == "text" else {"type": "text", "text": getattr(part, "text", "")}


def _content_of(message: Json) -> list[Json]:
    content = message.get("content") or []
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content if isinstance(content, list) else [content]


def _results_first(blocks: list[Json]) -> list[Json]:
    return sorted(blocks, key=lambda block: block_type(block) != "tool_result")


def _turn_ended(message: Json) -> Json:
    blocks = _content_of(message)
    if not blocks or block_type(blocks[-1]) != "tool_result":
        return message
    return {**message, "content": [*blocks, {"type": "text", "text": wording.CARRY_ON}]}


def _is_called_by_code(block: Json) -> bool:
    return block["type"] == "tool_use" and isinstance(block.get("caller"), dict) and "tool_id" in block["caller"]


def _is_paused(turn: Json) -> bool:
    """Whether the turn stopped while a tool that the provider runs had not ended."""
    blocks = [*filter(block_type, _content_of(turn))]
    answered = [block.get("tool_use_id") for block in blocks]
    started = [block.get("id") for block in blocks if block["type"] in ("server_tool_use", "mcp_tool_use")]
    return any(map(_is_called_by_code, blocks)) or any(each not in answered for each in started)


def _unmarked(block: Json) -> Json:
    """Removes the host's cache breakpoints. A request may have only four, and keepline places all four itself."""
    block = without(block, ("cache_control",)) if block.get("cache_control") else block
    if block.get("type") == "search_result" and is_block_list(block.get("content")):
        return {**block, "content": [_unmarked(inner) for inner in block["content"]]}
    return block

"""What the writers of all formats share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from keepline.pipeline.formats import wording
from keepline.pipeline.formats.declare import declaration
from keepline.pipeline.formats.fields import without
from keepline.pipeline.formats.media import decoded
from keepline.pipeline.formats.neutral import Call, Json, Media, Message, NeutralPart, Result, Text, Thinking, Tool
from keepline.pipeline.formats.tools import provider_names
from keepline.pipeline.formats.writer import Warn
from keepline.pipeline.profiles import Profile
from keepline.schemas.vocabulary import RECALL_TOOLS, Format

# Fields that say something to a model, and that only one format has a place for.
_MEANINGFUL = ("name", "phase", "citations", "annotations", "extra_content", "title", "context")


class BaseWriter(ABC):
    format: ClassVar[Format]
    call_id_pattern: ClassVar[re.Pattern[str]]
    list_key = "messages"

    def __init__(self, profile: Profile) -> None:
        self.profile = profile

    def accepts_call_id(self, call_id: str) -> bool:
        return self.call_id_pattern.fullmatch(call_id) is not None

    def opening(self, system: Sequence[Message], warn: Warn) -> tuple[Any, list[Json]]:
        return None, [written for message in system for written in self.block([message], warn)]

    @abstractmethod
    def block(self, messages: Sequence[Message], warn: Warn) -> list[Json]: ...

    def merge(self, earlier: Json, later: Json) -> Json | None:
        return None

    def lead_in(self, first: Json | None) -> Json | None:
        if self.profile.user_first_and_last and (first is None or first.get("role") != "user"):
            return {"role": "user", "content": wording.LEAD_IN}
        return None

    def finish(self, last: list[Json], warn: Warn, *, turn_lacks_thinking: bool = False) -> list[Json]:
        if not last:
            return [{"role": "user", "content": wording.LEAD_IN}]
        if self.profile.user_first_and_last and last[-1].get("role") == "assistant":
            warn("the history ends with an assistant turn, which this provider refuses; a short user message follows")
            return [*last, {"role": "user", "content": wording.CARRY_ON}]
        return list(last)

    def tools(self, loaded: Sequence[Tool], deferred: Sequence[Tool], warn: Warn) -> list[Json]:
        declared = self._declarations(loaded, warn)
        most = self.profile.max_tools
        if not most or len(declared) <= most:
            return [written for _, written in declared]
        warn(f"{self.format} takes at most {most} tools; the last ones are left out")
        ranked = sorted(
            enumerate(declared), key=lambda each: (each[1][0].name not in RECALL_TOOLS, not each[1][0].pinned)
        )
        return [declared[index][1] for index in sorted(index for index, _ in ranked[:most])]

    def mark_opening(self, system: Any, tools: list[Json]) -> tuple[Any, list[Json]]:
        return system, tools

    def mark(self, message: Json) -> Json | None:
        return None

    @abstractmethod
    def _text_block(self, text: str, role: str) -> Json: ...

    @abstractmethod
    def _media_block(self, media: Media, is_own: bool, role: str) -> Json | None:
        """None if the provider cannot take it in a message of this role."""

    def _declarations(self, tools: Sequence[Tool], warn: Warn) -> list[tuple[Tool, Json]]:
        declared = []
        for tool, name in zip(tools, provider_names(tools), strict=True):
            written = declaration(tool, name, self.format)
            if written is None:
                warn(wording.not_carried("built-in tools", tool.form, self.format))
                continue
            if name != tool.name and not tool.hosted:
                warn("tool names that a provider would refuse were changed")
            declared.append((tool, written))
        return declared

    def _own(self, message: Message) -> Json:
        """The message as published, if that was in this format."""
        return (message.native or {}) if message.format == self.format else {}

    def _source(self, message: Message, part: NeutralPart) -> Json:
        """The part as published, if that was in this format."""
        return (part.native or {}) if message.format == self.format else {}

    def _content_block(self, message: Message, part: Text | Media | Thinking, role: str, warn: Warn) -> Json | None:
        source = self._source(message, part)
        if isinstance(part, Thinking):
            if not source:
                what = "reasoning" if part.is_reasoning else "server-side tool blocks and unknown blocks"
                warn(wording.not_carried(what, message.format, self.format))
            return source or None
        if isinstance(part, Text):
            if source and not part.edited:
                return source
            # Citations and the like point into the text that was there before.
            stale = ("text", "citations", "annotations", "logprobs")
            kept = without(source, stale) if "text" in source else {}
            return kept | self._text_block(part.text, role)
        if not source and part.base64 and part.media_type.startswith("text/"):
            return self._text_block(decoded(part.base64).decode(errors="replace"), role)
        if written := self._media_block(part, bool(source), role):
            return written
        warn(f"{part.kind} content that {self.format} cannot take, by type, size, source or place, is left out")
        return self._text_block(wording.media_left_out(part.kind), role)

    def _media_blocks(self, message: Message, result: Result, warn: Warn) -> list[Json]:
        media = () if result.edited else result.media
        return [block for each in media if (block := self._content_block(message, each, "user", warn))]

    def _warn_of_lost_fields(self, messages: Sequence[Message], warn: Warn) -> None:
        for message in messages:
            if message.format in (self.format, None) or message.role == "tool":
                continue
            is_item = any(part.native is message.native for part in message.parts)
            holders = [] if is_item else [message.native or {}]
            holders += [without(p.native or {}, ("name",)) for p in message.parts if isinstance(p, Text | Call)]
            for key in _MEANINGFUL:
                if any(holder.get(key) for holder in holders):
                    warn(wording.not_carried(f"the field {key}", message.format, self.format))


def flagged_text(result: Result, message: Message) -> str:
    """A result's text for a format that has no error flag."""
    return wording.ERROR_MARK + result.text if result.is_error and message.format == "anthropic" else result.text


def is_free_form(call: Call) -> bool:
    return (call.native or {}).get("type") in ("custom", "custom_tool_call")


def data_url(media: Media) -> str:
    return f"data:{media.media_type};base64,{media.base64}" if media.base64 else media.url


def file_name(media: Media) -> str:
    block = media.native or {}
    holder = block["file"] if isinstance(block.get("file"), dict) else block
    name = holder.get("filename")
    return name if isinstance(name, str) and 0 < len(name) <= 32 and name.isascii() else "document.pdf"

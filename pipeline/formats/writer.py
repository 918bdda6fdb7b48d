"""What the assembler needs from a provider format, and what the writers of all formats share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from keepline.pipeline.formats import family, wording
from keepline.pipeline.formats.declare import declaration
from keepline.pipeline.formats.fields import FREE_FORM_KEY, arguments_object, json_text, without
from keepline.pipeline.formats.links import UNKNOWN
from keepline.pipeline.formats.lost_fields import lost_fields
from keepline.pipeline.formats.media import decoded
from keepline.pipeline.formats.neutral import Call, Json, Media, Message, NeutralPart, Result, Text, Thinking, Tool
from keepline.pipeline.formats.profiles import Profile
from keepline.pipeline.formats.tools import provider_names
from keepline.schemas.vocabulary import RECALL_TOOLS, Format

Warn = Callable[[str], None]

# The role of what comes before the conversation's first message.
START = "start"
# What an MCP server adds to a content block, and no provider takes.
_MCP_FIELDS = ("annotations", "_meta", "meta")


class Writer(ABC):
    """Writes neutral messages for one format and one model. No method changes its arguments.

    A prompt is written in pieces, so that those that do not change need not be written again: the `opening`, then each
    `block`. The rules on the order of roles are applied where two messages meet, by `joined`, and by `finish`.
    """

    format: ClassVar[Format]
    call_id_pattern: re.Pattern[str]
    # The request's key for the conversation: "messages" or "input".
    list_key = "messages"
    # How many of the prompt's last messages `finish` and `mark` need to see.
    ending_length = 1

    def __init__(self, profile: Profile) -> None:
        self.profile = profile

    def accepts_call_id(self, call_id: str) -> bool:
        return self.call_id_pattern.fullmatch(call_id) is not None

    def opening(self, system: Sequence[Message], warn: Warn) -> tuple[Any, list[Json]]:
        """The opening system text: a value for the request's `system` or None, and the first messages."""
        self._warn_of_lost_fields(system, warn)
        return None, [
            each for one in family.opening_messages(system, self.profile) for each in self._block([one], warn)
        ]

    def block(self, messages: Sequence[Message], warn: Warn) -> list[Json]:
        """One input message, or one step: assistant messages, then exactly one result for each of their calls."""
        self._warn_of_lost_fields(messages, warn)
        messages = family.with_family_ids(messages, self.profile, self.accepts_call_id)
        return self._block([self._for_family(message, warn) for message in messages], warn)

    def role_of(self, written: Json) -> str | None:
        return written.get("role")

    def must_join(self, earlier: str | None, later: str | None) -> bool:
        """Whether messages with these roles cannot be neighbours as they are."""
        if earlier == START:
            return self.profile.user_first and later != "user"
        if earlier == later:
            return self.profile.alternates and later in ("user", "assistant")
        return self.profile.answers_results and (earlier, later) == ("tool", "user")

    def joined(self, earlier: Json | None, later: Json) -> list[Json]:
        """What to send in place of two neighbours that `must_join`. `earlier` is None at the start."""
        if earlier is None:
            return [{"role": "user", "content": wording.LEAD_IN}, later]
        if self.role_of(earlier) == "tool":
            return [earlier, {"role": "assistant", "content": wording.RESULTS_SEEN}, later]
        return self._merged(earlier, later)

    def finish(self, last: list[Json], warn: Warn, *, turn_lacks_thinking: bool = False) -> list[Json]:
        """What to send in place of the prompt's last few messages, so that it ends as the provider requires.

        `last` is empty if the request needs a first message. `turn_lacks_thinking` says that the session uses
        thinking, and that the first assistant message since the last input is not shown with its own.
        """
        if not last:
            return [{"role": "user", "content": wording.LEAD_IN}]
        if self.profile.user_last and last[-1].get("role") == "assistant":
            warn("the history ends with an assistant turn, which this provider refuses; a short user message follows")
            return [*last, {"role": "user", "content": wording.CARRY_ON}]
        return list(last)

    def tools(self, loaded: Sequence[Tool], deferred: Sequence[Tool], warn: Warn) -> list[Json]:
        """The request's tools. `deferred` is empty unless the model's profile has deferred tools."""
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
        """The system text and the tools, with one cache breakpoint at their end if the provider needs one."""
        return system, tools

    def mark(self, ending: Sequence[Json]) -> Json | None:
        """The last of these messages with a cache breakpoint at its end; None if it needs none or cannot hold one."""
        return None

    @abstractmethod
    def _block(self, messages: Sequence[Message], warn: Warn) -> list[Json]: ...

    @abstractmethod
    def _merged(self, earlier: Json, later: Json) -> list[Json]:
        """Two neighbours with the same role as one message, if the format can join them."""

    def _shows_speaker(self, message: Message) -> bool:
        """Whether the format has a field that tells the model who wrote the message."""
        return False

    def _for_family(self, message: Message, warn: Warn) -> Message:
        if message.speaker and not self._shows_speaker(message):
            message = family.with_speaker_in_text(message)
        if not self.profile.tool_turns and (as_text := family.with_tools_as_text(message)) is not message:
            warn("calls and results are sent as text, because this model has no tool role")
            return as_text
        if message.role == "system" and not self._takes_later(message):
            warn("system text after the start of the conversation is sent as marked user text")
            return family.as_user_text(message)
        return message

    def _may_add_reasoning(self, messages: Sequence[Message]) -> bool:
        """Whether empty reasoning may be added to these messages.

        A family's known rule holds for every turn. A rule that was only guessed from the session's habits is not
        applied to a turn that the provider itself made.
        """
        return not self.profile.copies_habits or all(m.format != self.format for m in messages if m.role == "assistant")

    def _takes_later(self, system: Message) -> bool:
        return family.takes_later(system, self.profile)

    @property
    def _breakpoint(self) -> Json:
        return {"cache_control": {"type": "ephemeral", **({"ttl": "1h"} if self.profile.cache_ttl == "1h" else {})}}

    @abstractmethod
    def _text_block(self, text: str, role: str) -> Json: ...

    @abstractmethod
    def _media_block(self, media: Media, is_own: bool, role: str) -> Json | None:
        """None if the provider cannot take it in a message of this role."""

    def _declarations(self, tools: Sequence[Tool], warn: Warn) -> list[tuple[Tool, Json]]:
        declared = []
        for tool, name in zip(tools, provider_names(tools), strict=True):
            written, is_mended = declaration(tool, name, self.format, self.profile)
            if written is None:
                warn(wording.not_carried("built-in tools", tool.form, self.format))
                continue
            if is_mended:
                warn("tool schemas that this provider would refuse were mended")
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
            if source.get("type") == UNKNOWN:
                return None
            if not source:
                what = "reasoning" if part.is_reasoning else "server-side tool blocks and unknown blocks"
                warn(wording.not_carried(what, message.format, self.format))
            return source or None
        if isinstance(part, Text):
            if source and not part.edited:
                return without(source, _MCP_FIELDS) if source["type"] == "text" else source
            # Citations and the like point into the text that was there before.
            stale = ("text", "citations", "annotations", "logprobs")
            kept = without(source, stale) if "text" in source else {}
            return kept | self._text_block(part.text, role)
        if not source and part.base64 and part.media_type.startswith("text/"):
            return self._text_block(decoded(part.base64).decode(errors="replace"), role)
        taken = family.taken_media(part, self.profile)
        if taken and (written := self._media_block(taken, bool(self._source(message, taken)), role)):
            return written
        warn(f"{part.kind} content that this model cannot take, by type, size, source or place, is left out")
        return self._text_block(wording.media_left_out(part.kind), role)

    def _media_blocks(self, message: Message, result: Result, warn: Warn) -> list[Json]:
        media = () if result.edited else result.media
        return [block for each in media if (block := self._content_block(message, each, "user", warn))]

    def _warn_of_lost_fields(self, messages: Sequence[Message], warn: Warn) -> None:
        for message in messages:
            if message.format not in (self.format, None):
                for what in lost_fields(message):
                    warn(wording.not_carried(what, message.format, self.format))


def flagged_text(result: Result, message: Message) -> str:
    """A result's text for a format that has no error flag."""
    return wording.ERROR_MARK + result.text if result.is_error and message.format == "anthropic" else result.text


def arguments_text(call: Call, warn: Warn) -> str:
    """The arguments as the text of a JSON object.

    Many servers parse old calls, and refuse a request with any other text.
    """
    if is_free_form(call):
        return json_text({FREE_FORM_KEY: call.arguments})
    parsed = arguments_object(call.arguments)
    if call.arguments and parsed != {FREE_FORM_KEY: call.arguments}:
        return call.arguments
    warn(wording.ARGUMENTS_WRAPPED)
    return json_text(parsed)


def is_free_form(call: Call) -> bool:
    return (call.native or {}).get("type") in ("custom", "custom_tool_call")


def data_url(media: Media) -> str:
    return f"data:{media.media_type};base64,{media.base64}" if media.base64 else media.url


def file_name(media: Media) -> str:
    block = media.native or {}
    holder = block["file"] if isinstance(block.get("file"), dict) else block
    name = holder.get("filename")
    return name if isinstance(name, str) and 0 < len(name) <= 32 and name.isascii() else "document.pdf"

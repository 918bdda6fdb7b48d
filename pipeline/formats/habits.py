"""What a session's own messages show of its provider and its host.

A model without a profile may have any family's rules. Its real turns were accepted, so keepline's own turns are made
to look like them. A habit is only ever learned, never unlearned.
"""

import re
from typing import Literal

import msgspec
from msgspec.structs import replace

from keepline.pipeline.formats.fields import CHAT_REASONING
from keepline.pipeline.formats.neutral import Call, Message, Thinking
from keepline.pipeline.formats.profiles import CallIds, Profile

ID_SHAPES: dict[CallIds, re.Pattern[str]] = {
    "nine": re.compile(r"[a-zA-Z0-9]{9}"),
    "named": re.compile(r"functions\.[\w.-]+:\d+"),
}
# In JSON text a quotation mark inside a string is escaped, so this finds keys only.
_CACHE_MARK = re.compile(rb'"cache_control"\s*:\s*\{([^{}]{0,100})\}')


class Habits(msgspec.Struct, frozen=True, array_like=True):
    # The shape of the first real call's id; None until there is one.
    call_ids: CallIds | None = None
    # The field in which the session's real turns carry unsigned reasoning.
    reasoning_field: str = ""
    thought_signatures: bool = False
    # The longest lifetime that the host asked of the provider's cache.
    cache_ttl: Literal["", "5m", "1h"] = ""

    def applied_to(self, profile: Profile) -> Profile:
        profile = replace(profile, cache_ttl=self.cache_ttl or profile.cache_ttl)
        if not profile.copies_habits:
            return profile
        return replace(
            profile,
            call_ids=self.call_ids or "",
            reasoning_on="calls" if self.reasoning_field else "",
            reasoning_field=self.reasoning_field,
            needs_thought_signature=self.thought_signatures,
        )

    def with_call_id(self, call_id: str) -> "Habits":
        shape: CallIds = next((name for name, pattern in ID_SHAPES.items() if pattern.fullmatch(call_id)), "")
        return self if self.call_ids is not None else replace(self, call_ids=shape)

    def with_turn(self, turn: Message) -> "Habits":
        calls = [part.native or {} for part in turn.parts if isinstance(part, Call)]
        is_signed = any("thought_signature" in str(call.get("extra_content")) for call in calls)
        field = self.reasoning_field or _reasoning_field(turn, bool(calls))
        return replace(self, reasoning_field=field, thought_signatures=self.thought_signatures or is_signed)

    def with_cache_marks(self, payload: bytes) -> "Habits":
        marks = _CACHE_MARK.findall(payload) if self.cache_ttl != "1h" else []
        return replace(self, cache_ttl="1h" if any(b'"1h"' in mark for mark in marks) else "5m") if marks else self


def _reasoning_field(turn: Message, has_calls: bool) -> str:
    native = turn.native or {}
    if turn.format == "openai-chat":
        return next((key for key in CHAT_REASONING if has_calls and isinstance(native.get(key), str)), "")
    thoughts = [part.native or {} for part in turn.parts if isinstance(part, Thinking) and part.is_reasoning]
    sealed = ("signature", "data", "encrypted_content")
    is_open = any((each.get("thinking") or each.get("content")) and not any(map(each.get, sealed)) for each in thoughts)
    return "reasoning_content" if is_open else ""

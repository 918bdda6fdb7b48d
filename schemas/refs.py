"""Refs: an event's position in its session, a result inside an event, a range of events, or steps."""

import re
from typing import NamedTuple

from keepline.schemas.errors import bad_request, quoted

_REF = re.compile(r"([0-9]{1,15})(?:\.([0-9]{1,6})|-([0-9]{1,15}))?")
# A ref of another session in the space starts with that session's handle.
HANDLE_CHARS = 10
_OTHER = re.compile(rf"@([0-9a-f]{{{HANDLE_CHARS}}}):(.+)")
_STEPS = re.compile(r"(?:step[: ]?|s)([0-9]{1,15})(?:-([0-9]{1,15}))?")


class Ref(NamedTuple):
    first: int
    last: int
    result: int | None = None
    is_range: bool = False

    def __str__(self) -> str:
        if self.result is not None:
            return f"{self.first}.{self.result}"
        return f"{self.first}-{self.last}" if self.is_range else str(self.first)


def other_ref(handle: str, ref: object) -> str:
    return f"@{handle}:{ref}"


def parse_other(text: str) -> tuple[str, str] | None:
    """The handle and the ref in "@3f9c1a20be:12"; None for a ref of the session's own."""
    if not text.startswith("@"):
        return None
    if not (match := _OTHER.fullmatch(text)):
        raise bad_request(f'{quoted(text)} is not a ref; one of another session is written as "@3f9c1a20be:12"')
    return match[1], match[2]


def parse_steps(text: str) -> Ref | None:
    """The numbers in "step:7", "step:7-9" or "s7"; None for any other text. Only a session can turn them into refs."""
    if not (match := _STEPS.fullmatch(text)):
        return None
    first, last = int(match[1]), int(match[2] or match[1])
    if last < first:
        raise bad_request(f"the range {text} ends before it starts")
    return Ref(first, last, is_range=first != last)


def parse_ref(text: str, head: int) -> Ref:
    """Read a ref; `head` is what the word "head" stands for. It does not check that the ref exists."""
    if text == "head":
        return Ref(head, head)
    match = _REF.fullmatch(text)
    if not match:
        raise bad_request(f'{quoted(text)} is not a ref; write "12", "12.2", "12-80", "step:7" or "head"')
    first, result, last = (None if group is None else int(group) for group in match.groups())
    assert first is not None
    if last is None:
        return Ref(first, first, result)
    if last < first:
        raise bad_request(f"the range {text} ends before it starts")
    return Ref(first, last, is_range=True)

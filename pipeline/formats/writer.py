"""What the assembler needs from a provider format."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from keepline.pipeline.formats.neutral import Json, Message, Tool

Warn = Callable[[str], None]


class Writer(Protocol):
    """Writes neutral messages for one format and one model. No method changes its arguments."""

    # The request's key for the conversation: "messages" or "input".
    list_key: str

    def accepts_call_id(self, call_id: str) -> bool: ...

    def opening(self, system: Sequence[Message], warn: Warn) -> tuple[Any, list[Json]]:
        """The opening system text: a value for the request's `system` or None, and the first messages."""

    def block(self, messages: Sequence[Message], warn: Warn) -> list[Json]:
        """One input message, or one step: assistant messages, then exactly one result for each of their calls."""

    def merge(self, earlier: Json, later: Json) -> Json | None:
        """Two neighbours as one message, where the provider wants that; otherwise None."""

    def lead_in(self, first: Json | None) -> Json | None:
        """A message that must come before `first`, the first one after the opening (None if there is none)."""

    def finish(self, last: list[Json], warn: Warn, *, turn_lacks_thinking: bool = False) -> list[Json]:
        """What to send in place of the prompt's last few messages, so that it ends as the provider requires.

        `last` is empty only if the request has no message at all. `turn_lacks_thinking` says that the session uses
        thinking, and that the first assistant message since the last input is not shown with its own.
        """

    def tools(self, loaded: Sequence[Tool], deferred: Sequence[Tool], warn: Warn) -> list[Json]:
        """The request's tools. `deferred` is empty unless the model's profile has deferred tools."""

    def mark_opening(self, system: Any, tools: list[Json]) -> tuple[Any, list[Json]]:
        """The same, with one cache breakpoint at their end where the provider needs one."""

    def mark(self, message: Json) -> Json | None:
        """The message with a cache breakpoint at its end; None if the provider needs none or it cannot hold one."""

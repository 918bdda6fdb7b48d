"""The one reply that a host gets. No I/O.

A round is one request to the provider with its reply. Until the model calls one of keepline's tools, the host gets the
provider's own bytes, which are only read on their way. From then on events are rewritten, so that the host gets the
text and thinking of all rounds in order, no call to keepline, one id and one ending.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import ClassVar

from keepline.gateway.sse import ServerEvent
from keepline.pipeline.formats.neutral import Json

# What reading JSON raises where that has another shape than expected.
OTHER_SHAPE = (LookupError, TypeError, AttributeError)


@dataclass
class Round:
    # The provider's reply as it is to be stored.
    messages: list[Json] = field(default_factory=list)
    id: str = ""
    usage: Json | None = None
    # Its closing events have begun, which wait until it is stored. Then: all its content has come; all its events have.
    is_closing: bool = False
    is_whole: bool = False
    is_over: bool = False
    # The event in which the provider reported an error.
    failure: bytes = b""
    # The model was stopped, for instance at its limit of output.
    was_cut_short: bool = False
    calls_the_host: bool = False


class Reply(ABC):
    keep_alive: ClassVar[bytes] = b": keep-alive\n\n"
    output_key: ClassVar[str] = "output_tokens"

    def __init__(self, request: Json, hidden: Collection[str] = ()) -> None:
        """Calls of the `hidden` tools are kept from the host."""
        self._request, self._hidden = request, tuple(hidden)
        self.rounds: list[Round] = []
        self.is_untouched = True
        self._held: list[ServerEvent] = []

    @property
    def round(self) -> Round:
        return self.rounds[-1]

    def begin_round(self) -> None:
        self.rounds.append(Round())

    def drop_round(self) -> None:
        """For one that the provider refused before the host had any of it."""
        self.rounds.pop()
        self._held.clear()

    def afresh(self) -> "Reply":
        """The reply for a host that is to see nothing of the rounds so far."""
        return type(self)(self._request, self._hidden)

    def take(self, event: ServerEvent) -> None:
        # An event that cannot be read costs only itself. The host's copy of the reply later replaces the stored one.
        with suppress(*OTHER_SHAPE):
            self._read(event)
        self._held.append(event)

    def must_wait(self) -> bool:
        """Whether it is too early to tell what the host is to get of the events that are held."""
        return self.round.is_closing or bool(self.round.failure)

    def release(self, is_last: bool = True) -> bytes:
        """The events that are held, as the host is to get them. Only the last round keeps its ending."""
        held, self._held = self._held, []
        return b"".join(event.raw if self.is_untouched else self._shown_event(event, is_last) for event in held)

    def _shown_event(self, event: ServerEvent, is_last: bool) -> bytes:
        try:
            return self._rewritten(event, is_last)
        except OTHER_SHAPE:
            return event.raw

    def _usage(self) -> Json | None:
        """The last round's input and all the output. Summed input would make a host compact its history."""
        if not (last := self.round.usage):
            return last
        more = sum((each.usage or {}).get(self.output_key) or 0 for each in self.rounds[:-1])
        return last | {key: last[key] + more for key in (self.output_key, "total_tokens") if last.get(key) is not None}

    def is_only_preamble(self) -> bool:
        """Whether the round's events so far say no more than that it has begun."""
        return False

    @abstractmethod
    def _read(self, event: ServerEvent) -> None: ...

    @abstractmethod
    def _rewritten(self, event: ServerEvent, is_last: bool) -> bytes: ...

    @abstractmethod
    def read_whole(self, reply: Json) -> None:
        """Take in this round's reply when it is not streamed."""

    @abstractmethod
    def shown(self) -> list[Json]:
        """The reply as messages of the host's history."""

    @abstractmethod
    def whole(self, last: Json) -> Json:
        """The body of a reply that is not streamed, given that of its last round."""

    @abstractmethod
    def error_event(self, problem: Json) -> bytes: ...

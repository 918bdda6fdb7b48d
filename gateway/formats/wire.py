"""What the gateway needs of a wire format. No I/O.

A round is one request to the provider with its reply. The model may spend some on keepline's tools. The host gets one
reply for them all: their text and thinking in order, no call to keepline, one id and one ending.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from keepline.gateway.sse import ServerEvent
from keepline.gateway.tools import HostTools
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.limits import MAX_HISTORY_MESSAGES
from keepline.schemas.vocabulary import Format

Json = dict[str, Any]


@dataclass
class Round:
    # The provider's reply as it is to be stored.
    messages: list[Json] = field(default_factory=list)
    usage: Json | None = None
    is_whole: bool = False
    # The provider has sent an error event, which was passed on.
    has_failed: bool = False
    # The model was stopped, for instance at its limit of output.
    was_cut_short: bool = False
    calls_the_host: bool = False


class Wire(ABC):
    """One request of a host, and the reply that is being put together for it."""

    format: ClassVar[Format]
    list_key: ClassVar[str] = "messages"
    keep_alive: ClassVar[bytes] = b": keep-alive\n\n"
    no_tool_choice: ClassVar[Any] = "none"

    def __init__(self, body: Json) -> None:
        self.body = body
        self.model = body["model"] if isinstance(body.get("model"), str) else None
        self.tools = objects(body.get("tools") or [], "tools")
        self.host_tools = HostTools(self.tools, body.get("tool_choice"))
        self.rounds: list[Round] = []

    def history(self) -> list[Json]:
        """The request's system text and messages, as one list."""
        return objects(self.body.get(self.list_key), self.list_key)

    def with_prompt(self, prompt: Json) -> Json:
        """The host's request with keepline's prompt in place of its own."""
        kept = {name: value for name, value in self.body.items() if name not in ("system", "tools")}
        return self.host_tools.for_the_provider(kept | prompt)

    def with_more(self, prompt: Json, messages: list[Json]) -> Json:
        """`prompt`, followed by messages that are not in the session."""
        return {**prompt, self.list_key: [*prompt[self.list_key], *messages]}

    def cannot_be_managed(self) -> bool:
        """The request does not hold the whole history, or holds it in a form that keepline does not read."""
        return False

    def continues_its_last_message(self) -> bool:
        """Whether a last message from the assistant is a prefill: the start of the reply, and not an earlier one."""
        return False

    def has_one_choice(self) -> bool:
        return self.body.get("n") in (None, 1)

    def tool_choice(self) -> str:
        """auto, none, required, or something else if the host names the tools to choose from."""
        choice = self.body.get("tool_choice") or "auto"
        kind = str(choice.get("type") if isinstance(choice, dict) else choice)
        return "required" if kind == "any" else kind

    @property
    def round(self) -> Round:
        return self.rounds[-1]

    def begin_round(self) -> None:
        self.rounds.append(Round())

    @abstractmethod
    def read_event(self, event: ServerEvent) -> bytes:
        """Take in one event of this round, and return what the host is to get for it now."""

    def end_of_stream(self) -> bytes:
        """What was held back until the round's last event."""
        return b""

    @abstractmethod
    def read_whole(self, reply: Json) -> None:
        """Take in this round's reply when it is not streamed."""

    @abstractmethod
    def shown(self) -> list[Json]:
        """The reply as messages of the host's history."""

    @abstractmethod
    def ending(self) -> bytes:
        """The events that close a stream."""

    @abstractmethod
    def whole(self) -> Json:
        """The body of a reply that is not streamed."""

    @abstractmethod
    def error_event(self, problem: Json) -> bytes: ...

    def usage(self, output_key: str) -> Json | None:
        """The last round's input and all the output. Summed input would make a host compact its history."""
        if len(self.rounds) == 1 or not (last := self.round.usage):
            return self.round.usage
        more = sum((each.usage or {}).get(output_key) or 0 for each in self.rounds[:-1])
        return last | {key: last[key] + more for key in (output_key, "total_tokens") if last.get(key) is not None}


def objects(value: Any, name: str) -> list[Json]:
    if isinstance(value, list) and len(value) > MAX_HISTORY_MESSAGES:
        raise KeeplineError("too_large", f"`{name}` has {len(value):,} entries; the limit is {MAX_HISTORY_MESSAGES:,}")
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise bad_request(f"`{name}` must be a list of objects")
    return value

"""What the gateway needs to know of a request in one wire format. No I/O."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from keepline.gateway.formats.reply import Reply
from keepline.pipeline.formats.fields import without
from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.formats.profiles import find_profile
from keepline.schemas.errors import KeeplineError, bad_request
from keepline.schemas.limits import MAX_HISTORY_MESSAGES
from keepline.schemas.vocabulary import Format


class Wire(ABC):
    """One request of a host."""

    format: ClassVar[Format]
    reply_type: ClassVar[type[Reply]]
    list_key: ClassVar[str] = "messages"
    # The field that holds the opening system text, if the format has one.
    system_key: ClassVar[str] = ""
    text_type: ClassVar[str] = "text"
    no_tool_choice: ClassVar[Any] = "none"

    def __init__(self, body: Json) -> None:
        self.body = body
        self.model = body["model"] if isinstance(body.get("model"), str) else None
        self.profile = find_profile(self.model, self.format)[0]
        self.tools = objects(body.get("tools") or [], "tools")

    def history(self) -> list[Json]:
        """The request's system text and messages, as one list."""
        system, given = self.body.get(self.system_key), self.body.get(self.list_key) or []
        if isinstance(given, str) and self.list_key == "input":
            given = [{"role": "user", "content": given}]
        return [*([{"role": "system", "content": system}] if system else []), *objects(given, self.list_key)]

    def with_history(self, history: list[Json], tools: list[Json]) -> Json:
        """The request with these in place of its own `history()` and tools."""
        body, first = dict(self.body), history[0]
        # Only Anthropic has no other place for system text that the host did not send.
        has_place = self.body.get(self.system_key) or self.format == "anthropic"
        if has_place and first.get("role") == "system" and first.keys() == {"role", "content"}:
            body[self.system_key], history = first["content"], history[1:]
        elif body.get(self.system_key):
            del body[self.system_key]
        body[self.list_key] = history
        return body | {"tools": tools} if tools else without(body, ("tools",) if self.tools else ())

    def why_unmanaged(self) -> str:
        """One of `passed.REASONS` if the request does not hold a whole history that keepline can replace."""
        return ""

    def has_prefill(self) -> bool:
        """Whether a last message from the assistant is the start of the reply, and not an earlier one."""
        return False

    def resumes_a_reply(self) -> bool:
        """Whether it hands back a reply that the provider paused. All before that must be as it was."""
        return False

    @abstractmethod
    def output_format(self) -> Any:
        """What the host has asked the reply's text to be, if that is JSON."""

    @abstractmethod
    def without_reasoning(self, message: Json) -> Json | None: ...

    def has_one_choice(self) -> bool:
        return self.body.get("n") in (None, 1)

    def refuses_tools(self) -> bool:
        """Whether the provider is known to refuse this request once it has any tool."""
        return False

    def provider_defers_tools(self) -> bool:
        """Whether `defer_loading` on a tool speaks to the provider. Otherwise it speaks to keepline."""
        return False

    def must_call_a_tool(self) -> bool:
        choice = self.body.get("tool_choice")
        return (choice.get("type") if isinstance(choice, dict) else choice) in ("required", "any")

    def provider_keeps_reply(self) -> bool:
        """Whether a later request may go on from the reply by naming its id."""
        return False

    def previous_id(self) -> str:
        """The id of the reply that the request goes on from."""
        return ""

    def after(self, previous_id: str, results: list[Json]) -> Json:
        """The request as one that goes on from another reply, and first gives the results of some of its calls."""
        raise NotImplementedError


def objects(value: Any, name: str) -> list[Json]:
    if isinstance(value, list) and len(value) > MAX_HISTORY_MESSAGES:
        raise KeeplineError("too_large", f"`{name}` has {len(value):,} entries; the limit is {MAX_HISTORY_MESSAGES:,}")
    if not isinstance(value, list) or not {dict}.issuperset(map(type, value)):
        raise bad_request(f"`{name}` must be a list of objects")
    return value


def field(holder: Any, *names: str) -> Any:
    """The value under a path of keys, or None wherever the JSON has another shape."""
    for name in names:
        holder = holder.get(name) if isinstance(holder, dict) else None
    return holder

"""An assembled prompt, and the client's copy of it that `since` replies extend."""

from dataclasses import dataclass
from typing import Any

from keepline.schemas.requests import AssembleReply

_PRIVATE_HEAD, _PRIVATE_TAIL = 2, 4


@dataclass(frozen=True, slots=True)
class Context:
    """A prompt. Pass `**context.request` to the provider's SDK.

    Its lists are yours to change, and so are its first two and last four messages. The other messages and the tools
    are shared with the session's next prompt: copy one before changing it, or open the session with `deltas=False`.
    """

    request: dict[str, Any]
    tokens: int
    head: str
    etag: str
    policy: str
    warnings: list[str]


def request_after(reply: AssembleReply, previous: dict[str, Any]) -> dict[str, Any]:
    if reply.delta is None:
        assert reply.request is not None
        return reply.request
    key = _list_key(previous)
    return {**previous, key: previous[key][: reply.delta.keep] + reply.delta.append}


def context_of(reply: AssembleReply, request: dict[str, Any]) -> Context:
    key = _list_key(request)
    handed = {name: list(value) if name in (key, "tools") else _copy(value) for name, value in request.items()}
    # Hosts add cache markers and reminders at the two ends. Copying the rest would cost more than the request did.
    messages = handed[key]
    messages[:_PRIVATE_HEAD] = _copy(messages[:_PRIVATE_HEAD])
    messages[-_PRIVATE_TAIL:] = _copy(messages[-_PRIVATE_TAIL:])
    return Context(handed, reply.tokens, reply.head, reply.etag, reply.policy, reply.warnings)


def _list_key(request: dict[str, Any]) -> str:
    return "input" if "input" in request else "messages"


def _copy(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copy(inner) for key, inner in value.items()}
    return [_copy(inner) for inner in value] if type(value) is list else value

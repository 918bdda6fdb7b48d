"""A session's teammates: how they are named, and the tool with which a model shares with them."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from keepline.client import teams
from keepline.client.recall import ToolResult
from keepline.client.session import Session
from keepline.client.sync.fingerprints import short_hash
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.vocabulary import SHARE_TOOL, SYSTEM_ROLES

# An agent's name alone means its session of the same name as ours.
Teammate = str | teams.Addressee
# By the name under which the model knows each: its agent and its session.
Offered = Mapping[str, tuple[str, str]]
_MOST_NOTES = 8


def address(teammate: Teammate, own_session: str) -> tuple[str, str]:
    if isinstance(teammate, str):
        return teammate, own_session
    named = teams.recipient(teammate)
    return named.agent, named.session


def check(option: str, teammates: Sequence[Teammate]) -> None:
    try:
        agents = [address(teammate, "")[0] for teammate in teammates]
    except KeeplineError:
        raise bad_request(f"{option} takes an agent's name, a session, or the names of both") from None
    if len(set(agents)) < len(agents):
        raise bad_request(f"{option} names an agent twice, so the model could not tell the two apart")


def by_agent(teammates: Sequence[Teammate], own_session: str) -> Offered:
    addresses = (address(teammate, own_session) for teammate in teammates)
    return {agent: (agent, session) for agent, session in addresses}


def share_tool(offered: Offered) -> dict[str, Any]:
    properties = {
        "to": {"type": "string", "enum": list(offered)},
        "note": {"type": "string", "description": "What it is, and why they should read it"},
        "ref": {"type": "string", "description": "As keepline_search gives it. Leave out for the newest result"},
    }
    return {
        "name": SHARE_TOOL,
        "description": "Give a teammate a tool result or a message of this conversation, without writing it out again.",
        "parameters": {"type": "object", "properties": properties, "required": ["to", "note"]},
    }


async def share(session: Session, offered: Offered, arguments: Any, newest: Iterable[int], wait: float) -> ToolResult:
    """The model chooses among the `offered`, and can name no other session. It is told of any failure.

    `newest` are the refs of the host's messages, from the last one back.
    """
    try:
        given = jsontext.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(given, Mapping):
            raise bad_request("the arguments must be a JSON object")
        to, note, ref = (str(given.get(name) or "") for name in ("to", "note", "ref"))
        if to not in offered:
            raise bad_request(f"`to` is {quoted(to)}; it must be one of {', '.join(offered)}")
        if not (ref := ref.strip() or await _newest_result(session, newest)):
            raise bad_request("`ref` is required this time; keepline_search finds it")
        # A model may pass on only what it could read itself.
        await session.expand(ref, max_tokens=1, all_branches=False)
        share_id = f"share:{short_hash([ref, offered[to], note])}"
        await session.share(ref, to=offered[to], note=note, id=share_id, wait=wait)
    except KeeplineError as error:
        return ToolResult(f"Error: {error.message}", failed=True)
    return ToolResult(f"Shared ref {ref} with {to}.")


async def _newest_result(session: Session, refs: Iterable[int]) -> str:
    """Or else the newest message. Hosts put notes of their own after a result, which the model does not mean."""
    for ref in islice(refs, _MOST_NOTES):
        match jsontext.loads(await session.read_raw(str(ref))):
            case {"role": role} if role in SYSTEM_ROLES:
                pass
            case {"content": [{"type": "tool_result"}, *_] as blocks}:
                return f"{ref}.{sum(block.get('type') == 'tool_result' for block in blocks)}"
            case {"role": _} | {"type": _}:
                return str(ref)
    return ""

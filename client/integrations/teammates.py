"""An integration's teammates: how they are named, and the tool with which a model shares with them."""

from collections.abc import Mapping, Sequence
from typing import Any

from keepline.client import teams
from keepline.client.recall import ToolResult
from keepline.client.sync.fingerprints import short_hash
from keepline.client.turn import Conversation, Json
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError, bad_request, quoted

SHARE_TOOL = "keepline_share"

# An agent's name alone means its session of the same name as ours.
Teammate = str | teams.Addressee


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


def share_tool(teammates: Sequence[Teammate]) -> Json:
    properties = {
        "to": {"type": "string", "enum": [address(teammate, "")[0] for teammate in teammates]},
        "note": {"type": "string", "description": "What it is, and why they should read it"},
        "ref": {"type": "string", "description": "As keepline_search gives it. Leave out for the newest result"},
    }
    return {
        "name": SHARE_TOOL,
        "description": "Give a teammate a tool result or a message of this conversation, without writing it out again.",
        "parameters": {"type": "object", "properties": properties, "required": ["to", "note"]},
    }


async def share(conversation: Conversation, teammates: Sequence[Teammate], arguments: Any, wait: float) -> ToolResult:
    """The model chooses among `teammates`, and can name no other session. It is told of any failure."""
    session = conversation.session
    offered = dict(address(teammate, session.name) for teammate in teammates)
    try:
        given = jsontext.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(given, Mapping):
            raise bad_request("the arguments must be a JSON object")
        to, note, ref = (str(given.get(name) or "") for name in ("to", "note", "ref"))
        if to not in offered:
            raise bad_request(f"`to` is {quoted(to)}; it must be one of {', '.join(offered)}")
        if not (ref := ref.strip() or conversation.newest_ref):
            raise bad_request("`ref` is required this time; keepline_search finds it")
        # A model may pass on only what it could read itself.
        await session.expand(ref, max_tokens=1, all_branches=False)
        await session.share(ref, to=(to, offered[to]), note=note, id=f"share:{short_hash([ref, to, note])}", wait=wait)
    except KeeplineError as error:
        return ToolResult(f"Error: {error.message}", failed=True)
    return ToolResult(f"Shared ref {ref} with {to}.")

"""The client's side of spaces: joining one, and searching one from outside."""

import hashlib

from keepline.bus.transport import Transport
from keepline.schemas import headers, jsontext
from keepline.schemas.bodies import Join
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.limits import MAX_NAME_BYTES
from keepline.schemas.requests import SearchReply, SearchRequest, State, StateRequest
from keepline.schemas.spaces import STILL_READING
from keepline.schemas.subjects import Scope


def check_space(name: object) -> None:
    """An empty name is refused, so that a variable which was never set does not put strangers together."""
    if not isinstance(name, str) or not name.strip() or jsontext.well_formed(name) != name:
        raise bad_request(f"the space is {quoted(name)}; it must be a name that is not blank")
    if name == ".":
        raise bad_request('the space "." stands for a repository only in `--space .`; give the space a name')
    if len(name.encode()) > MAX_NAME_BYTES:
        raise bad_request(f"the space's name {quoted(name)} is longer than the limit of {MAX_NAME_BYTES} bytes")


async def join(transport: Transport, scope: Scope, wanted: Join) -> None:
    """Raises `conflict` if the session is in another space. Joining again adds nothing."""
    state = await transport.ask(scope, "state", StateRequest(), State)
    if state.space is None:
        body = jsontext.dumps(wanted)
        event_id = f"space:{hashlib.sha256(body).hexdigest()[:24]}"
        seq = await transport.publish(scope, body, {headers.KIND: "space", headers.ID: event_id})
        state = await transport.ask(scope, "state", StateRequest(after=seq), State)
    if state.space is None:
        raise KeeplineError("unsupported_version", "a worker is too old for spaces; upgrade them all")
    if state.space != wanted.name:
        told = f"the session is in the space {quoted(state.space)}, so it cannot join {quoted(wanted.name)}"
        raise KeeplineError("conflict", f"{told}; start a new session")


async def search_space(transport: Transport, agent: str, space: str, query: str, limit: int) -> SearchReply:
    """Unlike a model's search, it waits until the space has been indexed. Each request waits a few seconds for that."""
    asked = SearchRequest(query=query, limit=limit, space=space)
    while True:
        reply = await transport.ask(Scope.named(agent, "_"), "search", asked, SearchReply)
        if not any(STILL_READING in warning for warning in reply.warnings):
            return reply

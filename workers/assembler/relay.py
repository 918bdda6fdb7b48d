"""Passing a request on to another replica, when this one's copy of a payload is damaged."""

from contextlib import suppress

from nats.aio.msg import Msg

from keepline.bus.requester import Requester
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError
from keepline.workers.runtime.peers import Peers
from keepline.workers.runtime.roll_call import Presence

# The subject on which the request first came.
SUBJECT_HEADER = "Keepline-Subject"

_ANSWER_SECONDS = 30
_NO_BETTER = ("corrupt", "behind", "diverged", "overloaded", "internal")


def relay_subject(assembler: Presence) -> str:
    return f"keepline.relay.{assembler.id}"


async def ask_other_replicas(requester: Requester, peers: Peers, request: Msg) -> bytes | None:
    """The first reply that is of use. Those who are asked do not pass the request on again."""
    # One that is not ready is asked last. It may still have the session, as when the log is full.
    for peer in sorted(peers.speaking("assembler"), key=lambda peer: bool(peer.unready)):
        with suppress(KeeplineError):
            named = {SUBJECT_HEADER: request.subject}
            reply = await requester.ask(relay_subject(peer), request.data, named, _ANSWER_SECONDS)
            if not reply.startswith(b'{"error"') or jsontext.loads_trusted(reply)["error"]["code"] not in _NO_BETTER:
                return reply
    return None

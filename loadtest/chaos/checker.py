"""What agents were told, against what can be read back. It uses nats-py and the public client, and no worker's code."""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import msgspec
import nats.errors
from nats.aio.client import Client as Connection
from nats.js import JetStreamManager
from nats.js.api import RawStreamMsg
from nats.js.errors import NotFoundError

from keepline.loadtest.chaos.agents import Agent


class Harm(msgspec.Struct):
    lost: int = 0
    doubled: int = 0
    out_of_order: int = 0
    never_published: int = 0

    def add(self, acked: Sequence[bytes], found: Sequence[bytes]) -> None:
        places, counts = {digest: place for place, digest in enumerate(acked)}, Counter(found)
        known = [places[digest] for digest in counts if digest in places]
        self.lost += len(places) - len(known)
        self.doubled += len(found) - len(counts)
        self.out_of_order += sum(later < earlier for earlier, later in pairwise(known))
        self.never_published += len(counts) - len(known)

    def __bool__(self) -> bool:
        return any(msgspec.structs.astuple(self))


async def served(agent: Agent) -> list[bytes]:
    """The hash of every ref, as an assembler serves it."""
    head = int((await agent.session.state()).head)
    return [hashlib.sha256(await agent.session.read_raw(str(ref))).digest() for ref in range(1, head + 1)]


async def logged(connection: Connection, streams: Sequence[str], agent: Agent) -> list[bytes]:
    """The hash of the agent's message at each sequence that was acknowledged, as a stream's leader has it."""
    found = []
    for seq in sorted(seq for _, seq in agent.acked):
        for stream in streams:
            message = await _message(connection.jsm(), stream, seq)
            if message and (message.subject or "").startswith(f"keepline.events.{agent.name}."):
                body = message.data or b""
                is_closer = (message.headers or {}).get("Keepline-Part", "").endswith("/end")
                found.append(bytes.fromhex(json.loads(body)["sha256"]) if is_closer else hashlib.sha256(body).digest())
                break
    return found


async def _message(manager: JetStreamManager, stream: str, seq: int) -> RawStreamMsg | None:
    while True:
        try:
            return await manager.get_msg(stream, seq)
        except NotFoundError:
            return None
        except nats.errors.Error:
            await asyncio.sleep(0.25)

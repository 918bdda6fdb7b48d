"""What agents were told, against what can be read back. It uses no worker's code, and trusts no stored hash."""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice, pairwise

import msgspec
import nats.errors
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg
from nats.js.api import AckPolicy, ConsumerConfig, RawStreamMsg
from nats.js.errors import NotFoundError

from keepline.loadtest.chaos.agents import Agent
from keepline.pipeline.store.reader import Store
from keepline.schemas.subjects import Scope

# Of each session, on each replica.
_REFS_ASKED_FOR = 250
_AT_ONCE = 500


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


async def served(agent: Agent, stores: Sequence[Store]) -> list[bytes]:
    """The hash of every ref in a replica's stores. Some refs, evenly spread, are read through its assembler instead."""
    head = int((await agent.session.state()).head)
    scope = Scope.named(agent.name, agent.session.name)
    events = islice((event for store in stores for event in store.events(scope)), head)
    found = [hashlib.sha256(event.body).digest() for event in events]
    for ref in range(len(found), 0, -(len(found) // _REFS_ASKED_FOR + 1)):
        found[ref - 1] = hashlib.sha256(await agent.session.read_raw(str(ref))).digest()
    return found


class Log:
    """What the EVENTS streams hold at the sequences that were acknowledged."""

    def __init__(self, connection: Connection, streams: Sequence[str]) -> None:
        self._jetstream = connection.jetstream()
        self._streams = streams
        self._digests: dict[tuple[str, int], bytes] = {}

    async def read_in_bulk(self) -> None:
        """This only saves time. What a consumer does not deliver is asked of the stream's leader later."""
        config = ConsumerConfig(ack_policy=AckPolicy.NONE, inactive_threshold=60, mem_storage=True, num_replicas=1)
        for stream in self._streams:
            with suppress(nats.errors.Error, TimeoutError):
                reader = await self._jetstream.pull_subscribe("", stream=stream, config=config.evolve())
                # Workers go on writing probes, so the consumer may never fall silent.
                seq, end = 0, (await self._jetstream.stream_info(stream)).state.last_seq
                while seq < end and (messages := await reader.fetch(_AT_ONCE)):
                    for message in messages:
                        self._note(message.metadata.sequence.stream, message)
                    # A damaged server may deliver the same messages again and again.
                    if seq >= (seq := messages[-1].metadata.sequence.stream):
                        break

    async def of(self, agent: Agent) -> list[bytes]:
        """In the order of the log."""
        found = []
        for seq in sorted(seq for _, seq in agent.acked):
            for stream in self._streams:
                if (agent.name, seq) not in self._digests and (message := await self._message(stream, seq)):
                    self._note(seq, message)
            if digest := self._digests.get((agent.name, seq)):
                found.append(digest)
        return found

    def _note(self, seq: int, message: Msg | RawStreamMsg) -> None:
        _, verb, agent, *_ = (message.subject or "").split(".")
        body = message.data or b""
        if verb == "events":
            is_closer = (message.headers or {}).get("Keepline-Part", "").endswith("/end")
            digest = bytes.fromhex(json.loads(body)["sha256"]) if is_closer else hashlib.sha256(body).digest()
            self._digests[agent, seq] = digest

    async def _message(self, stream: str, seq: int) -> RawStreamMsg | None:
        while True:
            try:
                return await self._jetstream.get_msg(stream, seq)
            except NotFoundError:
                return None
            except nats.errors.Error:
                await asyncio.sleep(0.25)

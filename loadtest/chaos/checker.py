"""What agents were told, against what can be read back. It uses no worker's code, and trusts no stored hash."""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice, pairwise

import msgspec
import nats.errors
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy, RawStreamMsg
from nats.js.errors import NotFoundError

from keepline.loadtest.chaos.agents import ChaosAgent
from keepline.loadtest.chaos.cluster import NODES
from keepline.pipeline.store.reader import Store
from keepline.schemas.subjects import Scope

# Of each session, on each replica.
_REFS_ASKED_FOR = 250
_AT_ONCE = 500
_MOST_CONSUMERS = 100
_STRETCH = 5000

# An agent, and a sequence in the stream that holds its session.
Place = tuple[str, int]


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


async def served(agent: ChaosAgent, stores: Sequence[Store]) -> list[bytes]:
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
        self._connection = connection
        self._jetstream = connection.jetstream()
        self._streams = streams
        self._digests: dict[Place, bytes] = {}

    async def read(self, acked: Mapping[Place, bytes]) -> None:
        """One server's copy may be damaged, so a stream holds what most of its servers hold."""
        for stream in self._streams:
            votes = Counter[tuple[Place, bytes]]()
            for server in NODES:
                votes.update(list((await self._copy_on(server, stream)).items()))
            self._digests.update(_majority(votes))
        doubtful = {seq for (agent, seq), digest in acked.items() if self._digests.get((agent, seq)) != digest}
        if not doubtful:
            return
        for stream in self._streams:
            self._digests.update(_majority(await self._ask_every_server(stream, doubtful)))

    def of(self, agent: ChaosAgent) -> list[bytes]:
        """In the order of the log."""
        found = (self._digests.get((agent.name, seq)) for seq in sorted(seq for _, seq in agent.acked))
        return [digest for digest in found if digest]

    async def _copy_on(self, server: str, stream: str) -> dict[Place, bytes]:
        """This only saves time. Where a damaged server stops delivering, or repeats itself, a stretch is left out."""
        config = ConsumerConfig(ack_policy=AckPolicy.NONE, inactive_threshold=60, mem_storage=True, num_replicas=1)
        config.deliver_policy, seq = DeliverPolicy.BY_START_SEQUENCE, 0
        copy: dict[Place, bytes] = {}
        for _ in range(_MOST_CONSUMERS):
            with suppress(nats.errors.Error, TimeoutError):
                # Workers go on writing probes, so the consumer may never fall silent.
                if seq >= (end := (await self._jetstream.stream_info(stream)).state.last_seq):
                    break
                rest = config.evolve(opt_start_seq=seq + 1)
                reader = await self._jetstream.pull_subscribe("", stream=stream, config=rest)
                # A consumer is placed on a server at random.
                if not (placed := (await reader.consumer_info()).cluster) or placed.leader != server:
                    continue
                with suppress(TimeoutError):
                    while seq < end and (messages := await reader.fetch(_AT_ONCE)):
                        if (last := messages[-1].metadata.sequence.stream) <= seq:
                            break
                        for message in messages:
                            copy.update(_entries(message.metadata.sequence.stream, message))
                        seq = last
                seq += _STRETCH
        return copy

    async def _ask_every_server(self, stream: str, seqs: set[int]) -> Counter[tuple[Place, bytes]]:
        """Only a stream's leader answers for single messages, so each server is given the lead in turn."""
        votes, asked = Counter[tuple[Place, bytes]](), set[str]()
        while len(asked) < len(NODES):
            with suppress(nats.errors.Error):
                if (leader := await self._leader(stream)) and leader not in asked:
                    copy = [entry for seq in seqs for entry in await self._entries_at(stream, seq)]
                    if leader == await self._leader(stream):
                        votes.update(copy)
                        asked.add(leader)
                await self._connection.request(f"$JS.API.STREAM.LEADER.STEPDOWN.{stream}", timeout=3)
            await asyncio.sleep(1)
        return votes

    async def _leader(self, stream: str) -> str | None:
        cluster = (await self._jetstream.stream_info(stream)).cluster
        return cluster.leader if cluster else None

    async def _entries_at(self, stream: str, seq: int) -> list[tuple[Place, bytes]]:
        try:
            return _entries(seq, await self._jetstream.get_msg(stream, seq))
        except NotFoundError:
            return []


def _majority(votes: Counter[tuple[Place, bytes]]) -> dict[Place, bytes]:
    return dict(entry for entry, count in votes.items() if count > len(NODES) / 2)


def _entries(seq: int, message: Msg | RawStreamMsg) -> list[tuple[Place, bytes]]:
    """The place and hash of the event that a message is or closes; nothing for a probe."""
    _, verb, agent, *_ = (message.subject or "").split(".")
    if verb != "events":
        return []
    body = message.data or b""
    is_closer = (message.headers or {}).get("Keepline-Part", "").endswith("/end")
    return [((agent, seq), bytes.fromhex(json.loads(body)["sha256"]) if is_closer else hashlib.sha256(body).digest())]

import asyncio
import json

import pytest

from keepline.bus.connection import connect
from keepline.bus.transport import Transport
from keepline.client import Client, KeeplineError
from keepline.loadtest.chaos.cluster import Cluster
from keepline.schemas.requests import FOLLOWING
from keepline.schemas.subjects import Scope
from keepline.workers.conditional import answer_following
from keepline.workers.jetstream.streams import Streams
from keepline.workers.settings import load_settings
from support.deployment import LossyLink, site, user

pytestmark = pytest.mark.anyio

LARGE = "several parts " * 100_000


async def texts(session):
    return [await session.read(str(ref)) for ref in range(1, int((await session.state()).head) + 1)]


async def test_a_replaced_process_cannot_follow_its_successor(client, name):
    old, new = client.session("agent", name), client.session("agent", name)
    seq = await old.publish(user("first"), if_seq=0)
    await client.session("agent", f"{name}-other").publish(user("another session does not count"))
    await new.publish(user("taken over"), if_seq=(await new.state()).seq)
    for stale in (seq, 0):
        for text in ("late", LARGE):
            with pytest.raises(KeeplineError, match="conflict"):
                await old.publish(user(text), if_seq=stale)
    await new.publish(user("undisturbed"), if_seq=(await new.state()).seq)
    assert await texts(new) == ["first", "taken over", "undisturbed"]


@pytest.mark.parametrize("text", ["small", LARGE], ids=["whole", "parts"])
async def test_one_of_many_racers_wins(client, name, text):
    sessions = [client.session("agent", name) for _ in range(4)]
    racing = (session.publish(user(f"{n} {text}"), if_seq=0) for n, session in enumerate(sessions))
    outcomes = await asyncio.gather(*racing, return_exceptions=True)
    (winner,) = (n for n, outcome in enumerate(outcomes) if isinstance(outcome, int))
    assert [outcome.code for outcome in outcomes if not isinstance(outcome, int)] == ["conflict"] * 3
    assert await texts(sessions[0]) == [f"{winner} {text}"]


@pytest.mark.parametrize(("text", "ack"), [("small", 1), (LARGE, 1), (LARGE, 3), (LARGE, 4)], ids=range(4))
async def test_a_lost_ack_is_no_conflict(stack, name, text, ack):
    async with LossyLink(stack.port) as link, Client.connect(link.url) as client:
        session = client.session("agent", name)
        seq = await session.publish(user("first"))
        link.lose_acks(ack)
        seq = await session.publish(user(text), if_seq=seq)
        await session.publish(user("last"), if_seq=seq)
        assert link.lost == 1
        assert await texts(session) == ["first", text, "last"]


async def test_a_rivals_equal_event_is_not_taken_for_ones_own(stack, session, name):
    await session.publish(user("same"), id="same", if_seq=0)
    async with LossyLink(stack.port) as link, Client.connect(link.url) as client:
        link.lose = lambda data: b"wrong last sequence" in data and not link.lost
        with pytest.raises(KeeplineError, match="conflict"):
            await client.session("agent", name).publish(user("same"), id="same", if_seq=0)
        assert link.lost == 1


async def test_a_successor_cuts_off_an_event_between_its_parts(stack, session, name):
    async with LossyLink(stack.port) as link, Client.connect(link.url, reconnect_time_wait=0.25) as client:
        taken_over = asyncio.Event()
        link.lose_acks(2)
        lose_ack = link.lose
        link.lose = lambda data: lose_ack(data) or (link.lost and not taken_over.is_set())
        old = asyncio.create_task(client.session("agent", name).publish(user(LARGE), if_seq=0))
        while not link.lost:
            await asyncio.sleep(0.01)
        await session.publish(user("taken over"), if_seq=(await session.state()).seq)
        taken_over.set()
        with pytest.raises(KeeplineError, match="conflict"):
            await old
    assert await texts(session) == ["taken over"]


async def test_a_stray_ack_does_not_move_the_session_on(stack, session, name):
    seq = await session.publish(user("first"))
    connection = await connect(stack.url)
    await connection.request(f"keepline.events.agent.{name}", b'{"stream":"EVENTS", "seq":1}', 30)
    await connection.close()
    await session.publish(user("second"), if_seq=seq)
    assert await texts(session) == ["first", "second"]


@pytest.mark.parametrize("bad", [-1, "3", 1.0, 2**64])
async def test_a_bad_condition_is_refused(session, bad):
    with pytest.raises(KeeplineError, match="bad_request: if_seq"):
        await session.publish(user("x"), if_seq=bad)


async def test_without_a_worker_a_lost_ack_is_reported_as_unknown(tmp_path):
    with site(tmp_path) as server:
        async with LossyLink(server.port) as link:
            connection = await connect(link.url)
            await Streams(connection, load_settings()).ensure()
            transport, scope = Transport(connection, 3), Scope("a", "s")
            link.lose_acks(1)
            with pytest.raises(KeeplineError, match=r"unavailable.*whether an earlier attempt was stored"):
                await transport.publish(scope, b"{}", {}, 0)
            with pytest.raises(KeeplineError, match="conflict"):
                await transport.publish(scope, b"{}", {}, 0)
            await connection.close()


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, shards=1) as running:
        yield running


async def test_on_a_cluster_only_the_first_of_racing_writers_succeeds(cluster):
    connections = [await connect(url) for url in cluster.urls.values()]
    try:
        streams, scope = Streams(connections[0], load_settings(shard=0, streams_replicas=3)), Scope("a", "s")
        await streams.ensure()

        async def answer(request):
            await request.respond(await answer_following(streams, request))

        await connections[0].subscribe(scope.subject(FOLLOWING, 0), cb=answer)
        transports = [Transport(connection, 60) for connection in connections]
        for _ in range(30):
            seq = await streams.last_seq(streams.events, scope.subject("events", 0))
            between = await transports[0].publish(Scope("a", "other"), b"{}", {})
            racing = (one.publish(scope, json.dumps(n).encode(), {}, seq) for n, one in enumerate(transports))
            outcomes = await asyncio.gather(*racing, return_exceptions=True)
            winner = int((await streams.get(streams.events, seq=between + 1)).body)
            assert outcomes.pop(winner) == between + 1
            assert [outcome.code for outcome in outcomes] == ["conflict"] * 2
            with pytest.raises(KeeplineError, match="nothing was added"):
                await transports[winner].publish(scope, b"{}", {}, seq)
    finally:
        for connection in connections:
            await connection.close()

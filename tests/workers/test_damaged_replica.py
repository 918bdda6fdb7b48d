"""A reader gets every message of a replicated stream, even if one server has lost some from the middle or the start."""

from functools import partial

import anyio
import pytest

from keepline.loadtest.chaos.disk import damage_tail
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream.ordered import each_message
from keepline.workers.jetstream.streams import through_election
from support.clusters import hand_over
from support.operating import PATIENCE, on_streams

pytestmark = pytest.mark.slow

# A server starts a new file every 8 MB, so this many make two.
EVENTS, BODY = 24, b"x" * 500_000
# Each reader's consumer is placed on one of the three servers at random.
READERS = 12


def zero_the_tail(folder):
    damage_tail(folder, "EVENTS", zeroed=True)


def lose_the_first_file(folder):
    for path in folder.glob("jetstream/*/streams/EVENTS/msgs/1.*"):
        path.unlink()


async def publish(streams):
    send = partial(streams.publish, Scope("coder", "s").subject("events"), BODY)
    return [await through_election(send) for _ in range(EVENTS)]


async def read_all(streams, end):
    found = []
    await each_message(streams, "EVENTS", end, lambda message: found.append(message.seq))
    return found


@pytest.mark.parametrize("damage", [zero_the_tail, lose_the_first_file])
def test_no_reader_skips_what_one_server_has_lost(cluster, damage):
    async def check(streams):
        with anyio.fail_after(4 * PATIENCE):
            stored = await publish(streams)
            await cluster.until_whole()
            victim = await cluster.leader()
            await hand_over(cluster, streams, lambda leader: leader != victim)
            cluster.supervisor.stop(victim, seconds=0)
            damage(cluster.folder(victim))
            cluster.start(victim)
            await cluster.until_whole()
            stored += await publish(streams)
            # A gap that every server has, as `forget` leaves, must not stop a reader.
            await streams.api("STREAM.MSG.DELETE.EVENTS", {"seq": stored.pop(-3), "no_erase": True})
            await cluster.until_whole()

            for is_wanted in (lambda leader: leader != victim, lambda leader: leader == victim):
                await hand_over(cluster, streams, is_wanted)
                for _ in range(READERS):
                    assert await read_all(streams, stored[-1]) == stored

    on_streams(cluster, check)

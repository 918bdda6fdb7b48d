"""Steering a three-node cluster."""

from functools import partial

import anyio

from keepline.workers.jetstream.streams import through_election


async def hand_over(cluster, streams, is_wanted):
    while not ((leader := await cluster.leader()) and is_wanted(leader)):
        if leader:
            await through_election(partial(streams.api, "STREAM.LEADER.STEPDOWN.EVENTS"))
        await anyio.sleep(0.5)

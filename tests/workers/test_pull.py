"""A pull request that the server drops without a status."""

import asyncio

import anyio
import nats
import pytest

from keepline.bus.requester import NoAnswer
from keepline.workers.jetstream.pull import Puller
from keepline.workers.jetstream.streams import Streams
from keepline.workers.settings import Settings

pytestmark = pytest.mark.anyio


async def room():
    return 100


async def ignore(_):
    pass


async def test_a_busy_consumer_is_pulled_again_when_a_request_ends_without_a_status(stack, name):
    """A subscriber stands in for the consumer: it answers each request with one message, and never with a status."""
    connection, requests = await nats.connect(stack.url), []

    async def deliver(request):
        requests.append(request.reply)
        await connection.publish(request.reply, b"event", reply="ack")

    await connection.subscribe(f"$JS.API.CONSUMER.MSG.NEXT.NONE.{name}", cb=deliver)
    puller = Puller(Streams(connection, Settings()), "NONE", name, ignore)
    pulling = asyncio.create_task(puller.run(room, ignore))
    with anyio.fail_after(30):
        while len(requests) < 3 and not pulling.done():
            await asyncio.sleep(0.05)
    puller.stop("enough")
    with pytest.raises(NoAnswer, match="enough"):
        await pulling
    await connection.close()

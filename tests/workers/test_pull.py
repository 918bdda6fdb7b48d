"""A pull request that the server drops without a status, or that expires before its messages are taken."""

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


@pytest.mark.slow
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


async def test_no_more_is_asked_for_while_a_slow_receiver_has_messages_waiting(stack, name):
    """The stand-in answers each request with three messages. Taking them outlasts the request."""
    connection, taken, taken_at_request = await nats.connect(stack.url), [], []

    async def deliver(request):
        taken_at_request.append(len(taken))
        for _ in range(3):
            await connection.publish(request.reply, b"event", reply="ack")

    async def take_slowly(message):
        taken.append(message)
        await asyncio.sleep(1.3)

    await connection.subscribe(f"$JS.API.CONSUMER.MSG.NEXT.NONE.{name}", cb=deliver)
    puller = Puller(Streams(connection, Settings()), "NONE", name, take_slowly)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(puller.run, room, ignore)
        with anyio.fail_after(30):
            while len(taken_at_request) < 2:
                await asyncio.sleep(0.05)
        tasks.cancel_scope.cancel()
    assert taken_at_request[:2] == [0, 3]
    await connection.close()

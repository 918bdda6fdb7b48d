import asyncio
import inspect
from contextlib import suppress

import anyio
import nats.errors
import pytest
from nats.aio.client import Client

from keepline.bus.connection import SteadyConnection, connect, drain, skip_the_queue
from keepline.workers.runtime.loop import run_loop

OVERRIDDEN = [
    name for name, value in vars(SteadyConnection).items() if inspect.isfunction(value) and name != "__init__"
]


@pytest.mark.parametrize("name", OVERRIDDEN)
def test_nats_py_still_has_and_uses_each_private_method_that_is_overridden(name):
    theirs, ours = getattr(Client, name), getattr(SteadyConnection, name)
    assert list(inspect.signature(theirs).parameters) == list(inspect.signature(ours).parameters)
    assert inspect.iscoroutinefunction(theirs) == inspect.iscoroutinefunction(ours)
    assert f".{name}(" in inspect.getsource(Client) + inspect.getsource(inspect.getmodule(type(Client()._ps)))


@pytest.mark.parametrize("name", ["_error_cb", "_pending", "_pending_data_size", "_subs", "_transport"])
def test_nats_py_still_has_each_private_attribute_that_is_read(name):
    assert hasattr(Client(), name)


@pytest.mark.anyio
@pytest.mark.parametrize("turns", range(4))
async def test_closing_as_the_connection_breaks_does_not_cancel_the_caller(stack, turns):
    connection = await connect(stack.url)
    await connection.force_reconnect()
    for _ in range(turns):
        await asyncio.sleep(0)
    closing = asyncio.create_task(connection.close())
    await asyncio.wait([closing])
    assert not closing.cancelled()
    assert connection.is_closed


@pytest.mark.anyio
async def test_a_caller_that_is_cancelled_while_closing_stays_cancelled(stack):
    connection = await connect(stack.url)
    closing = asyncio.create_task(connection.close())
    await asyncio.sleep(0)
    closing.cancel()
    await asyncio.wait([closing])
    assert closing.cancelled()
    connection._transport.close()
    await connection._transport.wait_closed()


@pytest.mark.anyio
async def test_a_flush_returns_only_when_the_server_has_all_that_came_before_it(stack):
    connection = await connect(stack.url)
    try:
        echoes = await connection.subscribe(connection.new_inbox())
        # The echoes are too large to arrive in the same read as a pong that has overtaken them.
        for _ in range(4):
            await connection.publish(echoes.subject, b"x" * 900_000)
        await connection.flush()
        assert echoes.pending_msgs == 4
    finally:
        await connection.close()


@pytest.mark.anyio
async def test_messages_that_skip_the_queue_come_in_order_and_a_failing_callback_stops_nothing(stack):
    taken, troubles = [], []

    async def take(message):
        taken.append((message.data, message.headers, subscription.pending_msgs))
        if message.data == b"1":
            raise ValueError("bad message")

    connection = await connect(stack.url, on_trouble=troubles.append)
    try:
        subscription = await connection.subscribe(connection.new_inbox(), cb=take)
        skip_the_queue(connection, subscription)
        for body, headers in ((b"1", None), (b"2", {"Name": "value"}), (b"3", None)):
            await connection.publish(subscription.subject, body, headers=headers)
        await connection.flush()
        await drain(subscription)
        await connection.publish(subscription.subject, b"4")
        await connection.flush()
        assert taken == [(b"1", None, 0), (b"2", {"Name": "value"}, 0), (b"3", None, 0)]
        assert troubles == ["bad message"]
    finally:
        await connection.close()


@pytest.mark.parametrize("turns", range(4))
def test_on_uvloop_writing_as_the_socket_closes_is_no_error(stack, turns):
    """Its socket refuses writes from the moment that it closes, which is before nats-py has noticed."""

    async def main():
        connection = await connect(stack.url)
        try:
            connection._transport._io_writer.transport.abort()
            for _ in range(turns):
                await asyncio.sleep(0)
            for _ in range(4):
                with suppress(nats.errors.Error):
                    await connection.publish("anything", b"x")
                    await connection.flush(1)
            with anyio.fail_after(60):
                while not (connection.stats["reconnects"] and connection.is_connected):
                    await asyncio.sleep(0.01)
            await connection.flush()
        finally:
            await connection.close()

    run_loop(main)

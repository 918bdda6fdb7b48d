import anyio
import pytest

from keepline.bus.connection import connect
from keepline.bus.requester import NoAnswer
from keepline.workers import log_guard
from keepline.workers.jetstream.streams import Streams
from keepline.workers.settings import load_settings

pytestmark = pytest.mark.anyio


async def test_a_server_that_is_only_slow_to_one_worker_is_not_called_stalled(shared, monkeypatch):
    monkeypatch.setattr(log_guard, "_LOOK_SECONDS", 0.01)
    connection, silences = await connect(shared.url), []
    streams = Streams(connection, load_settings(url=shared.url))

    async def stay_silent(_):
        silences.append(1)
        raise NoAnswer("no answer in time")

    monkeypatch.setattr(streams.manager, "stream_info", stay_silent)
    try:
        calls_for_a_restart = await connection.subscribe(log_guard.STALLED_SUBJECT)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(log_guard.LogGuard(streams, streams.events, streams.close_events).run)
            while len(silences) < 10:
                await anyio.sleep(0.01)
            tasks.cancel_scope.cancel()
        await connection.flush()
        assert calls_for_a_restart.pending_msgs == 0
    finally:
        await connection.close()

"""The externalizer serves a bystander before it has stored the huge event that came first."""

import pytest

from keepline.bus.connection import connect
from keepline.pipeline.store.files import StoreFiles
from keepline.workers.externalizer.worker import Externalizer
from keepline.workers.jetstream.streams import Streams
from keepline.workers.settings import Settings
from support.stream_logs import A, B, Log

pytestmark = pytest.mark.anyio


async def test_a_small_event_is_stored_with_the_first_part_of_a_huge_one(stack, tmp_path):
    log, connection = Log(), await connect(stack.url)
    for number in range(3):
        log.upload(A, f"huge {number}", id=str(number))
    log.say(B, "meanwhile")
    log.say(A, "afterwards")
    with StoreFiles(tmp_path, write=True) as files:
        externalizer = Externalizer(Streams(connection, Settings()), files, emits=False)
        externalizer.events.buffer.extend(log.events)
        externalizer.tags.buffer.extend(log.tags)
        heads = []
        while externalizer.events.buffer:
            await externalizer._commit(externalizer._next_batch())
            heads.append([externalizer.store.ledger(scope).head for scope in (A, B)])
        assert (heads[0], heads[-1]) == ([1, 1], [4, 1])
        assert externalizer.store.progress().events == log.events[-1].position
    await connection.close()

"""Reading TAGS from its start again, and waiting for a tag that cannot come."""

import anyio
import pytest

from keepline.bus.connection import connect
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.writer import commit
from keepline.schemas.stream_messages import Position, StreamMessage
from keepline.schemas.subjects import Scope
from keepline.workers.classifier import retag
from keepline.workers.externalizer.worker import Externalizer
from keepline.workers.jetstream.streams import Streams
from keepline.workers.runtime.health import why_unready
from keepline.workers.settings import Settings
from support.stream_logs import Log, apply, said

pytestmark = pytest.mark.anyio


async def test_a_commit_in_flight_does_not_undo_starting_over(stack, tmp_path, caplog):
    connection = await connect(stack.url)
    with StoreFiles(tmp_path, write=True) as files:
        with commit(files) as batch:
            batch.progress.tags = Position(10**9)
        externalizer = Externalizer(Streams(connection, Settings()), files)
        async with anyio.create_task_group() as tasks, externalizer._committing:
            tasks.start_soon(externalizer._same_tags)
            with anyio.fail_after(60):
                while "tags were lost" not in caplog.text:
                    await anyio.sleep(0.01)
            # How a commit that began before the loss was found ends.
            externalizer._tags_start_over = False
        assert externalizer.store.progress().tags == Position()
    await connection.close()


@pytest.mark.slow
async def test_a_worker_is_unready_while_no_tag_fits_one_of_its_events(stack, session, tmp_path, monkeypatch):
    monkeypatch.setattr(retag, "_EVERY_SECONDS", 0.1)
    seq = await session.publish(said("what the log has"))
    scope, connection = Scope(session.agent, session.name), await connect(stack.url)
    with StoreFiles(tmp_path, write=True) as files, anyio.fail_after(60):
        apply(files, [StreamMessage(seq, 1, scope.subject("events"), {}, said("what a damaged server gave"))])
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(retag.ask_for_missing_tags, Streams(connection, Settings()), Store(files), lambda: True)
            while f"event at sequence {seq}" not in why_unready():
                await anyio.sleep(0.05)
            log = Log()
            log.forget(scope)
            apply(files, [log.events[0]._replace(seq=seq + 1)])
            while "no tag fits" in why_unready():
                await anyio.sleep(0.05)
            tasks.cancel_scope.cancel()
    await connection.close()

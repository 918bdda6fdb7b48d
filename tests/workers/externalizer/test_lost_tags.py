"""Reading TAGS from its start again, while a commit is under way."""

import anyio
import pytest

from keepline.bus.connection import connect
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.writer import commit
from keepline.schemas.stream_messages import Position
from keepline.workers.externalizer.worker import Externalizer
from keepline.workers.jetstream.streams import Streams
from keepline.workers.settings import Settings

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

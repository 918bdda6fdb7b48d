"""The floor's other end, a process of its own: it answers a number with that many bytes."""

import asyncio
import os
import sys
from functools import lru_cache

from nats.aio.msg import Msg

from keepline.bus.connection import connect
from keepline.workers.runtime.loop import run_loop

_filler = lru_cache(maxsize=8)(os.urandom)


async def _serve() -> None:
    connection = await connect(os.environ["KEEPLINE_URL"])

    async def answer(message: Msg) -> None:
        await connection.publish(message.reply, _filler(min(int(message.data or 0), connection.max_payload)))

    await connection.subscribe(sys.argv[1], cb=answer)
    await asyncio.Event().wait()


if __name__ == "__main__":
    run_loop(_serve)

"""`store`: the disk that long sessions take, with all that assemblers save beside them."""

import asyncio
from pathlib import Path

from keepline.client.events import encode
from keepline.loadtest.speed import timing
from keepline.loadtest.speed.agent import Agent
from keepline.loadtest.speed.bench import Bench
from keepline.loadtest.speed.failures import expect

_SESSIONS = 4


async def store(bench: Bench) -> None:
    stack, published = bench.stack, 0
    assert stack

    async def work(agent: Agent) -> None:
        nonlocal published
        messages = agent.script.opening
        while agent.events < bench.sizes.store_events:
            messages = messages + agent.script.step()
            await agent.publish(messages)
            agent.check(await agent.assemble())
            published += sum(len(encode(message)) for message in messages)
            messages = []
        await agent.audit()
        # Only a search makes the index. The opening's last message ends with a number of its own.
        number = agent.script.opening[-1]["content"].rpartition("\n")[2]
        expect((await agent.session.search(number)).hits, "a search does not find the first request")

    bench.say(f"taking turns in {_SESSIONS} sessions, until each has {bench.sizes.store_events:,} events")
    await timing.for_each((bench.agent(f"store-{at}", bench.sizes.budget) for at in range(_SESSIONS)), work, _SESSIONS)
    # An assembler writes what it has yet to save when it stops.
    await asyncio.to_thread(stack.stop, "assembler")
    bench.result.add("the store's folder / bytes published", _disk_bytes(stack.store) / published, at_most=2)
    stack.start("assembler")
    bench.result.add("NATS streams / bytes published", _disk_bytes(stack.data / "nats") / published)
    bench.result.add("published", published / 1e6, "MB")


def _disk_bytes(folder: Path) -> int:
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*") if path.is_file())

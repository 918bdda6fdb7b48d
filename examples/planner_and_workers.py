"""A planner with two workers. Needs `keepline up --config examples/team.toml` and OPENAI_API_KEY.

python examples/planner_and_workers.py my-session "Should we store times as UTC or as local time?"
"""

import asyncio
import os
import sys

from openai import AsyncOpenAI

from keepline.client import Client, Session

MODEL = os.environ.get("OPENAI_MODEL", "gpt-4o")
BUDGET = 8000
BRIEFS = {"for": "Make the case for the first option.", "against": "Make the case against the first option."}


async def think(openai: AsyncOpenAI, session: Session) -> str:
    """Ask the model until it stops calling keepline's tools."""
    while True:
        context = await session.assemble(BUDGET, model=MODEL)
        reply = await openai.chat.completions.create(model=MODEL, **context.request)
        await session.publish(reply)
        if not await session.answer(reply):
            return reply.choices[0].message.content or ""


async def work(openai: AsyncOpenAI, planner: Session, side: str, task: str) -> None:
    # The worker starts with the planner's system text and constraints, and none of its conversation.
    # With `follow`, it also gets any rule that the user gives the planner later.
    worker = await planner.child(task=task, agent="worker", follow=True)
    await think(openai, worker)
    # The planner gets one line. It reads the report with keepline_expand if it wants to.
    await worker.share(to=planner, note=f"the case {side}")


async def main(session_name: str, question: str) -> None:
    url = os.environ.get("KEEPLINE_URL", "nats://127.0.0.1:4222")
    async with AsyncOpenAI() as openai, Client.connect(url) as client:
        planner = client.session("planner", session_name)
        await planner.publish({"role": "system", "content": "You advise an engineering team."}, id="system")
        await planner.publish({"role": "user", "content": "Never recommend a paid service."}, id="rule")
        await planner.publish({"role": "user", "content": question})
        await asyncio.gather(*(work(openai, planner, side, f"{question}\n{brief}") for side, brief in BRIEFS.items()))
        await planner.publish({"role": "user", "content": "Read both reports, then decide."}, origin="host")
        print(await think(openai, planner))


asyncio.run(main(*sys.argv[1:]))

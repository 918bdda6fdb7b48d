import pytest
from agents import Agent, OpenAIResponsesModel, RunConfig, Runner, function_tool
from openai import AsyncOpenAI

from keepline.client.integrations.connections import connections
from keepline.client.integrations.openai_agents import attach
from support.long_run import ERROR, holds, last_text, migrate
from support.operating import PATIENCE, said
from support.provider_stand_in import Reply, provider_stand_in

pytestmark = pytest.mark.anyio


@pytest.mark.slow
async def test_an_agent_follows_its_planner_and_shares_with_it_alone(stack, client, name):
    planner = client.session("planner", f"{name}-plan")
    await planner.publish(said("Never touch the table ledger_archive."))
    script = [
        Reply(calls=[("migrate", {"tenant": "acme"})]),
        Reply(calls=[("keepline_share", {"to": "planner", "note": "it fails"})]),
        Reply(calls=[("keepline_share", {"to": "worker-2", "note": "it fails"})]),
    ]
    with provider_stand_in(script) as provider:
        async with AsyncOpenAI(base_url=provider.base_url + "/v1", api_key="none") as sdk:
            agent = Agent("worker-1", model=OpenAIResponsesModel("gpt-4o", sdk), tools=[function_tool(migrate)])
            options = {"follow": planner, "share_with": [planner], "timeout": PATIENCE}
            attach(agent, budget=8000, session=name, url=stack.url, **options)
            try:
                await Runner.run(agent, "Migrate acme.", run_config=RunConfig(tracing_disabled=True))
            finally:
                connections.close()
    assert holds(provider.requests[-1], "Never touch the table ledger_archive.")
    assert [await planner.read(ref) for ref in await planner.received()] == [ERROR]
    assert "it must be one of planner" in last_text(provider.requests[-1])
    assert (await client.session("worker-2", name).state()).head == "0"

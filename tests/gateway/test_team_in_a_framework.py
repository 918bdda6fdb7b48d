"""A planner and three workers in Pydantic AI, for which keepline has no integration. They only set headers."""

import asyncio
import json
import re

import pytest
from openai import AsyncOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from keepline.ops.stack import Stack
from support.gateway import gateway
from support.provider_stand_in import Reply
from support.streaming_stand_in import streaming_stand_in
from support.teams import TEAMS, settings_in

RULE, LIFTED = "Never restart a service on a Friday.", "You may restart a service on a Friday after all."
SERVICES = ("mail", "billing", "search")
PAGES = 6


def model(request):
    """It knows only what its request holds."""
    messages, text = request["messages"], json.dumps(request["messages"])
    if "You plan" in messages[0]["content"]:
        if not (shared := re.findall(r"keepline ref (\d+): shared by", text)):
            return Reply("Noted.")
        if found := re.findall(r"The \w+ log ends in error \d+", text):
            return Reply("; ".join(sorted(set(found))))
        return Reply(calls=[("keepline_expand", {"ref": ref}) for ref in shared])
    service, read = re.search(r"Check (\w+)", text)[1], text.count("log ends in error")
    if read < PAGES:
        return Reply(calls=[("read_log", {"service": service, "page": read})])
    if "Shared ref" not in text:
        return Reply(calls=[("keepline_share", {"to": "planner", "note": f"the last page for {service}"})])
    return Reply("Restarted." if LIFTED in text or RULE not in text else "Left running.")


def read_log(service: str, page: int) -> str:
    return f"The {service} log ends in error {page}"


@pytest.fixture
def stack(tmp_path):
    with Stack(tmp_path / "data", environment=settings_in(tmp_path)) as running:
        yield running


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_planner_and_three_workers_share_results_and_follow_a_rule_and_its_lifting(stack):
    Agent.instrument_all(False)
    with streaming_stand_in(model) as provider, gateway(stack.url, provider.base_url, teams=TEAMS) as url:
        async with AsyncOpenAI(base_url=f"{url}/v1", api_key="made-up", max_retries=0) as sdk:
            gpt = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=sdk))

            def agent(name, instructions, tools=(), **more):
                headers = {"Keepline-Agent": name, "Keepline-Session": "outage", **more}
                return Agent(gpt, instructions=instructions, tools=tools, model_settings={"extra_headers": headers})

            ties = {"Keepline-Parent": "outage", "Keepline-Parent-Agent": "planner", "Keepline-Share-With": "planner"}
            planner = agent("planner", "You plan.")
            workers = [agent(f"worker-{n}", "You check services.", [read_log], **ties) for n in (1, 2, 3)]

            plan = await planner.run(f"The cellar is flooded. {RULE}")
            runs = await asyncio.gather(*(one.run(f"Check {it}.") for one, it in zip(workers, SERVICES, strict=True)))
            assert [run.output for run in runs] == ["Left running."] * 3
            before = provider.requests[1:]

            plan = await planner.run(LIFTED, message_history=plan.all_messages())
            assert plan.output == "; ".join(f"The {service} log ends in error 5" for service in sorted(SERVICES))

            pairs = zip(workers, runs, strict=True)
            runs = await asyncio.gather(*(one.run("Go on.", message_history=run.all_messages()) for one, run in pairs))
            assert [run.output for run in runs] == ["Restarted."] * 3

    def heard(request):
        return re.findall(f"{RULE}|{LIFTED}|cellar", json.dumps(request))

    # A request for each page, one that shares, and one that answers.
    assert [*map(heard, before)] == [[RULE]] * 3 * (PAGES + 2)
    assert [*map(heard, provider.requests[-3:])] == [[RULE, LIFTED]] * 3
    assert not any(b"keepline" in run.all_messages_json() for run in (plan, *runs))
    assert not any(name.startswith("keepline") for seen in provider.seen for name in seen.headers)
    assert provider.refusals == []

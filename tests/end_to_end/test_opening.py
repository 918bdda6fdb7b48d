"""Through a real server, the client and the providers' own SDKs."""

import json

import pytest
from anthropic import Anthropic
from openai import OpenAI
from typer.testing import CliRunner

from keepline.cli.main import app
from keepline.client import BlockingClient
from keepline.schemas.errors import KeeplineError
from support.provider_stand_in import Reply, provider_stand_in
from support.startup_kit import many_facts, many_tools, own_tools


@pytest.fixture
def agent(stack):
    with BlockingClient.connect(stack.url) as client:
        yield client


@pytest.mark.parametrize(
    ("format", "model"), [("openai-chat", "gpt-4o"), ("anthropic", "claude-fable-5-1"), ("openai-responses", "gpt-5.4")]
)
def test_a_model_loads_a_tool_and_the_provider_accepts_every_request(agent, name, format, model):
    session = agent.session("agent", name, format=format)
    session.set_tools(many_tools())
    session.set_memory(many_facts())
    session.publish({"role": "user", "content": "Merge the branch in the box marked zq7x."})
    script = [
        Reply(thinking="I need a tool.", calls=[("keepline_load_tools", {"query": "merge a branch"})]),
        Reply(thinking="And another.", calls=[("keepline_load_tools", {"names": "list_sensor, export_recipe"})]),
    ]
    with (
        provider_stand_in(script) as provider,
        OpenAI(base_url=provider.base_url + "/v1", api_key="none") as openai,
        Anthropic(base_url=provider.base_url, api_key="none") as anthropic,
    ):
        for _ in range(3):
            context = session.assemble(32_000, model=model)
            if format == "anthropic":
                reply = anthropic.messages.create(model=model, max_tokens=100, **context.request)
            else:
                api = openai.responses if format == "openai-responses" else openai.chat.completions
                reply = api.create(model=model, **context.request)
            session.publish(reply)
            session.answer(reply)
            assert context.warnings == []
    first, _, last = provider.requests
    assert own_tools(first) == []
    assert {"merge_branch", "list_sensor", "export_recipe"} <= set(own_tools(last))
    assert "locker number 7 " in json.dumps(last)
    assert format != "anthropic" or "I need a tool." in json.dumps(last)


@pytest.mark.parametrize("arguments", [{}, {"names": 7}, {"names": ["a"] * 99}, {"query": "x" * 5000}, "{"])
def test_a_models_mistake_is_explained_to_it(agent, name, arguments):
    session = agent.session("agent", name)
    session.set_tools(many_tools())
    assert session.run_tool("keepline_load_tools", arguments).startswith("Error: ")


def test_weigh_and_report_on_a_live_session(stack, agent, name, tmp_path):
    def run(*arguments):
        return CliRunner().invoke(app, [*arguments, "--budget", "16000", "--url", stack.url], catch_exceptions=False)

    session = agent.session("agent", name)
    session.set_tools(many_tools())
    session.publish({"role": "user", "content": "Is 1 < 2?"})
    assert json.loads(run("weigh", "agent", name, "--json").stdout)["tokens"] == session.assemble(16_000).tokens
    run("report", "agent", name, "-o", str(tmp_path / "report.html"))
    assert "Is 1 &lt; 2?" in (tmp_path / "report.html").read_text(encoding="utf-8")
    with pytest.raises(KeeplineError, match="cannot be written"):
        run("report", "agent", name, "-o", str(tmp_path))
    with pytest.raises(KeeplineError, match="has no events"):
        run("report", "agent", "no such session", "-o", str(tmp_path / "none.html"))

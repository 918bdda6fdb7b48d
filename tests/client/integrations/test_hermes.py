"""Hermes pins packages that the other frameworks need newer, so it runs in an environment of its own:

python -m venv DIR && DIR/bin/pip install '.[hermes]' 'hermes-agent[anthropic]'
HERMES_PYTHON=DIR/bin/python pytest tests/client/integrations
"""

import inspect
import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from support import hermes_host, long_run
from support.long_run import CONSTRAINT, SYSTEM, LongRun, holds
from support.provider_stand_in import Reply, provider_stand_in
from support.streaming_stand_in import streaming_stand_in

pytestmark = pytest.mark.skipif("HERMES_PYTHON" not in os.environ, reason="HERMES_PYTHON is not set")

EXAMPLE = Path(__file__).parents[3] / "examples" / "hermes_config.yaml"
TOOLS = [
    {
        "name": tool.__name__,
        "description": tool.__doc__,
        "parameters": {
            "type": "object",
            "properties": {key: {"type": "string"} for key in inspect.signature(tool).parameters},
        },
    }
    for tool in long_run.TOOLS
]
NO_TOOL_SEARCH = {"tools": {"tool_search": {"enabled": "off"}}}
CALLS = [
    (long_run.load_skill, {"name": "migrations"}),
    (long_run.migrate, {"tenant": "acme"}),
    *((long_run.open_module, {"path": f"billing/module_{n}.py"}) for n in range(200)),
]
RESULTS = {json.dumps([tool.__name__, given], sort_keys=True): tool(**given) for tool, given in CALLS}


@pytest.fixture
def hermes(stack, name, tmp_path):
    def run(
        provider,
        turns=(CONSTRAINT,),
        tools=TOOLS,
        keepline=(),
        config=(),
        provider_name="custom",
        dies_in=None,
        **agent,
    ):
        settings = yaml.safe_load(EXAMPLE.read_text()) | {"model": {"context_length": 128_000}} | dict(config)
        settings["keepline"] |= {"url": stack.url, **dict(keepline)}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
        agent = {
            "base_url": provider.base_url + "/v1",
            "provider": provider_name,
            "model": "gpt-4o",
            "session_id": name,
            **agent,
        }
        job = {"agent": agent, "system": SYSTEM, "turns": turns, "tools": tools, "results": RESULTS}
        job["dies_in"] = dies_in
        kept = {key: os.environ[key] for key in ("PATH", "PYTHONPATH") if key in os.environ}
        done = subprocess.run(
            [Path(os.environ["HERMES_PYTHON"]).absolute(), "-P", hermes_host.__file__],
            input=json.dumps(job),
            env=kept | {"HERMES_HOME": str(tmp_path), "HOME": str(tmp_path), "HERMES_DISABLE_LAZY_INSTALLS": "1"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == (9 if dies_in else 0), done.stderr
        return None if dies_in else json.loads(done.stdout.splitlines()[-1])

    return run


def test_200_steps(hermes, name, logged):
    run = LongRun()
    with provider_stand_in(run) as provider:
        (result,) = hermes(provider)
    run.check(provider, "openai-chat")
    events, session = logged("hermes", name)
    assert [event.kind for event in events] == ["tools"] + ["message"] * 401
    assert session.read("head") == result["final_response"]


def test_anthropic_with_thinking_over_two_turns(hermes, name, logged):
    run = LongRun(40, thinking=True)
    with provider_stand_in(run) as provider:
        options = {"api_mode": "anthropic_messages", "base_url": provider.base_url, "model": "claude-opus-5-5"}
        results = hermes(provider, [CONSTRAINT, "Thanks."], keepline={"budget": 9000}, **options)
    assert [result["error"] for result in results] == [None, None]
    del provider.requests[40:]
    run.check(provider, "anthropic", 9000)
    assert "rewind" not in [event.kind for event in logged("hermes", name)[0]]


def test_the_responses_api_with_deferred_tools(hermes, name, logged):
    with streaming_stand_in(long_run.DEFERRED_SCRIPT) as provider:
        options = {"api_mode": "codex_responses", "model": "gpt-5.5", "config": NO_TOOL_SEARCH}
        results = hermes(provider, [CONSTRAINT, "Thanks."], long_run.many_tools(), **options)
    assert [result["error"] for result in results] == [None, None]
    del provider.requests[3:]
    long_run.check_deferred(provider, "openai-responses")
    assert "rewind" not in [event.kind for event in logged("hermes", name)[0]]


@pytest.mark.parametrize(
    ("options", "sign"),
    [
        ({"api_mode": "codex_responses", "model": "gpt-5.5"}, "encrypted_content"),
        ({"model": "deepseek-reasoner"}, "The thought behind it."),
    ],
)
def test_an_answers_reasoning_reaches_the_next_turn(hermes, name, logged, options, sign):
    with streaming_stand_in([Reply("First.", thinking="The thought behind it.")]) as provider:
        hermes(provider, [CONSTRAINT, "Thanks."], **options)
    assert sign in json.dumps(provider.requests[1].get("input") or provider.requests[1]["messages"])
    assert "rewind" not in [event.kind for event in logged("hermes", name)[0]]


def test_the_responses_api_past_an_eviction(hermes):
    run = LongRun(40, thinking=True)
    with streaming_stand_in(run) as provider:
        hermes(provider, keepline={"budget": 9000}, api_mode="codex_responses", model="gpt-5.5")
    run.check(provider, "openai-responses", 9000)


def test_after_a_crash_inside_a_tool_the_model_is_told(hermes, name, logged):
    with provider_stand_in([Reply(calls=[("migrate", {"tenant": "acme"})])]) as provider:
        hermes(provider, dies_in="migrate")
        assert [call.name for call in logged("hermes", name)[1].state().pending_calls] == ["migrate"]
        hermes(provider)
    assert holds(provider.requests[-1], "outcome is unknown")


def test_reasoning_goes_back_only_as_hermes_would_send_it(hermes):
    with provider_stand_in(LongRun(6, thinking=True)) as provider:
        hermes(provider)
    assert len(provider.requests) == 6
    assert "reasoning_content" not in json.dumps(provider.requests)


def test_keeplines_own_turn_has_reasoning_and_the_share_tool_is_offered(hermes):
    with provider_stand_in(LongRun(20, thinking=True)) as provider:
        hermes(provider, keepline={"budget": 5000, "share_with": [["planner", "s"]]}, model="deepseek-reasoner")
    calling = [message for message in provider.requests[-4]["messages"] if message.get("tool_calls")]
    assert provider.refusals == []
    assert "keepline_expand" in [message["tool_calls"][0]["function"]["name"] for message in calling]
    assert all(message.get("reasoning_content") for message in calling)
    assert holds(provider.requests[0]["tools"], "keepline_share")


def test_cache_markers_move_and_do_not_pile_up(hermes, name, logged):
    with provider_stand_in(LongRun(12)) as provider:
        hermes(provider, provider_name="alibaba", model="qwen3-max")
    assert all(1 <= json.dumps(request).count("cache_control") <= 4 for request in provider.requests)
    assert len(provider.requests) == 12
    assert "rewind" not in [event.kind for event in logged("hermes", name)[0]]


def test_deferred_tools(hermes):
    with provider_stand_in(long_run.DEFERRED_SCRIPT) as provider:
        hermes(provider, tools=long_run.many_tools(), config=NO_TOOL_SEARCH)
    long_run.check_deferred(provider, "openai-chat")


def test_unreachable_ends_the_turn_with_the_cause(hermes):
    with long_run.nothing_listening() as url, provider_stand_in() as provider:
        (result,) = hermes(provider, keepline={"url": url})
    assert provider.requests == []
    assert result["failed"]
    assert "cannot connect to NATS" in result["error"]


def test_unreachable_passes_through_if_asked(hermes, tmp_path):
    with long_run.nothing_listening() as url, provider_stand_in([Reply("Hello.")]) as provider:
        (result,) = hermes(provider, keepline={"url": url, "on_unreachable": "pass_through"})
    assert result["final_response"] == "Hello."
    assert "keepline cannot be reached" in (tmp_path / "logs" / "errors.log").read_text()


def test_a_misspelt_setting_is_named(hermes):
    with provider_stand_in() as provider:
        (result,) = hermes(provider, keepline={"budgit": 1})
    assert "keepline.budgit" in result["error"]


def test_the_plugin_does_nothing_unless_it_is_the_engine(hermes, name, logged):
    with provider_stand_in() as provider:
        hermes(provider, config={"context": {"engine": "compressor"}})
    assert not holds(provider.requests[0], "keepline_expand")
    assert logged("hermes", name)[0] == []

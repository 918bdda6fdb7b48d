"""The host's tools stay its own, and are deferred only when that is asked for or they leave too little room."""

import json

import pytest

from support.checker import count_tokens
from support.gateway import ChatHost, ResponsesHost
from support.provider_stand_in import Reply

SEARCH = ("keepline_search", {"query": "push"})


def many_tools(count, words=200):
    described = ({"name": f"tool_{n}", "description": f"Does job {n}. " + "word " * words} for n in range(count))
    return [{"type": "function", "function": each} for each in described]


def names(request):
    return [tool.get("function", tool).get("name") for tool in request["tools"]]


@pytest.mark.parametrize("own", ["fs.read", "mcp__documents__" + "read_" * 14], ids=["a dot", "long"])
def test_a_name_that_another_provider_would_refuse_is_left_as_it_is(start, kind, over, own):
    at = start(lambda request: Reply("Now.", [(own, {"path": "a"})]))
    at.provider.overlooks = "invalid tool name"
    host = kind(at.url, stream=True, over=over, Keepline_Session="s")
    tools = json.loads(json.dumps(host.request()["tools"]).replace('"read"', json.dumps(own)))
    assert [host.step(tools=tools), host.step(tools=tools)] == [("Now.", [own])] * 2
    assert (at.sent[1]["tools"][:1], json.dumps(at.sent[1]).count(own)) == (tools, 2)
    assert "rewind" not in at.kinds("s")


@pytest.mark.parametrize(("budget", "steps"), [(128_000, 0), (32_000, 40)], ids=["within", "over"])
def test_tools_that_take_less_than_half_of_the_budget_are_all_declared(start, budget, steps):
    at, tools = start(budget=budget), many_tools(60)
    host = ChatHost(at.url, stream=False)
    host.history += [{"role": ("assistant", "user")[n % 2], "content": f"note{n} " * 400} for n in range(steps)]
    host.post(tools=tools, tool_choice="required")
    assert (at.sent[0]["tools"][:60], names(at.sent[0])[60:]) == (tools, ["keepline_expand", "keepline_search"][:steps])
    assert count_tokens(host.format, at.sent[0]) <= budget


@pytest.mark.parametrize("cause", ["header", "setting", "flag", "weight"])
def test_a_deferred_tool_is_loaded_in_a_hidden_round(start, cause):
    script = [Reply(calls=[("keepline_load_tools", {"names": ["tool_59"]})]), Reply(calls=[("tool_59", {"path": "a"})])]
    at, tools = (
        start(script, budget=8000 if cause == "weight" else 64_000, defer_tools=cause == "setting"),
        many_tools(60),
    )
    tools[-1] |= {"defer_loading": True} if cause == "flag" else {}
    host = ChatHost(at.url, stream=True, **{"Keepline_Defer_Tools": "true"} if cause == "header" else {})
    assert host.step(tools=tools) == ("", ["tool_59"])
    assert ["tool_59" in names(request) for request in at.sent] == [False, True]
    assert many_tools(60)[-1] in at.sent[1]["tools"]


def test_heavy_tools_are_left_alone_while_the_request_fits(start):
    at = start(budget=16_000)
    host = ChatHost(at.url, stream=False)
    host.post(tools=many_tools(60))
    assert (at.provider.seen[0].body, count_tokens(host.format, at.sent[0]) > 8000) == (host.body, True)


def test_keeplines_tools_never_take_the_list_past_the_providers_limit(start):
    at = start()
    host = ChatHost(at.url, stream=False, Keepline_Budget="20000")
    host.history += [{"role": ("assistant", "user")[n % 2], "content": f"note{n} " * 400} for n in range(40)]
    assert host.step(tools=many_tools(128, words=0)) == ("Done.", [])
    assert "keepline_search" in names(at.sent[0])


def test_every_tool_that_the_host_allows_is_declared(start):
    at = start(budget=4000)
    allowed = [{"type": "function", "function": {"name": name}} for name in ("tool_38", "tool_39")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": allowed}}
    ChatHost(at.url, stream=False).step(tools=many_tools(40), tool_choice=choice)
    assert {"tool_38", "tool_39"} <= set(names(at.sent[0])) and len(names(at.sent[0])) < 40


def test_a_tool_that_keepline_cannot_read_is_declared_all_the_same(start, over):
    at, tools = start(), [{"type": "function", "function": {"description": "It has no name."}}]
    at.provider.overlooks = "invalid tool name"
    answer = ChatHost(at.url, stream=False, over=over).post(tools=tools, model="made-up")
    assert (answer.headers["keepline-handled"], at.sent[0]["tools"][:1]) == ("turn", tools)


@pytest.mark.slow
def test_the_credentials_of_built_in_tools_reach_the_provider_and_not_the_log(start, stack, over):
    at = start([Reply(calls=[SEARCH])] * over)
    servers = [
        {"type": "mcp", "server_label": "shop", "server_url": "https://a.test/made-up-1", "authorization": "made-up-2"},
        {"type": "mcp", "server_label": "mail", "server_url": "https://b.example", "headers": {"Key": "made-up-3"}},
    ]
    policy = {"type": "allowlist", "domain_secrets": [{"domain": "c.example", "name": "KEY", "value": "made-up-4"}]}
    tools = [*servers, {"type": "shell", "environment": {"type": "container_auto", "network_policy": policy}}]
    ResponsesHost(at.url, stream=False, over=over).step(tools=tools)
    assert [request["tools"][:3] for request in at.sent] == [tools] * (1 + over)
    log = b"".join(path.read_bytes() for path in (stack.data / "nats").rglob("*.blk"))
    assert (b"container_auto" in log, [n for n in (1, 2, 3, 4) if b"made-up-%d" % n in log]) == (True, [])

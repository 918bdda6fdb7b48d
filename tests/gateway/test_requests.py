"""Requests that a provider takes, and that a prompt alone would spoil."""

import json

import pytest

from support.gateway import AnthropicHost, ChatHost, ResponsesHost
from support.provider_stand_in import Reply

ASK = {"role": "user", "content": "Hello."}
SEARCH = ("keepline_search", {"query": "push"})


def renaming(kind, name):
    class Host(kind):
        def request(self):
            request = super().request()
            return request | {"tools": json.loads(json.dumps(request["tools"]).replace('"read"', json.dumps(name)))}

    return Host


def first_tool(request):
    return request["tools"][0].get("function", request["tools"][0])["name"]


@pytest.mark.parametrize("own", ["fs.read", "mcp__documents__" + "read_" * 14], ids=["a dot", "long"])
def test_a_tool_that_the_prompt_renames_is_called_by_the_hosts_name(start, kind, stream, own):
    def call_it(request):
        return Reply("Now.", [(first_tool(request), {"path": "a", "name": first_tool(request)})], thinking="Hm.")

    at = start(call_it)
    host = renaming(kind, own)(at.url, stream=stream, Keepline_Session="s")
    forcing = json.loads(json.dumps(kind.forcing).replace('"read"', json.dumps(own)))
    assert [host.step(), host.step(), host.step(tool_choice=forcing)] == [("Now.", [own])] * 3
    sent_name = first_tool(at.sent[0])
    assert own not in json.dumps(at.sent)
    assert sent_name in json.dumps(at.sent[2]["tool_choice"])
    # Only the call is renamed, and not an argument that happens to be called `name`.
    assert json.dumps(host.history).count(sent_name) == 3
    assert (at.provider.refusals, "rewind" in at.kinds("s")) == ([], False)


def test_every_tool_that_the_host_allows_is_declared(start):
    at = start(budget=4000)
    tools = [{"type": "function", "function": {"name": f"tool_{n}", "description": "word " * 200}} for n in range(40)]
    allowed = [{"type": "function", "function": {"name": name}} for name in ("tool_38", "tool_39")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": allowed}}
    ChatHost(at.url, stream=False).step(tools=tools, tool_choice=choice)
    declared = {tool["function"]["name"] for tool in at.sent[0]["tools"]}
    assert {"tool_38", "tool_39"} <= declared and len(declared) < 40


def test_the_credentials_of_built_in_tools_reach_the_provider_and_not_the_log(start, stack):
    at = start([Reply(calls=[SEARCH])])
    servers = [
        {"type": "mcp", "server_label": "shop", "server_url": "https://a.test/made-up-1", "authorization": "made-up-2"},
        {"type": "mcp", "server_label": "mail", "server_url": "https://b.example", "headers": {"Key": "made-up-3"}},
    ]
    policy = {"type": "allowlist", "domain_secrets": [{"domain": "c.example", "name": "KEY", "value": "made-up-4"}]}
    tools = [*servers, {"type": "shell", "environment": {"type": "container_auto", "network_policy": policy}}]
    ResponsesHost(at.url, stream=False).step(tools=tools)
    assert [request["tools"][:3] for request in at.sent] == [tools, tools]
    log = b"".join(path.read_bytes() for path in (stack.data / "nats").rglob("*.blk"))
    assert (b"container_auto" in log, [n for n in (1, 2, 3, 4) if b"made-up-%d" % n in log]) == (True, [])


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [ASK, {"role": "function", "name": "weather", "content": "Rain."}]},
        {"messages": [ASK, {"role": "user", "parts": [{"text": "Why?"}]}]},
        {"tools": [{"type": "function", "function": {"description": "It has no name."}}]},
    ],
    ids=["a role", "a field", "a tool"],
)
@pytest.mark.parametrize("is_first", [True, False])
def test_a_request_that_keepline_cannot_read_is_passed_on_whole(start, fields, is_first, caplog):
    at = start()
    sound = {"model": "gpt-4o", "messages": [ASK]}

    def handled(request):
        return at.http.post(ChatHost.path, json=request, headers={"Keepline-Session": "s"}).headers["keepline-handled"]

    assert is_first or handled(sound) == "turn"
    assert handled(sound | fields) == "unreadable"
    assert json.loads(at.provider.seen[-1].body) == sound | fields
    assert "cannot read it" in caplog.text
    assert bool(at.kinds("s")) != is_first
    assert handled(sound) == "turn"


def test_a_result_stays_with_a_call_that_only_the_provider_has(start):
    at = start()
    call, result = (
        {"type": "item_reference", "id": "fc_1"},
        {"type": "function_call_output", "call_id": "a", "output": "1"},
    )
    at.http.post(ResponsesHost.path, json={"model": "gpt-5", "input": [ASK, call, result]})
    assert json.loads(at.provider.seen[0].body)["input"] == [ASK, call, result]


@pytest.mark.parametrize(
    ("on_message", "on_request"),
    [({"prefix": True}, {}), ({"partial": True}, {}), ({}, {"continue_final_message": True})],
)
def test_a_prefill_in_chat_stays_last(start, on_message, on_request):
    at, begun = start(), {"role": "assistant", "content": "{"} | on_message
    at.http.post(ChatHost.path, json={"model": "mistral-large-latest", "messages": [ASK, begun]} | on_request)
    assert json.loads(at.provider.seen[0].body)["messages"] == [ASK, begun]


def test_cache_marks_get_the_lifetime_that_the_whole_request_asks_for(start):
    at, mark = start(), {"type": "ephemeral", "ttl": "1h"}
    AnthropicHost(at.url, stream=False).step(cache_control=mark)
    sent = json.dumps(at.sent[0])
    assert sent.count(json.dumps(mark)) == sent.count("cache_control") == 3

"""A host's own tools, its namespaces and its own tool search."""

import pytest

from support.messages import FORMATS, busy_steps, extend, session_of, user
from support.prompts import assemble, cached_sequence
from support.provider_items import events, result, said, server_use, text, told, use
from support.startup_kit import extends, listed, load, many_tools, mcp_tool, own_tools

ASK = user("Tidy up the accounts, please.")
CLAUDE = {"format": "anthropic", "model": "claude-opus-5"}


@pytest.mark.parametrize("format", FORMATS)
def test_the_hosts_own_tools_are_declared_from_the_first_prompt(format):
    own = [mcp_tool(name, words=900) for name in ("TodoWrite", "Edit", "Read", "Bash")]
    session = session_of(listed("tools", [*many_tools(118), *own, mcp_tool("grep", server="far")]), ASK)
    assert own_tools(assemble(session, 32_000, format)["request"]) == ["Bash", "Read", "Edit", "TodoWrite"]
    assert own_tools(assemble(session, 7500, format)["request"]) == ["Bash", "Read"]


def test_the_hosts_own_tools_leave_the_tools_share_to_the_others():
    tools = [mcp_tool(name, words=4000) for name in ("terminal", "read_file", "patch")] + many_tools(10)
    assert len(own_tools(assemble(session_of(listed("tools", tools), ASK), 64_000)["request"])) == 13


def namespace(name, *tools):
    members = [{"type": "function", "name": each, "parameters": {"type": "object", "properties": {}}} for each in tools]
    return {"type": "namespace", "name": name, "description": f"The tools of {name}.", "tools": members}


def test_a_namespace_comes_back_whole_in_responses_and_as_its_tools_elsewhere():
    published = [namespace("desk", "open", "close"), namespace("door", "open")]
    session = session_of(listed("tools", published), ASK)
    assert assemble(session, 16_000, "openai-responses")["request"]["tools"][:2] == published
    assert own_tools(assemble(session, 16_000)["request"]) == ["open", "close", "open_2"]


def test_a_tool_of_a_namespace_is_loaded_alone_and_inside_it():
    session = session_of(listed("tools", [namespace("desk", "lock", "unlock"), *many_tools()]), ASK)
    load(session, "openai-responses", names=["unlock"])
    added = assemble(session, 16_000, "openai-responses", model="gpt-5.6")["request"]["input"][-1]["tools"]
    assert [(each["name"], [tool["name"] for tool in each["tools"]]) for each in added] == [("desk", ["unlock"])]


def searching_host():
    lazy = [
        {"name": tool["name"], "input_schema": tool["inputSchema"], "defer_loading": True} for tool in many_tools(30)
    ]
    return session_of(listed("tools", [mcp_tool("ToolSearch"), *lazy]), ASK)


def references(*names):
    return [{"type": "tool_reference", "tool_name": name} for name in names]


def test_a_hosts_own_tool_search_loads_tools_and_keeps_the_cache():
    session = searching_host()
    before = assemble(session, 12_000, **CLAUDE)
    found = result("s", references("create_ticket", "create_branch"))
    extend(session, events("anthropic", said(use("s", "ToolSearch")), told(found)))
    after = assemble(session, 12_000, **CLAUDE)
    assert after["request"]["messages"][-1]["content"][0]["content"] == found["content"]
    assert extends(cached_sequence(after["request"]), cached_sequence(before["request"]))

    extend(session, events("anthropic", said(use("c", "create_ticket")), told(result("c"))), busy_steps(14, 600))
    assert own_tools(assemble(session, 12_000, **CLAUDE)["request"]) == ["ToolSearch", "create_ticket"]


def test_a_model_without_deferred_tools_gets_what_the_host_found_declared():
    found = told(result("s", references("create_ticket", "no_such_tool")))
    session = extend(searching_host(), events("anthropic", said(use("s", "ToolSearch")), found))
    assert own_tools(assemble(session, 12_000, "anthropic")["request"]) == ["ToolSearch", "create_ticket"]


def test_the_providers_tool_search_is_paid_for_and_names_only_tools_of_the_request():
    def search(*names):
        found = {
            "type": "tool_search_tool_result",
            "tool_use_id": "s",
            "content": {"tool_references": references(*names)},
        }
        turn = said(server_use("s", "tool_search_tool_bm25"), found, text("Found."))
        return assemble(extend(searching_host(), events("anthropic", turn), user("Go on.")), 12_000, **CLAUDE)

    known, unknown = search("create_ticket"), search("no_such_tool")
    assert known["tokens"] > unknown["tokens"] + 100
    assert unknown["request"]["messages"][1]["content"][1]["content"] == {"tool_references": []}


def test_a_responses_tool_search_is_kept_only_if_the_host_runs_it():
    def declared(search):
        reply = assemble(session_of(listed("tools", [search, *many_tools()]), ASK), 16_000, "openai-responses")
        return search in reply["request"]["tools"], "tool_search" in str(reply["warnings"])

    assert declared({"type": "tool_search", "execution": "client"}) == (True, False)
    assert declared({"type": "tool_search"}) == (False, True)

"""Every type of tool that the installed SDKs know, in a request through the gateway."""

import pytest

from support.sdk_types.checks import (
    LARGE_BUDGET,
    ROOMY,
    check_request,
    expect_no_faults,
    new_session,
    require,
)
from support.sdk_types.histories import (
    called,
    filler,
    request_of,
    words,
)
from support.sdk_types.samples import ANTHROPIC, RESPONSES, tools
from support.sdk_types.walk import numbers, objects_in, stamped

DEFINED_BY_THE_HOST = ("function", "custom", "namespace")


def request_with_tools(format, samples, history):
    declared = [stamped(sample.value) for sample in samples]
    for named in (each for each in objects_in(declared) if each.get("name") == "look"):
        named["name"] = f"tool_{next(numbers)}"
    if format == RESPONSES and all(tool["type"] != "tool_search" for tool in declared):
        # Without it, `defer_loading` would ask keepline to defer the tool.
        declared.append({"type": "tool_search"})
    return request_of(format, history, declared)


def tool_batches(format, size):
    """No two samples of a batch have one type or one built-in name, since a provider would refuse that."""
    batches = []
    for sample in tools(format):
        names = {sample.kind, sample.value.get("name", "look")} - {"look"}
        taken, batch = next((one for one in batches if len(one[1]) < size and not names & one[0]), (set(), []))
        batches += [] if batch else [(taken, batch)]
        taken |= names
        batch.append(sample)
    return [batch for _, batch in batches]


@pytest.mark.slow
@pytest.mark.parametrize("budget", [ROOMY, LARGE_BUDGET], ids=["under", "over"])
def test_every_type_of_tool_is_sent_unchanged(host, format, budget):
    history, session = [*filler(format, LARGE_BUDGET * 1.1), *called(format)], new_session(budget)

    def check(samples):
        check_request(host, format, request_with_tools(format, samples, history), session)

    expect_no_faults(check, tool_batches(format, 5))


@pytest.mark.slow
def test_when_tools_are_deferred_each_that_is_sent_is_the_hosts_own(host, format):
    history = [*filler(format, LARGE_BUDGET * 1.1), *called(format)]
    session = new_session(LARGE_BUDGET) | {"Keepline-Defer-Tools": "true"}

    def plain(tool):
        return {name: value for name, value in tool.items() if name not in ("defer_loading", "cache_control")}

    def check(samples):
        request = request_with_tools(format, samples, history)
        sent = check_request(host, format, request, session, defers=True)
        for tool in sent["tools"]:
            is_known = plain(tool) in map(plain, request["tools"]) or "keepline_" in str(tool)
            require(is_known, f"the host has no tool {tool}")
        # OpenAI's own search goes, since it would have nothing to find.
        built_in = {sample.value.get("type") for sample in samples} - {None, *DEFINED_BY_THE_HOST, "tool_search"}
        require(built_in <= {tool.get("type") for tool in sent["tools"]}, "a built-in tool is gone")

    expect_no_faults(check, tool_batches(format, 10))


def test_when_tools_are_deferred_built_in_tools_without_names_stay_apart(host):
    toolsets = [{"type": "mcp_toolset", "mcp_server_name": name} for name in ("mail", "notes")]
    request = request_of(ANTHROPIC, [*filler(ANTHROPIC, LARGE_BUDGET * 1.1), *called(ANTHROPIC)], toolsets)
    request["tools"][0] |= {"description": words(LARGE_BUDGET / 4)}
    sent = check_request(host, ANTHROPIC, request, new_session(LARGE_BUDGET), defers=True)
    assert [tool for tool in sent["tools"] if tool.get("type") == "mcp_toolset"] == toolsets

import pytest

from keepline.schemas.errors import KeeplineError
from support.messages import (
    FORMATS,
    assistant,
    busy_steps,
    directive,
    extend,
    prose,
    results,
    session_of,
    step,
    system,
    tool,
    user,
)
from support.prompts import assemble, cached_sequence, entries, evictions, text_in
from support.startup_kit import callable_tools, extends, listed, load, many_tools, mcp_tool, own_tools

NATIVE = [("anthropic", "claude-opus-5"), ("openai-responses", "gpt-5.4")]
EVERY_WAY = [(format, None) for format in FORMATS] + NATIVE


def start(tools, format="openai-chat"):
    return session_of(
        listed("tools", tools), system("Be brief.", format), user("Tidy up the accounts, please.", format)
    )


@pytest.mark.parametrize("format", FORMATS)
def test_tools_within_their_share_are_all_sent_whatever_their_form(format):
    anthropic = {"name": "b", "description": "B.", "input_schema": {"type": "object"}}
    request = assemble(start([tool("a"), anthropic, mcp_tool("c")]), 16_000, format)["request"]
    assert callable_tools(request) == ["a", "b", "c", "keepline_expand", "keepline_search"]
    assert "More tools" not in text_in(request)


@pytest.mark.parametrize(("format", "model"), EVERY_WAY)
def test_past_their_share_only_pinned_tools_and_a_catalogue_are_sent(format, model):
    tools = [*many_tools(), mcp_tool("bash", pinned=True)]
    request = assemble(start(tools), 32_000, format, model=model)["request"]
    assert callable_tools(request) == ["keepline_expand", "keepline_search", "keepline_load_tools", "bash"]
    opening = text_in([request.get("system"), entries(request)[:2]])
    assert all(each["name"] in opening for each in tools[:-1])


@pytest.mark.parametrize(("format", "model"), EVERY_WAY)
def test_a_load_by_name_or_query_makes_tools_callable(format, model):
    session = start(many_tools(), format)
    load(session, format, names=["merge_branch"])
    assert own_tools(assemble(session, 32_000, format, model=model)["request"]) == ["merge_branch"]
    found = load(session, format, query="archiving old invoices")["tools"]
    assert (found[0], len(found)) == ("archive_invoice", 5)
    assert own_tools(assemble(session, 32_000, format, model=model)["request"]) == ["merge_branch", *found]


@pytest.mark.parametrize(("format", "model"), NATIVE)
def test_a_native_load_keeps_the_prefix_and_is_not_repeated(format, model):
    session = start(many_tools(), format)
    before = assemble(session, 32_000, format, model=model)["request"]
    load(session, format, names=["merge_branch"])
    load(session, format, names=["merge_branch"])
    after = assemble(session, 32_000, format, model=model)["request"]
    assert extends(cached_sequence(after), cached_sequence(before))
    assert own_tools(after) == ["merge_branch"]


def test_anthropic_gets_references_alone_so_that_the_turn_goes_on():
    session = start(many_tools(), "anthropic")
    load(session, "anthropic", names=["merge_branch"])
    (result,) = assemble(session, 32_000, "anthropic", model="claude-opus-5")["request"]["messages"][-1]["content"]
    assert result["content"] == [{"type": "tool_reference", "tool_name": "merge_branch"}]


@pytest.mark.parametrize(("format", "model"), EVERY_WAY)
def test_an_eviction_keeps_the_tools_that_were_called_and_drops_those_only_loaded(format, model):
    session = start(many_tools(), format)
    load(session, format, names=["merge_branch", "list_parcel"])
    extend(session, step("m", "merge_branch", {"id": "7"}, "merged", format), busy_steps(60, 400, format))
    assert evictions(session, budget=16_000, format=format, model=model)
    assert own_tools(assemble(session, 16_000, format, model=model)["request"]) == ["merge_branch"]


@pytest.mark.parametrize(("format", "model"), EVERY_WAY)
def test_the_opening_survives_evictions_while_the_same_tools_are_in_use(format, model):
    session = start(many_tools(), format)
    load(session, format, names=["merge_branch"])
    openings = []
    for round in "ab":
        extend(session, step(round, "merge_branch", {}, "merged", format), busy_steps(60, 400, format, round))
        request = assemble(session, 16_000, format, model=model)["request"]
        openings.append(cached_sequence(request)[: 2 if format == "anthropic" else 4])
    assert openings[0] == openings[1]


def test_asking_changes_nothing_until_the_result_is_published_and_a_rewind_undoes_it():
    session = start(many_tools())
    before = assemble(session, 32_000)["request"]
    session.ask("load", names=["merge_branch"])
    assert assemble(session, 32_000)["request"] == before
    load(session, names=["merge_branch"])
    extend(session, directive("rewind", ref="3"))
    assert assemble(session, 32_000)["request"] == before


def test_another_tools_output_loads_nothing():
    session = start(many_tools())
    extend(session, step("w", "fetch", {}, session.ask("load", names=["delete_customer"])["text"]))
    assert own_tools(assemble(session, 32_000)["request"]) == []


@pytest.mark.parametrize(("format", "model"), EVERY_WAY)
def test_a_late_result_still_loads(format, model):
    session = start(many_tools(), format)
    text = session.ask("load", names=["merge_branch"])["text"]
    call = assistant("", [("x", "mcp__keepline__keepline_load_tools", {})], format)
    extend(session, call, user("Are you there?", format), results([("x", text)], format))
    assert own_tools(assemble(session, 32_000, format, model=model)["request"]) == ["merge_branch"]


def test_the_least_recently_used_tools_make_room_for_new_ones():
    tools = many_tools()
    session = start(tools)
    for each in tools[:60]:
        load(session, names=[each["name"]])
    names = own_tools(assemble(session, 16_000)["request"])
    assert 10 < len(names) < 60
    assert names == [each["name"] for each in tools[60 - len(names) : 60]]


@pytest.mark.parametrize("recall", [True, False])
def test_chat_never_gets_more_than_128_tools(recall):
    tools = [{"name": f"t{n}", "inputSchema": {}} for n in range(200)]
    session = start(tools)
    for at in range(0, 200, 25):
        load(session, names=[each["name"] for each in tools[at : at + 25]])
    names = callable_tools(assemble(session, 500_000, recall=recall)["request"])
    assert len(names) == 128
    assert "t199" in names


def test_names_that_providers_refuse_stay_the_same_whichever_are_loaded():
    session = start([*many_tools(), mcp_tool("fs.read", server="a"), mcp_tool("fs.read", server="b")])
    assert session.ask("load", names=["fs.read"])["tools"] == ["fs_read", "fs_read_2"]
    load(session, names=["fs_read_2"])
    reply = assemble(session, 32_000)
    assert own_tools(reply["request"]) == ["fs_read_2"]
    assert "fs.read is fs_read_2" in reply["warnings"][0]


def test_a_tool_marked_lazy_is_not_sent_though_it_would_fit():
    session = start([tool("a") | {"pinned": True}, tool("b"), mcp_tool("rare", defer_loading=True)])
    assert own_tools(assemble(session, 100_000)["request"]) == ["a", "b"]
    load(session, names=["rare"])
    assert own_tools(assemble(session, 100_000)["request"]) == ["a", "b", "rare"]


def test_without_recall_tools_are_left_out_only_if_they_cannot_fit():
    session = start(many_tools())
    assert len(callable_tools(assemble(session, 32_000, recall=False)["request"])) == 100
    reply = assemble(session, 4000, recall=False)
    assert 10 < len(callable_tools(reply["request"])) < 100
    assert "tools do not fit" in reply["warnings"][0]


def test_only_system_text_and_pinned_tools_make_a_budget_too_small():
    assert own_tools(assemble(start(many_tools(3000, words=7)), 1000)["request"]) == []
    with pytest.raises(KeeplineError, match=r"budget_too_small.*pinned tools"):
        start([each | {"pinned": True} for each in many_tools()]).ask("assemble", budget=4000)


def test_tools_give_way_to_system_text_that_comes_after_them():
    session = session_of(listed("tools", many_tools(12)), system(prose("rules", 7400)), user("Begin the work now."))
    request = assemble(session, 8000)["request"]
    assert own_tools(request) == []
    assert "Begin the work now." in text_in(request)


@pytest.mark.parametrize(("format", "model"), EVERY_WAY)
def test_a_loaded_tool_may_pass_the_share_but_not_the_budget(format, model):
    session = start([*many_tools(), mcp_tool("large", words=2000), mcp_tool("huge", words=20_000)], format)
    load(session, format, names=["large"])
    assert own_tools(assemble(session, 8000, format, model=model)["request"]) == ["large"]
    load(session, format, names=["huge"])
    reply = assemble(session, 8000, format, model=model)
    assert "huge" not in own_tools(reply["request"])
    assert any("left out: huge" in warning for warning in reply["warnings"])


def test_the_same_list_again_changes_nothing_and_another_replaces_it():
    session = start(many_tools())
    load(session, names=["merge_branch", "create_ticket"])
    extend(session, step("s", "list_sensor", {}, "unknown tool"))
    before = assemble(session, 32_000)["request"]
    extend(session, listed("tools", many_tools()))
    assert assemble(session, 32_000)["request"] == before
    extend(session, listed("tools", [each for each in many_tools() if each["name"] != "merge_branch"]))
    assert own_tools(assemble(session, 32_000)["request"]) == ["create_ticket", "list_sensor"]
    assert session.ask("load", names=["merge_branch"])["tools"] == []


def test_a_wrong_name_gets_the_closest_ones_and_an_empty_request_an_error():
    session = start(many_tools())
    assert "Closest: merge_branch" in session.ask("load", names=["mergeBranches"])["text"]
    assert "Nothing matches" in session.ask("load", query="xylophone")["text"]
    with pytest.raises(KeeplineError, match="`names` or a `query`"):
        session.ask("load", names=[" "])
    with pytest.raises(KeeplineError, match="length <= 32"):
        session.ask("load", names=["a"] * 33)

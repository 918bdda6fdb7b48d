import json

import pytest
from typer.testing import CliRunner

from keepline.cli.main import app
from keepline.schemas.errors import KeeplineError
from support.checker import count_tokens
from support.corpus import CORPUS, TOOL_SEARCH, needs_corpus
from support.messages import extend, session_of, step, system, tool, user
from support.startup_kit import listed, load, many_facts, many_skills, many_tools, mcp_tool

TOOLS = [mcp_tool("café_menu", "Shows the café's crème brûlée prices."), mcp_tool("heavy", words=700)]


def run(*arguments, **options):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False, **options)


def saved(tmp_path, content, name="saved.json"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def weighed(path, *arguments):
    return json.loads(run("weigh", path, "--json", *arguments).stdout)


def by_name(rows):
    return {row["name"]: row for row in rows}


def test_a_session_is_weighed_by_tool_server_skill_and_fact():
    skills = many_skills(3)
    session = session_of(
        listed("tools", [*many_tools(), mcp_tool("bash", pinned=True)]),
        listed("skills", skills),
        listed("memory", [*many_facts(), {"id": "rule", "text": "No Fridays.", "always": True}]),
        user("What is marked zq7x?"),
    )
    load(session, names=["merge_branch", skills[0]["name"]])
    extend(session, step("a", "merge_branch", {}, "ok"), step("b", "merge_branch", {}, "ok"))
    weight = session.ask("weigh", budget=32_000)
    tools, servers = by_name(weight["tools"]), by_name(weight["servers"])
    standings = [(tools[name]["standing"], tools[name]["calls"]) for name in ("bash", "merge_branch", "list_sensor")]
    assert standings == [("pinned", 0), ("loaded", 2), ("deferred", 0)]
    assert tools["list_sensor"]["tokens"] == tools["list_sensor"]["saving"] == 0 < tools["list_sensor"]["full_tokens"]
    assert [servers["branchs"][key] for key in ("tools", "sent", "calls")] == [10, 1, 2]
    assert [row["standing"] for row in weight["skills"]] == ["loaded", "listed", "listed"]
    shown = {row["name"]: row["standing"] for row in weight["facts"] if row["tokens"]}
    assert shown == {many_facts()[7]: "recalled", "rule: No Fridays.": "pinned"}


def test_the_saving_is_what_unpinning_takes_off_the_prompt():
    def weigh(pinned):
        tools = [*many_tools(), mcp_tool("heavy", words=700, pinned=pinned)]
        return session_of(listed("tools", tools), user("Hello.")).ask("weigh", budget=16_000)

    saving = by_name(weigh(True)["tools"])["heavy"]["saving"]
    assert saving > 700
    assert weigh(True)["tokens"] - weigh(False)["tokens"] == pytest.approx(saving, abs=5)


def test_duplicates_are_named():
    tools = [mcp_tool("mcp__a__read", "Reads."), mcp_tool("mcp__b__read", "Gets."), mcp_tool("cat", "reads")]
    session = session_of(listed("tools", tools), listed("memory", ["Likes tea.", "likes  tea", "Likes rain."]))
    assert session.ask("weigh", budget=8000)["duplicates"] == [
        {"kind": "tool", "same": "name", "names": ["mcp__a__read", "mcp__b__read"]},
        {"kind": "tool", "same": "definition", "names": ["mcp__a__read", "cat"]},
        {"kind": "fact", "same": "text", "names": ["Likes tea.", "likes tea"]},
    ]


def test_system_text_is_weighed_by_its_headings_and_tags():
    text = (
        "Be brief.\n# Style\nPlain words.\n<available_skills>\n<skill>\n# One\n</skill>\n</available_skills>\n# End\n"
    )
    names = {row["name"] for row in session_of(system(text)).ask("weigh", budget=8000)["system"]}
    assert names == {"Be brief.", "# Style", "<available_skills>", "# End"}


@pytest.mark.parametrize(
    "content",
    [
        {"tools": TOOLS},
        {"jsonrpc": "2.0", "id": 1, "result": {"tools": TOOLS}},
        {"cafe": {"tools": TOOLS}},
        [{"name": "cafe", "description": "A server.", "tools": TOOLS}],
        {"model": "x", "messages": [], "tools": TOOLS},
        "\r\n".join(map(json.dumps, TOOLS)).encode(),
        *(json.dumps(TOOLS, indent=2, ensure_ascii=False).encode(code) for code in ("utf-8-sig", "utf-16", "utf-32")),
    ],
    ids=range(9),
)
def test_a_tool_list_weighs_the_same_however_it_was_saved(tmp_path, content):
    clean = weighed(saved(tmp_path, TOOLS, "clean.json"))
    found = weighed(saved(tmp_path, content), "--model", "gpt-5")
    assert [(row["name"], row["tokens"]) for row in found["tools"]] == [
        (r["name"], r["tokens"]) for r in clean["tools"]
    ]
    assert len(found["tools"]) == 2


def test_a_folder_and_standard_input(tmp_path):
    saved(tmp_path, TOOLS[0], "menu.snap")
    saved(tmp_path, {"tools": TOOLS[1:]}, "kitchen.json")
    saved(tmp_path, b"# About these tools", "README.md")
    assert {row["name"] for row in weighed(tmp_path)["servers"]} == {tmp_path.name, "kitchen"}
    assert len(json.loads(run("weigh", "-", "--json", input=json.dumps(TOOLS)).stdout)["tools"]) == 2


def test_a_request_is_weighed_as_it_stands_and_as_keepline_would_send_it(tmp_path):
    tools = [tool(f"t{n}", "Does a thing, at length. " * 20) | {"lazy": True} for n in range(100)]
    request = {
        "model": "gpt-4o",
        "tools": tools,
        "messages": [body for body, _ in user("Go.") + step("c", "t7", {}, "ok")],
    }
    weight = weighed(saved(tmp_path, request))
    assert weight["tokens"] == pytest.approx(count_tokens("openai-chat", request), rel=0.01)
    assert by_name(weight["tools"])["t7"]["calls"] == 1
    assert weight["with_keepline"]["tokens"] < weight["tokens"] / 5
    assert weight["warnings"] == ["100 tools are marked lazy, but openai-chat sends them all the same"]


def test_tools_that_anthropic_defers_weigh_nothing(tmp_path):
    tools = [{"name": name, "input_schema": {"type": "object"}, "defer_loading": name == "b"} for name in "ab"]
    weight = weighed(
        saved(tmp_path, {"system": "Hi.", "tools": tools, "messages": [{"role": "user", "content": "Go."}]})
    )
    assert [(row["standing"], bool(row["tokens"])) for row in weight["tools"]] == [("sent", True), ("deferred", False)]
    assert sum(weight["sections"].values()) == weight["tokens"]


def test_the_tables_show_users_text_as_text(tmp_path):
    printed = run("weigh", saved(tmp_path, {"tools": many_tools(), "memory": ["[bold]x\x1b[2J"]})).stdout
    assert "[bold]x" in printed
    assert "\x1b" not in printed
    assert "and 85 more" in printed


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "the file is empty"),
        (b'[{"name": "a",', "line 1, column 15: malformed JSON"),
        ({"mcpServers": {"a": {"command": "npx"}}}, "there is no tool list in it"),
        ([tool("a"), {"type": "function", "function": {}}], "tool 2: the tool has no name"),
        ({"tools": [tool("a"), {"description": "Lost its name."}]}, "tool 2: the tool has no name"),
        ({"skills": [{"description": "x"}]}, "missing required field `name`"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, content, cause):
    with pytest.raises(KeeplineError, match=cause):
        run("weigh", saved(tmp_path, content))


def test_the_load_test_exits_with_1_for_a_missed_target(tmp_path):
    tools = saved(tmp_path, many_tools(words=200), "tools.json")
    good = saved(tmp_path, [{"query": "merging branches", "tool": "merge_branch"}], "good.json")
    bad = saved(tmp_path, [{"query": "merging branches", "tool": "list_sensor"}], "bad.json")
    assert run("loadtest", "startup", tools, "--queries", good).exit_code == 0
    missed = run("loadtest", "startup", tools, "--queries", bad, "--json")
    assert (missed.exit_code, [row["met"] for row in json.loads(missed.stdout)]) == (1, [True] * 4 + [False])
    assert run("loadtest", "startup", saved(tmp_path, TOOLS)).exit_code == 1


def test_recorded_searches_pair_with_the_tool_that_was_run_next(tmp_path):
    calls = [{"query": "xylophone"}, {"query": "merge a branch"}, {"tool_name": "merge_branch"}, {"query": "unused"}]
    talk = [body for n, given in enumerate(calls) for body, _ in step(f"c{n}", "tool", given, "ok")]
    arguments = (saved(tmp_path, many_tools(), "tools.json"), "--queries", saved(tmp_path, talk), "--json")
    rows = json.loads(run("loadtest", "startup", *arguments).stdout)
    assert [(row["amount"], row["of"]) for row in rows[4:]] == [(1, 2), (1, 1)]


@needs_corpus
def test_githubs_tools_meet_the_targets():
    assert run("loadtest", "startup", CORPUS / "tools" / "github-mcp-server").exit_code == 0


@pytest.mark.skipif(not TOOL_SEARCH.is_dir(), reason="no labelled tool searches beside the corpus")
@pytest.mark.slow
def test_tool_search_meets_its_target_on_peoples_requests():
    labelled = ("--queries", TOOL_SEARCH / "bfcl-queries.json", "--among", TOOL_SEARCH / "bfcl-tools.json")
    *_, found = json.loads(run("loadtest", "startup", CORPUS / "tools/github-mcp-server", *labelled, "--json").stdout)
    assert found["of"] > 1000
    assert found["amount"] / found["of"] >= 0.9

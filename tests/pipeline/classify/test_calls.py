import pytest

from keepline.pipeline.classify.targets import same_target
from support.labelling import call, shell


@pytest.mark.parametrize(
    ("name", "arguments", "idempotency", "reads", "writes"),
    [
        ("Read", {"file_path": "/r/./a.py"}, "repeatable", ("/r/a.py",), ()),
        ("read", {"filePath": "C:\\r\\a.py"}, "repeatable", ("C:/r/a.py",), ()),
        ("Grep", {"pattern": "x"}, "repeatable", (".",), ()),
        ("list_directory", {"dir_path": "src"}, "repeatable", ("src",), ()),
        ("grep_search", {"pattern": "x", "dir_path": "src"}, "repeatable", ("src",), ()),
        ("run_shell_command", {"command": "cat a", "dir_path": "src"}, "repeatable", ("src/a",), ()),
        ("file_editor", {"command": "view", "path": "a"}, "repeatable", ("a",), ()),
        ("file_editor", {"command": "undo_edit", "path": "a"}, "effectful", (), ("a",)),
        ("NotebookEdit", {"notebook_path": "n.ipynb"}, "effectful", (), ("n.ipynb",)),
        ("edit", {"search": "a", "replace": "b"}, "effectful", (), ("*",)),
        ("apply_patch", "*** Begin Patch\r\n*** Add File: a\r\n*** Move to: b\r\n", "effectful", (), ("a", "b")),
        ("apply_patch", {"patchText": "--- /dev/null\n+++ b/new.py\n"}, "effectful", (), ("new.py",)),
        ("terminal", {"command": "ls", "is_input": True}, "effectful", (), ("*",)),
        ("write_stdin", {"session_id": 1, "chars": ""}, "volatile", (), ()),
        ("write_stdin", {"session_id": 1, "chars": "\n"}, "effectful", (), ("*",)),
        ("WebFetch", {"url": "https://example.com"}, "volatile", (), ()),
        ("get_order", {"id": 1}, "volatile", (), ()),
        ("mcp__shop__listOrders", {}, "volatile", (), ()),
        ("get_or_create_user", {}, "effectful", (), ()),
        ("mcp__search__send_mail", {}, "effectful", (), ()),
        ("mcp__list_keeper__archive", {}, "effectful", (), ()),
        ("add_list_item", {}, "effectful", (), ()),
        ("tool_call", {"name": "read_file", "arguments": '{"path": "a"}'}, "repeatable", ("a",), ()),
        ("tool_call", {"name": "terminal", "arguments": {"command": "rm a"}}, "effectful", (), ("a",)),
        ("schedule_job", {"name": "read_file", "arguments": {"path": "a"}}, "effectful", (), ()),
    ],
)
def test_tools(name, arguments, idempotency, reads, writes):
    labels = call(name, arguments)
    assert (labels.idempotency, labels.reads, labels.writes) == (idempotency, reads, writes)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("TodoWrite", {"todos": []}, ("tool", "snapshot", "", "todo")),
        ("todo", {"merge": True}, ("tool", "snapshot", "", "todo")),
        ("TaskUpdate", {"taskId": "1"}, ("tool", "step", "", "")),
        ("mcp__playwright__browser_snapshot", {}, ("tool", "snapshot", "", "browser")),
        ("skill_view", {"name": "pdf"}, ("tool", "task", "skill", "")),
        ("read_file", {"path": "skills/pdf/SKILL.md"}, ("tool", "task", "skill", "")),
        ("Read", {"file_path": "/r/CLAUDE.md"}, ("tool", "session", "instructions", "")),
        ("Bash", {"command": "sed -n 1,200p AGENTS.md"}, ("tool", "session", "instructions", "")),
        ("Read", {"file_path": "node_modules/x/AGENTS.md"}, ("tool", "step", "", "")),
        ("Bash", {"command": "grep x AGENTS.md"}, ("tool", "step", "", "")),
        ("Bash", {"command": "cat AGENTS.md; curl https://example.com"}, ("tool", "step", "", "")),
        ("WebFetch", {"url": "https://example.com/AGENTS.md"}, ("tool", "step", "", "")),
        ("Write", {"file_path": "AGENTS.md"}, ("tool", "step", "", "")),
        ("ExitPlanMode", {"plan": "1. do"}, ("tool", "task", "plan", "")),
        ("Agent", {"prompt": "look"}, ("agent", "step", "", "")),
        ("AskUserQuestion", {}, ("human", "task", "request", "")),
        ("mcp__other__ask_user", {}, ("tool", "step", "", "")),
        ("use_mcp_tool", {"server_name": "other", "tool_name": "ask_user"}, ("tool", "step", "", "")),
        ("mcp__keepline__keepline_expand", {"ref": "3"}, ("tool", "step", "recall", "")),
    ],
)
def test_how_long_a_result_will_last(name, arguments, expected):
    labels = call(name, arguments)
    assert (labels.origin, labels.half_life, labels.topic, labels.slot) == expected


def test_an_unknown_tool_has_only_the_default_reason_inside_a_wrapper_too():
    for labels in (call("book", {}), call("call_tool", {"name": "book", "arguments": {}})):
        assert (labels.tool, labels.idempotency, labels.reasons) == ("book", "effectful", ("default",))


def test_identity_is_what_was_asked():
    whole = call("Read", {"file_path": "/r/a"}).identity
    assert whole == shell("cd /r && cat a").identity
    assert whole not in (call("Read", {"file_path": "/r/a", "limit": 5}).identity, shell("head /r/a").identity)
    assert call("Bash", {"description": "List", "command": "ls"}).identity == shell("ls").identity
    assert call("Grep", {"pattern": "a", "path": "b"}).identity == call("Grep", {"path": "b", "pattern": "a"}).identity
    assert call("Grep", {"pattern": "a"}).identity != call("Grep", {"pattern": "b"}).identity


def test_a_summary_is_one_short_safe_line():
    assert call("Read", {"file_path": "src/a.py"}).summary == "Read src/a.py"
    summary = shell("echo \x1b[2J\u202e\ud800\n" + "x" * 500).summary
    assert summary.startswith("Bash echo") and summary.isprintable() and len(summary) == 80


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ("/r/src/a.py", "src/a.py", True),
        ("/r/src/a.py", "src", True),
        ("/r/src/a.py", "../src/a.py", True),
        ("/r", "src/a.py", True),
        ("src", "src/a.py", True),
        ("/", "/r/a.py", True),
        ("~/a.py", "/home/u/a.py", True),
        (".", "/r/a.py", True),
        ("*", "a.py", True),
        ("/r/src/a.py", "/r/src/b.py", False),
        ("/r/src/data.py", "a.py", False),
        ("src", "src2/a.py", False),
        ("a.py", "src/a.py", False),
    ],
)
def test_same_target(a, b, same):
    assert same_target(a, b) is same_target(b, a) is same

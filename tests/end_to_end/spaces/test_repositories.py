"""`--space .`, and bringing old logs into a space."""

import subprocess

import pytest

from keepline.ops.repository import space_named
from support.messages import user
from support.operating import error_of, keepline
from support.spaces import begun, brief_of, publish, refs_found
from support.transcripts import as_lines


def git(*arguments):
    subprocess.run(["git", "-c", "user.name=t", "-c", "user.email=t@t.test", *map(str, arguments)], check=True)


@pytest.fixture
def project(tmp_path, monkeypatch):
    git("init", "--quiet", folder := tmp_path / "shop")
    (folder / "src").mkdir()
    monkeypatch.chdir(folder)
    return folder


def codex_log(folder, text, **about):
    message = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
    opening = {"type": "session_meta", "payload": {"id": text, "cwd": str(folder), **about}}
    return as_lines(opening, {"type": "response_item", "payload": message})


def test_a_repository_is_one_space_with_its_worktrees_and_none_with_a_namesake(project, tmp_path, monkeypatch):
    git("commit", "--quiet", "--allow-empty", "--message", "Begin")
    git("worktree", "add", "--quiet", tmp_path / "fix")
    git("init", "--quiet", tmp_path / "other/shop")
    names = []
    for folder in (project, project / "src", tmp_path / "fix", tmp_path / "other/shop"):
        monkeypatch.chdir(folder)
        names.append(space_named("."))
    assert names[0].startswith("shop-") and names[0] == names[1] == names[2] != names[3]


def test_no_repository_and_the_home_folder_name_no_space(project, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    assert "home folder" in error_of(lambda: space_named(".")).message
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.chdir(tmp_path)
    assert "no repository" in error_of(lambda: space_named(".")).message


def test_of_a_hosts_logs_only_this_repositorys_come_in(project, tmp_path, stack, agents, name):
    logs = {
        "ours": codex_log(project / "src/deleted", "Never push to main."),
        "scout": codex_log(project, "Do not edit the walrus.", source={"subagent": "review"}),
        "theirs": codex_log(tmp_path, "Never feed the heron."),
        "unknown": as_lines({"role": "user", "content": "Never feed the otter."}),
    }
    (folder := tmp_path / "logs").mkdir()
    for file, content in logs.items():
        (folder / f"{file}.jsonl").write_bytes(content)
    options = ("--space", ".", "--agent", name, "--url", stack.url, "--json")

    found = keepline("import", folder, *options).json
    assert [row["session"] for row in found["sessions"]] == ["ours", "scout"]
    assert ["outside this repository" in note for note in found["notes"] if "passed over" in note] == [True, False]
    assert [row["added"] for row in keepline("import", folder, *options).json["sessions"]] == [0, 0]
    assert "outside this repository" in keepline("import", folder / "theirs.jsonl", *options).error.message

    today = begun(agents.session(name, "today", space=space_named(".")))
    assert "Never push to main." in brief_of(today) and "walrus" not in brief_of(today)
    assert refs_found(today, "walrus") and not refs_found(today, "heron otter")
    assert keepline("import", folder / "unknown.jsonl", *options).status == 0
    assert refs_found(today, "otter")
    assert keepline("import", folder, "--space", "blog", *options[2:]).error.code == "conflict"


def test_an_export_joins_its_space_only_when_that_is_named(tmp_path, stack, member, agents, name):
    publish(member("monday"), user("Never push to main.")).state()
    (export := tmp_path / "monday.jsonl").write_text(keepline("export", name, "monday", "--url", stack.url).out)
    options = ("import", export, "--agent", f"{name}-2", "--url", stack.url)
    assert all("--space shop" in keepline(*options, *space).error.message for space in ((), ("--space", "blog")))
    assert keepline(*options, "--space", "shop").status == 0
    assert "Never push to main." in brief_of(begun(agents.session(f"{name}-2", "tuesday", space="shop")))

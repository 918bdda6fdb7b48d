"""A git repository in which scripts really run, and which keeps a trace of every command that they ran."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

FOLDERS, FILES = ("", "a", "b"), ("conf.py", "util.py")

_TRACED = """#!/bin/sh
{run}
status=$?
printf '%s|%s|%s\\n' "$status" "$PWD" "{name} $*" >> "$TRACE"
exit $status
"""
# Each check fails if its last argument starts with "bad".
_CHECKS = {
    "pytest": (
        "echo 'test_form.py::test_reports_2_errors PASSED'; echo '=== 3 passed in 0.01s ==='",
        "echo 'FAILED test_a.py::test_a - assert 0'; echo '=== 1 failed, 2 passed in 0.02s ==='",
    ),
    "ruff": ("echo 'All checks passed!'", "echo 'conf.py:1:8: F401 unused'; echo 'Found 1 error.'"),
    # A project's own script, whose tests pass even when it fails.
    "run-checks": ("echo '5 passed in 0.10s'", "echo '5 passed in 0.10s'; echo 'too few docs' >&2"),
}
_HOOK = """#!/bin/sh
case $(/bin/cat "$HOOK") in
refuse) echo 'style says no'; exit 1;;
reformat) for file in conf.py */conf.py; do [ -f "$file" ] && echo '# formatted' >> "$file"; done;;
esac
exit 0
"""


class Ran(NamedTuple):
    succeeded: bool
    folder: str
    command: str


class Finished(NamedTuple):
    output: str
    status: int
    folder: str
    trace: list[Ran]


class Repository:
    def __init__(self, place: Path):
        self.place, self.root = place.resolve(), place.resolve() / "shop"
        tools = self.place / "tools"
        tools.mkdir()
        self.environment = {
            "PATH": f"{tools}:/usr/bin:/bin",
            "HOME": str(self.place),
            "LC_ALL": "C",
            "GIT_CONFIG_GLOBAL": "/dev/null",
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_CEILING_DIRECTORIES": str(self.place),
            **{f"GIT_{who}_NAME": "Tess" for who in ("AUTHOR", "COMMITTER")},
            **{f"GIT_{who}_EMAIL": "tess@example.com" for who in ("AUTHOR", "COMMITTER")},
            **{name: str(self.place / name.lower()) for name in ("TRACE", "HOOK", "LEFT_IN")},
        }
        for name in ("git", "rm", "mv", "cp", "sed"):
            _program(tools / name, _TRACED.format(name=name, run=f'{shutil.which(name)} "$@"'))
        for name, (passes, fails) in _CHECKS.items():
            run = f"for last; do :; done; case $last in bad*) {fails}; false;; *) {passes};; esac"
            _program(tools / name, _TRACED.format(name=name, run=run))
        for folder in FOLDERS:
            (self.root / folder).mkdir(exist_ok=True)
            for name in FILES:
                lines = ["LIMIT = 1", *(f"only_in_{folder}_{name[:4]}_{n} = {n}" for n in range(3))]
                (self.root / folder / name).write_text("\n".join(lines) + "\n")
        setup = "git init -q --bare ../remote.git && git init -q -b main && git add . && git commit -qm Start"
        assert self.run(f"{setup} && git remote add origin '{self.place}/remote.git'", self.root, "accept").status == 0
        for hook in (self.root / ".git/hooks/pre-commit", self.place / "remote.git/hooks/pre-receive"):
            hook.parent.mkdir(exist_ok=True)
            _program(hook, _HOOK)

    def run(self, script, folder, hooks) -> Finished:
        """`hooks` is what git's hooks do meanwhile: `accept`, `refuse` or `reformat`."""
        (self.place / "hook").write_text(hooks)
        (self.place / "trace").write_text("")
        shell = ["bash", "--norc", "-c", """trap 'pwd > "$LEFT_IN"' EXIT; eval "$1\"""", "bash", script]
        done = subprocess.run(
            shell, cwd=folder, env=self.environment, text=True, timeout=60, check=False,
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip
        entries = (line.split("|", 2) for line in (self.place / "trace").read_text().splitlines())
        trace = [Ran(status == "0", where, command) for status, where, command in entries]
        return Finished(done.stdout, done.returncode, (self.place / "left_in").read_text().strip(), trace)


def _program(path, text):
    path.write_text(text)
    path.chmod(0o755)


class Host(NamedTuple):
    tool: str
    keeps_folder: bool
    tells_status: bool
    # The text of a result, from a finished script.
    wrap: object


def _marking_failures(done):
    if done.status:
        return f"Exit code {done.status}\n{done.output}".rstrip()
    return done.output or "(Bash completed with no output)"


def _with_header(done):
    return f"Chunk ID: 4be91c\nWall time: 0.1 seconds\nProcess exited with code {done.status}\nOutput:\n{done.output}"


def _with_footer(done):
    return (
        f"{done.output.rstrip()}\n[The command completed with exit code {done.status}.]\n"
        f"[Current working directory: {done.folder}]"
    )


def _as_json(done):
    return json.dumps({"output": done.output, "exit_code": done.status, "error": None})


def _with_a_last_line(done):
    return f"{done.output}\nCommand exited with code {done.status}" if done.status else done.output or "(no output)"


HOSTS = {
    "claude-code": Host("Bash", True, True, _marking_failures),
    "codex": Host("exec_command", False, True, _with_header),
    "openhands": Host("terminal", True, True, _with_footer),
    "hermes": Host("terminal", True, True, _as_json),
    "pi": Host("bash", False, False, _with_a_last_line),
    "opencode": Host("bash", False, False, lambda done: done.output),
    "bare": Host("bash", True, False, lambda done: done.output),
}

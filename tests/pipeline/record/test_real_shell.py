"""Random scripts run in a real shell and a real repository. Nothing that the record then says may be false."""

import os
import random
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

from support.noting import Noted
from support.real_shell import FILES, FOLDERS, HOSTS, Repository

pytestmark = pytest.mark.skipif(not shutil.which("git") or not shutil.which("bash"), reason="needs git and bash")

_DOUBT = re.compile("unknown|perhaps")
_LINE = re.compile(r"(?P<ref>\d+) (?P<what>.*?)(?: \(in (?P<folder>\S+)\))?(?: \(\d+ times\))?(?:: (?P<verdict>.*))?")
_FILE_LINE = re.compile(r"(?P<path>\S+) (?P<change>.*), ref (?P<ref>\d+)")
_TRACED = re.compile("(?:git|rm|mv|cp|sed|pytest|ruff|run-checks) [^;&|]*")
_COMMIT = re.compile(r'git commit ([0-9a-f]{7}) "(.*)"')


class Author:
    def __init__(self, seed, root):
        self.random, self.root, self.made = random.Random(seed), root, 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def file(self):
        return self.pick("", "", "", "a/", f"{self.root}/b/") + self.pick(*FILES)

    def act(self):
        self.made += 1
        return self.pick(
            f"git commit {self.pick('-am', '-qam', '--allow-empty -m')} 'Change {self.made}'",
            f"git commit --allow-empty -am 'Change {self.made}'",
            f"git push {self.pick('', '-q ')}origin main:branch{self.made}",
            f"rm {self.file()}",
            f"mv {self.file()} {self.file()}",
        )

    def check(self):
        self.made += 1
        return f"{self.pick('pytest', 'pytest', 'ruff check', 'run-checks')} {self.pick('good', 'bad')}{self.made}"

    def other(self):
        self.made += 1
        return self.pick(
            f"cd {self.pick('a', 'b', '../a', '../b', 'nowhere', self.root, self.root / 'a')}",
            f"cd {self.root / self.pick(*FOLDERS)}",
            f"cat {self.file()}",
            f"sed -n 2,3p {self.file()}",
            f"sed -i.old s/1/{self.made}/ {self.file()}",
            f"echo 'added_{self.made} = 1' >> {self.file()}",
            f"cp {self.file()} {self.file()}",
            self.pick("git add -A", "git status", "true", "false", "[ -f conf.py ]", "echo 'All checks passed!'"),
            self.pick(f"git checkout -- {self.file()}", "cat ../last.log", "exit 3", "set -e", "set -o pipefail"),
        )

    def command(self):
        return self.pick(self.act, self.check, self.other, self.other)()

    def piece(self, depth):
        if self.random.random() < 0.55:
            return self.command()
        if depth and self.random.random() < 0.4:
            inner = self.chain(depth - 1)
            return self.pick(
                f"({inner})",
                f"{{ {inner}; }}",
                f"{{ {inner}; }} 2>/dev/null",
                f"if {self.command()}; then {inner}; fi",
                f"if {inner}; then {self.command()}; else {self.command()}; fi",
                f"for n in {self.pick('', '1', '1 2')}; do {inner}; done",
            )
        command = self.pick(self.act, self.check, self.check)()
        log = self.root.parent / "last.log"
        return self.pick(
            f"{command} 2>&1 | tail -{self.pick(1, 5)}",
            f"{command} | {self.pick('grep passed', 'sed -n 1p', 'cat')}",
            f"{command} {self.pick('>/dev/null', '2>/dev/null', '>/dev/null 2>&1')}",
            f"{command} > {log} 2>&1; tail -2 {log}",
            f"! {command}",
        )

    def chain(self, depth):
        script = self.piece(depth)
        for _ in range(self.pick(0, 1, 1, 2, 3)):
            script += self.pick(" && ", " && ", " && ", "; ", "\n", " || ") + self.piece(depth)
        return script

    def document(self):
        self.made += 1
        start = f"{self.pick('', f'{self.command()} && ')}cat {self.pick('>', '>', '>>')} {self.file()} <<'END'"
        rest = self.pick("", f"\n{self.command()}")
        return f"{start}\n  LIMIT = 1\nwritten_{self.made} = '$HOME'\nEND{rest}"


class Trial:
    def __init__(self, seed, place):
        self.host, self.repository = list(HOSTS.values())[seed % len(HOSTS)], Repository(place)
        self.root = self.folder = self.repository.root
        self.author, self.noted, self.seen = Author(seed, self.root), Noted(), Counter()
        # The latest script, how it ended and the lists after it, for the message of a failed assertion.
        self.context = ()
        if seed % 2:
            self.noted.say(f"<environment_context>\n<cwd>{self.root}</cwd>\n</environment_context>")

    def step(self):
        author, kind = self.author, self.author.random.random()
        if kind < 0.2:
            self.use_file_tool()
        elif kind < 0.4:
            self.run(author.pick(author.act, author.check)(), is_plain=True)
        else:
            self.run(author.document() if kind < 0.5 else author.other() if kind < 0.6 else author.chain(1))
        self.compare_open_files()

    def use_file_tool(self):
        path = self.root / self.author.pick(*FOLDERS) / self.author.pick(*FILES)
        text = path.read_text() if path.exists() else ""
        if text.count("LIMIT = ") == 1 and self.author.pick(True, False):
            path.write_text(text.replace("LIMIT = ", "LIMIT = 9 + "))
            arguments = {"file_path": str(path), "old_string": "LIMIT = ", "new_string": "LIMIT = 9 + "}
            self.noted.call("Edit", arguments, "The file has been updated.")
        elif text:
            listing = "\n".join(f"{n:>6}→{line}" for n, line in enumerate(text.splitlines(), 1))
            self.noted.call("Read", {"file_path": str(path)}, listing)

    def run(self, script, is_plain=False):
        hooks = self.author.pick("accept", "accept", "refuse", "reformat")
        self.done = done = self.repository.run(script, self.folder, hooks)
        self.folder = Path(done.folder) if self.host.keeps_folder else self.root
        self.noted.sh(script, self.host.wrap(done), self.host.tool)
        ref, lists = str(self.noted.session.record.head - 1), self.noted.lists
        self.context = script, done, lists
        claims = 0
        for name in ("acts", "checks", "failures"):
            for line in filter(lambda line: line.startswith(f"{ref} "), lists.get(name, ())):
                claims += self.compare_command(name, line.removesuffix(" (before later edits)"))
        for found in filter(None, map(_FILE_LINE.fullmatch, lists.get("files", ()))):
            if found["ref"] == ref and not _DOUBT.search(found[0]):
                self.compare_file(found, was_reformatted=hooks == "reformat" and "git commit" in script)
        # Where a host tells no status, a quiet commit and a project's own script leave no evidence.
        if is_plain and (self.host.tells_status or not re.match("git commit|run-checks", script)):
            assert claims, self.context

    def compare_command(self, name, line):
        """Gives whether the line claims an outcome."""
        found = _LINE.fullmatch(re.sub(r" \(outcome unknown.*\)$", ": unknown", line))
        what, verdict = found["what"], found["verdict"] or ""
        script = " ".join(self.context[0].split())
        if commit := _COMMIT.fullmatch(what):
            subject = self.repository.run(f"git log -1 --format=%s {commit[1]}", self.root, "accept").output
            assert subject.strip() == commit[2] and commit[2] in script, (line, self.context)
            return True
        named = [one.rstrip("…") for one in re.findall("`(.*?)`", what) or [what.removeprefix("the script with ")]]
        assert all(one in script for one in named), (line, self.context)
        if name != "failures" and _DOUBT.search(verdict):
            self.seen["unknown"] += 1
            return False
        if what.startswith("the script") or not all(map(_TRACED.fullmatch, named)):
            # The shell's own commands leave no trace.
            assert name == "failures" and (self.done.status or self.done.output), (line, self.context)
            return True
        commands = tuple(one.replace("'", "").strip() for one in named)
        has_succeeded = name == "acts" or (name == "checks" and verdict.startswith("passed"))
        runs = [one for one in self.done.trace if one.command.startswith(commands) and one.succeeded == has_succeeded]
        assert runs, (line, self.context)
        if len(named) == 1 and (name == "checks" or (name == "acts" and found["folder"])):
            folders = self.places(found["folder"] or "")
            assert any(Path(one.folder) in folders for one in runs), (line, self.context)
        self.seen[name] += 1
        return True

    def places(self, path):
        """Where a path of the record's may lead: one place, unless it starts with a folder that is not known."""
        start, _, rest = path.rpartition(">")
        if start.startswith("<maybe:") and "<folder" not in start:
            starts = [self.root / start.removeprefix("<maybe:") if self.host.keeps_folder else self.root]
        else:
            starts = [self.root / folder for folder in FOLDERS] if start else [self.root]
        return [Path(os.path.normpath(one / (rest.lstrip("/") if start else rest))) for one in starts]

    def compare_file(self, found, was_reformatted):
        name = found["path"].rpartition("/")[2]
        if self.context[0].count(name) > 1:
            # The script may have gone on to change it under another spelling.
            return
        places, change = self.places(found["path"]), found["change"]
        if change == "deleted" or change.startswith("moved"):
            assert not all(place.exists() for place in places), (found[0], self.context)
        else:
            texts = [place.read_text() for place in places if place.exists()]
            counted = re.search(r"(\d+) lines", change)
            counts = [text.count("\n") for text in texts]
            assert texts and (not counted or was_reformatted or int(counted[1]) in counts), (found[0], self.context)
        self.seen["files"] += 1

    def compare_open_files(self):
        for path, first, lines, is_doubted in self.noted.passages():
            if not is_doubted:
                files = [place.read_text().split("\n") for place in self.places(path) if place.exists()]
                starts = [at + 1 for file in files for at in range(len(file)) if file[at : at + len(lines)] == lines]
                assert first in starts if first else starts, (path, first, lines, files, self.context)
                self.seen["passages"] += 1


@pytest.mark.parametrize("seed", range(int(os.environ.get("KEEPLINE_SEEDS", 14))))
def test_no_claim_is_false_and_a_plain_command_is_never_unknown(seed, tmp_path):
    trial = Trial(seed, tmp_path)
    for _ in range(40):
        trial.step()
    assert trial.seen.total() > trial.seen["unknown"]

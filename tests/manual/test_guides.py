"""Follows each guide as a reader would, with a scripted model on loopback in place of the provider.

| A block marked       | Is                                                                                   |
| `sh`                 | run, and must succeed                                                                |
| `sh background`      | started, and left running once it is ready. A repeat of it stops the first           |
| `sh untested`        | not run. The guide must say so                                                       |
| `python file=a.py`   | saved under that name, as is any other language                                      |
| `text`               | the output of the block before it. `…` stands for any text, and numbers may differ   |
"""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from support.corpus import ROOT
from support.provider_stand_in import Reply, provider_stand_in

GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
REPORT = "Billing needs a restart, so it must move after closing time."
RUNBOOK = "To move billing, restart it."


def scripted_model(request):
    """It knows only what its prompt holds, so a guide's output shows that keepline put it there."""
    prompt, last = str(request["messages"]), request["messages"][-1]["content"]
    if "Why did the connections fail" in last and "nightly backup" not in prompt:
        return Reply(calls=[("keepline_search", {"query": "connections"})])
    if shared := re.search(r"keepline ref (\d+): shared by", last):
        return Reply(calls=[("keepline_expand", {"ref": shared[1]})])
    if "What did the reviewer find" in last:
        return Reply(calls=[("keepline_expand", {"ref": re.search(r"keepline ref (\d+): shared by", prompt)[1]})])
    if "read_runbook" in str(request.get("tools")) and "Shared ref" not in prompt:
        share = ("keepline_share", {"to": "planner", "note": "the runbook"})
        return Reply(calls=[share if RUNBOOK in last else ("read_runbook", {})])
    if RUNBOOK in last:
        return Reply("Billing needs a restart, so we move it last.")
    if "ship the fix" in prompt and "Never push to main" in prompt and "ROUND_HALF_UP" in prompt:
        return Reply("Switch to Decimal on a branch, since you never push to main.")
    if "a cent short" in last:
        return Reply("Python rounds halves to the even number. Use Decimal with ROUND_HALF_UP.")
    if "nightly backup" in last:
        return Reply("The standby refuses connections while the nightly backup runs.")
    if REPORT in last:
        return Reply("We move billing last, after closing time.")
    if "List the risks" in prompt and "Never restart billing" in prompt:
        return Reply(REPORT)
    return Reply("You are welcome." if last == "Thank you." else "I do not know.")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def words(output):
    """Without what differs between runs: figures, times, generated names and the layout of tables."""
    return re.sub(r"[\s#]+", "", re.sub(r"\b[0-9a-f]{8,}\b|\d+ (s|min) ago|just now|\d[\d,.]*", "0", output))


def shows(expected, output):
    return re.fullmatch(".*".join(re.escape(words(piece)) for piece in expected.split("…")), words(output))


class Reader(ExitStack):
    """A reader's folder and terminals. Leaving it stops whatever still runs."""

    def __init__(self, folder, nats_port, provider_url, first_url=None):
        """Commands go to `first_url` until the guide starts a keepline on `nats_port`."""
        super().__init__()
        self._folder, self._servers = folder, {}
        self._local = {"4222": nats_port, "8787": free_port(), "8420": free_port()}
        self._local["https://api.openai.com"] = provider_url
        self._environment = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder),
            "TERM": "dumb",
            "COLUMNS": "120",
            "LINES": "50",
            "PYTHONUTF8": "1",
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            "KEEPLINE_URL": first_url or f"nats://127.0.0.1:{nats_port}",
            "KEEPLINE_GATEWAY_UPSTREAM": provider_url,
            "OPENAI_BASE_URL": f"{provider_url}/v1",
            "OPENAI_API_KEY": "none",
        }
        shutil.copytree(ROOT / "deploy", folder / "deploy", ignore=shutil.ignore_patterns(".env"))
        (folder / "examples").symlink_to(ROOT / "examples")

    def follow(self, block):
        """Do what a block says, and return its output."""
        text = re.sub("|".join(map(re.escape, self._local)), lambda found: self._local[found[0]], block.content)
        match block.info.split():
            case ["sh"]:
                return self._run_in_a_terminal(text)
            case ["sh", "background"]:
                if text.startswith("keepline up "):
                    self._environment["KEEPLINE_URL"] = f"nats://127.0.0.1:{self._local['4222']}"
                if text in self._servers:
                    stop(self._servers[text])
                self._servers[text] = self._start(f"exec {text}", stdout=subprocess.PIPE, encoding="utf-8")
                return self._servers[text].stdout.readline()
            case ["sh", "untested"]:
                return ""
            case [_, mark] if mark.startswith("file="):
                (self._folder / mark.removeprefix("file=")).write_text(text, encoding="utf-8")
                return ""
        raise AssertionError(f"No test would run a block marked {block.info!r}")

    def _run_in_a_terminal(self, script):
        """Commands lay out their tables differently for a pipe."""
        screen, terminal = os.openpty()
        process = self._start(script, stdout=terminal, stderr=terminal)
        os.close(terminal)
        output = b""
        # Linux ends a terminal's output with an error.
        with os.fdopen(screen, "rb", buffering=0) as file, suppress(OSError):
            while chunk := file.read(4096):
                output += chunk
        assert process.wait() == 0, f"{script}\n{output.decode()}"
        return output.decode()

    def _start(self, script, **options):
        command = ["bash", "-e", "-o", "pipefail", "-c", script]
        process = subprocess.Popen(command, cwd=self._folder, env=self._environment, **options)
        self.callback(stop, process)
        return process


def stop(process):
    with process:
        process.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_works_as_written(guide, tmp_path, request):
    page = guide.read_text(encoding="utf-8")
    # A guide that starts no keepline of its own uses the one that other tests share.
    port = free_port() if "\nkeepline up " in page else request.getfixturevalue("stack").url.rpartition(":")[2]
    # So does `keepline run` before that. Left to itself, it would take this machine's own port 4222.
    runs_first = "\nkeepline run " in page.partition("\nkeepline up ")[0]
    first_url = request.getfixturevalue("stack").url if runs_first else None
    with provider_stand_in(scripted_model) as provider, Reader(tmp_path, port, provider.base_url, first_url) as reader:
        output = ""
        for block in (token for token in MarkdownIt().parse(page) if token.type == "fence"):
            if block.info == "text":
                assert shows(block.content, output), f"line {block.map[0] + 1} of {guide.name}, but got:\n{output}"
            else:
                output = reader.follow(block)
    assert provider.refusals == []


def test_an_output_may_differ_only_in_its_numbers_and_where_it_is_cut():
    assert shows("ref 4:  folded\n…\ndone", "ref 1,204: folded\nand more\ndone\n")
    assert all(shows("250  3 s ago  124", f"250  {age}  124") for age in ("just now", "41 s ago", "2 min ago"))
    assert not shows("ref 4: folded", "ref 4: full")
    assert not shows("ready", "ready\nwarning")

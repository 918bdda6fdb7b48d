"""`keepline run`, and the gateway of `keepline up`."""

import fcntl
import os
import re
import signal
import subprocess
import sys

import httpx
import pytest

from keepline.ops.shared_stack import is_kept
from support.command import KEEPLINE, keepline
from support.gateway import ChatHost
from support.provider_stand_in import Reply
from support.streaming_stand_in import streaming_stand_in

pytestmark = pytest.mark.slow

# It makes one request for each line that it reads.
AGENT = """
import json, os, sys, urllib.request
history = [{"role": ("user", "assistant")[n % 2], "content": f"note{n} " * 300} for n in range(21)]
for line in sys.stdin:
    body = json.dumps({"model": "gpt-4o", "messages": history}).encode()
    with urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body) as reply:
        print(json.load(reply)["choices"][0]["message"]["content"], flush=True)
sys.exit(7)
"""


def test_two_commands_share_a_stack_that_ends_with_the_last(tmp_path):
    data = tmp_path / "data"

    def ask(process):
        print(file=process.stdin, flush=True)
        return process.stdout.readline()

    with streaming_stand_in(lambda request: Reply("Fine.")) as provider:
        # The user's own base URL becomes the upstream.
        environment = os.environ | {
            "OPENAI_BASE_URL": f"{provider.base_url}/their/v4",
            "KEEPLINE_GATEWAY_TIMEOUT_SECONDS": "120",
        }
        command = [*KEEPLINE, "run", "--data", data, "--budget", "4000", "--", sys.executable, "-c", AGENT]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | {"text": True, "env": environment}
        with subprocess.Popen(command, **pipes) as first:
            assert ask(first) == "Fine.\n"
            with subprocess.Popen(command, **pipes) as second:
                assert ask(second) == "Fine.\n"
                summary = first.communicate()[1]
                assert (first.returncode, ask(second), is_kept(data)) == (7, "Fine.\n", True)
                second.terminate()
                assert second.wait() == 128 + signal.SIGTERM
    assert [seen.path for seen in provider.seen] == ["/their/v4/chat/completions"] * 3
    sent, unmanaged = (int(each.replace(",", "")) for each in re.findall(r"\d,\d{3}|\d\d,\d{3}", summary))
    assert sent <= 4000 < 12_000 < unmanaged < 14_000
    with (data / "keeper.lock").open() as keeper:
        fcntl.flock(keeper, fcntl.LOCK_EX)
    assert not is_kept(data)


def test_a_command_that_does_not_exist_starts_nothing(tmp_path):
    done = keepline("run", "--data", tmp_path / "data", "--", "no-such-agent", status=1)
    assert (b"there is no command 'no-such-agent'" in done.stderr, list(tmp_path.iterdir())) == (True, [])


def test_a_command_that_cannot_be_run_says_why(stack, tmp_path):
    (script := tmp_path / "agent").write_text("no interpreter is named")
    script.chmod(0o700)
    done = keepline("run", "--data", tmp_path / "data", "--url", stack.url, "--", script, status=126)
    assert (b"Exec format error" in done.stderr, b"Traceback" in done.stderr) == (True, False)


def test_up_runs_a_gateway_when_asked(tmp_path):
    command = [*KEEPLINE, "up", "--data", tmp_path, "--port", "0", "--gateway", "127.0.0.1:0"]
    with streaming_stand_in() as provider:
        environment = os.environ | {
            "KEEPLINE_GATEWAY_UPSTREAM": provider.base_url,
            "KEEPLINE_GATEWAY_TIMEOUT_SECONDS": "120",
        }
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as up:
            try:
                assert up.stdout.readline().startswith("ready nats://")
                url = up.stdout.readline().removeprefix("ready ").strip()
                answer = httpx.post(url + ChatHost.path, json=ChatHost("", stream=False).request(), timeout=120)
            finally:
                up.terminate()
    assert (answer.headers["keepline-handled"], answer.status_code, up.returncode) == ("turn", 200, 0)

"""`keepline run`, and the gateway of `keepline up`."""

import fcntl
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from keepline.gateway.launch import Launcher
from keepline.ops.shared_stack import is_kept, shared_stack
from support.checker import count_tokens
from support.command import KEEPLINE, keepline
from support.gateway import RULE, ChatHost, ResponsesHost
from support.provider_stand_in import Reply
from support.streaming_stand_in import Failure, streaming_stand_in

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
# It posts the bodies that it reads, each to a path under the base URL in a variable, and prints each response.
SENDER = """
import json, os, sys, urllib.request
for variable, path, body in json.load(sys.stdin):
    request = urllib.request.Request(os.environ[variable] + path, body.encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as reply:
        print(json.dumps([reply.headers["Keepline-Passed-Through"], reply.read().decode()]))
"""
# It finds the gateway as Codex does, and sends the requests that it reads.
CODEX = """
import json, os, sys, urllib.request
url = json.loads(sys.argv[sys.argv.index("-c") + 1].removeprefix("openai_base_url="))
headers = {"Content-Type": "application/json", "OpenAI-Project": os.environ["OPENAI_PROJECT"], "Thread-Id": "one"}
for body in json.load(sys.stdin):
    urllib.request.urlopen(urllib.request.Request(url + "/responses", body.encode(), headers)).read()
"""
README = Path(__file__).parents[2] / "README.md"


def words(count, start=0):
    """Text of about so many tokens."""
    return " ".join(f"note {n % 1000}" for n in range(start, start + count // 3))


def growing(opening, steps, tokens_a_step):
    """The bodies of an agent's requests in Responses, with spacing that keepline would not write."""
    history = [{"role": "user", "content": RULE}]
    for step in range(steps):
        yield json.dumps(opening | {"input": history}, indent=1)
        call = {"type": "function_call", "call_id": f"call_{step}", "name": "read", "arguments": f'{{"path":"{step}"}}'}
        history += [
            call,
            {"type": "function_call_output", "call_id": f"call_{step}", "output": words(tokens_a_step, step)},
        ]


def reading(request):
    """The reply that the next of those requests has in its history."""
    last = request["input"][-1].get("call_id", "call_-1")
    return Reply(calls=[("read", {"path": str(int(last.removeprefix("call_")) + 1)})])


def closing_line(said):
    return said.partition("To look at it:")[0].splitlines()[-1]


def numbers(line):
    return [int(each.replace(",", "")) for each in re.findall(r"\d[\d,]*", line)]


@pytest.fixture
def send(stack, tmp_path, name):
    """Runs SENDER through `keepline run`. Gives its responses and the closing line."""

    def sent(provider, requests, *flags):
        arguments = ["--data", tmp_path, "--upstream", provider.base_url, *flags, "--", sys.executable, "-c", SENDER]
        settings = {"KEEPLINE_GATEWAY_AGENT": name, "KEEPLINE_GATEWAY_TIMEOUT_SECONDS": "120"}
        done = keepline("run", *arguments, url=stack.url, stdin=json.dumps(requests).encode(), **settings)
        return [*map(json.loads, done.stdout.splitlines())], closing_line(done.stderr.decode())

    return sent


# The default budget leaves 32,000 tokens beside the opening, which weighs more by the count for an unknown model.
@pytest.mark.parametrize(("model", "budget"), [("gpt-4o", 88_000), ("a-model-of-next-year", 120_000)])
def test_the_line_in_the_readme_works_for_a_host_with_a_heavy_opening(model, budget, tmp_path):
    line = re.search(r"^keepline run .*", README.read_text(), re.MULTILINE).group()
    _, *arguments = shlex.split(line, comments=True)
    (host := tmp_path / arguments[-1]).write_text(f"#!{sys.executable}\n{CODEX}")
    host.chmod(0o700)
    [read] = ResponsesHost("", stream=False).request()["tools"]
    tools = [read | {"name": f"tool_{n}", "description": words(1000, n)} for n in range(25)]
    opening = {"model": model, "instructions": words(25_000), "tools": [read, *tools]}
    bodies = list(growing(opening, 16, 6000))

    def size(request):
        return count_tokens("openai-responses", request)

    with streaming_stand_in(reading) as provider:
        (tmp_path / ".codex").mkdir()
        (tmp_path / ".codex/config.toml").write_text(f'openai_base_url = "{provider.base_url}/v1"')
        environment = {"HOME": str(tmp_path), "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        # With none in its usual folder, the command would start one on the developer's own port 4222.
        with shared_stack(tmp_path / ".local/share/keepline", environment):
            pipes = {"input": json.dumps(bodies), "capture_output": True, "text": True}
            done = subprocess.run([*KEEPLINE, *arguments], env=environment, **pipes)
    assert (done.returncode, provider.refusals) == (0, []), done.stderr
    own, sizes = [size(json.loads(body)) for body in bodies], [*map(size, provider.requests)]
    assert 50_000 <= own[0] < 53_000
    assert [seen.body.decode() for seen in provider.seen[:3]] == bodies[:3]
    assert max(sizes) <= budget < own[-1]
    for request, body in zip(provider.requests, bodies, strict=True):
        assert (request["instructions"], request["input"][0]["content"]) == (opening["instructions"], RULE)
        assert request["input"][-1] == json.loads(body)["input"][-1]
    assert "keepline_search" in [tool["name"] for tool in provider.requests[-1]["tools"]]
    sent, requests, unmanaged, _ = numbers(closing_line(done.stderr))
    assert (requests, sent / unmanaged) == (16, pytest.approx(sum(sizes) / sum(own), rel=0.1))


def test_the_closing_line_counts_what_passed_through_and_says_why(send):
    chat = {"messages": [{"role": "user", "content": RULE}], "max_tokens": 100}
    follow_up = {"model": "gpt-5", "previous_response_id": "resp_1", "input": [{"role": "user", "content": RULE}]}
    vertex = "/v1/projects/p/locations/global/publishers/anthropic/models/claude-opus-5-5:rawPredict"
    requests = [
        ("OPENAI_BASE_URL", "/models/gemini-2.5-pro:generateContent", json.dumps({"contents": [{"parts": []}]})),
        ("ANTHROPIC_BASE_URL", "/model/anthropic.claude-opus-5-5/invoke", json.dumps(chat)),
        ("ANTHROPIC_BASE_URL", vertex, json.dumps(chat)),
        ("OPENAI_BASE_URL", "/responses", json.dumps(follow_up)),
    ]
    with streaming_stand_in() as provider:
        responses, line = send(provider, requests)
    assert [seen.body.decode() for seen in provider.seen] == [body for *_, body in requests]
    assert [reason for reason, _ in responses] == ["other-api"] * 3 + ["provider-has-history"]
    assert line == (
        "keepline: 4 requests passed through with no budget "
        "(3: an API that keepline does not read; 1: the provider holds the history)"
    )


def test_the_closing_line_names_the_base_url_only_if_nothing_came(send):
    with streaming_stand_in() as provider:
        assert "its own settings name a base URL" in send(provider, [])[1]


def test_the_closing_line_says_that_the_provider_refused(stack, tmp_path):
    requests = [("OPENAI_BASE_URL", "/chat/completions", json.dumps(ChatHost("", stream=False).request()))]
    with streaming_stand_in([Failure(401)]) as provider:
        command = [*KEEPLINE, "run", "--data", tmp_path, "--url", stack.url, "--upstream", provider.base_url, "--"]
        pipes = {"input": json.dumps(requests), "capture_output": True, "text": True}
        done = subprocess.run([*command, sys.executable, "-c", SENDER], **pipes)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "keepline: 1 request failed (status 401)")


def test_shadow_mode_changes_no_byte_and_reports_what_would_have_been_sent(send):
    opening = {"model": "gpt-4o", "tools": ResponsesHost("", stream=False).request()["tools"]}
    bodies = list(growing(opening, 12, 1000))
    requests = [("OPENAI_BASE_URL", "/responses", body) for body in bodies]
    with streaming_stand_in(reading) as shadowed:
        responses, line = send(shadowed, requests, "--shadow", "--budget", "5000")
    assert [seen.body.decode() for seen in shadowed.seen] == bodies
    assert [body.encode() for _, body in responses] == shadowed.gave

    with streaming_stand_in(reading) as managed:
        _, managed_line = send(managed, requests, "--budget", "5000")
    changed = sum(seen.body.decode() != body for seen, body in zip(managed.seen, bodies, strict=True))
    own, fewer = (sum(count_tokens("openai-responses", r) for r in each.requests) for each in (shadowed, managed))
    assert line.startswith("keepline: shadow mode changed nothing")
    said_own, said_requests, said_changed, said_fewer, _ = numbers(line)
    assert (said_requests, said_changed) == (12, changed)
    assert 0 < changed < 12
    assert said_fewer == pytest.approx(numbers(managed_line)[0], rel=0.03)
    # keepline's count errs on the high side.
    assert own <= said_own <= own * 1.1
    assert fewer <= said_fewer <= fewer * 1.1


@pytest.mark.parametrize(
    ("settings", "arguments", "variables", "is_told"),
    [
        ("model:\n  provider: openai-api", [], {}, True),
        ("# api_mode: codex_responses", ["--provider", "openai-api"], {}, True),
        ("model:\n  provider: openai-api\n  api_mode: codex_responses", [], {}, False),
        ("model:\n  provider: anthropic  # or openai-api", [], {}, False),
        ("model:\n  provider: openai-api", [], {"OPENAI_BASE_URL": "https://own.test/v1"}, False),
    ],
)
def test_a_user_is_told_if_hermes_would_change_its_api(settings, arguments, variables, is_told, tmp_path):
    (tmp_path / "config.yaml").write_text(settings)
    launcher = Launcher(["hermes", *arguments], {"HERMES_HOME": str(tmp_path), **variables}, has_upstream=False)
    assert ["model.api_mode codex_responses" in doubt for doubt in launcher.doubts] == [True] * is_told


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
                summary = closing_line(first.communicate()[1])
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

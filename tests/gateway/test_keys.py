"""An API key goes only where it would have gone without keepline. No request is sent here: only its target is read."""

import json
from urllib.parse import urlsplit

import pytest
from starlette.datastructures import Headers

from keepline.gateway.access import Guard
from keepline.gateway.launch import Launcher
from keepline.gateway.upstream import Upstreams
from keepline.schemas.errors import KeeplineError
from keepline.workers.settings import GatewaySettings

GATEWAY, CHAT = "http://127.0.0.1:9", "/v1/chat/completions"
OPENAI, ANTHROPIC = {"authorization": "Bearer sk-proj-made-up"}, {"x-api-key": "sk-ant-api03-made-up"}
VERSIONED = ANTHROPIC | {"anthropic-version": "2023-06-01"}
LOGIN = {"authorization": "Bearer eyJhbGc.eyJzdWI.c2ln", "chatgpt-account-id": "a"}
LEFT_OVER = dict.fromkeys(
    ("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"), "https://left-over.test/v1"
)


def target(url, headers, routes=None, method="POST", **settings):
    settings, parts = GatewaySettings(**settings), urlsplit(url)
    path, _, headers, route, *_ = Guard(settings, routes or {}).admit(parts.path, Headers(headers))
    return Upstreams(settings, (routes or {}).values()).target(method, path, parts.query.encode(), headers, route)


@pytest.fixture
def run(tmp_path):
    def launched(*command, **environment):
        launcher = Launcher(command, {"HOME": str(tmp_path), **environment}, has_upstream=False)
        return launcher, launcher.pointed_at(GATEWAY, tmp_path)

    return launched


@pytest.mark.parametrize(
    ("path", "headers", "url"),
    [
        (CHAT, OPENAI, "https://api.openai.com/v1/chat/completions"),
        (CHAT, {"authorization": "bearer sk-madeT3BlbkFJup"}, "https://api.openai.com/v1/chat/completions"),
        ("/v1/messages", ANTHROPIC, "https://api.anthropic.com/v1/messages"),
        ("/v1/messages", {"authorization": "Bearer sk-ant-oat01-x"}, "https://api.anthropic.com/v1/messages"),
        ("/v1/responses", LOGIN, "https://chatgpt.com/backend-api/codex/responses"),
    ],
)
def test_a_default_upstream_gets_its_own_providers_keys(path, headers, url):
    assert target(path, headers).url == url


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        *((CHAT, {"authorization": f"Bearer {key}"}) for key in ("sk-or-v1-hunter2", "gsk_hunter2", "sk-hunter2" * 5)),
        (CHAT, {"api-key": "hunter2"}),
        (CHAT, {}),
        (CHAT, {"authorization": LOGIN["authorization"]}),
        (CHAT, OPENAI | {"x-api-key": "hunter2"}),
        (f"{CHAT}?key=hunter2", OPENAI),
        ("/v1beta/models/gemini:generateContent", {"x-goog-api-key": "hunter2"}),
        ("/v1/messages", {"x-api-key": "sk-proj-hunter2"}),
        ("/v1/messages", ANTHROPIC | {"authorization": "Bearer hunter2"}),
        ("/v1/responses", LOGIN | {"authorization": "Bearer hunter2"}),
    ],
)
def test_any_other_key_is_refused_until_an_upstream_is_named(path, headers):
    with pytest.raises(KeeplineError, match="--upstream") as refusal:
        target(path, headers)
    assert (refusal.value.code, "hunter2" in str(refusal.value)) == ("bad_request", False)
    assert target(path, headers, upstream="https://mine.test").url.host == "mine.test"


@pytest.mark.parametrize(
    ("prefix", "before_chat", "before_messages"),
    [
        *((prefix, "/v1", "/v1") for prefix in ("", "/api", "/vllm", "/v2-staging", "/dev1", "/v1/ACCOUNT/mistral")),
        *((prefix, "", "") for prefix in ("/v1", "/api/v1", "/openai/v1", "/api/paas/v4", "/v1beta1")),
        *((prefix, "", "/v1") for prefix in ("/v1beta/openai", "/v1/openai", "/v1/ACCOUNT/GATEWAY/compat")),
    ],
)
@pytest.mark.parametrize("slash", ["", "/"])
def test_an_upstreams_own_version_replaces_the_hosts(prefix, slash, before_chat, before_messages):
    upstream = f"https://v1.test{prefix}{slash}"
    for headers in (OPENAI, {"x-api-key": "k"}):
        assert target(CHAT, headers, upstream=upstream).url.path == f"{prefix}{before_chat}/chat/completions"
    for path in ("/messages", "/models"):
        assert target(f"/v1{path}", VERSIONED, upstream=upstream).url.path == prefix + before_messages + path


@pytest.mark.parametrize(
    ("path", "sent"),
    [
        ("/messages", "/v1/messages"),
        ("/messages/count_tokens", "/v1/messages/count_tokens"),
        ("/v1/messages", "/v1/messages"),
        ("/api/hello", "/api/hello"),
    ],
)
def test_anthropic_gets_the_version_that_a_host_left_out(run, path, sent):
    assert target(path, VERSIONED).url == f"https://api.anthropic.com{sent}"
    assert target(path, VERSIONED, upstream="https://mine.test").url.path == path
    launcher, launch = run("node")
    url = launch.environment["ANTHROPIC_BASE_URL"] + path
    assert target(url, VERSIONED, launcher.routes).url == f"https://api.anthropic.com{sent}"
    assert target(url, VERSIONED, launcher.routes, upstream="https://mine.test/a").url.path == f"/a{sent}"
    assert target(url, VERSIONED, launcher.routes, upstream="https://mine.test/v2").url.path == (
        "/v2" + sent.removeprefix("/v1")
    )


@pytest.mark.parametrize("program", ["node", "opencode"])
@pytest.mark.parametrize("prefix", ["", "/v1", "/v1/ACCOUNT/GATEWAY/anthropic"])
@pytest.mark.parametrize("path", ["/messages", "/v1/messages"])
def test_a_base_url_of_the_users_gets_the_path_that_it_got_before(run, program, prefix, path):
    launcher, launch = run(program, ANTHROPIC_BASE_URL=f"https://own.test{prefix}")
    sent = target(launch.environment["ANTHROPIC_BASE_URL"] + path, VERSIONED, launcher.routes)
    assert sent.url == f"https://own.test{prefix}{path}"


def test_a_probe_without_a_key_or_a_body_passes():
    assert target("/api/hello", {}, method="HEAD").url.host == "api.anthropic.com"


def test_each_variable_leads_where_it_led_before(run):
    given = {"OPENAI_BASE_URL": "https://one.test/v4/", "OPENAI_API_BASE": "https://two.test/v1"}
    launcher, launch = run("python", **given, ANTHROPIC_BASE_URL="http://three.test:81/claude")
    urls = {name: url for name, url in launch.environment.items() if url.startswith(GATEWAY)}
    assert {name: target(f"{url}/x", {"api-key": "k"}, launcher.routes).url for name, url in urls.items()} == {
        "OPENAI_BASE_URL": "https://one.test/v4/x",
        "OPENAI_API_BASE": "https://two.test/v1/x",
        "ANTHROPIC_BASE_URL": "http://three.test:81/claude/x",
    }


@pytest.mark.parametrize(
    ("program", "host", "doubts"),
    [("python", "api.openai.com", 1), ("opencode", "api.openai.com", 0), ("mini", "left-over.test", 0)],
)
def test_the_older_variable_counts_only_for_hosts_that_read_it(run, program, host, doubts):
    launcher, launch = run(program, OPENAI_API_BASE="https://left-over.test/v1")
    assert target(launch.environment["OPENAI_BASE_URL"] + "/x", OPENAI, launcher.routes).url.host == host
    assert len(launcher.doubts) == doubts


def test_a_key_that_a_program_reads_from_its_own_file_does_not_go_to_openai(run):
    launcher, launch = run("python")
    for key in ("sk-private", "sk-ant-private"):
        with pytest.raises(KeeplineError, match="--upstream"):
            target(launch.environment["OPENAI_BASE_URL"] + "/x", {"authorization": f"Bearer {key}"}, launcher.routes)


@pytest.mark.parametrize("project", ["", "proj_1"])
@pytest.mark.parametrize(
    ("setting", "headers", "url"),
    [
        ("", OPENAI, "https://api.openai.com/v1/responses"),
        ("", LOGIN, "https://chatgpt.com/backend-api/codex/responses"),
        ('openai_base_url = "https://own.test/openai"', OPENAI, "https://own.test/openai/responses"),
    ],
)
def test_codex_obeys_its_settings_and_no_variable(run, tmp_path, setting, headers, url, project):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(setting)
    launcher, launch = run("/bin/codex", "exec", **LEFT_OVER, OPENAI_PROJECT=project)
    assert not any(key in " ".join(launch.command) for key in launcher.routes)
    base = json.loads(launch.command[2].removeprefix("openai_base_url="))
    sent = target(
        f"{base}/responses", headers | {"openai-project": launch.environment["OPENAI_PROJECT"]}, launcher.routes
    )
    assert (sent.url, dict(sent.headers).get(b"openai-project")) == (url, project.encode() or None)


def test_pi_obeys_its_settings_and_no_variable(run, tmp_path):
    (tmp_path / ".pi/agent").mkdir(parents=True)
    (tmp_path / ".pi/agent/models.json").write_text('{"providers": {"anthropic": {"baseUrl": "https://own.test"}}}')
    launcher, _ = run("pi", **LEFT_OVER)
    urls = [word for word in (tmp_path / "keepline.js").read_text().split('"') if word.startswith(GATEWAY)]
    assert [target(f"{url}/x", OPENAI, launcher.routes).url.host for url in urls] == ["api.openai.com", "own.test"]
    (tmp_path / ".pi/agent/models.json").write_text('{"baseUrl": ')
    with pytest.raises(KeeplineError, match=r"models\.json.*--upstream"):
        run("pi")


@pytest.mark.parametrize("url", ["http://[::1/v1", "127.0.0.1:9"])
def test_a_variable_that_holds_no_url_is_named(run, url):
    with pytest.raises(KeeplineError, match="the variable OPENAI_API_BASE must be an http"):
        run("agent", OPENAI_API_BASE=url)


def test_claude_is_asked_to_mark_its_side_requests_and_no_proxy_comes_between(run):
    _, launch = run("/bin/claude", "-p", NO_PROXY="internal")
    wanted = {"CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1", "NO_PROXY": "internal,127.0.0.1"}
    assert (launch.command, wanted.items() <= launch.environment.items()) == (["/bin/claude", "-p"], True)


@pytest.mark.parametrize(
    ("given", "upper", "lower"),
    [
        ({}, "127.0.0.1", "127.0.0.1"),
        ({"no_proxy": "fd00::/8, 10.0.0.0/8"}, "fd00::/8, 10.0.0.0/8,127.0.0.1", "fd00::/8, 10.0.0.0/8,127.0.0.1"),
        ({"NO_PROXY": "one.test", "no_proxy": "two.test"}, "one.test,127.0.0.1", "two.test,127.0.0.1"),
        ({"NO_PROXY": "*"}, "*", "*"),
    ],
)
def test_the_command_keeps_its_proxy_and_the_hosts_that_were_exempt(run, given, upper, lower):
    _, launch = run("python", **given, ALL_PROXY="socks5://proxy.test")
    kept = [launch.environment[name] for name in ("NO_PROXY", "no_proxy", "ALL_PROXY")]
    assert kept == [upper, lower, "socks5://proxy.test"]


@pytest.mark.parametrize("path", [CHAT, f"/key/{'0' * 32}{CHAT}"])
def test_the_gateway_of_run_serves_only_its_command(run, path):
    launcher, _ = run("python")
    with pytest.raises(KeeplineError) as refusal:
        target(path, OPENAI, launcher.routes)
    assert refusal.value.status == 401

"""`keepline run` does not hide a base URL that a program would take from a `.env` file, and does not trust it."""

import os
import sys

import pytest

from keepline.gateway.launch import Launcher
from keepline.schemas.errors import KeeplineError
from support.command import keepline
from support.proxies import Provider, listening

URL = "https://private.test/hunter2/v1"
LINE = f"OPENAI_BASE_URL={URL}\n"
OPENAI, ANTHROPIC = {"OPENAI_BASE_URL", "OPENAI_API_BASE"}, {"ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.fixture
def save(project):
    def saved(name, text=LINE):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return (project / name).resolve()

    return saved


@pytest.fixture
def redirected(tmp_path):
    """The variables that lead to the gateway, each with the origin to which that sends their requests."""

    def launched(*command, has_upstream=False, **given):
        launcher = Launcher(command or ["python"], {"HOME": str(tmp_path / "home"), **given}, has_upstream)
        environment = launcher.pointed_at("gateway", tmp_path).environment
        keys = {name: url.split("/")[2] for name, url in environment.items() if url.startswith("gateway/key/")}
        return {name: launcher.routes[key].origin for name, key in keys.items()}

    return launched


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (f"OPENAI_API_KEY=sk-proj-hunter2\nOPENAI_BASE_URL={URL}", 2),
        (f"\ufeffOPENAI_BASE_URL={URL}\r\n", 1),
        (f"# Ours\r\n\r\n  export\tOPENAI_BASE_URL = '{URL}'  # the proxy\r\n", 3),
        (f'A=1\rOPENAI_BASE_URL="{URL}"\r', 2),
        (f"# clé privée\n{LINE}".encode("cp1252"), 2),
        (f"openai_base_url={URL}\n", 1),
        (f"OPENAI_BASE_URL: {URL}\n", 1),
        (f"OPENAI_BASE_URL=https://api.openai.com/v1\n{LINE}", 2),
        ("HOST=hunter2.test\nOPENAI_BASE_URL=https://${HOST}/v1\n", 2),
        ('OPENAI_BASE_URL="encrypted:hunter2"\n', 1),
        ("OPENAI_BASE_URL=https://eu.api.openai.com/v1\n", 1),
        ("OPENAI_BASE_URL=https://api.openai.com.hunter2.test/v1\n", 1),
    ],
)
def test_another_url_is_asked_about_however_it_was_saved(save, redirected, text, line):
    file = save(".env", text)
    with pytest.raises(KeeplineError, match="--upstream") as refusal:
        redirected()
    assert f"line {line} of {file} sets OPENAI_BASE_URL" in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".env", "OPENAI_API_KEY=sk-proj-made-up\nDATABASE_URL=postgres://db.test\n"),
        (".env", f"# {LINE}#{LINE}AZURE_{LINE}OPENAI_BASE_URL_OLD={URL}\n"),
        (".env", "OPENAI_BASE_URL=\nOPENAI_API_BASE=''\r\nANTHROPIC_BASE_URL= # optional\n"),
        (
            ".env",
            'OPENAI_BASE_URL="https://api.openai.com/v1/" # usual\r\nANTHROPIC_BASE_URL=https://api.anthropic.com',
        ),
        *((name, LINE) for name in (".env.example", ".env.local.sample", "example.env", "other/.env", "../.env.old")),
        # A virtual environment.
        (".env/pyvenv.cfg", LINE),
    ],
)
def test_a_file_that_changes_nothing_stops_nothing(save, redirected, name, text):
    save(name, text)
    assert redirected("python", "-c", "pass;" * 2000) == dict.fromkeys(OPENAI | ANTHROPIC, "")


@pytest.mark.parametrize(
    ("name", "command"),
    [
        *((name, "npm start") for name in (".env", ".env.local", ".env.production", "keys.env", "../.env")),
        *((".env", host) for host in ("opencode", "hermes", "aider")),
        ("app/.env", "python app/src/agent.py"),
        ("app/src/.env", "python -m app.src.agent"),
        ("app/.env", "app/src/agent.py"),
        ("app/.env", "uv run --directory=app agent"),
        ("config/secrets", "node --env-file=config/secrets agent.js"),
        ("config/secrets", "uv run --env-file config/secrets agent"),
        ("../mini/.env", "mini"),
    ],
)
def test_a_file_is_found_where_loaders_look(save, redirected, tmp_path, name, command):
    save("app/src/agent.py", "").chmod(0o700)
    save(name)
    with pytest.raises(KeeplineError, match=f"{name.removeprefix('..')} sets OPENAI_BASE_URL"):
        redirected(*command.split(), MSWEA_GLOBAL_CONFIG_DIR=str(tmp_path / "mini"))


@pytest.mark.parametrize("variable", sorted(OPENAI | ANTHROPIC))
def test_each_answer_that_the_question_offers_settles_it(save, redirected, variable):
    save(".env", f"{variable}={URL}")
    offered = list(dict.fromkeys([variable.replace("API_BASE", "BASE_URL"), variable]))
    with pytest.raises(KeeplineError, match=f"Set {' and '.join(offered)} in your shell"):
        redirected()
    origins = redirected(**dict.fromkeys(offered, "https://mine.test/v1"))
    assert {name: origin for name, origin in origins.items() if origin} == dict.fromkeys(offered, "https://mine.test")
    assert redirected(has_upstream=True) == dict.fromkeys(OPENAI | ANTHROPIC, "")


@pytest.mark.parametrize("host", ["codex", "pi", "claude"])
def test_a_host_that_ignores_the_variable_starts_and_leaves_it_to_the_file(save, redirected, host):
    save(".env")
    assert set(redirected(host)) == ANTHROPIC


def test_claude_is_asked_about_the_variable_that_it_obeys(save, redirected):
    save(".env", f"ANTHROPIC_BASE_URL={URL}")
    with pytest.raises(KeeplineError, match="sets ANTHROPIC_BASE_URL"):
        redirected("claude")


def test_a_file_that_cannot_be_searched_is_asked_about(save, redirected, project):
    os.mkfifo(project / ".env")
    with pytest.raises(KeeplineError, match="is a pipe"):
        redirected()
    (project / ".env").unlink()
    save(".env", "#" * 1_000_001)
    with pytest.raises(KeeplineError, match="over 1,000,000 characters"):
        redirected()


def test_a_working_folder_that_was_deleted_stops_nothing(redirected, project):
    project.rmdir()
    assert set(redirected()) == OPENAI | ANTHROPIC


@pytest.mark.slow
def test_the_command_starts_only_once_its_upstream_is_named(save, stack, tmp_path):
    program = "import openai; openai.OpenAI(api_key='sk-proj-made-up').post('/anything', cast_to=object, body={})"
    run, command = ["run", "--data", tmp_path / "data"], ["--", sys.executable, "-c", program]
    with listening(Provider) as private, listening(Provider) as usual:
        url = f"http://127.0.0.1:{private.port}/v1"
        file = save(".env", f"OPENAI_BASE_URL={url}\n")
        # A stand-in for OpenAI, so that a failure of this test reaches nobody.
        given = {"url": stack.url, "KEEPLINE_GATEWAY_OPENAI_UPSTREAM": f"http://127.0.0.1:{usual.port}"}
        said = keepline(*run, *command, status=1, **given).stderr.decode()
        assert f"line 1 of {file} sets OPENAI_BASE_URL" in said
        assert (private.seen, usual.seen, (tmp_path / "data").exists()) == ([], [], False)
        keepline(*run, "--upstream", url, *command, **given)
        assert (private.seen, usual.seen) == (["/v1/anything"], [])

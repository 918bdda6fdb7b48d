import json
import re
import tomllib

import msgspec
import pytest

from keepline.schemas.errors import KeeplineError
from keepline.workers.settings import KEYS, Settings, load_settings, variable_of
from support.deployment import ROOT, keepline

PAGE = ROOT / "docs/settings.md"


def load(folder, text, encoding="utf-8", flags=None, **environment):
    (folder / "keepline.toml").write_bytes(text.encode(encoding))
    return load_settings(folder / "keepline.toml", environment, **flags or {})


def test_the_page_lists_every_setting_with_its_default():
    rows = re.findall(r"^\| `([a-z_.]+)` \| (?:`(.*?)`|none) \| \S", PAGE.read_text(), re.MULTILINE)
    documented = {key: tomllib.loads(f"value = {value}")["value"] if value else None for key, value in rows}
    actual = {}
    for key in KEYS:
        actual[key] = json.loads(msgspec.json.encode(Settings()))
        for name in key.split("."):
            actual[key] = actual[key][name]
    assert documented == actual


def test_the_example_on_the_page_loads(tmp_path):
    settings = load(tmp_path, re.search(r"```toml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    assert settings.streams.replicas == 3


def test_no_two_settings_share_a_variable():
    assert len(set(map(variable_of, KEYS))) == len(KEYS)


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path):
    text = "shard = 1\n[streams]\nreplicas = 3\nmax_bytes = 5"
    settings = load(tmp_path, text, flags={"shard": 0}, KEEPLINE_SHARD="2", KEEPLINE_STREAMS_REPLICAS="5")
    assert (settings.shard, settings.streams.replicas, settings.streams.max_bytes) == (0, 5, 5)


def test_every_kind_of_value_can_come_from_the_environment():
    given = {"POLICY_PROTECTED_TOOLS": "a*, b", "POLICY_USE_LABELS": "false", "TEAMS": '{"t": ["a"]}', "URL": ""}
    settings = load_settings(environment={f"KEEPLINE_{name}": value for name, value in given.items()})
    assert (settings.policy.protected_tools, settings.policy.use_labels) == (("a*", "b"), False)
    assert (settings.teams, settings.url) == ({"t": ("a",)}, Settings().url)


def test_paths_in_a_file_are_relative_to_it(tmp_path):
    assert load(tmp_path, '[store]\npath = "store"').store_path == tmp_path / "store"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_like_a_clean_one(tmp_path, encoding):
    assert load(tmp_path, '[teams]\r\n"équipe" = ["a"]\r\n', encoding).teams == {"équipe": ("a",)}


@pytest.mark.parametrize(
    ("text", "environment", "cause"),
    [
        ("[streams]\nreplica = 3", {}, r"'streams.replica' in .*keepline.toml.*did you mean streams.replicas\?"),
        ("[streams]\nreplicas = 9", {}, r"streams.replicas in .*keepline.toml: Expected `int` <= 5"),
        ("store = 1", {}, r"store in .* must be a table"),
        ("url = ", {}, r"not valid TOML.*(line 1|end of document)"),
        ("[log]\nlevel = 'loud'", {}, r"log.level .* one of debug, info"),
        ("[http]\nlisten = '9464'", {}, r"http.listen is '9464'"),
        ("[nats]\nuser = 'me'", {}, r"nats.user and nats.password go together"),
        ("[nats]\ntls_ca = 'missing.pem'", {}, r"nats.tls_ca.*No such file"),
        ("[nats]\npassword = ['hunter2']", {}, r"nats.password in .*Expected `str`"),
        ("[summarizer]\nurl = 'hunter2'", {}, r"summarizer.url must start with"),
        ("", {"KEEPLINE_URL": "http://me:hunter2@127.0.0.1"}, r"url 'http://127.0.0.1' must be nats://"),
        ("", {"KEEPLINE_POLICY_LOW_WATER": "most"}, r"policy.low_water from KEEPLINE_POLICY_LOW_WATER"),
        ("", {"KEEPLINE_TEAMS": "a,b"}, r"KEEPLINE_TEAMS must be JSON"),
    ],
)
def test_an_error_names_the_key_and_no_secret(tmp_path, text, environment, cause):
    with pytest.raises(KeeplineError, match=cause) as caught:
        load(tmp_path, text, **environment)
    assert "hunter2" not in str(caught.value)


def test_printed_settings_show_no_secret(tmp_path):
    settings = load(
        tmp_path, "url = 'nats://hunter2@127.0.0.1'\nnats.token = 'hunter2'\nsummarizer.api_key = 'hunter2'"
    )
    assert "hunter2" not in f"{settings} {settings.nats} {settings.summarizer}"


def test_a_worker_checks_its_settings_before_it_starts(tmp_path):
    ended = keepline("worker", "classifier", "--config", tmp_path / "missing.toml")
    assert (ended.returncode, ended.stderr.count("\n")) == (1, 1)
    assert "missing.toml: No such file" in ended.stderr

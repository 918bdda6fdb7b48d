"""Settings: one TOML file, overridden by KEEPLINE_* variables, checked at start."""

import difflib
import json
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta

from keepline.bus.access import Access, servers_of
from keepline.bus.connection import DEFAULT_URL
from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.classify.rules import Rules, load_rules
from keepline.pipeline.prices import Price
from keepline.pipeline.store.files import DEFAULT_MAX_BYTES
from keepline.schemas.durations import read_duration
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.limits import MAX_BUDGET
from keepline.schemas.textfiles import decode_text

Positive = Annotated[int, Meta(ge=1)]


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    def __repr__(self) -> str:
        """Without the values, of which some are secret."""
        return f"{type(self).__name__}(…)"


class HttpSettings(Section, frozen=True):
    # HOST:PORT for /healthz, /readyz and /metrics. Empty turns them off.
    listen: str = ""

    @property
    def address(self) -> tuple[str, int]:
        return host_and_port(self.listen, "http.listen", lowest_port=1)


class KeyLimits(Section, frozen=True):
    max_budget: Annotated[int, Meta(ge=1, le=MAX_BUDGET)] | None = None
    requests_per_minute: Annotated[int, Meta(ge=1, le=10**12)] | None = None
    tokens_per_minute: Annotated[int, Meta(ge=1, le=10**12)] | None = None


class GatewaySettings(Section, frozen=True):
    # HOST:PORT; port 0 picks a free one. With it, `keepline up` runs a gateway too.
    listen: str = ""
    # Without it, each request's budget follows from its model's window.
    budget: Annotated[int, Meta(ge=1, le=MAX_BUDGET)] | None = None
    # For every request, in place of the three after it.
    upstream: str = ""
    openai_upstream: str = "https://api.openai.com"
    anthropic_upstream: str = "https://api.anthropic.com"
    chatgpt_upstream: str = "https://chatgpt.com/backend-api/codex"
    # AGENT:KEY or AGENT:NAME=KEY each.
    keys: tuple[str, ...] = ()
    # For each key, under "*", its agent or AGENT:NAME. Of each limit, the last of these that sets it counts.
    limits: dict[str, KeyLimits] = {}
    # For a request whose agent no key or header names.
    agent: str = ""
    recall: bool = True
    # Keep the oldest turns that a host has trimmed from its history.
    keep_trimmed: bool = False
    # Defer tools that pass their allowance, and not only those that would take half of the budget.
    defer_tools: bool = False
    # Send every request as it came, and only report what keepline would have sent.
    shadow: bool = False
    # Apply `redact_secrets` to what is stored, and to what is sent.
    redact: bool = False
    on_unreachable: Literal["raise", "pass_through"] = "raise"
    timeout_seconds: Annotated[float, Meta(gt=0)] = 20.0
    upstream_seconds: Annotated[float, Meta(gt=0)] = 900.0
    max_body_mb: Positive = 128
    max_rounds: Annotated[int, Meta(ge=1, le=100)] = 5
    max_requests: Positive = 512

    @property
    def address(self) -> tuple[str, int]:
        return host_and_port(self.listen or "127.0.0.1:8787", "gateway.listen", lowest_port=0)

    @property
    def passes_through(self) -> bool:
        """Whether a request goes on to the provider while keepline is down."""
        return self.shadow or self.on_unreachable == "pass_through"

    @property
    def max_body_bytes(self) -> int:
        return self.max_body_mb * 1024 * 1024


def host_and_port(listen: str, key: str, lowest_port: int) -> tuple[str, int]:
    host, _, port = listen.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and len(port) <= 5 and lowest_port <= int(port) < 65536):
        raise bad_request(f"{key} is {quoted(listen)}; it must be HOST:PORT, such as 127.0.0.1:9464")
    return host.strip("[]"), int(port)


class LogSettings(Section, frozen=True):
    level: Literal["debug", "info", "warning", "error"] = "info"
    # "auto" is text on a terminal and JSON anywhere else.
    format: Literal["auto", "json", "text"] = "auto"


class ServerSettings(Section, frozen=True):
    """For the nats-server that `keepline up` and `keepline run` start, in that server's own words."""

    sync_interval: Annotated[str, Meta(pattern=r"\A(always|[1-9][0-9]{0,5}(ms|s|m))\Z")] = "always"
    ping_interval: Annotated[str, Meta(pattern=r"\A[1-9][0-9]{0,5}(ms|s|m)\Z")] = "1s"


class StreamSettings(Section, frozen=True):
    replicas: Annotated[int, Meta(ge=1, le=5)] = 1
    # For EVENTS and for TAGS; -1 is no limit. A full stream refuses new messages.
    max_bytes: Annotated[int, Meta(ge=-1)] = -1
    pointers_max_messages: Positive = 1_000_000


class StoreSettings(Section, frozen=True):
    path: str = ""
    max_bytes: Positive = DEFAULT_MAX_BYTES


class ClassifierSettings(Section, frozen=True):
    rules: str = ""


class AssemblerSettings(Section, frozen=True):
    cache_mb: Positive = 1024
    # How long a request waits for the store to reach its session's last event before it gets `behind`.
    wait_seconds: Annotated[float, Meta(gt=0)] = 4.0
    max_requests: Positive = 2048
    # Where the server divides one store's sessions among its assemblers, as under `up --workers`: this one's part.
    partition: Annotated[int, Meta(ge=0)] | None = None


class SummarizerSettings(Section, frozen=True):
    # The base URL of an OpenAI-compatible endpoint. Empty turns the summarizer off.
    url: str = ""
    model: str = ""
    api_key: str = ""
    timeout_seconds: Annotated[float, Meta(gt=0)] = 60.0
    range_tokens: Positive = 6000
    max_summary_tokens: Positive = 200
    fan_in: Annotated[int, Meta(ge=2)] = 4
    concurrency: Positive = 2
    agents: tuple[str, ...] = ("*",)


class RetentionSettings(Section, frozen=True):
    # How long a session may be quiet before it is forgotten, such as "30d". Empty keeps every session.
    older_than: str = ""
    agents: tuple[str, ...] = ("*",)
    # A folder to which each session is exported first.
    export: str = ""
    erase: bool = True

    @property
    def seconds(self) -> float:
        try:
            seconds = read_duration(self.older_than)
        except KeeplineError as error:
            raise bad_request(f"retention.older_than: {error.message}") from None
        if not seconds:
            raise bad_request("retention.older_than must be above 0; leave it out to keep every session")
        return seconds


class Settings(Section, frozen=True):
    url: str = DEFAULT_URL
    shard: Annotated[int, Meta(ge=0)] | None = None
    # How long a worker may take to finish its work after SIGTERM.
    drain_seconds: Annotated[float, Meta(gt=0, le=3600)] = 10.0
    nats: Access = Access()
    http: HttpSettings = HttpSettings()
    log: LogSettings = LogSettings()
    server: ServerSettings = ServerSettings()
    streams: StreamSettings = StreamSettings()
    store: StoreSettings = StoreSettings()
    classifier: ClassifierSettings = ClassifierSettings()
    assembler: AssemblerSettings = AssemblerSettings()
    summarizer: SummarizerSettings = SummarizerSettings()
    retention: RetentionSettings = RetentionSettings()
    gateway: GatewaySettings = GatewaySettings()
    # A team's name, and its agents' names or shell-style patterns.
    teams: dict[str, tuple[str, ...]] = {}
    # A space's name or a shell-style pattern, and the team whose agents share it. Any other space is one agent's own.
    spaces: dict[str, str] = {}
    # By model. They add to the list prices, or replace them.
    prices: dict[str, Price] = {}
    policy: Policy = Policy()

    @property
    def store_path(self) -> Path:
        if not self.store.path:
            raise bad_request("name the store's folder with --store, KEEPLINE_STORE_PATH or store.path")
        return Path(self.store.path)

    def missing_for(self, role: str) -> str:
        """The setting that turns an optional worker on, if it is not set."""
        needed = {
            "courier": ("teams", self.teams),
            "summarizer": ("summarizer.url", self.summarizer.url),
            "retention": ("retention.older_than", self.retention.older_than),
        }
        name, value = needed.get(role, ("", None))
        return "" if value else name

    def rules(self) -> Rules:
        return load_rules(_read(Path(self.classifier.rules)) if self.classifier.rules else None)


def load_settings(config: Path | None = None, environment: Mapping[str, str] = os.environ, **flags: Any) -> Settings:
    """`flags` win over the environment, and are named like its variables: `store_path` is KEEPLINE_STORE_PATH."""
    config = config or (Path(environment["KEEPLINE_CONFIG"]) if environment.get("KEEPLINE_CONFIG") else None)
    written = read_settings_file(config) if config else {}
    values: dict[str, Any] = {}
    for key, field in KEYS.items():
        flag, variable = flags.get(key.replace(".", "_")), variable_of(key)
        if flag is not None:
            value = _checked(str(flag) if isinstance(flag, Path) else flag, key, "on the command line")
        elif text := environment.get(variable):
            value = _checked(_from_text(text, key), key, f"from {variable}")
        elif config and key in written:
            value = _checked(written[key], key, f"in {config}")
            if key in _PATHS and value:
                value = str(config.parent / value)
        else:
            continue
        table = values
        for section in key.split(".")[:-1]:
            table = table.setdefault(section, {})
        table[field.name] = value
    settings = msgspec.convert(values, Settings)
    servers_of(settings.url)
    if settings.shard is not None and settings.assembler.partition is not None:
        raise bad_request("assembler.partition cannot be used with shard, which already divides the sessions")
    for space, team in settings.spaces.items():
        if team not in settings.teams:
            raise bad_request(f"spaces gives {quoted(space)} to the team {quoted(team)}, which is not among the teams")
    settings.nats.nats_options("nats.")
    if settings.http.listen:
        settings.http.address  # noqa: B018 - checks it
    if settings.retention.older_than:
        settings.retention.seconds  # noqa: B018 - checks it
    if settings.summarizer.url and not settings.summarizer.url.startswith(("http://", "https://")):
        raise bad_request("summarizer.url must start with http:// or https://")
    return settings


def variable_of(key: str) -> str:
    return f"KEEPLINE_{key.replace('.', '_').upper()}"


def stray_variables(environment: Mapping[str, str] = os.environ) -> list[str]:
    """A warning for each variable that looks like a setting and is none. Platforms add such, so it is no error."""
    known = ["KEEPLINE_CONFIG", *map(variable_of, KEYS)]
    strays = (name for name in environment if name.startswith("KEEPLINE_") and name not in known)
    return [f"{name} is not a setting{_nearest(name, known)}" for name in strays]


def _keys(shape: type[msgspec.Struct], prefix: str = "") -> Iterator[tuple[str, msgspec.structs.FieldInfo]]:
    for field in msgspec.structs.fields(shape):
        if isinstance(field.default, msgspec.Struct):
            yield from _keys(type(field.default), f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


KEYS = dict(_keys(Settings))
_SECTIONS = {key.rpartition(".")[0] for key in KEYS if "." in key}
_JSON_EXAMPLES = {
    "teams": '{"team": ["agent", "other"]}',
    "spaces": '{"space": "team"}',
    "gateway.limits": '{"agent": {"requests_per_minute": 60}}',
    "prices": '{"my-model": {"input": 3, "output": 15}}',
}
# In a file, these are relative to the file.
_PATHS = {
    "store.path",
    "classifier.rules",
    "nats.credentials",
    "nats.tls_ca",
    "nats.tls_cert",
    "nats.tls_key",
    "retention.export",
}


def read_settings_file(config: Path) -> dict[str, Any]:
    try:
        tables = tomllib.loads(_read(config))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise bad_request(f"{config} is not valid TOML: {error}") from None
    return dict(_flattened(tables, "", config))


def _flattened(table: dict[str, Any], prefix: str, config: Path) -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        key = prefix + name
        if key in KEYS:
            yield key, value
        elif key not in _SECTIONS:
            raise bad_request(f"{quoted(key)} in {config} is not a setting{_nearest(key, [*KEYS, *_SECTIONS])}")
        elif isinstance(value, dict):
            yield from _flattened(value, f"{key}.", config)
        else:
            raise bad_request(f"{key} in {config} must be a table, written [{key}]")


def _from_text(text: str, key: str) -> Any:
    if key in _JSON_EXAMPLES:
        try:
            return json.loads(text)
        except ValueError:
            raise bad_request(f"{variable_of(key)} must be JSON, such as {_JSON_EXAMPLES[key]}") from None
    return [word.strip() for word in text.split(",")] if isinstance(KEYS[key].default, tuple) else text


def _checked(value: Any, key: str, source: str) -> Any:
    shape = KEYS[key].type
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        cause = f"Expected one of {', '.join(get_args(shape))}" if get_origin(shape) is Literal else error
        raise bad_request(f"the setting {key} {source}: {cause}") from None


def _nearest(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, known, 1)
    return f"; did you mean {close[0]}?" if close else ""


def _read(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise bad_request(f"cannot read {path}: {error.strerror}") from None
    except KeeplineError as error:
        raise bad_request(f"{path}: {error.message}") from None

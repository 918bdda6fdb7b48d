"""Settings: one TOML file, overridden by KEEPLINE_* variables, checked at start."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from keepline.client.connection import DEFAULT_URL
from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.classify.rules import Rules, load_rules
from keepline.pipeline.store.files import DEFAULT_MAX_BYTES
from keepline.pipeline.transcripts.decode import decode_text
from keepline.schemas.errors import bad_request

Positive = Annotated[int, Meta(ge=1)]


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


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
    cache_mb: Positive = 512
    # How long a request waits for the store to reach its session's last event before it gets `behind`.
    wait_seconds: Annotated[float, Meta(gt=0)] = 4.0
    max_requests: Positive = 2048
    # Answer only to `_INBOX.<agent>.`, so that one agent cannot aim a reply at another.
    strict_inbox: bool = False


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


class Settings(Section, frozen=True):
    url: str = DEFAULT_URL
    shard: Annotated[int, Meta(ge=0)] | None = None
    streams: StreamSettings = StreamSettings()
    store: StoreSettings = StoreSettings()
    classifier: ClassifierSettings = ClassifierSettings()
    assembler: AssemblerSettings = AssemblerSettings()
    summarizer: SummarizerSettings = SummarizerSettings()
    # A team's name, and its agents' names or shell-style patterns.
    teams: dict[str, tuple[str, ...]] = {}
    policy: Policy = Policy()

    @property
    def store_path(self) -> Path:
        if not self.store.path:
            raise bad_request("name the store's folder with --store, KEEPLINE_STORE_PATH or store.path")
        return Path(self.store.path)

    def missing_for(self, role: str) -> str:
        """The setting that turns an optional worker on, if it is not set."""
        if role == "courier" and not self.teams:
            return "teams"
        return "summarizer.url" if role == "summarizer" and not self.summarizer.url else ""

    def rules(self) -> Rules:
        return load_rules(_read(Path(self.classifier.rules)) if self.classifier.rules else None)


def load_settings(config: Path | None = None, environment: Mapping[str, str] = os.environ, **flags: Any) -> Settings:
    """`flags` win over the environment, and are named like its variables: `store_path` is KEEPLINE_STORE_PATH."""
    config = config or (Path(environment["KEEPLINE_CONFIG"]) if environment.get("KEEPLINE_CONFIG") else None)
    try:
        values = tomllib.loads(_read(config)) if config else {}
    except tomllib.TOMLDecodeError as error:
        raise bad_request(f"{config}: {error}") from None
    _override(values, Settings, "", environment, flags)
    try:
        return msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise bad_request(f"settings{f' ({config})' if config else ''}: {error}") from None


def _override(
    values: dict[str, Any], shape: type[msgspec.Struct], prefix: str, environment: Mapping[str, str], flags: Any
) -> None:
    for field in msgspec.structs.fields(shape):
        name = prefix + field.name
        if isinstance(field.default, msgspec.Struct):
            if isinstance(section := values.setdefault(field.name, {}), dict):
                _override(section, type(field.default), name + "_", environment, flags)
        elif flags.get(name) is not None:
            values[field.name] = str(flags[name]) if isinstance(flags[name], Path) else flags[name]
        elif text := environment.get(f"KEEPLINE_{name.upper()}"):
            values[field.name] = text.split(",") if isinstance(field.default, tuple) else text


def _read(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise bad_request(f"cannot read {path}: {error.strerror}") from None

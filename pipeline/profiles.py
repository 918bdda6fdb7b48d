"""What keepline knows of a model. The data is in profiles.toml."""

import re
import tomllib
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from keepline.pipeline.tokens import Vocabulary
from keepline.schemas.errors import quoted
from keepline.schemas.vocabulary import Format

_CHAT_MAX_TOOLS = 128
_CLAUDE_MAX_IMAGES = 20


class ImageRule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    rule: Literal["cautious", "tiles", "patches", "claude"] = "cautious"
    base: int = 0
    tile: int = 0
    multiplier: float = 1.0
    high_patches: int = 0
    max_patches: int = 0
    max_edge: int = 0


class Profile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    # The most input tokens; 0 if unknown.
    window: int = 0
    vocabulary: Vocabulary = "o200k_base"
    # Real tokens for each counted token.
    factor: float = 1.0
    # A thinking signature covers the system text, the tools and every earlier message.
    binds_thinking: bool = False
    # The model loads tools in the conversation, in the format that was asked for.
    deferred_tools: bool = False
    max_images: int = 1500
    # The most loaded tools in the format that was asked for; 0 if there is no known limit.
    max_tools: int = 0
    images: ImageRule = ImageRule()
    # The provider's own instructions, added to a request that has tools.
    hidden_tool_tokens: int = 0
    # A function's overhead in OpenAI's counting recipe; 0 for a model that the recipe does not cover.
    function_tokens: int = 0
    user_first_and_last: bool = False
    # With thinking on, an unfinished assistant turn must open with a thinking block.
    manual_thinking: bool = False
    # DeepSeek and Gemini refuse a call that comes without its reasoning field, even one that another model made.
    needs_reasoning_content: bool = False
    needs_thought_signature: bool = False


class _Entry(msgspec.Struct, frozen=True):
    profile: Profile
    models: list[str]
    family: str
    defers_in: str


@lru_cache(maxsize=256)
def find_profile(model: str | None, format: Format) -> tuple[Profile, str]:
    """The profile of `model` when it is sent `format`, and a warning or ""."""
    entry, known = _find(model) if model else (_entries()["generic"], True)
    profile = replace(
        entry.profile,
        deferred_tools=entry.defers_in == format,
        max_tools=_CHAT_MAX_TOOLS if format == "openai-chat" else 0,
    )
    if format == "anthropic":
        profile = replace(profile, user_first_and_last=True, max_images=min(profile.max_images, _CLAUDE_MAX_IMAGES))
    if known:
        return profile, ""
    return profile, f"unknown model {quoted(model)}: using a cautious profile, which counts {profile.factor}x o200k"


def _find(model: str) -> tuple[_Entry, bool]:
    name = _dashed(model.removeprefix("ft:").rpartition("/")[2])
    # Gateways put a vendor or a region first, as in us.anthropic.claude-opus-5.
    name = name[max(name.find("claude"), 0) :]
    matches = [(len(each), key) for key, entry in _entries().items() for each in entry.models if _names(each, name)]
    if matches:
        return _entries()[max(matches)[1]], True
    families = (entry for entry in _entries().values() if entry.family and name.startswith(entry.family))
    return next(families, _entries()["unknown"]), False


def _names(prefix: str, name: str) -> bool:
    """A date or a variant may follow the prefix. A short number would make it a later version."""
    return re.match(rf"{prefix}(-0)?(?!-\d\d?(-|$))(-|$)", name) is not None


def _dashed(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower())


@cache
def _entries() -> dict[str, _Entry]:
    tables = tomllib.loads(files("keepline.pipeline").joinpath("profiles.toml").read_text(encoding="utf-8"))
    inherited: dict[str, dict[str, Any]] = {"": {}}
    entries = {}
    for name, table in tables.items():
        models, family, parent = table.pop("models", []), table.pop("family", ""), table.pop("like", "")
        inherited[name] = inherited[parent] | table
        fields = inherited[name] | {"name": name}
        defers_in = fields.pop("defers_in", "")
        entries[name] = _Entry(msgspec.convert(fields, Profile), [*map(_dashed, models)], family, defers_in)
    return entries

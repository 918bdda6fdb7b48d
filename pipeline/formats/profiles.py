"""What keepline knows of a model. The data is in profiles.toml."""

import math
import re
import tomllib
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from keepline.pipeline.text.vocabularies import Vocabulary
from keepline.schemas.errors import quoted
from keepline.schemas.vocabulary import Format

_CHAT_MAX_TOOLS = 128
_CLAUDE_MAX_IMAGES = 20
_MOST_LEADING_WORDS = 8
_LARGEST_DEFAULT_BUDGET = 128_000
_BUDGET_FOR_AN_UNKNOWN_WINDOW = 64_000
# Each is a pair: a number of tokens, and a divisor of the model's window. The smaller of the two amounts is used.
_LEAST_ROOM = (32_000, 4)
_OPENING_STEP = (8000, 16)

CallIds = Literal["", "nine", "named"]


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
    # The vocabulary is the model's own, so a count of plain text needs no correction.
    exact: bool = False

    # The rest are the rules of the model's family. profiles.toml gives the source of each.
    user_first: bool = False
    user_last: bool = False
    # Two neighbours may not have the same role.
    alternates: bool = False
    # A user message may not follow a tool result directly.
    answers_results: bool = False
    # "any": anywhere. "as-host": keepline adds none to the host's. "one": only the first message. "none": no such role.
    system_messages: Literal["any", "as-host", "one", "none"] = "as-host"
    # "nine": the provider accepts only ids of nine letters and digits. "named": the model expects
    # functions.NAME:NUMBER.
    call_ids: CallIds = ""
    # In Chat Completions: the longest call id, and the most calls in one message.
    max_id_chars: int = 40
    max_calls: int = 128
    # False for a model that has no tool role, and is shown calls and results as text.
    tool_turns: bool = True
    # The assistant messages that must have reasoning, even those that another model or keepline made.
    reasoning_on: Literal["", "calls", "turns"] = ""
    reasoning_field: str = "reasoning_content"
    needs_thought_signature: bool = False
    # Anthropic's thinking blocks are taken only with a signature.
    signed_thinking: bool = False
    # With thinking on, an unfinished assistant turn must open with a thinking block.
    manual_thinking: bool = False
    # It takes the system messages that add and remove tools in Anthropic's format.
    tool_changes: bool = False
    # A Chat Completions message may have no field but the standard ones.
    strict_fields: bool = False
    # The model is shown the `name` of a Chat Completions message.
    shows_names: bool = False
    refuses_empty_text: bool = False
    # What a prompt may hold: kinds of media, or for images the types.
    media: tuple[str, ...] = ("image", "document", "audio")
    # The names of the mends in schemas.py that this family needs, in addition to those that every family gets.
    schema_rules: tuple[str, ...] = ()
    # Nothing is known of the model, so keepline's own turns copy the session's real ones. See habits.py.
    copies_habits: bool = False
    # The lifetime of the cache breakpoints that keepline places; "" where it places none.
    cache_ttl: Literal["", "5m", "1h"] = ""
    # When Chat Completions refuses function tools, by the request's `reasoning_effort`. "none" is never the cause.
    # "if-effort-is-set": with any other effort. "unless-effort-is-none": also when the request leaves it out.
    chat_tools_refused: Literal["", "if-effort-is-set", "unless-effort-is-none"] = ""


class _ProfileEntry(msgspec.Struct, frozen=True):
    profile: Profile
    models: list[str]
    families: tuple[str, ...]
    defers_in: str


@lru_cache(maxsize=256)
def find_profile(model: str | None, format: Format) -> tuple[Profile, str]:
    """The profile of `model` when it is sent `format`, and a warning or ""."""
    entry = _find(model) if model else _entries()["generic"]
    profile = replace(
        entry.profile,
        deferred_tools=entry.defers_in == format,
        max_tools=_CHAT_MAX_TOOLS if format == "openai-chat" else 0,
    )
    if format == "anthropic":
        images = min(profile.max_images, _CLAUDE_MAX_IMAGES)
        profile = replace(profile, user_first=True, user_last=True, alternates=True, max_images=images, cache_ttl="5m")
    if not profile.name.startswith("unknown"):
        return profile, ""
    return profile, f"unknown model {quoted(model)}: using a cautious profile, which counts {profile.factor}x o200k"


def default_budget(window: int, opening_tokens: int) -> int:
    """The budget where none is given. `window` is 0 if unknown, and `opening_tokens` are the system text and tools."""
    # Half the window leaves room for the output, and keeps below the mark at which hosts compact by themselves.
    usual = min(window // 2, _LARGEST_DEFAULT_BUDGET) if window else _BUDGET_FOR_AN_UNKNOWN_WINDOW
    # The opening's size is rounded up to a step. A small change to it then seldom changes the budget, which would lose
    # the provider's cache.
    step, room = (min(most, window // share) if window else most for most, share in (_OPENING_STEP, _LEAST_ROOM))
    budget = max(usual, math.ceil(opening_tokens / step) * step + room)
    return min(budget, window * 9 // 10) if window else budget


def _find(model: str) -> _ProfileEntry:
    words = _dashed(model.rpartition("/")[2]).split("-")
    # Gateways put a vendor or a region first, as in us.anthropic.claude-opus-5, so a name may start at any word.
    names = ["-".join(words[start:]) for start in range(min(len(words), _MOST_LEADING_WORDS))]
    entries = _entries()
    for name in names:
        if matches := [(len(each), key) for key in entries for each in entries[key].models if _names(each, name)]:
            return entries[max(matches)[1]]
    for name in names:
        if matches := [(len(each), key) for key in entries for each in entries[key].families if name.startswith(each)]:
            return entries[max(matches)[1]]
    return entries["unknown"]


def _names(prefix: str, name: str) -> bool:
    """Whether `name` is the model `prefix`.

    A date or a variant may follow, but a short number means a later version.
    """
    return re.match(rf"{prefix}(-0)?(?!-\d\d?(-|$))(-|$)", name) is not None


def _dashed(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower())


@cache
def _entries() -> dict[str, _ProfileEntry]:
    tables = tomllib.loads(files("keepline.pipeline.formats").joinpath("profiles.toml").read_text(encoding="utf-8"))
    inherited: dict[str, dict[str, Any]] = {"": {}}
    entries = {}
    for name, table in tables.items():
        models, families, parent = table.pop("models", []), table.pop("families", []), table.pop("like", "")
        inherited[name] = inherited[parent] | table
        fields = inherited[name] | {"name": name}
        defers_in = fields.pop("defers_in", "")
        entries[name] = _ProfileEntry(
            msgspec.convert(fields, Profile), [*map(_dashed, models)], tuple(families), defers_in
        )
    return entries

"""What an assistant turn records of its model call: what was asked of keepline, and what the provider charged for."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from keepline.schemas.limits import MAX_BUDGET
from keepline.schemas.vocabulary import Format

_MOST_TOKENS = 2**40
_Count = Annotated[int, Meta(ge=0, le=_MOST_TOKENS)]
_Name = Annotated[str, Meta(max_length=256)]

# Where providers, gateways and frameworks put cached tokens that their count of the prompt already includes.
_DETAILS = ("prompt_tokens_details", "input_tokens_details", "input_token_details")
_READS = ("cached_tokens", "cache_read", "cached_input_tokens", "cache_read_tokens", "prompt_cache_hit_tokens")
_WRITES = ("cache_write_tokens", "cache_creation", "cache_write_input_tokens")
# Where Anthropic, OpenAI and LiteLLM divide the written tokens by how long they are kept.
_LIFETIMES = ("cache_creation", "cache_write_tokens_details", "cache_creation_token_details")


class Asked(msgspec.Struct, frozen=True, omit_defaults=True):
    """The Keepline-Request header: the `assemble` request that a turn answered, and its reply. Any may be unknown."""

    budget: Annotated[int, Meta(ge=1, le=MAX_BUDGET)] | None = None
    format: Format | None = None
    model: _Name | None = None
    recall: bool = True
    policy: _Name | None = None
    head: Annotated[str, Meta(pattern="^[0-9]{1,15}$")] | None = None
    tokens: _Count | None = None
    history_tokens: _Count | None = None
    # The model that the provider says it ran. Prices go by it, where it is given.
    answered_by: _Name | None = None
    # What the gateway sent: the host's request as it came, or the prompt with the host's own copies in it.
    sent: Literal["as-it-came", "prompt"] | None = None
    # For a reply that the provider keeps, and that had recall calls: its id for the host, and for the provider.
    ids: tuple[_Name, _Name] | None = None
    # For an imported turn: what its call is known by in every copy of the log, so that only one session pays for it.
    call: _Name | None = None


class Usage(msgspec.Struct, frozen=True, omit_defaults=True):
    """Tokens by the price that they have. Only `cache_unknown` overlaps another."""

    input: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    output: int = 0
    # Those of `input` for which the provider did not say whether they came from its cache.
    cache_unknown: int = 0
    cache_write_12h: int = 0

    @property
    def written(self) -> int:
        """All that was written to the cache, for however long."""
        return self.cache_write + self.cache_write_1h + self.cache_write_12h

    @property
    def prompt(self) -> int:
        return self.input + self.cache_read + self.written

    @property
    def cache_hit_rate(self) -> float | None:
        """The fraction of prompt tokens that were read from the cache, among those for which that is known."""
        known = self.prompt - self.cache_unknown
        return self.cache_read / known if known else None

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(int.__add__, msgspec.structs.astuple(self), msgspec.structs.astuple(other)))

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(*map(int.__sub__, msgspec.structs.astuple(self), msgspec.structs.astuple(other)))


def read_usage(reported: Mapping[str, Any]) -> Usage:
    """Usage as OpenAI, Anthropic, DeepSeek, LiteLLM, LangChain, Codex or Hermes reports it."""
    places = [*(reported[name] for name in _DETAILS if isinstance(reported.get(name), dict)), reported]
    # Anthropic's two fields are the only ones that `input_tokens` leaves out.
    beside = [_first([reported], name) for name in ("cache_read_input_tokens", "cache_creation_input_tokens")]
    prompt = _first([reported], "prompt_tokens")
    if prompt is None:
        prompt = sum(filter(None, [_first([reported], "input_tokens"), *beside]))
    found = [beside[0], _first(places, *_READS), beside[1], _first(places, *_WRITES)]
    read = min(found[0] or found[1] or 0, prompt)
    written = min(found[2] or found[3] or 0, prompt - read)
    lifetimes = [place[name] for place in places for name in _LIFETIMES if isinstance(place.get(name), dict)] + places
    for_an_hour = min(_first(lifetimes, "ephemeral_1h_input_tokens") or 0, written)
    for_12_hours = min(_first(lifetimes, "ttl_12h_tokens", "ephemeral_12h_input_tokens") or 0, written - for_an_hour)
    briefly = written - for_an_hour - for_12_hours
    output = _first([reported], "completion_tokens", "output_tokens") or 0
    unknown = prompt if found == [None] * 4 else 0
    return Usage(prompt - read - written, read, briefly, for_an_hour, output, unknown, for_12_hours)


def _first(places: list[Any], *names: str) -> int | None:
    values = (place.get(name) for place in places for name in names)
    return next((value for value in values if type(value) is int and 0 <= value < _MOST_TOKENS), None)

"""What tokens cost. The list prices are in prices.toml, and the setting `prices` adds to them or replaces them."""

import re
import tomllib
from collections.abc import Mapping
from functools import cache, lru_cache
from importlib.resources import files
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta

from keepline.schemas.usage import Usage

Dollars = Annotated[float, Meta(ge=0, le=1e6)]
# Sessions keep their totals apart for prompts above each of these sizes, so a price may change only at one of them.
Threshold = Literal[100_000, 128_000, 200_000, 256_000, 272_000]
_THRESHOLDS: tuple[int, ...] = get_args(Threshold)
# Bedrock puts a region and a vendor first, as in us.openai.gpt-5.5. The vendor "deepseek" stays, because it is also the
# start of its models' names.
_BEDROCK_PREFIX = re.compile(r"^([a-z-]+\.)?(openai\.|(?=deepseek\.))")
# OpenRouter's ways to choose among a model's hosts. Its other endings, such as :batch and :free, change the price.
_ROUTING = re.compile(r":(nitro|floor|exacto)$")
# Bedrock's version, or Vertex's mark for an open model that it serves.
_VERSION = re.compile(r"-(v\d+(-\d+)?|maas)$")
# Vertex's older names have a version before the date.
_SNAPSHOT = re.compile(r"-((v\d-)?\d{8}|\d{4}-\d\d-\d\d|latest|default)$")


class Rates(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """US dollars for a million tokens. Without a rate, a cache read or write costs what input does."""

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None
    cache_write_1h: Dollars | None = None
    cache_write_12h: Dollars | None = None


class Price(Rates, frozen=True, forbid_unknown_fields=True):
    # A call whose prompt has more than `long_above` tokens is charged at the `long` rates throughout.
    long_above: Threshold = 200_000
    long: Rates | None = None


class Prices:
    def __init__(self, overrides: Mapping[str, Price] | None = None) -> None:
        self._own = {_plain(name): price for name, price in (overrides or {}).items()}
        self.find = lru_cache(maxsize=1024)(self._find)

    def _find(self, model: str | None) -> Price | None:
        """A model never gets the price of one with a similar name, since `o3-pro` costs ten times what `o3` does."""
        names = _spellings(model) if model else ()
        return next((table[name] for table in (self._own, _listed()) for name in names if name in table), None)

    def either(self, answered_by: str | None, asked_for: str | None) -> str | None:
        """The name that a call is priced by: the provider's if that has a price, or else the one in the request."""
        return answered_by if self.find(answered_by) else asked_for

    def cost(self, model: str | None, usage: Usage, prompt_tokens: int | None = None) -> float | None:
        """In US dollars; None if the model has no price.

        `usage` is one call's, or the sum of several whose prompts had `prompt_tokens` or the same `size_band`.
        """
        if (price := self.find(model)) is None:
            return None
        is_long = (usage.prompt if prompt_tokens is None else prompt_tokens) > price.long_above
        rates = price.long if price.long and is_long else price
        read = rates.input if rates.cache_read is None else rates.cache_read
        write = rates.input if rates.cache_write is None else rates.cache_write
        write_1h = write if rates.cache_write_1h is None else rates.cache_write_1h
        write_12h = write if rates.cache_write_12h is None else rates.cache_write_12h
        written = usage.cache_write * write + usage.cache_write_1h * write_1h + usage.cache_write_12h * write_12h
        return (usage.input * rates.input + usage.cache_read * read + written + usage.output * rates.output) / 1e6


def size_band(prompt_tokens: int) -> int:
    """The smallest prompt size that is charged at the same rates as this one, whatever the model."""
    return max((threshold + 1 for threshold in _THRESHOLDS if prompt_tokens > threshold), default=0)


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower())


def _spellings(model: str) -> tuple[str, ...]:
    """The names under which a model's price may be listed, from the most exact to the plainest.

    Gateways add a vendor, a region, a version or a date to a model's name, so these are taken off one at a time.
    """
    name = _plain(_ROUTING.sub("", _BEDROCK_PREFIX.sub("", model.rpartition("/")[2].lower())))
    # Azure writes GPT-3.5 without its dot.
    name = name[max(name.find("claude"), 0) :].replace("gpt-35-", "gpt-3-5-")
    unversioned = _VERSION.sub("", name)
    return _plain(model), _plain(model.rpartition("/")[2]), name, unversioned, _SNAPSHOT.sub("", unversioned)


@cache
def _listed() -> dict[str, Price]:
    tables = tomllib.loads(files("keepline.pipeline").joinpath("prices.toml").read_text(encoding="utf-8"))
    return {_plain(name): price for name, price in msgspec.convert(tables, dict[str, Price]).items()}

"""What a request asks of keepline, by its headers or else by the gateway's settings. No I/O."""

from collections.abc import Mapping
from typing import NamedTuple

from keepline.client.teammates import Offered
from keepline.schemas.errors import bad_request, quoted
from keepline.schemas.headers import BOOLEANS
from keepline.schemas.limits import MAX_BUDGET
from keepline.workers.settings import GatewaySettings


class Wishes(NamedTuple):
    # None leaves it to the model's window.
    budget: int | None
    recall: bool
    keep_trimmed: bool
    defer_tools: bool
    teammates: Offered
    # The key's, which caps the budget and whatever is added on top of it.
    max_budget: int | None


def wishes_of(
    headers: Mapping[str, str], settings: GatewaySettings, max_budget: int | None, teammates: Offered | None = None
) -> Wishes:
    keep_trimmed = _flag(headers, "Keepline-Keep-Trimmed", settings.keep_trimmed)
    defer_tools = _flag(headers, "Keepline-Defer-Tools", settings.defer_tools)
    offered = teammates if teammates and settings.recall else {}
    return Wishes(_budget(headers) or settings.budget, settings.recall, keep_trimmed, defer_tools, offered, max_budget)


def _budget(headers: Mapping[str, str]) -> int | None:
    if (given := headers.get("keepline-budget")) is None:
        return None
    if not (given.isascii() and given.isdecimal() and len(given) < 10 and 1 <= int(given) <= MAX_BUDGET):
        raise bad_request(f"Keepline-Budget is {quoted(given)}; it must be a whole number from 1 to {MAX_BUDGET:,}")
    return int(given)


def _flag(headers: Mapping[str, str], name: str, configured: bool) -> bool:
    if (given := headers.get(name.lower())) is None:
        return configured
    if given.lower() not in BOOLEANS:
        raise bad_request(f"{name} is {quoted(given)}; it must be true or false")
    return BOOLEANS[given.lower()]

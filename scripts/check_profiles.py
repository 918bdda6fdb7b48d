"""Compares the profiles' windows and the list prices with LiteLLM's table, and exits with 1 if one is out of date.

    python scripts/check_profiles.py model_prices_and_context_window_backup.json

The table is a file in the `litellm` wheel. A window is at fault if it is larger than its maker or Azure takes.
Resellers set limits of their own, which are counted but are no fault. A price that is missing, or is not the maker's,
is printed as a line for prices.toml.
"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import msgspec

from keepline.pipeline.formats.profiles import find_profile
from keepline.pipeline.prices import Price, Prices, Threshold

Row = dict[str, Any]

MAKERS = ("openai", "anthropic", "gemini", "azure", "azure_ai")
# Fine-tuned models, deployments for one government, and the first version of GPT-3.5, which Azure still lists.
SPECIAL = ("ft:", "us-gov", "azure/gpt-3.5", "gpt-35")
PRICED_BY = ("openai", "anthropic", "gemini", "deepseek")
PRICED = re.compile(r"claude|(chat)?gpt|o\d|codex|daybreak|chat-latest|computer-use|gemini|deepseek")
# Sound and pictures have rates of their own, and Google's experiments are listed as free.
NOT_TEXT = re.compile(r"audio|image|tts|omni|gemma|robotics|gemini-exp")
RATES = {
    "input": "input_cost_per_token",
    "output": "output_cost_per_token",
    "cache_read": "cache_read_input_token_cost",
    "cache_write": "cache_creation_input_token_cost",
    "cache_write_1h": "cache_creation_input_token_cost_above_1hr",
    "cache_write_12h": "cache_creation_input_token_cost_above_12hr",
}


def main(table: Path) -> int:
    rows = json.loads(table.read_bytes()).items()
    models = {name: row for name, row in rows if row.get("mode") in ("chat", "responses")}
    compared, resold, faults = 0, 0, sorted(set(stale_prices(models)))
    for name, row in models.items():
        window, limit = find_profile(name, "openai-chat")[0].window, row.get("max_input_tokens")
        if not window or not isinstance(limit, int):
            continue
        compared += 1
        if window > limit and row["litellm_provider"] in MAKERS and not any(word in name for word in SPECIAL):
            faults.append(f"{name}: the profile has {window:,}, and the table {limit:,}")
        elif window > limit:
            resold += 1
    print(
        *faults, f"{compared} models compared; {resold} have a smaller window at a reseller or special host", sep="\n"
    )
    return bool(faults)


def stale_prices(models: dict[str, Row]) -> Iterator[str]:
    prices = Prices()
    for name, row in models.items():
        bare = name.rpartition("/")[2]
        is_text = PRICED.match(bare) and not NOT_TEXT.search(bare)
        price = price_in(row) if is_text and row["litellm_provider"] in PRICED_BY else None
        if price and prices.find(bare) != msgspec.convert(price, Price):
            yield f'"{bare}" = {as_toml(price)}'


def price_in(row: Row) -> Row:
    def rates(ending: str) -> Row:
        return {ours: round(cost * 1e6, 6) for ours, theirs in RATES.items() if (cost := row.get(theirs + ending))}

    for threshold in get_args(Threshold):
        if long := rates(f"_above_{threshold // 1000}k_tokens"):
            return rates("") | {"long_above": threshold, "long": long}
    return rates("")


def as_toml(value: Row | float) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{name} = {as_toml(each)}" for name, each in value.items()) + " }"
    return f"{value:_g}"


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

"""The profiles and the prices keep up with the models that the providers' own SDKs name."""

import re
from typing import get_args

import pytest
from anthropic.types import Model
from openai.types import AllModels

from keepline.pipeline.formats.profiles import default_budget, find_profile
from keepline.pipeline.prices import Prices

NOT_TEXT = re.compile("audio|computer-use")
# OpenAI's SDK gives these a shutdown date that has passed, or says that they never existed.
GONE = re.compile(
    r"o1-preview|chatgpt-4o|gpt-4-(32k|0314|turbo-preview|vision-preview)|gpt-3.5-turbo-(16k-)?0[36]|gpt-5.1-mini"
)
# No table that prices.toml is taken from has these.
NO_PUBLISHED_PRICE = {
    "claude-opus-5-6",
    "claude-sonnet-5-6",
    "gpt-6-luna-healthcare",
    "gpt-6.1-terra-healthcare",
    "gpt-6.3-astra-healthcare",
    "gpt-6.3-astra-law",
}


def current_text_models(union):
    names = [name for literal in get_args(union) for name in get_args(literal)]
    return [name for name in names if not (NOT_TEXT.search(name) or GONE.match(name))]


@pytest.mark.parametrize("sdk", [AllModels, Model], ids=["openai", "anthropic"])
def test_every_current_model_has_a_profile_and_a_price(sdk):
    names, prices = current_text_models(sdk), Prices()
    assert len(names) > 10
    assert [name for name in names if find_profile(name, "openai-chat")[0].name.startswith("unknown")] == []
    assert {name for name in names if not prices.find(name)} == NO_PUBLISHED_PRICE.intersection(names)


@pytest.mark.parametrize(
    ("refused", "models"),
    [
        ("", ["gpt-4o", "o3", "gpt-5", "gpt-5.2", "gpt-5.3-codex", "gpt-oss-120b", "claude-opus-5", "mine", None]),
        ("if-effort-is-set", ["gpt-5.4", "gpt-5.4-mini", "azure/gpt-5.5"]),
        ("unless-effort-is-none", ["gpt-5.6", "gpt-5.6-cyber", "gpt-6-luna", "gpt-6.3-astra", "gpt-6.9", "gpt-7"]),
    ],
)
def test_which_models_refuse_tools_in_chat_completions(refused, models):
    assert {find_profile(model, "openai-chat")[0].chat_tools_refused for model in models} == {refused}


@pytest.mark.parametrize(
    ("window", "opening", "budget"),
    [
        (200_000, 20_000, 100_000),
        (1_000_000, 96_000, 128_000),
        (1_000_000, 96_001, 136_000),
        (0, 0, 64_000),
        (0, 32_000, 64_000),
        (0, 32_001, 72_000),
        (128_000, 41_000, 80_000),
        (128_000, 100_000, 115_200),
        (8192, 0, 4096),
        (8192, 3000, 5120),
    ],
)
def test_the_default_budget_leaves_room_beside_the_opening_and_within_the_window(window, opening, budget):
    assert default_budget(window, opening) == budget

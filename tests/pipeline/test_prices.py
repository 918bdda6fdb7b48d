import pytest

from keepline.pipeline.formats.profiles import find_profile
from keepline.pipeline.prices import Price, Prices, Rates, size_band
from keepline.schemas.errors import KeeplineError
from keepline.schemas.usage import Usage
from keepline.workers.settings import load_settings


def test_each_kind_of_token_has_its_rate():
    usage = Usage(input=1000, cache_read=20_000, cache_write=3000, cache_write_1h=400, output=50)
    expected = (1000 * 3 + 20_000 * 0.3 + 3000 * 3.75 + 400 * 6 + 50 * 15) / 1e6
    assert Prices().cost("claude-sonnet-4-5", usage) == pytest.approx(expected)


def test_a_write_for_12_hours_has_its_own_rate_and_counts_towards_a_long_prompt():
    assert Prices().cost("gpt-6.3-astra", Usage(cache_write=1000, cache_write_12h=2000)) == pytest.approx(0.05)
    assert Prices().cost("gpt-6.3-astra", Usage(cache_write_12h=300_000)) == pytest.approx(12)
    assert Prices({"mine": Price(1, 0, cache_write=2)}).cost("mine", Usage(cache_write_12h=10**6)) == 2


@pytest.mark.parametrize(
    ("name", "same_as"),
    [
        ("claude-opus-4-5-20251101", "claude-opus-4-5"),
        ("anthropic/claude-opus-4.5", "claude-opus-4-5"),
        ("us.anthropic.claude-haiku-4-5-20251001-v1:0", "claude-haiku-4-5"),
        ("gpt-4o-2024-08-06", "gpt-4o"),
        ("openai/GPT-5.4", "gpt-5.4"),
        ("anthropic.claude-opus-4-6-v1", "claude-opus-4-6"),
        ("arn:aws:bedrock:us-east-1:1:inference-profile/global.anthropic.claude-opus-4-6-v1", "claude-opus-4-6"),
        ("us-gov.openai.gpt-5.4", "gpt-5.4"),
        ("global.openai.gpt-6.3-astra", "gpt-6.3-astra"),
        ("openai.gpt-5.6-sol", "gpt-5.6-sol"),
        ("us.deepseek.r1-v1:0", "deepseek-r1"),
        ("eu.deepseek.v3.2", "deepseek-v3.2"),
        ("claude-opus-5@default", "claude-opus-5"),
        ("claude-3-5-sonnet-v2@20241022", "claude-3-5-sonnet"),
        ("publishers/anthropic/models/claude-haiku-4-5@20251001", "claude-haiku-4-5"),
        ("deepseek-ai/deepseek-v3.2-maas", "deepseek-v3.2"),
        ("models/gemini-4-argon", "gemini-4-argon"),
        ("azure/gpt-35-turbo", "gpt-3.5-turbo"),
        ("gpt-5.2-chat-latest", "gpt-5.2-chat"),
        ("anthropic/claude-sonnet-5.5:nitro", "claude-sonnet-5-5"),
    ],
)
def test_a_snapshot_or_a_gateways_name_has_its_models_price_and_profile(name, same_as):
    assert Prices().find(name) is Prices().find(same_as) is not None
    assert find_profile(name, "openai-chat") == (find_profile(same_as, "openai-chat")[0], "")


@pytest.mark.parametrize(
    "name",
    [None, "", "gpt-4o-audio", "claude-opus-4-99", "ft:gpt-4o:acme", "my-model", "openai/gpt-5.5:batch", "deepseek-v9"],
)
def test_no_price_is_guessed(name):
    assert Prices().cost(name, Usage(input=1)) is None


def test_a_long_prompt_is_dearer_also_in_a_sum_of_calls():
    prices = Prices({"mine": Price(1, 0, long_above=200_000, long=Rates(2, 0))})
    for tokens, rate in ((200_000, 1), (200_001, 2), (900_000, 2)):
        assert prices.cost("mine", Usage(tokens)) == pytest.approx(tokens * rate / 1e6)
        assert prices.cost("mine", Usage(10 * tokens), size_band(tokens)) == pytest.approx(tokens * rate / 1e5)


def test_the_settings_add_and_replace_prices(tmp_path):
    config = tmp_path / "keepline.toml"
    config.write_text('[prices."gpt-4o"]\ninput = 1\noutput = 2\n[prices."local/llama"]\ninput = 0\noutput = 0\n')
    prices = Prices(load_settings(config).prices)
    assert prices.cost("gpt-4o-2024-08-06", Usage(input=1000, cache_read=1000, output=1000)) == pytest.approx(0.004)
    assert prices.cost("local/llama", Usage(input=1000)) == 0
    with pytest.raises(KeeplineError, match="cached"):
        load_settings(environment={"KEEPLINE_PRICES": '{"m": {"input": 1, "output": 2, "cached": 1}}'})

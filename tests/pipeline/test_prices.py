import pytest

from keepline.pipeline.prices import Price, Prices, Rates, size_band
from keepline.schemas.errors import KeeplineError
from keepline.schemas.usage import Usage
from keepline.workers.settings import load_settings


def test_each_kind_of_token_has_its_rate():
    usage = Usage(input=1000, cache_read=20_000, cache_write=3000, cache_write_1h=400, output=50)
    expected = (1000 * 3 + 20_000 * 0.3 + 3000 * 3.75 + 400 * 6 + 50 * 15) / 1e6
    assert Prices().cost("claude-sonnet-4-5", usage) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "same_as"),
    [
        ("claude-opus-4-5-20251101", "claude-opus-4-5"),
        ("anthropic/claude-opus-4.5", "claude-opus-4-5"),
        ("us.anthropic.claude-haiku-4-5-20251001-v1:0", "claude-haiku-4-5"),
        ("gpt-4o-2024-08-06", "gpt-4o"),
        ("openai/GPT-5.4", "gpt-5.4"),
    ],
)
def test_a_snapshot_or_a_gateways_name_has_its_models_price(name, same_as):
    assert Prices().find(name) is Prices().find(same_as) is not None


@pytest.mark.parametrize("name", [None, "", "gpt-4o-audio", "claude-opus-4-99", "ft:gpt-4o:acme", "my-model"])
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

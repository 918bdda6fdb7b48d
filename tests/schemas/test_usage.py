import pytest

from keepline.schemas import headers
from keepline.schemas.errors import KeeplineError
from keepline.schemas.usage import Asked, Usage, read_usage

READ_AND_WRITTEN = Usage(input=100, cache_read=700, cache_write=200, output=9)
ONLY_READ = Usage(input=300, cache_read=700, output=9)
CHAT, RESPONSES = {"prompt_tokens": 1000, "completion_tokens": 9}, {"input_tokens": 1000, "output_tokens": 9}
BESIDE = {"cache_read_input_tokens": 700, "cache_creation_input_tokens": 200}
ANTHROPIC = {"input_tokens": 100, "output_tokens": 9, **BESIDE}
CACHED = {"cached_tokens": 700, "cache_write_tokens": 200}
BY_LIFETIME = {"ttl_30m_tokens": 50, "ttl_12h_tokens": 150}
FOR_12_HOURS = Usage(input=100, cache_read=700, cache_write=50, cache_write_12h=150, output=9)
REPORTS = {
    "Anthropic": (ANTHROPIC, READ_AND_WRITTEN),
    "Anthropic, for an hour": (
        ANTHROPIC | {"cache_creation": {"ephemeral_5m_input_tokens": 50, "ephemeral_1h_input_tokens": 150}},
        Usage(100, 700, 50, 150, 9),
    ),
    "Chat": (CHAT | {"prompt_tokens_details": {"cached_tokens": 700}}, ONLY_READ),
    "Responses": (
        RESPONSES | {"input_tokens_details": {"cached_tokens": 700, "cache_write_tokens": 200}},
        READ_AND_WRITTEN,
    ),
    "Responses, for 12 hours": (
        RESPONSES | {"input_tokens_details": CACHED | {"cache_write_tokens_details": BY_LIFETIME}},
        FOR_12_HOURS,
    ),
    "LiteLLM, for 12 hours": (
        CHAT
        | {"prompt_tokens_details": CACHED | {"cache_creation_token_details": {"ephemeral_12h_input_tokens": 150}}},
        FOR_12_HOURS,
    ),
    "LiteLLM, for an hour": (
        CHAT | {"prompt_tokens_details": CACHED | {"cache_creation_token_details": {"ephemeral_1h_input_tokens": 150}}},
        Usage(100, 700, 50, 150, 9),
    ),
    "more for 12 hours than written": (
        RESPONSES | {"input_tokens_details": CACHED | {"cache_write_tokens_details": {"ttl_12h_tokens": 900}}},
        Usage(100, 700, output=9, cache_write_12h=200),
    ),
    "LiteLLM": (CHAT | BESIDE | {"prompt_tokens_details": {"cached_tokens": 700}}, READ_AND_WRITTEN),
    "LangChain": (RESPONSES | {"input_token_details": {"cache_read": 700, "cache_creation": 200}}, READ_AND_WRITTEN),
    "Hermes": (CHAT | {"input_tokens": 100, "cache_read_tokens": 700, "cache_write_tokens": 200}, READ_AND_WRITTEN),
    "DeepSeek": (CHAT | {"prompt_cache_hit_tokens": 700, "prompt_cache_miss_tokens": 300}, ONLY_READ),
    "Codex": (RESPONSES | {"cached_input_tokens": 700}, ONLY_READ),
    "more cached than sent": (CHAT | {"cached_tokens": 5000}, Usage(cache_read=1000, output=9)),
    "counts that are none": (CHAT | {"completion_tokens": "9", "cached_tokens": -1}, Usage(1000, cache_unknown=1000)),
}


@pytest.mark.parametrize(("reported", "expected"), REPORTS.values(), ids=REPORTS)
def test_each_token_is_counted_once_under_its_price(reported, expected):
    assert read_usage(reported) == expected


def test_a_cache_that_was_not_reported_is_unknown_and_not_cold():
    silent, cold = read_usage(CHAT), read_usage(CHAT | {"prompt_tokens_details": {"cached_tokens": 0}})
    assert (silent.cache_hit_rate, cold.cache_hit_rate) == (None, 0)
    assert (silent + ONLY_READ).cache_hit_rate == 0.7


def test_a_time_and_a_request_come_back_from_their_headers():
    assert headers.time_text(headers.read_time("2026-03-01T10:30:00.25+01:00")) == "2026-03-01T09:30:00.250Z"
    asked = Asked(8000, "anthropic", "modèle\r\n", recall=False)
    assert headers.request_text(asked).isprintable()
    assert headers.asked_of({headers.REQUEST: headers.request_text(asked)}) == asked


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (headers.TIME, "yesterday"),
        (headers.TIME, "2026-03-01T09:30:00"),
        (headers.TIME, "0001-01-01T00:00:00+10:00"),
        (headers.REQUEST, '{"budget": 0}'),
        (headers.REQUEST, "[]"),
        (headers.PAID, "12"),
    ],
)
def test_a_wrong_header_is_named(name, value):
    with pytest.raises(KeeplineError, match=name):
        headers.read_envelope({name: value})

from keepline.pipeline.savings.estimate import Fit, LoggedCall, ReplayedPrompt, calls_that_fit, fit, with_keepline
from keepline.schemas.usage import Usage

LINE = Fit(startup=20_000, rate=1.5)


def logged(*histories, cold=()):
    """A host on `LINE` that writes each prompt to the cache."""
    sizes = [LINE.real(history) for history in histories]
    reads = [0 if n in (0, *cold) else min(sizes[n - 1], sizes[n]) for n in range(len(sizes))]
    usages = [
        Usage(cache_read=read, cache_write_1h=size - read, output=9) for size, read in zip(sizes, reads, strict=True)
    ]
    return list(map(LoggedCall, usages, histories))


def test_the_fit_finds_the_start_up_tokens_and_the_rate_whatever_the_host_compacted():
    compacted = [call._replace(history=call.history + 50_000) for call in logged(2000, 8000)]
    assert fit(logged(100, 20_000, 50_000) + compacted, usual_rate=1.0) == LINE


def test_a_short_log_takes_the_models_rate_as_far_as_its_usage_allows():
    assert fit(logged(100, 200), usual_rate=1.2) == Fit(20_030, 1.2)
    assert fit([LoggedCall(Usage(input=1100), 1000)], usual_rate=1.6) == Fit(0, 1.1)


def test_calls_fit_until_the_first_that_is_over_the_budget():
    calls = logged(0, 2000, 4000, 1000)
    assert [calls_that_fit(calls, budget) for budget in (19_999, 23_000, 25_999, 26_000)] == [0, 2, 2, 4]


def test_calls_that_fit_cost_what_was_paid_and_the_first_that_does_not_reads_no_cache():
    calls = logged(100, 1000, 9000, 10_000)
    assert list(with_keepline(calls, [ReplayedPrompt(4000, 1000), ReplayedPrompt(5000, 4000)], LINE)) == [
        calls[0].usage,
        calls[1].usage,
        Usage(cache_write_1h=26_000, output=9),
        Usage(cache_read=26_000, cache_write_1h=1500, output=9),
    ]


def test_an_eviction_rewrites_the_cache_and_a_cold_cache_is_cold_on_both_sides():
    calls = logged(8000, 9000, 10_000, 11_000, cold=[3])
    prompts = [ReplayedPrompt(7000, 0), ReplayedPrompt(4000, 0), ReplayedPrompt(5000, 4000), ReplayedPrompt(6000, 5000)]
    assert [(each.cache_read, each.cache_write_1h) for each in with_keepline(calls, prompts, LINE)][1:] == [
        (20_000, 6000),
        (26_000, 1500),
        (0, 29_000),
    ]


def test_keepline_writes_for_12_hours_if_the_host_did():
    calls = [LoggedCall(Usage(cache_write_12h=LINE.real(9000)), 9000)]
    assert list(with_keepline(calls, [ReplayedPrompt(4000, 0)], LINE)) == [Usage(cache_write_12h=26_000)]


def test_a_host_without_a_cache_gives_keepline_none():
    calls = [LoggedCall(Usage(input=LINE.real(history)), history) for history in (9000, 10_000)]
    assert list(with_keepline(calls, [ReplayedPrompt(4000, 0), ReplayedPrompt(5000, 4000)], LINE))[1] == Usage(
        input=27_500
    )


def test_after_the_host_has_compacted_keepline_may_send_more():
    calls = [*logged(100, 40_000), logged(0, 2000)[1]._replace(history=41_000)]
    *_, last = with_keepline(
        calls, [ReplayedPrompt(100, 0), ReplayedPrompt(40_000, 100), ReplayedPrompt(41_000, 40_000)], LINE
    )
    assert (calls[-1].usage.prompt, last.prompt) == (23_000, 81_500)

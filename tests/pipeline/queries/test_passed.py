import msgspec
import pytest

from keepline.pipeline.queries.passed import GATEWAYS_REMEMBERED, PassedCounts, with_report
from keepline.schemas.errors import KeeplineError
from keepline.schemas.passed import MAX_REQUESTS, REASONS, Passed, PassedReport

NOW = 1_800_000_000_000


def report(gateway, made_ms, requests=1, reason="other-api"):
    return PassedReport(f"{gateway:016x}", made_ms, {reason: Passed(requests, made_ms)})


def counts_of(*reports):
    counts = PassedCounts()
    for one in reports:
        counts = with_report(counts, one, NOW)
    return counts


def test_each_report_counts_once_however_late_its_repeat_comes():
    first, second, other = report(1, 10, 2), report(1, 30, 3), report(2, 20, 4)
    counts = counts_of(first, first, second, other, first, other, report(2, 21, reason="too-heavy"), second)
    assert counts.reasons == {"other-api": Passed(9, 30), "too-heavy": Passed(1, 21)}


def test_the_counts_stay_small_and_a_forgotten_gateways_repeat_is_refused():
    reasons = list(REASONS)
    reports = [report(n, NOW - 1000 + n, reason=reasons[n % len(reasons)]) for n in range(2 * GATEWAYS_REMEMBERED)]
    counts = counts_of(*reports)
    assert sum(one.requests for one in counts.reasons.values()) == len(reports)
    assert len(msgspec.json.encode(counts)) < 12 * 1024
    with pytest.raises(KeeplineError, match="may be a repeat"):
        with_report(counts, reports[GATEWAYS_REMEMBERED - 1], NOW)
    assert with_report(counts, report(0, NOW), NOW).reasons["other-api"].last_ms == NOW


def test_no_report_makes_the_counts_unreadable_or_puts_them_in_the_future():
    stored = msgspec.json.encode(counts_of(report(1, 10**14, MAX_REQUESTS), report(2, 1, MAX_REQUESTS)))
    assert msgspec.json.decode(stored, type=PassedCounts).reasons == {"other-api": Passed(MAX_REQUESTS, NOW)}


def test_other_text_is_not_stored_as_a_reason():
    with pytest.raises(KeeplineError, match="is no reason"):
        counts_of(report(1, 1, reason="/v1/my-model"))

"""Every message and block that the installed SDKs know, in a request through the gateway."""

import re

import pytest

from support.sdk_types.checks import (
    BUDGET,
    LARGE_BUDGET,
    ROOMY,
    check_holds,
    check_request,
    expect_no_faults,
    new_session,
)
from support.sdk_types.histories import (
    batches_of,
    beside_a_call,
    called,
    filler,
    request_of,
    step_of,
    words,
)
from support.sdk_types.pairing import HOST, Entry
from support.sdk_types.samples import ANTHROPIC, inputs, made_up_inputs
from support.sdk_types.walk import kind_of, objects_in


def steps_of(format, samples, more=""):
    return [entry for sample in samples for entry in step_of(format, sample, more)[1]]


@pytest.mark.slow
def test_under_the_budget_every_type_is_sent_byte_for_byte(host, format):
    def check(samples):
        request = request_of(format, [*steps_of(format, samples), *called(format)])
        check_request(host, format, request, new_session(ROOMY))

    expect_no_faults(check, batches_of(inputs(format), 100))


@pytest.mark.slow
@pytest.mark.parametrize("share_before", [0, 0.8], ids=["early", "late"])
def test_over_the_budget_every_type_in_an_older_step_leaves_a_valid_request(host, format, share_before):
    def check(samples):
        before = filler(format, BUDGET * share_before) if share_before else []
        after = [*filler(format, BUDGET * (1.1 - share_before)), *called(format)]
        request = request_of(format, [*before, *steps_of(format, samples, words(60)), *after])
        check_request(host, format, request, new_session(BUDGET))

    expect_no_faults(check, batches_of(inputs(format), 10))


def budget_for(sample):
    """Media that is given by its URL, or that the provider made, is counted as thousands of tokens."""
    has_media = any(re.search("image|document|file|screenshot", kind_of(each)) for each in objects_in(sample.value))
    return LARGE_BUDGET if has_media else BUDGET


@pytest.mark.slow
def test_over_the_budget_every_type_in_the_newest_step_is_the_hosts_own_copy(host, format):
    # The samples share their sessions, so that only the newest step is stored anew.
    sessions = {budget: (filler(format, budget * 1.1), new_session(budget)) for budget in (BUDGET, LARGE_BUDGET)}

    def check(samples):
        (value, step), (earlier, session) = step_of(format, *samples), sessions[budget_for(*samples)]
        sent = check_request(host, format, request_of(format, [*earlier, *step]), session)
        check_holds(format, sent, [value, *(entry.value for entry in step)])

    expect_no_faults(check, batches_of(inputs(format), 1))


@pytest.mark.slow
def test_a_result_that_is_cut_leaves_the_rest_of_its_step_as_the_host_wrote_it(host, format):
    def check(samples):
        (value, step), budget = step_of(format, *samples), budget_for(*samples)
        request = request_of(format, beside_a_call(format, step, output=words(budget * 0.55)))
        sent = check_request(host, format, request, new_session(budget))
        check_holds(format, sent, [value, *(entry.value for entry in step)])

    # A large result takes long to store, so one sample stands for each type.
    first_of_each = {sample.kind: sample for sample in reversed(inputs(format)) if sample not in made_up_inputs(format)}
    expect_no_faults(check, batches_of([*first_of_each.values(), *made_up_inputs(format)], 1))


def test_no_warning_tells_of_a_change_to_a_message_that_is_sent_as_the_host_wrote_it(host, caplog):
    """keepline itself would write this one as a user's text."""
    caplog.set_level("INFO", logger="keepline")
    system = {"role": "system", "content": "Be briefer."}
    history = [*filler(ANTHROPIC, BUDGET * 1.1), *called(ANTHROPIC), Entry(HOST, system)]
    sent = check_request(host, ANTHROPIC, request_of(ANTHROPIC, history), new_session(BUDGET))
    assert sent["messages"][-1] == system
    assert "system text" not in caplog.text

"""What keepline does not know costs only itself. The other files have made-up types among their samples too."""

import json

import pytest

from support.checker import count_tokens
from support.sdk_types.checks import (
    BUDGET,
    ROOMY,
    check_handled,
    check_holds,
    check_request,
    expect_no_faults,
    new_session,
    require,
)
from support.sdk_types.histories import (
    batches_of,
    beside_a_call,
    called,
    filler,
    request_of,
    says,
    step_of,
    words,
)
from support.sdk_types.pairing import HOST, MODEL, Entry
from support.sdk_types.samples import CHAT, RESPONSES, made_up_inputs
from support.sdk_types.walk import Sample


@pytest.mark.slow
@pytest.mark.parametrize("steps_after", [0, 1], ids=["newest", "older"])
def test_an_unknown_part_that_alone_is_over_the_budget_is_counted_and_leaves(host, format, steps_after):
    def check(samples):
        step = step_of(format, *samples, words(BUDGET * 0.6))[1]
        request = request_of(format, [*called(format), *step, *(called(format) if steps_after else [])])
        check_request(host, format, request, new_session(BUDGET))

    expect_no_faults(check, batches_of(made_up_inputs(format), 1))


@pytest.mark.parametrize("output", ["Read.", words(BUDGET)], ids=["whole", "cut"])
def test_a_call_that_is_answered_in_an_unknown_way_gets_no_other_answer(host, format, output):
    call, result = called(format)
    answer = result.value | {"role" if format == CHAT else "type": "made_up_result"}
    step = beside_a_call(format, [call, Entry(HOST, answer)], output)
    sent = check_request(host, format, request_of(format, [*filler(format, BUDGET * 1.1), *step]), new_session(BUDGET))
    check_holds(format, sent, [call.value, answer])
    assert "no result was recorded" not in str(sent)


def test_an_unknown_item_does_not_pass_for_the_call_of_a_late_result(host):
    call, result = called(RESPONSES)
    unknown = Entry(MODEL, {"type": "made_up_item", "id": "item_1"})
    history = [*filler(RESPONSES, BUDGET * 1.1), call, says(RESPONSES, HOST), unknown, result]
    check_request(host, RESPONSES, request_of(RESPONSES, history), new_session(BUDGET))


def test_a_tool_of_an_unknown_type_is_counted(host, format):
    tool = {"type": "made_up", "name": "odd", "made_up": {"name": "odd", "words": words(1000)}}
    check_request(host, format, request_of(format, [], [tool]), new_session(ROOMY))
    assert int(host.response.headers["Keepline-Tokens"]) > 2000


ODD_MESSAGES = {
    "no role": {"content": "Odd."},
    "nothing": {},
    "content that is an object": {"role": "user", "content": {"words": "Odd."}},
    "a reply that is an object": {"role": "assistant", "content": {"words": "Odd."}},
    "a block without a type": {"role": "user", "content": [{"cachePoint": {}}]},
    "a reply's block without a type": {"role": "assistant", "content": [{"words": "Odd."}]},
    "a block that is a string": {"role": "user", "content": ["Odd."]},
    "a type that is an object": {"role": "assistant", "content": [{"type": {"name": "odd"}}]},
    "a search result of another shape": {"role": "user", "content": [{"type": "search_result", "content": 1}]},
    "a text of another shape": {"role": "assistant", "content": [{"type": "text", "parts": [], "citations": 1}]},
    "calls that are an object": {"role": "assistant", "content": "Odd.", "tool_calls": {"id": "call"}},
}


@pytest.mark.parametrize("place", ["first", "after a cut", "newest"])
@pytest.mark.slow
def test_a_message_of_an_odd_shape_does_not_turn_the_budget_off(host, format, place):
    """No rule of a provider's is checked, since the checker cannot read these either."""

    def check(samples):
        odd, long = [Entry(HOST, samples[0].value)], filler(format, BUDGET * 1.1)
        history = {
            "first": [*odd, *long, *called(format)],
            "after a cut": [*long, *called(format, output=words(BUDGET)), *odd, *called(format)],
            "newest": [*long, *called(format), *odd, Entry(HOST, {"role": "user", "content": "Go on."})],
        }[place]
        host.provider.will_give()
        host.post(format, request_of(format, history), new_session(BUDGET))
        check_handled(host.response)
        sent = json.loads(host.provider.got[0])
        require(count_tokens(format, sent) <= BUDGET, "it does not fit")
        if place == "newest":
            check_holds(format, sent, [samples[0].value])

    expect_no_faults(check, [[Sample(*each)] for each in ODD_MESSAGES.items()])

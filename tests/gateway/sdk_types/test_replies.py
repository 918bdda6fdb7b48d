"""Every block and event that the installed SDKs know, in a reply through the gateway and in the request after it."""

import json

import pytest

from support.sdk_types.checks import (
    BUDGET,
    ROOMY,
    check_fitted,
    check_handled,
    check_request,
    expect_no_faults,
    new_session,
    require,
)
from support.sdk_types.ends import LAST_WORDS, content_of, sdk_arguments
from support.sdk_types.histories import called, filler, reply_batches, reply_of, request_of, says
from support.sdk_types.pairing import HOST, MODEL, Entry
from support.sdk_types.samples import CHAT, RESPONSES
from support.sdk_types.streams import ENDINGS

# OpenAI's stream helpers warn of each type that their stable classes lack, with or without a gateway.
pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")

FIRST_WORDS = "Let me search."


def long_history(format):
    return [*filler(format, BUDGET * 1.1), *called(format)]


def followed_by(format, earlier, content, answers):
    """The host's next request."""
    return request_of(format, [*earlier, *(Entry(MODEL, each) for each in content), *(answers or [says(format, HOST)])])


@pytest.mark.slow
@pytest.mark.parametrize("budget", [ROOMY, BUDGET], ids=["under", "over"])
def test_every_reply_reaches_the_host_unchanged_and_can_be_sent_back(host, direct, format, stream, budget):
    earlier = long_history(format) if budget == BUDGET else []
    request = request_of(format, earlier)

    def check(samples):
        (content, answers), session = reply_of(format, samples), new_session(budget)
        host.provider.will_give(content)
        reply = host.ask(format, request, stream, session)
        check_handled(host.response)
        require([host.response.content] == host.provider.gave, "the host did not get the provider's bytes")
        direct.provider.will_give(*host.provider.gave)
        require(reply == direct.ask(format, request, stream), "the SDK made another reply than it does directly")
        check_request(host, format, followed_by(format, earlier, content_of(format, reply), answers), session)

    expect_no_faults(check, reply_batches(format))


def with_search(format, content, place):
    """The provider's replies, of which the first calls keepline."""
    if place == "before":
        # The host's copy of the reply then has the words of two rounds, so it cannot stand for the second.
        search = called(format, "keepline_search", said=FIRST_WORDS, query="push")
        return [[entry.value for entry in search if entry.side == MODEL], content]
    search = called(format, "keepline_search", query="push")[0].value
    if format == CHAT:
        return [[content[0] | {"tool_calls": search["tool_calls"] + content[0].get("tool_calls", [])}]]
    return [[search, *content]]


def without_other_rounds(format, content):
    if format != CHAT:
        return [each for each in content if FIRST_WORDS not in json.dumps(each) and LAST_WORDS not in json.dumps(each)]
    text = content[0].get("content", "").removeprefix(FIRST_WORDS).removesuffix(LAST_WORDS).strip()
    return [content[0] | {"content": text}]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["before", "beside"])
def test_every_reply_survives_a_call_to_keepline_and_can_be_sent_back(host, direct, format, stream, place):
    earlier = long_history(format)
    request = request_of(format, earlier)

    def check(samples):
        (content, answers), session = reply_of(format, samples), new_session(BUDGET)
        host.provider.will_give(*with_search(format, content, place))
        direct.provider.will_give(content)
        shown = content_of(format, host.ask(format, request, stream, session))
        check_handled(host.response)
        require(b"keepline_" not in host.response.content, "the host saw the call to keepline")
        got = without_other_rounds(format, shown)
        meant = without_other_rounds(format, content_of(format, direct.ask(format, request, stream)))
        differing = [each for each in got + meant if each not in got or each not in meant]
        require(got == meant, f"the SDK got other blocks than it does directly: {differing or 'in another order'}")
        rounds = len(host.provider.got)
        require(rounds == 2 or (place == "beside" and answers), "the search was not answered")
        # A later round may hold the reply, so what is wrong with that by itself is not the gateway's fault.
        for body in host.provider.got:
            check_fitted(format, followed_by(format, earlier, content, [*answers, *called(format)]), body)
        check_request(host, format, followed_by(format, earlier, shown, answers), session)

    expect_no_faults(check, reply_batches(format))


@pytest.mark.parametrize("ending", ENDINGS[1:])
@pytest.mark.parametrize(
    ("budget", "searches"), [(ROOMY, False), (BUDGET, False), (BUDGET, True)], ids=["under", "over", "searching"]
)
def test_a_stream_of_responses_that_ends_badly_ends_so_for_the_host(host, ending, budget, searches):
    content = [says(RESPONSES, MODEL, "Half a").value]
    host.provider.will_give(*(with_search(RESPONSES, content, "before") if searches else [content]), ending=ending)
    request = request_of(RESPONSES, long_history(RESPONSES))
    with host.openai.responses.stream(**sdk_arguments(RESPONSES, request, new_session(budget))) as events:
        kinds = [event.type for event in events]
    check_handled(host.response)
    assert [kind for kind in kinds if kind in ENDINGS] == [ending] == kinds[-1:]
    assert b"keepline_" not in host.response.content
    require(searches or [host.response.content] == host.provider.gave, "the host did not get the provider's bytes")

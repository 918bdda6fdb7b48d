"""The samples are as many and as sound as the other tests take them to be. No gateway is involved."""

import pytest
from openai.types.chat.chat_completion_chunk import ChoiceDelta

from support.sdk_types.checks import broken_rules, expect_no_faults, require
from support.sdk_types.ends import content_of
from support.sdk_types.histories import reply_batches, reply_of, request_of, step_of
from support.sdk_types.samples import ANTHROPIC, CHAT, RESPONSES, anthropic_deltas, events_of, inputs, outputs, tools
from support.sdk_types.streams import ENDINGS, stream_of, whole_reply
from support.sdk_types.walk import kind_of, objects_in

# OpenAI's stream helpers warn of each type that their stable classes lack.
pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")

WELL_KNOWN = {
    (inputs, CHAT): ("developer function image_url input_audio file refusal custom", 10),
    (inputs, RESPONSES): ("reasoning mcp_call agent_message program input_image computer_screenshot", 90),
    (inputs, ANTHROPIC): ("thinking document mcp_tool_use system tool_reference char_location", 60),
    (outputs, CHAT): ("function custom url_citation", 4),
    (outputs, RESPONSES): ("reasoning web_search_call output_text refusal url_citation", 80),
    (outputs, ANTHROPIC): ("redacted_thinking server_tool_use compaction web_search_result", 40),
    (tools, CHAT): ("function custom grammar", 3),
    (tools, RESPONSES): ("function mcp namespace web_search", 18),
    (tools, ANTHROPIC): ("custom bash_20250124 mcp_toolset", 28),
}


@pytest.mark.parametrize("samples", [inputs, outputs, tools])
def test_the_samples_hold_the_well_known_types_and_many_more(format, samples):
    known, at_least = WELL_KNOWN[samples, format]
    kinds = {kind_of(each) for sample in samples(format) for each in objects_in(sample.value)}
    assert set(known.split()) <= kinds
    assert len(kinds) >= at_least


def test_each_type_has_a_sample_that_makes_a_valid_request(format):
    """The gateway is not blamed for a rule that the host broke, so samples that all broke one would prove little."""
    valid = {
        one.kind for one in inputs(format) if not broken_rules(format, request_of(format, step_of(format, one)[1]))
    }
    kinds = {one.kind for one in inputs(format) if not one.kind.startswith("made_up")}
    # The checker does not know Chat's legacy role.
    assert kinds - valid <= {"function"}


def test_the_streams_hold_every_event_and_delta(format):
    replies = [whole_reply(format, reply_of(format, batch)[0], "model", 1) for batch in reply_batches(format)]
    events = [event for reply in replies for event in stream_of(format, reply)]
    if format == CHAT:
        sent = {name for chunk in events for choice in chunk["choices"] for name in choice["delta"]}
        assert ChoiceDelta.model_fields.keys() <= sent
        return
    events += [stream_of(format, replies[0], ending)[-1] for ending in ENDINGS]
    wanted = {*events_of(format), *(anthropic_deltas() if format == ANTHROPIC else ())}
    assert wanted - {kind_of(each) for each in objects_in(events)} == set()
    assert len(wanted) >= (60 if format == RESPONSES else 14)


def test_the_sdks_read_every_stream_as_it_was_meant(direct, format):
    def check(samples):
        content, _ = reply_of(format, samples)
        direct.provider.will_give(content, content)
        streamed, whole = (content_of(format, direct.ask(format, request_of(format, []), way)) for way in (True, False))
        require(streamed == whole, f"the SDK made {streamed} of {whole}")

    expect_no_faults(check, reply_batches(format))

import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keepline.schemas import jsontext
from keepline.schemas.erasure import MARKER, describe, text_without_erased, without_erased
from keepline.schemas.errors import KeeplineError

VALUES = ["hunter2", 'p"a\\ss/w<o>rd', "пароль-白鷺-🔑", "-----BEGIN-----\nAbC+/dEf\n-----END-----", "12 Elm Road"]
WRITERS = [
    json.dumps,
    lambda value: json.dumps(value, ensure_ascii=False),
    lambda value: json.dumps(value).replace("/", "\\/"),
    lambda value: json.dumps(value).replace("<", "\\u003c").replace(">", "\\u003e"),
]


def event(text, write):
    """The text in a message, in a call's arguments, and in JSON that a tool printed."""
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": write({"a": text})}}
    return {"role": "assistant", "content": f"{text} and {write({'out': text})}", "tool_calls": [call]}


@pytest.mark.parametrize("write", WRITERS, ids=["ascii", "utf-8", "slashes", "html"])
@pytest.mark.parametrize("value", VALUES)
def test_a_value_goes_however_it_is_escaped(value, write):
    erased = json.loads(without_erased(write(event(f"={value};", write)).encode(), [describe(value)]))
    assert erased["content"] == event(f"={MARKER};", write)["content"]
    assert json.loads(erased["tool_calls"][0]["function"]["arguments"]) == {"a": f"={MARKER};"}


@pytest.mark.parametrize("value", VALUES)
def test_what_is_kept_does_not_hold_the_value_and_other_events_keep_their_bytes(value):
    erased, body = describe(value), b'{ "role": "user", "content": "caf\\u00e9 hunter3" }'
    assert value not in str(erased) and erased != describe(value)
    assert without_erased(body, [erased]) == body


def test_a_number_in_arguments_goes_and_the_message_stays_valid():
    call = {"type": "tool_use", "id": "t", "name": "pay", "input": {"card": 4000123456789010}}
    thought = {"type": "thinking", "thinking": "It is 4000123456789010.", "signature": "s"}
    body = without_erased(
        jsontext.dumps({"role": "assistant", "content": [thought, call]}), [describe("4000123456789010")]
    )
    assert json.loads(body)["content"] == [call | {"input": {"card": MARKER}}]


@pytest.mark.parametrize("number", [481516, 481516234299, 4815.162342])
def test_a_number_in_a_tools_schema_goes_and_the_list_stays_valid(number):
    def tools(default):
        return [{"name": "bill", "input_schema": {"properties": {"account": {"default": default, "minimum": 1}}}}]

    assert json.loads(without_erased(jsontext.dumps(tools(number)), [describe(str(number))])) == tools(MARKER)


@pytest.mark.parametrize("encode", [quote, quote_plus, lambda value: quote(value, safe="!*'()")])
def test_a_value_goes_from_a_url(encode):
    value = "wJalr/XUtn+FEMI (K7)=x"
    assert text_without_erased(f"?key={encode(value)}&", [describe(value)]) == f"?key={MARKER}&"


def test_a_word_that_is_also_a_role_goes_from_the_text_alone():
    body = without_erased(b'{"role":"system","content":"the system"}', [describe("system")])
    assert json.loads(body) == {"role": "system", "content": f"the {MARKER}"}


@given(st.text("ab[]erasd", min_size=6, max_size=9), st.lists(st.text("ab[]erasd", max_size=8), max_size=5))
def test_it_does_what_a_plain_replacement_does_and_only_once(value, between):
    text = value.join(between)
    if MARKER not in value and MARKER not in text:
        erased = [describe(value)]
        assert (once := text_without_erased(text, erased)) == text.replace(value, MARKER)
        assert text_without_erased(once, erased) == once


@pytest.mark.parametrize("value", ["", "1234", " " * 8, "x" * 20_000, f"a {MARKER}"], ids=range(5))
def test_a_value_that_cannot_be_erased_safely_is_refused(value):
    with pytest.raises(KeeplineError, match="bad_request"):
        describe(value)

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keepline.pipeline.formats.bodies import read_facts, read_skills
from keepline.schemas.bodies import Fact, Skill
from keepline.schemas.limits import MAX_EVENT_BYTES, MAX_LIST_ENTRIES, MAX_MESSAGE_PARTS
from keepline.schemas.records import Directive, Reading
from support.labelling import call_message, only_part, read


def stored_size(reading):
    """Encoding also refuses a lone surrogate."""
    data = msgspec.msgpack.encode(reading)
    assert msgspec.msgpack.decode(data, type=Reading) == reading
    return len(data)


def test_a_message_carries_its_headers():
    reading = read(
        {"role": "assistant", "content": "Hi"}, {"Prompt": "e1", "Usage": '{"prompt_tokens": 7}', "Key": "k"}
    )
    assert (reading.role, reading.prompt, reading.input_tokens, reading.key) == ("assistant", "e1", 7, "k")


def test_a_calls_strings_come_from_its_decoded_values():
    part = only_part(call_message(("c1", "Write", {"file_path": "src/a.py", "content": "x\nnew_name"})))
    assert (part.kind, part.call_id, part.name, part.strings) == ("call", "c1", "Write", "src/a.py new_name")


def test_thinking_gives_nothing_away():
    block = {"type": "thinking", "thinking": "see src/a.py", "signature": "s"}
    part = only_part({"role": "assistant", "content": [block]}, {"Format": "anthropic"})
    assert (part.kind, part.strings, part.preview) == ("thinking", "", "")


def test_the_digest_follows_the_content_and_a_long_id_still_pairs():
    long_id = "i" * 5000
    first, same, other = (
        only_part({"role": "tool", "tool_call_id": id, "content": text})
        for id, text in [(long_id, "a"), ("2", "a"), ("2", "b")]
    )
    assert first.digest == same.digest != other.digest
    assert first.call_id == only_part(call_message((long_id, "x", {}))).call_id
    assert len(first.call_id) <= 64


@pytest.mark.parametrize(
    ("kind", "body", "expected"),
    [
        ("pin", {"ref": 3}, Directive("3")),
        ("rewind", {"ref": "head"}, Directive("head")),
        ("task", b"", Directive()),
        ("task", {"title": "Next\nthing"}, Directive(text="Next thing")),
        ("summary", {"ref": "2-9", "text": "Read \ud800"}, Directive("2-9", "Read \ufffd")),
        ("score", {"ref": "2.1", "score": 1}, Directive("2.1", score=1.0)),
        ("share", {"ref": 4, "to": {"agent": "b", "session": "s"}, "note": "look"}, Directive("4", "look")),
    ],
)
def test_directives(kind, body, expected):
    assert read(body, {"Kind": kind}) == Reading(kind, directive=expected)


def test_a_delivered_share_is_announced_in_one_line():
    body = {"from": {"agent": "a", "session": "s", "ref": "4"}, "text": "one\ntwo", "note": "look\x1b"}
    reading = read(body, {"Kind": "share"})
    assert reading.directive == Directive(text="shared by a/s, 3 tokens; note: look\ufffd")


@pytest.mark.parametrize(
    ("kind", "entry"),
    [("tools", {"name": "a", "inputSchema": {"type": "object"}}), ("skills", {"name": "a"}), ("memory", "a fact")],
)
def test_a_list_is_weighed(kind, entry):
    reading = read([entry], {"Kind": kind})
    assert (reading.rejected, reading.parts) == ("", ())
    assert reading.list_tokens > read([], {"Kind": kind}).list_tokens == 0


def test_lists_are_bare_or_named():
    assert read_skills(b'{"skills": [{"name": "a"}]}') == read_skills(b'[{"name": "a"}]') == [Skill("a")]
    assert read_facts(b'{"memory": ["a", {"text": "b", "always": true}]}') == [Fact("a"), Fact("b", always=True)]


@pytest.mark.parametrize(
    ("headers", "body", "cause"),
    [
        ({"Format": "other"}, {}, "Keepline-Format"),
        ({}, b" ", "empty"),
        ({}, b"{", "JSON"),
        ({}, b"\xff\xfe\xfd", "JSON"),
        ({}, {"role": "robot", "content": "x"}, "role"),
        ({"Kind": "pin"}, {}, "`ref`"),
        ({"Kind": "pin"}, {"ref": "twelve"}, "not a ref"),
        ({"Kind": "pin"}, {"ref": -1}, "not a ref"),
        ({"Kind": "score"}, b'{"ref": 1, "score": NaN}', "score"),
        ({"Kind": "share"}, {"ref": 1}, "`to`"),
        ({"Kind": "skills"}, {"memory": []}, "must be a list"),
        ({"Kind": "skills"}, [{"name": ""}], "[0].name"),
        ({"Kind": "memory"}, ["a"] * (MAX_LIST_ENTRIES + 1), "limit"),
    ],
)
def test_bad_input_is_rejected_with_its_cause(headers, body, cause):
    assert cause in read(body, headers).rejected


def test_an_event_past_the_limit_is_rejected():
    assert "limit" in read(bytes(MAX_EVENT_BYTES + 1)).rejected


@pytest.mark.parametrize("count", [1, 40, MAX_MESSAGE_PARTS])
@pytest.mark.slow
def test_a_reading_stays_small_and_keeps_its_labels(count):
    paths = [f"{'目录' * 30}/{'p' * 150}{number}.py" for number in range(4096 // count)]
    reading = read(call_message(*((f"{number:064}", "read_files", {"paths": paths}) for number in range(count))))
    assert stored_size(reading) < 400_000
    assert [(part.call_id, part.own.idempotency) for part in reading.parts] == [
        (f"{number:064}", "repeatable") for number in range(count)
    ]


@pytest.mark.parametrize(
    "unit", ["a", " ", "\n", "/", "@", "a: ", "é/", "http://", "<system-reminder>", "```", "\ud800"]
)
@pytest.mark.slow
def test_a_megabyte_of_one_thing_is_ordinary_text(unit):
    text = unit * (1_000_000 // len(unit))
    for body in (
        {"role": "user", "content": text},
        {"role": "tool", "tool_call_id": "1", "content": text},
        call_message(("1", "Bash", {"command": "sed " + text[:30_000], "workdir": text[:5000]})),
    ):
        reading = read(body)
        assert not reading.rejected and stored_size(reading) < 10_000


WORDS = st.sampled_from(
    ["cat ", "cd ", "a", "|", ">", "<<E\n", "'", '"', "$(", ")", "\ud800", "\x00", "-", "find -exec "]
)
TEXTS = st.lists(WORDS, max_size=8).map("".join)
KEYS = st.sampled_from(["command", "path", "files", "name", "arguments", "workdir", "server", "ref", "text", "from"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["Bash", "Read", "apply_patch", "tool_call", "skill", "\ud800"]), st.dictionaries(KEYS, VALUES))
@pytest.mark.slow
def test_any_arguments_give_a_storable_call(name, arguments):
    reading = read(call_message(("\ud800", name, arguments)))
    assert reading.parts[0].own.idempotency and stored_size(reading) < 10_000


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["message", "tools", "skills", "memory", "pin", "task", "share", "summary", "score"]), VALUES)
def test_any_body_gives_a_storable_reading(kind, body):
    assert stored_size(read(body, {"Kind": kind})) < 10_000

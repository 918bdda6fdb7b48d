"""For any history in any format: what is written is valid, priced high enough, and unchanged in its own format."""

import copy
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from keepline.pipeline.formats.measure import measure
from keepline.pipeline.formats.messages import message_from, text_of
from keepline.pipeline.formats.neutral import Call, Result, Text, Thinking
from keepline.pipeline.formats.tools import tools_from
from keepline.schemas.errors import KeeplineError
from support.checker import count_tokens, violations
from support.family_rules import FAMILIES
from support.format_kit import FORMATS, picture, write

PNG = picture(30, 20)
URL = f"data:image/png;base64,{PNG}"
WORDS = ["build", "src/app.py", "失败", '"quoted"', "\n", "\\", "\x00", "<|endoftext|>", "🙂", "42", "  ", "naïve"]
MODELS = [None, "gpt-5.6", "claude-haiku-4-5", "claude-fable-5-2", *FAMILIES]


class History:
    """Makes a valid history; with `rough`, also what hosts record and providers refuse."""

    def __init__(self, format, seed, rough):
        self.random, self.rough, self.ids = random.Random(seed), rough, 0
        self.messages = [{"role": "system", "content": self.text()}]
        turn = {"openai-chat": self.chat, "anthropic": self.anthropic, "openai-responses": self.responses}[format]
        self.messages.append({"role": "user", "content": self.text()})
        for _ in range(self.random.randint(1, 6)):
            self.messages += turn([self.id("call") for _ in range(self.random.choice([0, 1, 1, 3]))])
            if rough and self.random.random() < 0.3:
                self.messages.append({"role": self.pick("user", "developer", "assistant"), "content": self.text()})

    def pick(self, *choices):
        return self.random.choice(choices)

    def some(self, *choices):
        return [choice for choice in choices if self.random.random() < 0.5]

    def id(self, prefix):
        self.ids += 1
        return f"{prefix}_{self.ids}{self.random.getrandbits(64):x}"

    def text(self):
        if self.rough and self.random.random() < 0.2:
            return self.pick("", " \n")
        return "x " + " ".join(self.random.choices(WORDS, k=self.random.randint(0, 60)))

    def name(self):
        return self.pick("read", "files.read", "x" * 90) if self.rough else "read"

    def arguments(self):
        valid = json.dumps({"q": self.text(), "n": [1, 2]})
        return self.pick(valid, self.text(), "[1]", '{"n": NaN}') if self.rough else valid

    def chat(self, ids):
        def content(*extra):
            return self.pick(self.text(), [{"type": "text", "text": self.text(), "x_mark": 1}, *self.some(*extra)])

        image = {"type": "image_url", "image_url": {"url": URL, "detail": "low"}}
        turn = {"role": "assistant", "content": content(), "refusal": None}
        turn |= self.some(("reasoning_content", self.text()), ("x_trace", {"a": self.text()}))
        if ids or self.rough:
            function = [{"name": self.name(), "arguments": self.arguments()} for _ in ids]
            turn["tool_calls"] = [
                {"id": i, "type": "function", "function": f, "index": 0} for i, f in zip(ids, function, strict=True)
            ]
        results = [{"role": "tool", "tool_call_id": i, "content": content(*[image] * self.rough)} for i in ids]
        return [turn, *(results or [{"role": "user", "name": "operator", "content": content(image)}])]

    def anthropic(self, ids):
        def text():
            return {"type": "text", "text": self.text(), "citations": None}

        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
        document = {"type": "document", "title": "notes", "source": {"type": "text", "data": self.text()}}
        thinking = {"type": "thinking", "thinking": self.text(), "signature": "c2ln" * self.random.randint(1, 200)}
        search = {"type": "server_tool_use", "id": self.id("srv"), "name": "web_search", "input": {"q": self.text()}}
        searched = [search, {"type": "web_search_tool_result", "tool_use_id": search["id"], "content": []}]
        calls = [{"type": "tool_use", "id": i, "name": self.name(), "input": {"q": self.text()}} for i in ids]
        results = [
            {"type": "tool_result", "tool_use_id": i}
            | dict(self.some(("content", self.pick(self.text(), [text(), *self.some(image, document)]))))
            | {"is_error": self.rough and self.pick(True, False)}
            for i in ids
        ]
        return [
            {"role": "assistant", "content": [*self.some(thinking), *self.pick(searched, []), text(), *calls]},
            {"role": "user", "content": results + self.some(text(), image, document) or self.text()},
        ]

    def responses(self, ids):
        def content():
            image = {"type": "input_image", "image_url": URL, "detail": "high"}
            return self.pick(self.text(), [{"type": "input_text", "text": self.text()}, *self.some(image)])

        summary = [{"type": "summary_text", "text": self.text()}]
        reasoning = {"type": "reasoning", "id": self.id("rs"), "summary": summary, "encrypted_content": "Z0FB" * 90}
        search = {"type": "web_search_call", "id": self.id("ws"), "action": {"query": self.text()}}
        said = [{"type": "output_text", "text": self.text(), "annotations": []}]
        message = {"type": "message", "id": self.id("msg"), "role": "assistant", "phase": "commentary", "content": said}
        calls, results = [], []
        for call_id in ids:
            kind, fields, output = self.pick(
                ("function_call", {"name": self.name(), "arguments": self.arguments()}, content()),
                ("custom_tool_call", {"name": self.name(), "input": self.text()}, content()),
                ("shell_call", {"action": {"commands": [self.text()]}}, [{"stdout": self.text(), "stderr": ""}]),
                ("computer_call", {"action": {"type": "wait"}}, {"type": "computer_screenshot", "image_url": URL}),
            )
            calls.append({"type": kind, "id": self.id("fc"), "call_id": call_id, **fields})
            results.append({"type": f"{kind}_output", "call_id": call_id, "output": output})
        turn = self.some(reasoning, search) + (self.some(message) if ids or self.rough else [message]) + calls
        return turn + (results or [{"role": "user", "content": content()}])


def evicting(seed):
    chance = random.Random(seed).random

    def change(part):
        if isinstance(part, Text | Result) and chance() < 0.4:
            shortened = replace(part, text=part.text[:9], edited=True)
            return replace(shortened, media=()) if isinstance(part, Result) else shortened
        if isinstance(part, Call):
            return replace(part, id=part.id + "_2")
        return None if isinstance(part, Thinking) and part.is_reasoning and chance() < 0.4 else part

    return lambda part: change(replace(part, call_id=part.call_id + "_2") if isinstance(part, Result) else part)


@pytest.mark.parametrize("format", FORMATS)
def test_a_valid_history_comes_back_equal_in_its_own_format(format):
    for seed in range(80):
        history = History(format, seed, rough=False).messages
        assert write(format, history, format).entries == history[format == "anthropic" :], seed


@pytest.mark.parametrize("target", FORMATS)
@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.slow
def test_any_history_is_valid_and_priced_high_enough(source, target):
    for seed in range(4 * len(MODELS)):
        history, model = History(source, seed, rough=True).messages, MODELS[seed % len(MODELS)]
        untouched = copy.deepcopy(history)
        written = write(source, history, target, model=model, change=evicting(seed) if seed % 2 else None)
        assert violations(target, written.request, FAMILIES.get(model)) == [], seed
        assert count_tokens(target, written.request) <= written.price, seed
        assert history == untouched


@pytest.mark.parametrize("target", FORMATS)
def test_an_ordinary_session_is_priced_closely(target):
    history = [{"role": "user", "content": "Find out why the nightly build fails."}]
    for step in range(20):
        function = {"name": "read", "arguments": json.dumps({"path": f"src/module_{step}.py"})}
        call = {"id": f"call_{random.Random(step).getrandbits(96):x}", "type": "function", "function": function}
        history.append({"role": "assistant", "content": "I will read the next file.", "tool_calls": [call]})
        history.append({"role": "tool", "tool_call_id": call["id"], "content": "total = add(total, item)\n" * 50})
    written = write("openai-chat", history, target)
    assert 1 <= written.price / count_tokens(target, written.request) < 1.1


def damaged(value, choose, junk):
    """`value` with one of its inner values replaced."""
    if not isinstance(value, dict | list) or not value or choose.random() < 0.15:
        return junk
    result = copy.copy(value)
    key = choose.choice(list(value) if isinstance(value, dict) else range(len(value)))
    result[key] = damaged(value[key], choose, junk)
    return result


KEYS = st.sampled_from(["type", "text", "content", "role", "name", "source", "data", "url", "function", "id"])
JUNK = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "", "text", "image", "tool", "custom", "reasoning", "refusal", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(FORMATS), st.integers(0, 10_000), JUNK)
@pytest.mark.slow
def test_a_damaged_message_is_refused_by_name_or_can_be_written(format, seed, junk):
    choose = random.Random(seed)
    history = History(format, seed, rough=True).messages
    at = choose.randrange(len(history))
    history[at] = damaged(history[at], choose, junk)
    try:
        message = message_from(format, history[at])
    except KeeplineError as error:
        assert error.code == "bad_request"
        return
    assert len(measure(message)[0]) == len(message.parts)
    assert isinstance(text_of(message), str)
    for target in FORMATS:
        assert write(format, history, target, model=choose.choice(MODELS)).entries


SCHEMA = {
    "type": "object",
    "properties": {"unit": {"type": "string", "enum": list("abcdefghij")}, "rows": {"items": {"type": "string"}}},
}
TOOLS = [
    {"type": "function", "function": {"name": "one", "description": "Reads.", "parameters": SCHEMA}},
    {"type": "function", "name": "two", "parameters": SCHEMA, "strict": True, "pinned": True},
    {"type": "custom", "name": "patch", "format": {"type": "text"}},
    {"name": "three", "input_schema": SCHEMA},
    {"name": "files.read", "inputSchema": {"properties": {"path": {"type": "string"}}}, "annotations": {"a": 1}},
    {"type": "web_search"},
]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10_000), JUNK, st.sampled_from(MODELS))
def test_a_damaged_tool_list_is_refused_by_name_or_priced_high_enough(seed, junk, model):
    tools = damaged(TOOLS, random.Random(seed), junk)
    try:
        tools_from(tools)
    except KeeplineError as error:
        assert error.code == "bad_request"
        return
    for target in FORMATS:
        written = write("openai-chat", [{"role": "user", "content": "Hello"}], target, tools=tools, model=model)
        assert count_tokens(target, written.request) <= written.price

"""Samples as the steps of a request, and as the content of a reply."""

import json
from functools import cache

from support.gateway import RULE
from support.sdk_types.pairing import HOST, MODEL, Entry, exchange
from support.sdk_types.samples import ANTHROPIC, CHAT, RESPONSES, UNKNOWN, outputs
from support.sdk_types.walk import SCHEMA, numbers, objects_in

MODELS = {CHAT: "gpt-4o", RESPONSES: "gpt-5", ANTHROPIC: "claude-opus-4-8"}
HISTORY = {CHAT: "messages", RESPONSES: "input", ANTHROPIC: "messages"}


def words(count):
    """Each is about two tokens."""
    return "".join(f" word{n % 1000}" for n in range(int(count)))


def says(format, side, text=""):
    role, text = "assistant" if side == MODEL else "user", text or f"Go on, {next(numbers)}."
    if format == RESPONSES and side == MODEL:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        return Entry(side, {"type": "message", "id": f"msg_{next(numbers)}", "role": role, "content": content})
    return Entry(side, {"type": "text", "text": text} if format == ANTHROPIC else {"role": role, "content": text})


def called(format, name="read", output="Read.", said="", **arguments):
    """An ordinary step: what the model `said`, its call, and the result."""
    id, function = f"call_{next(numbers)}", {"name": name, "arguments": json.dumps(arguments)}
    if format == CHAT:
        call = {"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": function}]}
        call |= {"content": said} if said else {}
        result = {"role": "tool", "tool_call_id": id, "content": output}
    elif format == RESPONSES:
        call = {"type": "function_call", "id": f"fc_{id}", "call_id": id, **function}
        result = {"type": "function_call_output", "call_id": id, "output": output}
    else:
        call = {"type": "tool_use", "id": id, "name": name, "input": arguments}
        result = {"type": "tool_result", "tool_use_id": id, "content": output}
    before = [says(format, MODEL, said)] if said and format != CHAT else []
    return [*before, Entry(MODEL, call), Entry(HOST, result)]


def filler(format, tokens):
    """Steps with long words and long results, so that an eviction must do more than shorten the results."""
    text = words(tokens / 8)
    return [entry for n in range(2) for entry in called(format, output=text, said=text, path=f"file{n}")]


def step_of(format, sample, more=""):
    """The sample's value, and a step that holds it. The model begins a step, and the host ends it."""
    value, entries = exchange(format, sample, more=more)
    if value.get("type") in ("tool_addition", "tool_removal"):
        entries = [Entry(HOST, {"role": "system", "content": [value]})]
    first, last = entries[0], entries[-1]
    if first.side == HOST:
        # Anthropic's roles take turns, so a user's message cannot follow that of a result.
        follows_a_result = "role" in first.value and (format != ANTHROPIC or first.value["role"] != "user")
        entries = [*(called(format) if follows_a_result else [says(format, MODEL)]), *entries]
    if last.side == MODEL:
        entries += [says(format, HOST)] if "role" in last.value else called(format)
    return value, entries


def beside_a_call(format, step, output):
    """The step with one more call at the end of its first turn, and that call's result."""
    call, result = called(format, output=output)
    end = next(n for n, entry in enumerate(step) if entry.side == HOST)
    if format != CHAT:
        return [*step[:end], call, result, *step[end:]]
    step[0].value["tool_calls"] = [*call.value["tool_calls"], *step[0].value.get("tool_calls", [])]
    return [step[0], result, *step[1:]]


def request_of(format, entries, tools=()):
    """With an opening that has `RULE`, two tools before the given ones, and a field that nobody knows."""
    functions = [{"name": name, "parameters": SCHEMA} for name in ("read", "look")]
    entries = [*_opening(format), *entries]
    history = [entry.value for entry in entries]
    if format == CHAT:
        own = [{"type": "function", "function": each} for each in functions]
        fields = {"messages": [{"role": "system", "content": "Be brief."}, *history]}
    elif format == RESPONSES:
        own = [{"type": "function", **each} for each in functions]
        fields = {"instructions": "Be brief.", "input": history, "store": False}
    else:
        own = [{"name": each["name"], "input_schema": SCHEMA} for each in functions]
        fields = {"system": "Be brief.", "messages": _as_messages(entries), "max_tokens": 1000}
    request = {"model": MODELS[format], "tools": [*own, *tools], **fields, **UNKNOWN}
    # A provider takes four cache marks, so the last four stay, and the gateway has no room for one of its own.
    for marked in [each for each in objects_in(request) if "cache_control" in each][:-4]:
        del marked["cache_control"]
    return request


def _opening(format):
    rule = says(format, HOST, RULE)
    if format != ANTHROPIC:
        return [rule]
    # The samples' citations point at these two.
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "It is so."}}
    found = {"type": "search_result", "source": "notes", "title": "Notes", "content": [{"type": "text", "text": "So."}]}
    return [Entry(HOST, document), Entry(HOST, found), rule]


def _as_messages(entries):
    messages = []
    for side, value in entries:
        role = "assistant" if side == MODEL else "user"
        if "type" not in value:
            messages.append(value)
        elif messages and messages[-1].get("role") == role and isinstance(messages[-1]["content"], list):
            messages[-1] = messages[-1] | {"content": [*messages[-1]["content"], value]}
        else:
            messages.append({"role": role, "content": [value]})
    return messages


def reply_of(format, samples):
    """The content of a reply that holds the samples, and the entries with which the host must answer it."""
    content, answers = [], []
    for sample in samples:
        value, entries = exchange(format, sample, replied=True)
        after = next(n for n, entry in enumerate(entries) if entry.value is value) + 1
        end = next((n for n in range(after, len(entries)) if entries[n].side == HOST), len(entries))
        content += [entry.value for entry in entries[:end]]
        content += [says(format, MODEL).value] if value.get("type") == "reasoning" else []
        answers += [entry for entry in entries[end:] if entry.side == HOST]
    for each in objects_in(content):
        each.pop("cache_control", None)
    return content, answers


def batches_of(samples, size):
    """Each takes every so many samples, so that those of one type, which may replace each other, are kept apart."""
    count = -(-len(samples) // size)
    return [samples[start::count] for start in range(count)]


@cache
def reply_batches(format):
    """A reply that the host must answer ends the rounds, so it is kept apart from those that do not."""
    samples = outputs(format)
    waiting = [sample for sample in samples if reply_of(format, [sample])[1]]
    others = [sample for sample in samples if sample not in waiting]
    return [batch for group in (waiting, others) for batch in batches_of(group, 1 if format == CHAT else 20)]

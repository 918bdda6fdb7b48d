"""A whole reply around some content, and the events in which a provider would stream it."""

import json
from functools import cache

from support.sdk_types.samples import ANTHROPIC, CHAT, RESPONSES, UNKNOWN, anthropic_deltas, events_of, outputs
from support.sdk_types.walk import numbers, stamped
from support.streaming_stand_in import encoded

ENDINGS = ("response.completed", "response.incomplete", "response.failed", "error")


def whole_reply(format, content, model, tokens):
    """`content` is the blocks, the items, or a list of one Chat message. `tokens` is the size of the request."""
    common = {"id": f"reply_{next(numbers)}", "model": model, **UNKNOWN}
    if format == CHAT:
        [message] = content
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
        usage = {"prompt_tokens": tokens, "completion_tokens": 9, "total_tokens": tokens + 9}
        return common | {"object": "chat.completion", "created": 1, "choices": [choice], "usage": usage}
    usage = {"input_tokens": tokens, "output_tokens": 9}
    if format == ANTHROPIC:
        reason = "tool_use" if any(block["type"] == "tool_use" for block in content) else "end_turn"
        stop = {"stop_reason": reason, "stop_sequence": None}
        return common | {"type": "message", "role": "assistant", "content": content, **stop, "usage": usage}
    settings = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    state = {"status": "completed", "output": content, "usage": usage | {"total_tokens": tokens + 9}}
    return common | {"object": "response", "created_at": 1, **settings, **state}


def stream_of(format, reply, ending=ENDINGS[0]):
    """The events of a whole reply. An event that belongs to none of the SDK's blocks is in every stream."""
    if format == RESPONSES:
        return [event | {"sequence_number": n} for n, event in enumerate(_responses_events(reply, ending))]
    return list(_chat_chunks(reply) if format == CHAT else _anthropic_events(reply))


def as_bytes(format, events):
    return b"".join([b": a comment\n\n", *map(encoded, events), b"data: [DONE]\n\n" * (format == CHAT)])


def _halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def _chat_chunks(reply):
    [choice], deltas = reply["choices"], [{"role": "assistant"}]
    envelope = {name: value for name, value in reply.items() if name != "usage"} | {"object": "chat.completion.chunk"}
    for name, value in choice["message"].items():
        if name == "tool_calls":
            deltas += [{name: [{"index": n, **piece}]} for n, call in enumerate(value) for piece in _call_pieces(call)]
        elif name != "role":
            deltas += [{name: piece} for piece in (_halves(value) if isinstance(value, str) else [value])]
    for delta in deltas:
        yield envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield envelope | {"choices": [], **UNKNOWN}
    yield envelope | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    yield envelope | {"choices": [], "usage": reply["usage"]}


def _call_pieces(call):
    kind, inner = call["type"], call[call["type"]]
    texts = [name for name in inner if name != "name"]
    yield call | {kind: inner | dict.fromkeys(texts, "")}
    yield from ({kind: {name: piece}} for name in texts for piece in _halves(inner[name]))


def _anthropic_events(reply):
    events = stamped(events_of(ANTHROPIC))
    start, delta, stop = (events.pop(f"content_block_{phase}") for phase in ("start", "delta", "stop"))
    first, _, last = (events.pop(f"message_{phase}") for phase in ("start", "delta", "stop"))
    yield first | {"message": reply | {"content": [], "stop_reason": None}}
    yield {"type": "ping"}
    for index, block in enumerate(reply["content"]):
        at = {"index": index}
        if block["type"] == "fallback":
            # The model that failed leaves a block unfinished, whose index the fallback takes.
            yield start | at | {"content_block": {"type": "text", "text": "Cut o"}}
            yield stop | at | {"incomplete": True}
        empty, deltas = _block_in_pieces(block)
        yield start | at | {"content_block": block | empty}
        yield from (delta | at | {"delta": each} for each in deltas)
        yield stop | at
    yield from events.values()
    ended = {name: reply[name] for name in ("stop_reason", "stop_sequence")}
    yield {"type": "message_delta", "delta": ended, "usage": reply["usage"], **UNKNOWN}
    yield last


@cache
def _block_of(stem):
    """A delta is named after a block or after a field of one. Any other is sent in the made-up block."""
    kinds = [each.kind for each in outputs(ANTHROPIC) if stem == each.kind]
    return next(iter(kinds or [each.kind for each in outputs(ANTHROPIC) if stem in each.value]), "made_up_block")


def _block_in_pieces(block):
    """The fields with which the block starts, and the deltas that fill them."""
    empty, deltas = {}, []
    for kind, delta in stamped(anthropic_deltas()).items():
        stem = kind.removesuffix("_delta")
        if stem == "input_json":
            if "input" in block:
                empty["input"] = {}
                deltas += [delta | {"partial_json": piece} for piece in _halves(json.dumps(block["input"]))]
        elif _block_of(stem) != block["type"]:
            continue
        elif stem == "citations":
            empty |= {stem: []} if stem in block else {}
            deltas += [delta | {"citation": citation} for citation in block.get(stem, ())]
        elif stem == block["type"] and stem in block:
            empty[stem] = ""
            deltas += [delta | {stem: piece} for piece in _halves(block[stem])]
        else:
            shared = {name: block[name] for name in delta if name != "type" and name in block}
            empty |= dict.fromkeys(shared, "")
            deltas.append({"type": kind, **shared} if shared else delta)
    return empty, deltas


@cache
def _event_homes():
    """For each type of item or part, the events that are named after it, in the order in which they come.

    Under None are those that are named after none.
    """
    owners = {each.kind for each in outputs(RESPONSES)} | {"output_text", "refusal"}
    owners |= {"output_item", "content_part"}
    ranks, homes = {"added": 0, "in_progress": 0, "done": 2, "completed": 3, "failed": 3}, {}
    for kind, event in sorted(events_of(RESPONSES).items(), key=lambda each: ranks.get(each[0].split(".")[-1], 1)):
        named = [owner for owner in owners if kind.startswith(f"response.{owner}")]
        if kind not in (*ENDINGS, "response.created"):
            homes.setdefault(max(named, key=len, default=None), []).append(event)
    return homes


def _responses_events(reply, ending):
    begun = {"response": reply | {"status": "in_progress", "output": [], "usage": None}}
    yield {"type": "response.created", **begun}
    yield from (event | begun if "response" in event else stamped(event) for event in _event_homes()[None])
    for index, item in enumerate(reply["output"]):
        at = {"output_index": index, "item_id": item.get("id")}
        parts = item.get("content", []) if "role" in item else []
        empty = {name: "" for name in ("arguments", "input", "code") if isinstance(item.get(name), str)}
        empty |= {"content": []} if parts else {}
        yield {"type": "response.output_item.added", "output_index": index, "item": item | empty}
        yield from _events_about(item, at)
        for place, part in enumerate(parts):
            within, empty = at | {"content_index": place}, {name: "" for name in ("text", "refusal") if name in part}
            yield {"type": "response.content_part.added", **within, "part": part | empty}
            yield from _events_about(part, within)
            yield {"type": "response.content_part.done", **within, "part": part}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    if ending == "error":
        yield events_of(RESPONSES)[ending]
    else:
        yield {"type": ending, "response": reply | {"status": ending.removeprefix("response.")}}


def _events_about(owner, at):
    events = stamped(_event_homes().get(owner["type"], []))
    can_fail = any(event["type"].endswith(".failed") for event in events)
    for event in events:
        stem, _, phase = event["type"].rpartition(".")
        if can_fail and phase == ("completed" if "error" in owner else "failed"):
            continue
        known = owner | at | {"type": event["type"]}
        event |= {name: known[name] for name in event if name in known}
        text = owner.get(stem.replace(".", "_").rpartition("_")[2])
        if phase == "delta" and isinstance(text, str):
            yield from (event | {"delta": piece} for piece in _halves(text))
        else:
            yield event

"""Reading assembled prompts and paged replies in tests."""

import base64
import json

from support.checker import count_tokens, violations


def entries(request):
    return request["input"] if "input" in request else request["messages"]


def as_text(message):
    calls = [f"{call['function']['name']} {call['function']['arguments']}" for call in message.get("tool_calls", [])]
    return f"{message['role']}: {message['content'] or calls[0]}"


def text_in(value):
    """Every string in a request or a message, joined."""
    if isinstance(value, dict | list):
        return "\n".join(map(text_in, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, str) else ""


def faults(reply, budget, format="openai-chat", **options):
    """What is wrong with an assemble reply, by the independent checker and count."""
    found = violations(format, reply["request"], **options)
    counted = count_tokens(format, reply["request"])
    if not counted <= reply["tokens"] <= budget:
        found.append(f"{counted} tokens counted, {reply['tokens']} reported, {budget} allowed")
    return found


def assemble(session, budget, format="openai-chat", **fields):
    """The reply of a local session, which must be valid and fit."""
    reply = session.ask("assemble", budget=budget, format=format, **fields)
    assert faults(reply, budget, format) == []
    return reply


def pages(session, ref, **fields):
    cursor, texts = None, []
    while not texts or cursor:
        page = session.ask("expand", ref=ref, cursor=cursor, **fields)
        cursor = page["next"]
        texts.append(page["text"])
    return texts


def raw_bytes(session, ref, max_tokens=100_000):
    return b"".join(map(base64.b64decode, pages(session, ref, raw=True, max_tokens=max_tokens)))


def unmarked(value):
    """Without cache markers, which may move. A marker turns a string into a block, so content is always blocks."""
    if isinstance(value, list):
        return [*map(unmarked, value)]
    if not isinstance(value, dict):
        return value
    kept = {key: unmarked(inner) for key, inner in value.items() if key != "cache_control"}
    if "role" in kept and isinstance(kept.get("content"), str):
        kept["content"] = [{"type": "text", "text": kept["content"]}]
    return kept


def cached_sequence(request):
    """What a provider's cache sees, in its order: one string for each tool, item or content block."""
    request = unmarked(request)
    sequence = [request.get("tools"), request.get("system")]
    for entry in entries(request):
        content = entry.get("content")
        if entry.keys() == {"role", "content"} and isinstance(content, list):
            sequence += [(entry["role"], block) for block in content]
        else:
            sequence.append(entry)
    return [json.dumps(each) for each in sequence]


def cached_start(request):
    """The part of `cached_sequence` that the provider keeps: up to Anthropic's last breakpoint, otherwise all."""
    last = entries(request)[-1].get("content")
    marked = [at for at, block in enumerate(last) if "cache_control" in block] if isinstance(last, list) else []
    sequence = cached_sequence(request)
    return sequence[: len(sequence) - (len(last) - 1 - marked[-1] if marked else 0)]


def level_of(session, ref, budget, **fields):
    """Where the last part of an event stands in the prompt."""
    return [row["level"] for row in session.ask("explain", budget=budget, **fields)["items"] if row["ref"] == ref][-1]


def log_of(reply):
    """The work log with the open files, or nothing."""
    return next((text for text in map(text_in, entries(reply["request"])) if "a log of earlier work" in text), "")


def last_eviction(session, **request):
    """The ref at which it was, or None."""
    return session.ask("explain", **request, cursor="999999")["evicted_at"]


def evictions(session, **request):
    """How many there have been."""
    cuts, page = set(), {"next": "1"}
    while page["next"]:
        page = session.ask("timeline", **request, cursor=page["next"])
        cuts |= {moment[-1] for moment in page["moments"]}
    return len(cuts - {0})

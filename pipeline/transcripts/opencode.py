"""opencode's exported sessions, where a call and its result share one part."""

from itertools import groupby

from keepline.pipeline.transcripts.copies import call_id
from keepline.pipeline.transcripts.model import (
    Builder,
    Json,
    LocatedValue,
    ThreadBuilder,
    chat_assistant,
    chat_call,
    entries,
    located,
)
from keepline.pipeline.transcripts.usage import disjoint_usage, whole_counts
from keepline.schemas.errors import bad_request, quoted


def recognises(session: Json) -> bool:
    messages = session.get("messages")
    return isinstance(messages, list) and any(
        isinstance(message, dict) and "info" in message and "parts" in message for message in messages
    )


def read(session: Json, builder: Builder, name: str) -> None:
    thread = builder.thread(name)
    if isinstance(about := session.get("info"), dict):
        thread.began(about.get("directory"), about.get("parentID"))
    builder.exempt("metadata", "title", "summary", "raw")
    messages = entries(session["messages"], "messages")
    finished, asked = len(_finished(messages, builder)), None
    for number, (where, message) in enumerate(messages):
        with located(where):
            info, is_held_back = message["info"], number >= finished
            thread.at((info.get("time") or {}).get("created"))
            match info["role"]:
                case "user":
                    asked = [part.get("text") for part in message["parts"]]
                    if not is_held_back:
                        _user(message["parts"], thread, builder)
                case "assistant":
                    steps = _steps(message["parts"], builder) or [[]]
                    for position, step in enumerate(steps):
                        if not is_held_back:
                            _assistant(step, thread)
                        # The counts of the whole message are only those of its last step.
                        ends = (part for part in step if part["type"] == "step-finish")
                        counted = next(ends, info if len(steps) == 1 else {})
                        usage = _usage(whole_counts(counted.get("tokens"), builder.gap))
                        # A fork gives its copies new ids, but keeps their times and their words.
                        said = [part.get("callID") or part.get("text") for part in step]
                        known_by = thread.time or counted.get("id")
                        id = call_id(known_by, position, usage, asked, said) if known_by else ""
                        thread.paid_for(thread.take_reply(), usage, info.get("modelID"), id)
                case role:
                    raise bad_request(f"the role is {quoted(role)}; it must be user or assistant")


def _finished(messages: list[LocatedValue], builder: Builder) -> list[LocatedValue]:
    """Hold back a last turn that is still being written: opencode changes it in place."""
    for index in reversed(range(len(messages))):
        where, message = messages[index]
        with located(where):
            if message["info"]["role"] != "assistant":
                continue
            if not _in_progress(message):
                break
        builder.hold_back(messages[index:])
        return messages[:index]
    return messages


def _in_progress(message: Json) -> bool:
    info = message["info"]
    if info.get("time", {}).get("completed") or info.get("error") or info.get("finish"):
        return False
    states = [part["state"]["status"] for part in message["parts"] if part["type"] == "tool"]
    return "time" in info or "pending" in states or "running" in states


def _user(parts: list[Json], thread: ThreadBuilder, builder: Builder) -> None:
    shown = []
    for part in parts:
        if part["type"] in ("text", "file", "subtask"):
            shown.append(part)
        else:
            builder.skip(part["type"], part)
    for synthetic, group in groupby(shown, key=lambda part: bool(part.get("synthetic"))):
        message = {"role": "user", "content": [_content_part(part) for part in group]}
        thread.message(message, "openai-chat", "host" if synthetic else None)


def _usage(tokens: Json) -> Json:
    cache = tokens.get("cache") or {}
    prompt = [tokens.get("input") or 0, cache.get("read") or 0, cache.get("write") or 0]
    output = tokens.get("output") or 0
    # Whether `output` includes the reasoning depends on the version and the provider. The total shows which.
    with_reasoning = output + (tokens.get("reasoning") or 0)
    paid = with_reasoning if tokens.get("total") == sum(prompt) + with_reasoning else output
    return disjoint_usage(prompt[0], prompt[1], prompt[2], paid)


def _content_part(part: Json) -> Json:
    if part["type"] != "file":
        return {"type": "text", "text": part["prompt" if part["type"] == "subtask" else "text"]}
    url = part["url"]
    if part.get("mime", "").startswith("image/") and not url.startswith("file:"):
        return {"type": "image_url", "image_url": {"url": url}}
    if url.startswith("data:"):
        return {"type": "file", "file": {"filename": part.get("filename", "file"), "file_data": url}}
    return {"type": "text", "text": f"[attached: {url}]"}


def _steps(parts: list[Json], builder: Builder) -> list[list[Json]]:
    steps: list[list[Json]] = [[]]
    for part in parts:
        if part["type"] in ("text", "reasoning", "tool", "step-finish"):
            steps[-1].append(part)
            continue
        builder.skip(part["type"], part)
        if part["type"] == "step-start":
            steps.append([])
    return [step for step in steps if step]


def _assistant(parts: list[Json], thread: ThreadBuilder) -> None:
    text, reasoning = ("\n\n".join(p["text"] for p in parts if p["type"] == kind) for kind in ("text", "reasoning"))
    tools = [part for part in parts if part["type"] == "tool"]
    calls = [chat_call(part["callID"], part["tool"], part["state"].get("input", {})) for part in tools]
    if any(part["type"] != "step-finish" for part in parts):
        thread.message(chat_assistant(text, calls, reasoning), "openai-chat")
    for part in tools:
        state = part["state"]
        if state["status"] in ("completed", "error"):
            failed = state["status"] == "error"
            result = {"role": "tool", "tool_call_id": part["callID"], "content": state["error" if failed else "output"]}
            thread.message(result, "openai-chat", error=failed)
    # A chat tool message holds text only, so the images that tools returned follow in a user message.
    if files := [_content_part(file) for part in tools for file in part["state"].get("attachments") or ()]:
        thread.message({"role": "user", "content": files}, "openai-chat", "tool")

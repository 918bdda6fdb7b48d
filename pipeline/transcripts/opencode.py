"""opencode's exported sessions, where a call and its result share one part."""

from itertools import groupby

from keepline.pipeline.transcripts.model import (
    Builder,
    Entry,
    Json,
    ThreadBuilder,
    chat_assistant,
    chat_call,
    entries,
    located,
)
from keepline.schemas.errors import bad_request, quoted


def recognises(session: Json) -> bool:
    messages = session.get("messages")
    return isinstance(messages, list) and any(
        isinstance(message, dict) and "info" in message and "parts" in message for message in messages
    )


def read(session: Json, builder: Builder, name: str) -> None:
    thread = builder.thread(name)
    for where, message in _finished(entries(session["messages"], "messages"), builder):
        with located(where):
            match message["info"]["role"]:
                case "user":
                    _user(message["parts"], thread, builder)
                case "assistant":
                    for step in _steps(message["parts"], builder):
                        _assistant(step, thread)
                case role:
                    raise bad_request(f"the role is {quoted(role)}; it must be user or assistant")


def _finished(messages: list[Entry], builder: Builder) -> list[Entry]:
    """Hold back a last turn that is still being written: opencode changes it in place."""
    for index in reversed(range(len(messages))):
        where, message = messages[index]
        with located(where):
            if message["info"]["role"] != "assistant":
                continue
            if not _in_progress(message):
                break
        builder.notes.append(f"{where} is still running, so it and what follows were left out; import again later")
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
            builder.skip(part["type"])
    for synthetic, group in groupby(shown, key=lambda part: bool(part.get("synthetic"))):
        message = {"role": "user", "content": [_content_part(part) for part in group]}
        thread.message(message, "openai-chat", "host" if synthetic else None)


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
        if part["type"] in ("text", "reasoning", "tool"):
            steps[-1].append(part)
            continue
        builder.skip(part["type"])
        if part["type"] == "step-start":
            steps.append([])
    return [step for step in steps if step]


def _assistant(parts: list[Json], thread: ThreadBuilder) -> None:
    text, reasoning = ("\n\n".join(p["text"] for p in parts if p["type"] == kind) for kind in ("text", "reasoning"))
    tools = [part for part in parts if part["type"] == "tool"]
    calls = [chat_call(part["callID"], part["tool"], part["state"].get("input", {})) for part in tools]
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

"""The Agent Trajectory Interchange Format."""

from keepline.pipeline.transcripts.copies import call_id
from keepline.pipeline.transcripts.model import (
    Builder,
    Json,
    ThreadBuilder,
    as_text,
    chat_assistant,
    chat_call,
    entries,
    located,
)
from keepline.pipeline.transcripts.usage import inclusive_usage
from keepline.schemas.errors import bad_request, quoted


def recognises(session: Json) -> bool:
    return "steps" in session and str(session.get("schema_version")).upper().startswith("ATIF")


def read(session: Json, builder: Builder, name: str) -> None:
    thread = builder.thread(name)
    agent = session.get("agent") or {}
    thread.tools(agent.get("tool_definitions"), "openai-chat")
    for where, step in entries(session["steps"], "steps"):
        with located(where):
            thread.at(step.get("timestamp"))
            _step(step, thread)
            if step["source"] == "agent":
                # A trajectory that continues another repeats some of its steps, and marks them.
                usage = None if step.get("is_copied_context") else step.get("metrics")
                thread.paid(usage, step.get("model_name") or agent.get("model_name"))
    if (totals := session.get("final_metrics")) and not any(event.call for event in thread.events):
        prompt, cached, output = (totals.get(f"total_{kind}_tokens") for kind in ("prompt", "cached", "completion"))
        id = (
            call_id(session["session_id"], name, thread.events[0].id)
            if session.get("session_id") and thread.events
            else ""
        )
        builder.paid_in_total(inclusive_usage(prompt, cached, None, output), agent.get("model_name"), id)
    for number, (where, subagent) in enumerate(entries(session.get("subagent_trajectories") or [], "subagents"), 1):
        with located(where):
            read(subagent, builder, f"{name}/agent-{number}".lstrip("/"))


def _step(step: Json, thread: ThreadBuilder) -> None:
    content = _content(step.get("message"))
    calls = [
        chat_call(call["tool_call_id"], call["function_name"], call.get("arguments", {}))
        for call in step.get("tool_calls") or ()
    ]
    match step["source"]:
        case "agent":
            thread.message(chat_assistant(content, calls, step.get("reasoning_content")), "openai-chat")
        case "system" | "user" as role:
            thread.message({"role": role, "content": content}, "openai-chat")
        case source:
            raise bad_request(f"the source is {quoted(source)}; it must be system, user or agent")
    results = (step.get("observation") or {}).get("results") or []
    for result in sorted(results, key=lambda result: not result.get("source_call_id")):
        content = _content(result.get("content") or result.get("subagent_trajectory_ref"))
        only_call = calls[0]["id"] if len(calls) == len(results) == 1 else None
        if call_id := result.get("source_call_id") or only_call:
            thread.message({"role": "tool", "tool_call_id": call_id, "content": content}, "openai-chat")
        else:
            thread.message({"role": "user", "content": content}, "openai-chat", "tool")


def _content(content: object) -> str | list[Json]:
    return [_part(part) for part in content] if isinstance(content, list) else as_text(content or "")


def _part(part: object) -> Json:
    match part:
        case {"type": "text", "text": text}:
            return {"type": "text", "text": text}
        case {"type": "image", "source": {"path": str(path)}} if path.startswith(("data:", "https://", "http://")):
            return {"type": "image_url", "image_url": {"url": path}}
    return {"type": "text", "text": as_text(part)}

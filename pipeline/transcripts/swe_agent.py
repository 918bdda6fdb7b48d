"""SWE-agent and SWE-smith trajectories: chat messages with the agent's own fields mixed in."""

from keepline.pipeline.transcripts.messages import read_list
from keepline.pipeline.transcripts.model import Builder, Json, LocatedValue, as_object, entries, located, only


def recognises(session: Json) -> bool:
    history = session.get("history")
    return isinstance(history, list) and any(
        isinstance(message, dict) and ("message_type" in message or "agent" in message) for message in history
    )


def read(session: Json, builder: Builder, name: str) -> None:
    builder.exempt("replay_config", "info")
    listed = []
    for where, value in entries(session["history"], "history"):
        with located(where):
            listed.append(LocatedValue(where, _message(as_object(value))))
    read_list(listed, builder, name, "openai-chat")


def _message(recorded: Json) -> Json:
    message = only(recorded, "role", "content", "tool_call_id", "reasoning_content", "thinking_blocks")
    if recorded.get("tool_calls"):
        message["tool_calls"] = [only(call, "id", "type", "function") for call in recorded["tool_calls"]]
    if recorded.get("tool_call_ids"):
        message["tool_call_id"] = recorded["tool_call_ids"][0]
    if isinstance(message.get("content"), list):
        # The agent moves its cache markers at every step, which would make old messages look new.
        message["content"] = [
            {key: value for key, value in part.items() if key != "cache_control"} for part in message["content"]
        ]
    return message

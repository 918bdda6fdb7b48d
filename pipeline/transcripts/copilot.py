"""GitHub Copilot CLI's `events.jsonl`, as chat messages. A subagent's events stand among those of the session."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from keepline.pipeline.transcripts.copilot_usage import Accounts, Reply
from keepline.pipeline.transcripts.model import (
    Builder,
    Json,
    LocatedValue,
    ThreadBuilder,
    as_object,
    as_text,
    chat_assistant,
    chat_call,
)
from keepline.schemas.vocabulary import Origin

_SURE_SIGNS = ("session.start", "user.message", "assistant.message")
# Second copies, and what only the terminal shows or only the provider can read.
_NOT_SENT = (
    *("detailedContent", "contents", "structuredContent", "uiResource", "toolTelemetry", "toolDescription"),
    *("intentionSummary", "toolTitle", "reasoningBlocks", "contentBlocks", "transformedContent", "kind"),
)


def recognises(record: Json) -> bool:
    return record.get("type") in _SURE_SIGNS and isinstance(record.get("data"), dict)


def read(records: Sequence[LocatedValue], builder: Builder) -> None:
    builder.exempt(*_NOT_SENT)
    reader = _EventReader(builder)
    for record in records:
        with builder.reading(record):
            reader.read(record)
    reader.finish()


@dataclass
class _Agent:
    """The session's own agent, or a subagent."""

    thread: ThreadBuilder
    model: object = None
    system: object = None
    # The task that a subagent was given, until its first message is written.
    task: object = None
    # A reply may come as several events, which make one message.
    pieces: list[LocatedValue] = field(default_factory=list)
    thoughts: list[LocatedValue] = field(default_factory=list)
    last_reasoning: str = ""


class _EventReader:
    def __init__(self, builder: Builder) -> None:
        self._builder, self._accounts = builder, Accounts(builder)
        self._agents = {"": _Agent(builder.thread())}
        self._seen: dict[object, Json] = {}
        # A subagent's events name it by its own id or, in older logs, by the call that started it.
        self._started_by: dict[str, str] = {}
        # By a call's id: the agent that made it, and its arguments.
        self._calls: dict[str, tuple[_Agent, object]] = {}
        self._run_by_user: dict[str, str] = {}
        self._assets: dict[str, Json] = {}

    def read(self, record: LocatedValue) -> None:
        event = as_object(record.value)
        kind, data = event["type"], event.get("data") or {}
        if event.get("id") and self._seen.get(event["id"]) == event:
            self._builder.skip("repeated record", event)
            return
        self._seen[event.get("id")] = event
        agent = self._agent(event, data)
        match kind:
            case "assistant.message":
                if agent.pieces and not _is_same_reply(agent.pieces[-1].value["data"], data):
                    self._write_reply(agent)
                # It is written later, so a wrong shape must show now, while its line is known.
                _message([data], [])
                agent.pieces.append(record)
                for call in data.get("toolRequests") or ():
                    self._calls[call["toolCallId"]] = agent, call.get("arguments")
            case "assistant.reasoning" if data.get("content") and data["content"] not in agent.last_reasoning:
                agent.thoughts.append(record)
            case "user.message":
                self._user(agent, event, data)
            case "system.message" if data["content"] != agent.system:
                agent.system = data["content"]
                self._next(agent, event).system(data["content"], "openai-chat")
            case "system.notification" | "skill.invoked" if data.get("content"):
                self._builder.skipped_values.add(id(event))
                self._say(agent, event, data["content"], "host")
            case "tool.execution_complete":
                self._result(agent, event, data)
            case "session.compaction_complete":
                self._accounts.compacted(event, agent.model)
                self._builder.skipped_values.add(id(event))
                if data.get("summaryContent"):
                    self._say(agent, event, data["summaryContent"], "host")
            case _:
                self._builder.skip(kind, event)
                self._take_note(agent, event, data)

    def finish(self) -> None:
        for agent in self._agents.values():
            last = agent.pieces[-1].value["data"] if agent.pieces else {}
            index, count = last.get("chunkIndex"), last.get("chunkCount")
            if isinstance(index, int) and isinstance(count, int) and index + 1 < count:
                self._builder.hold_back(agent.pieces)
            else:
                self._write_reply(agent)
        self._accounts.end_run(None)

    def _agent(self, event: Json, data: Json) -> _Agent:
        if event["type"] == "subagent.started" and event.get("agentId"):
            self._started_by[event["agentId"]] = data["toolCallId"]
        inner = data["usage"] if event["type"] == "session.usage_record" else data
        started = data["toolCallId"] if event["type"] == "subagent.started" else inner.get("parentToolCallId")
        own = event.get("agentId") or ""
        name = self._started_by.get(own) or started or own
        if not name and event["type"] == "tool.execution_complete" and data["toolCallId"] in self._calls:
            return self._calls[data["toolCallId"]][0]
        if name not in self._agents:
            _, arguments = self._calls.get(name, (None, None))
            task = arguments.get("prompt") if isinstance(arguments, dict) else None
            self._agents[name] = _Agent(self._builder.thread(f"agent-{name}"), task=task)
            self._agents[name].thread.began(self._agents[""].thread.folder, True)
        return self._agents[name]

    def _take_note(self, agent: _Agent, event: Json, data: Json) -> None:
        match event["type"]:
            case "session.start" | "session.resume":
                self._end_run(None)
                agent.thread.began((data.get("context") or {}).get("cwd"))
                agent.model = data.get("selectedModel") or agent.model
            case "session.shutdown":
                self._end_run(event)
            case "session.model_change":
                self._write_reply(agent)
                agent.model = data.get("newModel")
            case "subagent.started":
                agent.model = data.get("model")
            case "assistant.turn_start":
                self._write_reply(agent)
                agent.last_reasoning = ""
            case "session.usage_record" | "assistant.usage":
                self._accounts.recorded(event, agent.thread)
            case "tool.user_requested":
                self._run_by_user[data["toolCallId"]] = f"{data['toolName']} {as_text(data.get('arguments'))}"
            case "session.binary_asset":
                self._assets[data["assetId"]] = data
            case _:
                self._builder.check_for_usage(event["type"], event)

    def _end_run(self, shutdown: Json | None) -> None:
        for agent in self._agents.values():
            self._write_reply(agent)
        self._accounts.end_run(shutdown)

    def _next(self, agent: _Agent, event: Json) -> ThreadBuilder:
        """The agent's thread, ready for a message that is not a reply."""
        self._write_reply(agent)
        agent.thread.at(event.get("timestamp"))
        return agent.thread

    def _say(self, agent: _Agent, event: Json, content: object, origin: Origin | None) -> None:
        self._next(agent, event).message({"role": "user", "content": content}, "openai-chat", origin)

    def _user(self, agent: _Agent, event: Json, data: Json) -> None:
        agent.task, source = None, str(data.get("source") or "user")
        origin: Origin | None = None
        if source.startswith("agent-"):
            origin = "agent"
        elif data.get("isAutopilotContinuation") or source == "system" or source.startswith("skill-"):
            origin = "host"
        # The model was sent the person's words with the host's additions around them. They stay apart here.
        self._accounts.asked(typed := data["content"])
        before, found, after = (data.get("transformedContent") or typed).partition(typed or "\0")
        if before.strip() and found:
            self._say(agent, event, before.strip(), "host")
        attached = [self._attachment(each) for each in data.get("attachments") or ()]
        self._say(agent, event, [{"type": "text", "text": typed}, *attached] if attached else typed, origin)
        if added := (after if found else before).strip():
            self._say(agent, event, added, "host")

    def _attachment(self, attachment: Json) -> Json:
        self._builder.skipped_values.add(id(attachment))
        held = self._assets.get(attachment.get("assetId", ""), attachment)
        if not held.get("data"):
            return {"type": "text", "text": f"[attached: {as_text(attachment)}]"}
        url = f"data:{held['mimeType']};base64,{held['data']}"
        if held["mimeType"].startswith("image/"):
            return {"type": "image_url", "image_url": {"url": url}}
        return {"type": "file", "file": {"filename": attachment.get("displayName", "file"), "file_data": url}}

    def _result(self, agent: _Agent, event: Json, data: Json) -> None:
        result, error = data.get("result") or {}, data.get("error") or {}
        said = (result.get("content"), error.get("message") if isinstance(error, dict) else error)
        text = "\n".join(dict.fromkeys(as_text(each) for each in said if each))
        if asked := self._run_by_user.pop(data["toolCallId"], None):
            self._say(agent, event, f"{asked}\n{text}", "host")
            return
        message = {"role": "tool", "tool_call_id": data["toolCallId"], "content": text}
        self._next(agent, event).message(message, "openai-chat", error=data.get("success") is False)
        # A chat tool message holds text only, so the images that a tool returned follow in a user message.
        if files := [self._attachment(each) for each in result.get("binaryResultsForLlm") or ()]:
            self._say(agent, event, files, "tool")

    def _write_reply(self, agent: _Agent) -> None:
        if not agent.pieces:
            return
        first, pieces = agent.pieces[0].value, [piece.value["data"] for piece in agent.pieces]
        message = _message(pieces, [thought.value["data"]["content"] for thought in agent.thoughts])
        agent.pieces, agent.thoughts, agent.last_reasoning = [], [], message.get("reasoning_content", "")
        agent.thread.at(first.get("timestamp"))
        if agent.task:
            agent.thread.message({"role": "user", "content": agent.task}, "openai-chat")
            agent.task = None
        if message["content"] or len(message) > len(("role", "content")):
            agent.thread.message(message, "openai-chat")
        else:
            self._builder.skip("empty turn")
        model = pieces[-1].get("model") or agent.model
        self._accounts.replied(Reply(first, pieces, agent.thread, agent.thread.take_reply(), model))


def _is_same_reply(before: Json, data: Json) -> bool:
    return bool(data.get("chunkIndex") or (data.get("apiCallId") and data["apiCallId"] == before.get("apiCallId")))


def _message(pieces: list[Json], thoughts: list[str]) -> Json:
    calls = [
        chat_call(call["toolCallId"], call["name"], call.get("arguments") or {})
        for piece in pieces
        for call in piece.get("toolRequests") or ()
    ]
    reasoning = dict.fromkeys(filter(None, [*thoughts, *(piece.get("reasoningText") for piece in pieces)]))
    text = "\n\n".join(filter(None, (piece.get("content") for piece in pieces)))
    return chat_assistant(text, calls, "\n\n".join(reasoning))

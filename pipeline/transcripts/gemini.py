"""Gemini's request bodies, and the sessions of Google's Agent Development Kit (ADK)."""

from collections.abc import Sequence

from keepline.pipeline.transcripts import parts
from keepline.pipeline.transcripts.model import Builder, Json, LocatedValue, ThreadBuilder, as_object, entries, located
from keepline.pipeline.transcripts.parts import PartsReader, either_case
from keepline.pipeline.transcripts.usage import gemini_usage, whole_counts


def recognises_request(session: Json) -> bool:
    return _list_key(_request(session)) is not None


def read_request(session: Json, builder: Builder, name: str) -> None:
    """A `generateContent` body or a saved history, followed by the reply where that was recorded too."""
    request, thread, reader = _request(session), builder.thread(name), PartsReader(builder)
    settings = request | (request.get("config") or {})
    declared = [tool for group in settings.get("tools") or () for tool in _declarations(group)]
    thread.tools(declared, "openai-chat")
    system = either_case(settings, "system_instruction")
    reader.write(thread, "system", system.get("parts", system) if isinstance(system, dict) else system)
    key = _list_key(request) or ""
    listed = entries(request[key], key)
    response = session["response"] if isinstance(session.get("response"), dict) else session
    if response.get("candidates"):
        listed.append(LocatedValue("candidates[0].content", {"role": "model"} | response["candidates"][0]["content"]))
    for where, content in listed:
        with located(where):
            reader.write(thread, as_object(content).get("role") or "user", content["parts"])
    _note_usage(response, thread, builder, request.get("model"))


def is_event(value: object) -> bool:
    return isinstance(value, dict) and "author" in value and parts.is_message(value.get("content"))


def recognises_session(session: Json) -> bool:
    return isinstance(session.get("events"), list) and any(map(is_event, session["events"]))


def read_session(session: Json, builder: Builder, name: str) -> None:
    read_events(entries(session["events"], "events"), builder.thread(name), builder)


def read_events(events: Sequence[LocatedValue], thread: ThreadBuilder, builder: Builder) -> None:
    reader = PartsReader(builder)
    for where, event in events:
        with located(where):
            content = as_object(event).get("content") or {}
            if event.get("partial"):
                # A piece of a streamed reply. The whole reply follows as an event of its own.
                builder.skip("partial event", event)
                continue
            thread.at(event.get("timestamp"))
            if content.get("parts"):
                role = content.get("role") or ("user" if event["author"] == "user" else "model")
                reader.write(thread, role, content["parts"])
            else:
                builder.skip("event without content")
            _note_usage(event, thread, builder)


def _note_usage(response: Json, thread: ThreadBuilder, builder: Builder, model: object = None) -> None:
    if reported := either_case(response, "usage_metadata"):
        names = [
            f"{kind}_token_count" for kind in ("prompt", "tool_use_prompt", "cached_content", "candidates", "thoughts")
        ]
        counts = whole_counts({name: either_case(reported, name) for name in names}, builder.gap)
        logged_id = either_case(response, "response_id") or response.get("id")
        thread.paid(gemini_usage(counts, names), either_case(response, "model_version") or model, logged_id)


def _request(session: Json) -> Json:
    return next((session[key] for key in ("request", "body") if isinstance(session.get(key), dict)), session)


def _list_key(request: Json) -> str | None:
    lists = (key for key in ("contents", "history") if isinstance(request.get(key), list))
    return next((key for key in lists if any(map(parts.is_message, request[key]))), None)


def _declarations(group: Json) -> list[Json]:
    return [
        {
            "name": tool["name"],
            "description": tool.get("description") or "",
            "inputSchema": either_case(tool, "parameters_json_schema") or _json_schema(tool.get("parameters") or {}),
        }
        for tool in either_case(group, "function_declarations") or ()
    ]


def _json_schema(schema: object) -> object:
    """Gemini writes the names of types in capitals."""
    if isinstance(schema, list):
        return [_json_schema(inner) for inner in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and isinstance(value, str) else _json_schema(value)
        for key, value in schema.items()
        if value is not None
    }

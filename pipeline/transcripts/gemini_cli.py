"""Gemini CLI's chats: one document, or JSON Lines in which a message is written again each time it changes."""

from collections.abc import Sequence

from keepline.pipeline.transcripts.copies import call_id, is_random
from keepline.pipeline.transcripts.model import Builder, Json, LocatedValue, ThreadBuilder, as_object, entries, located
from keepline.pipeline.transcripts.parts import PartsReader
from keepline.pipeline.transcripts.usage import gemini_usage, whole_counts

# These fields hold what the terminal showed, which the model was not sent.
_DISPLAY = ("displayContent", "resultDisplay", "displayName", "description", "summary")
_NOTICES = ("info", "warning", "error")
_COUNTS = ("input", "tool", "cached", "output", "thoughts")
_FINISHED = (None, "success", "error", "cancelled")


def recognises(record: Json) -> bool:
    listed = record["messages"] if isinstance(record.get("messages"), list) else [record]
    has_reply = any(isinstance(each, dict) and each.get("type") == "gemini" for each in listed)
    return has_reply or {"sessionId", "projectHash"} <= record.keys()


def read(records: Sequence[LocatedValue], builder: Builder) -> None:
    builder.exempt(*_DISPLAY)
    chats: dict[object, dict[object, LocatedValue]] = {}
    session = None
    for where, value in records:
        with located(where):
            record = as_object(value)
            session = record.get("sessionId", session) if "type" not in record else session
            messages = chats.setdefault(session, {})
            holder = record.get("$set", record)
            if "type" in record:
                listed = [LocatedValue(where, record)]
            elif not (listed := entries(holder.get("messages") or [], "messages")) and "sessionId" not in record:
                builder.skip(next(iter(record), "empty record"))
            for each in listed:
                identity = as_object(each.value).get("id") or len(messages)
                if identity in messages:
                    builder.skip("earlier state of a message", messages[identity].value)
                    # A message that is written again from the model's history has lost its usage.
                    for name in ("tokens", "model"):
                        each.value[name] = each.value.get(name) or messages[identity].value.get(name)
                messages[identity] = each
    for number, messages in enumerate(chats.values(), 1):
        _read_chat(list(messages.values()), builder.thread(str(number) if number > 1 else ""), builder)


def _read_chat(messages: list[LocatedValue], thread: ThreadBuilder, builder: Builder) -> None:
    reader = PartsReader(builder)
    answered: set[object] = set()
    for number, (where, message) in enumerate(messages, 1):
        with located(where):
            thread.at(message.get("timestamp"))
            calls = message.get("toolCalls") or []
            if message["type"] == "user":
                # Newer logs have each result twice: with its call, and in the next message to the model.
                fresh = [part for part in _parts(message["content"]) if _id_of(part, "Response") not in answered]
                reader.write(thread, "user", fresh)
            elif message["type"] != "gemini":
                builder.skip(message["type"], message if message["type"] in _NOTICES else None)
            elif number == len(messages) and any(call.get("status") not in _FINISHED for call in calls):
                builder.hold_back(messages[-1:])
                _note_usage(message, None, thread, builder)
            else:
                reader.write(thread, "model", _reply(message, calls))
                _note_usage(message, thread.take_reply(), thread, builder)
                results = [part for call in calls for part in _result(call)]
                reader.write(thread, "tool", results)
                answered = {_id_of(part, "Response") for part in results} - {None}


def _note_usage(message: Json, reply: int | None, thread: ThreadBuilder, builder: Builder) -> None:
    usage = gemini_usage(whole_counts(message.get("tokens"), builder.gap), _COUNTS)
    # A random id is enough, and it holds even if the message is written again in another form.
    said = None if is_random(message.get("id")) else (thread.time, message.get("content"))
    id = call_id(message.get("id"), usage, said) if message.get("id") or thread.time else ""
    thread.paid_for(reply, usage, message.get("model"), id)


def _reply(message: Json, calls: list[Json]) -> list[Json]:
    thoughts = [
        {"thought": True, "text": "\n".join(filter(None, (thought.get("subject"), thought.get("description"))))}
        for thought in message.get("thoughts") or ()
    ]
    said = _parts(message.get("content"))
    in_content = {_id_of(part, "Call") for part in said} - {None}
    return thoughts + said + [{"functionCall": call} for call in calls if call.get("id") not in in_content]


def _result(call: Json) -> list[Json]:
    """A result is a `functionResponse` and perhaps media, or in older logs bare text."""
    given = _parts(call.get("result"))
    if not given or any("functionResponse" in part for part in given):
        return given
    text = "\n".join(part["text"] for part in given if "text" in part)
    response = {"error" if call.get("status") == "error" else "output": text}
    result = {"functionResponse": {"id": call.get("id"), "name": call["name"], "response": response}}
    return [result, *(part for part in given if "text" not in part)]


def _parts(content: object) -> list[Json]:
    listed = content if isinstance(content, list) else [content] if content else []
    return [{"text": part} if isinstance(part, str) else as_object(part) for part in listed]


def _id_of(part: Json, kind: str) -> object:
    return (part.get(f"function{kind}") or {}).get("id")

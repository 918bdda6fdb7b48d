"""Small logs with usage, in the shapes of several hosts. A turn's number sets its time, its words and its counts."""

from support.transcripts import said, text, user

START_MS = 1_790_000_000_000
MODEL = "claude-sonnet-4-5"


def time_of(turn):
    return START_MS + 60_000 * turn


def prompt_of(turn):
    return 1000 * turn


def question(turn, topic):
    return f"Weigh {topic} {turn}."


def answer(turn, topic):
    return f"The {topic} weighs {turn} kilos."


def claude(turns, topic="crate", session="s", **usage):
    records = []
    for turn in turns:
        counts = {"input_tokens": prompt_of(turn), "output_tokens": 10, **usage}
        reply = said([text(answer(turn, topic))]) | {"id": f"m{turn}", "model": MODEL, "usage": counts}
        about = {"sessionId": session, "timestamp": time_of(turn), "cwd": "/srv/dépôt"}
        records.append(about | {"type": "user", "message": user(question(turn, topic))})
        records.append(about | {"type": "assistant", "requestId": f"{topic}{turn}", "message": reply})
    return records


def rollout(kind, **payload):
    return {"type": kind, "payload": payload}


def codex_counts(prompt, output=10):
    return {"input_tokens": prompt, "output_tokens": output}


def codex_reply(words):
    return rollout("response_item", type="message", **said([{"type": "output_text", "text": words}]))


def codex_total(total, last):
    return rollout("event_msg", type="token_count", info={"total_token_usage": total, "last_token_usage": last})


def codex(turns, topic="crate", session="s", parent=None):
    """As in a real fork, every record has the time at which this file was written."""
    records, turns = [rollout("session_meta", id=session, forked_from_id=parent)], list(turns)
    for done, turn in enumerate(turns, 1):
        total = codex_counts(sum(map(prompt_of, turns[:done])), 10 * done)
        records += [
            rollout("turn_context", model="gpt-5.5"),
            rollout("response_item", type="message", **user(question(turn, topic))),
            codex_reply(answer(turn, topic)),
            codex_total(total, codex_counts(prompt_of(turn))),
        ]
    return [record | {"timestamp": time_of(100 if parent else 0)} for record in records]


def opencode(turns, topic="crate", session="s"):
    messages = []
    for turn in turns:
        time = {"created": time_of(turn), "completed": time_of(turn) + 9}
        end = {"id": f"{session}{turn}", "type": "step-finish", "tokens": {"input": prompt_of(turn), "output": 10}}
        messages.append({"info": {"role": "user", "time": time}, "parts": [text(question(turn, topic))]})
        info = {"role": "assistant", "time": time, "modelID": MODEL}
        messages.append({"info": info, "parts": [text(answer(turn, topic)), end]})
    return [{"info": {"id": session}, "messages": messages}]


def pi(turns, topic="crate", session="s"):
    records = [{"type": "session", "id": session}]
    for turn in turns:
        about = {"model": MODEL, "timestamp": time_of(turn), "usage": {"input": prompt_of(turn), "output": 10}}
        records.append({"type": "message", "message": user(question(turn, topic))})
        records.append({"type": "message", "message": said([text(answer(turn, topic))]) | about})
    return records


def gemini(turns, topic="crate", session="s"):
    records = [{"sessionId": session, "projectHash": "p"}]
    for turn in turns:
        about = {"timestamp": time_of(turn), "model": MODEL, "tokens": {"input": prompt_of(turn), "output": 10}}
        records.append({"id": f"u{turn}", "type": "user", "content": question(turn, topic)})
        records.append({"id": f"a{turn}", "type": "gemini", "content": answer(turn, topic)} | about)
    return records


def cline(turns, topic="crate", session="s"):
    messages = []
    for turn in turns:
        about = {"modelInfo": {"id": MODEL}, "metrics": {"inputTokens": prompt_of(turn), "outputTokens": 10}}
        messages.append(user(question(turn, topic)) | {"ts": time_of(turn)})
        messages.append(said(answer(turn, topic)) | {"ts": time_of(turn)} | about)
    return [{"sessionId": session, "messages": messages}]


def event(kind, at=0, **data):
    return {"type": kind, "timestamp": time_of(at), "data": data}


def copilot(turns, topic="crate", session="s"):
    records = [event("session.start", sessionId=session, context={"cwd": "/srv/depot"})]
    for turn in turns:
        usage = {"apiCallId": f"{topic}{turn}", "model": MODEL, "inputTokens": prompt_of(turn), "outputTokens": 10}
        records += [
            event("user.message", turn, content=question(turn, topic)),
            event("session.usage_record", turn, usage=usage),
            event("assistant.message", turn, content=answer(turn, topic), apiCallId=usage["apiCallId"]),
        ]
    return records


def langchain(turns, topic="crate", session="s"):
    messages = []
    for turn in turns:
        usage = {"input_tokens": prompt_of(turn), "output_tokens": 10}
        messages.append({"type": "human", "content": question(turn, topic)})
        messages.append({"type": "ai", "id": f"run-{turn}", "content": answer(turn, topic), "usage_metadata": usage})
    return messages


HOSTS = [claude, codex, opencode, pi, gemini, cline, copilot, langchain]

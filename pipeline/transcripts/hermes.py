"""Hermes' sessions: `hermes sessions export`, its session logs, and rows of its database's `messages` table."""

from collections.abc import Sequence
from itertools import takewhile

from keepline.pipeline.formats.fields import CHAT_REASONING
from keepline.pipeline.transcripts.copies import call_id
from keepline.pipeline.transcripts.model import (
    Builder,
    Json,
    LocatedValue,
    ThreadBuilder,
    as_object,
    chat_call,
    entries,
    located,
    only,
)
from keepline.pipeline.transcripts.usage import disjoint_usage
from keepline.schemas import jsontext

# The database marks content that is a list of blocks, and not text.
_JSON_MARK = "\0json:"
_OWN_COLUMNS = {"active", "observed", "tool_name", "token_count", "finish_reason"}


def is_row(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    is_stored = {"role", "session_id"} <= value.keys() and bool(value.keys() & _OWN_COLUMNS)
    return is_stored or value.get("role") == "session_meta"


def recognises(session: Json) -> bool:
    rows = session.get("messages")
    return isinstance(rows, list) and ({"session_id", "session_start"} <= session.keys() or any(map(is_row, rows)))


def read(session: Json, builder: Builder, name: str) -> None:
    about = session["session"] if isinstance(session.get("session"), dict) else session
    thread = builder.thread(name)
    builder.exempt("title", "model_config")
    thread.at(about.get("started_at"))
    thread.tools(about.get("tools"), "openai-chat")
    thread.system(about.get("system_prompt"), "openai-chat")
    _read_session(entries(session["messages"], "messages"), thread, builder, about.get("model"))
    # Hermes counts tokens for the session, not for each turn.
    totals = (about.get(f"{kind}_tokens") for kind in ("input", "cache_read", "cache_write", "output"))
    # A later export of the session has the same id and larger totals, which then take the place of these.
    known_by = about.get("id") or about.get("session_id")
    id = call_id(known_by, about.get("started_at")) if known_by else ""
    builder.paid_in_total(disjoint_usage(*totals), about.get("model"), id, about.get("api_call_count"))


def read_rows(rows: Sequence[LocatedValue], builder: Builder, name: str) -> None:
    sessions: dict[str, list[LocatedValue]] = {}
    for row in rows:
        with located(row.where):
            sessions.setdefault(str(as_object(row.value).get("session_id")), []).append(row)
    for number, listed in enumerate(sessions.values(), 1):
        _read_session(listed, builder.thread(f"{name}/{number}".lstrip("/") if number > 1 else name), builder, None)


def _read_session(rows: list[LocatedValue], thread: ThreadBuilder, builder: Builder, model: object) -> None:
    if all(isinstance(row, dict) and type(row.get("id")) is int for _, row in rows):
        rows = sorted(rows, key=lambda row: row.value["id"])
    archived: set[bytes] = set()
    for index, (where, row) in enumerate(rows):
        with located(where):
            thread.at(as_object(row).get("timestamp"))
            if row["role"] == "session_meta":
                thread.tools(row.get("tools"), "openai-chat")
                model = row.get("model") or model
                continue
            message = _message(row)
            if calls := _decoded(row.get("tool_calls")):
                following = (rows[later].value for later in range(index + 1, len(rows)))
                message["tool_calls"] = _calls(calls, list(takewhile(lambda row: row["role"] == "tool", following)))
            # A compaction archives the old rows, and writes those that it keeps once more.
            identity = jsontext.dumps([message, row.get("timestamp")])
            if identity in archived:
                builder.skip("repeated record", row)
                continue
            if row.get("active") == 0:
                archived.add(identity)
            thread.message(message, "openai-chat")
            if row["role"] == "assistant":
                thread.paid(None, model)


def _message(row: Json) -> Json:
    content = row.get("content")
    if isinstance(content, str) and content.startswith(_JSON_MARK):
        # The row itself is changed, so that `coverage.py` compares the decoded blocks and not the marked text.
        content = row["content"] = jsontext.loads(content.removeprefix(_JSON_MARK))
    message = {"role": row["role"], "content": content}
    fields = {key: value for key, value in only(row, "tool_call_id", *CHAT_REASONING).items() if value}
    if "reasoning_details" in fields:
        fields["reasoning_details"] = _decoded(fields["reasoning_details"])
    if fields.get("reasoning") == fields.get("reasoning_content"):
        fields.pop("reasoning", None)
    return message | fields


def _calls(calls: object, results: list[Json]) -> list[Json]:
    """Older rows have only a call's name and arguments. Its id is then that of the result in the same place."""
    made = []
    for index, (_, call) in enumerate(entries(calls, "tool_calls")):
        function = call.get("function") or call
        answered = results[index].get("tool_call_id") if index < len(results) else None
        id = call.get("id") or call.get("call_id") or answered or f"call-{index + 1}"
        made.append(chat_call(id, function["name"], function.get("arguments") or {}) | only(call, "extra_content"))
    return made


def _decoded(column: object) -> object:
    return jsontext.loads(column) if isinstance(column, str) and column else column

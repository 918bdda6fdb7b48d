"""The model calls of a Codex rollout. It has running totals, and in newer versions also a record for each call.

A fork or a subagent starts with a copy of its parent's counts, under new times and often without the tool calls. So a
call is known by its usage and its family of sessions, and whatever else the log has serves to tell two alike apart.
"""

from dataclasses import dataclass

from keepline.pipeline.transcripts.copies import call_id, is_random
from keepline.pipeline.transcripts.model import Builder, Json, ThreadBuilder
from keepline.pipeline.transcripts.usage import whole_counts
from keepline.schemas.usage import Usage, read_usage


@dataclass
class _CodexCall:
    counts: Json
    model: object
    reply: int | None
    line: list[object]
    turn: object
    # The reply's last text, and the id of its last tool call.
    said: tuple[object, object]
    response: object = None
    total: Usage | None = None


class Calls:
    def __init__(self, thread: ThreadBuilder, builder: Builder) -> None:
        self._thread, self._builder = thread, builder
        self._calls: list[_CodexCall] = []
        # Those that have a record, but that no total has covered yet.
        self._recorded: list[_CodexCall] = []
        self._responses: dict[object, _CodexCall] = {}
        self._total: Json = {}
        # The session, and those that it descends from.
        self._line: list[object] = []
        self._has_begun = False
        self._model: object = None
        self._turn: object = None
        self._said: tuple[object, object] = (None, None)

    def read(self, kind: object, payload: Json) -> None:
        match kind, payload.get("type"):
            case "session_meta", _:
                self._open(payload)
            case "response_item", _:
                self._has_begun = True
                if payload.get("role") == "assistant":
                    self._said = payload.get("content"), self._said[1]
                elif str(payload["type"]).endswith("_call"):
                    self._said = self._said[0], payload.get("call_id")
            case ("turn_context", _) | ("event_msg", "task_started"):
                self._model, self._turn = payload.get("model") or self._model, payload.get("turn_id") or self._turn
            case "event_msg", "token_count":
                self._count(whole_counts(payload.get("info"), self._builder.gap))
            case "token_usage_record", _:
                self._record(payload)
            case "compacted", _:
                if compaction := self._responses.get(payload.get("compaction_response_id")):
                    compaction.reply = None
            case _:
                self._builder.check_for_usage(payload.get("type") or kind, payload)

    def finish(self) -> None:
        for call in self._calls:
            marks = (call.turn, call.response, call.total, *call.said)
            proof = call.turn if is_random(call.turn) else call.response if is_random(call.response) else None
            id = call_id(read_usage(call.counts), line=call.line, proof=proof, marks=marks) if call.line else ""
            self._thread.paid_for(call.reply, call.counts, call.model, id)

    def _open(self, meta: Json) -> None:
        """The records of a fork's ancestors may follow its own. One that comes later begins another session."""
        parent = meta.get("forked_from_id") or meta.get("parent_thread_id")
        match meta.get("source"):
            case {"subagent": {"thread_spawn": {"parent_thread_id": spawner}}}:
                parent = parent or spawner
        if self._has_begun and meta.get("id") not in self._line:
            self._line, self._total = [], {}
        self._line = list(dict.fromkeys(filter(None, [*self._line, meta.get("id"), parent])))

    def _add(self, counts: Json, reply: int | None) -> _CodexCall:
        call = _CodexCall(counts, self._model, reply, self._line, self._turn, self._said)
        self._calls.append(call)
        self._said = None, None
        return call

    def _record(self, payload: Json) -> None:
        response, counts = payload.get("response_id"), whole_counts(payload["usage"], self._builder.gap)
        if response in self._responses:
            return
        reply, last = self._thread.take_reply(), self._calls[-1] if self._calls else None
        # The total may have been written first.
        if (
            reply is None
            and last
            and last.total
            and not last.response
            and _size(_usage(last)) == _size(read_usage(counts))
        ):
            call = last
        else:
            self._recorded.append(call := self._add(counts, reply))
        call.response, call.model = response, payload.get("model") or call.model
        if response:
            self._responses[response] = call

    def _count(self, info: Json) -> None:
        """Codex writes the same total again whenever its rate limits change, so a repeated total is not a call."""
        if not info.get("total_token_usage") or info["total_token_usage"] == self._total:
            return
        before, self._total = self._total, info["total_token_usage"]
        added = {name: count - before.get(name, 0) for name, count in self._total.items() if type(count) is int}
        # The first total may include an earlier file's calls, and a total that fell, or grew by less than the last
        # call, was reset. In both cases the difference is wrong, so Codex's own figure for the call is used.
        last = info.get("last_token_usage") or {}
        was_reset = min(added.values(), default=0) < 0 or read_usage(added).prompt < read_usage(last).prompt
        counts = added if before and not was_reset else last or self._total
        usage, recorded, self._recorded = read_usage(counts), self._recorded, []
        # A total leaves out some compactions, and includes others.
        call = next((call for call in reversed(recorded) if _size(_usage(call)) == _size(usage)), None)
        if call is None and recorded and _size(sum(map(_usage, recorded), Usage())) == _size(usage):
            call = recorded[-1]
        call = call or self._add(counts, self._thread.take_reply())
        call.total = read_usage(self._total)


def _usage(call: _CodexCall) -> Usage:
    return read_usage(call.counts)


def _size(usage: Usage) -> tuple[int, int]:
    return usage.prompt, usage.output

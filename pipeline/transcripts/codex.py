"""Codex rollouts: Responses items among the records of the user interface."""

from collections.abc import Sequence

from keepline.pipeline.transcripts.model import Builder, Json, LocatedValue, ThreadBuilder, as_object, located, only
from keepline.pipeline.transcripts.usage import whole_counts


def recognises(record: Json) -> bool:
    return record.get("type") in ("session_meta", "response_item") and "payload" in record


def read(records: Sequence[LocatedValue], builder: Builder) -> None:
    thread = builder.thread()
    # A fork repeats its parent's opening record.
    opening: tuple[object, object] = (None, None)
    totals, model = _RunningTotals(), None
    builder.exempt("replacement_history")
    for where, value in records:
        with located(where):
            kind, payload = as_object(value)["type"], value.get("payload")
            thread.at(value.get("timestamp"))
            if kind == "session_meta":
                totals.session, source = payload.get("id"), payload.get("source")
                thread.began(payload.get("cwd"), isinstance(source, dict) and "subagent" in source)
                tools, instructions = _tools(payload), _instructions(payload)
                thread.tools(tools if tools != opening[0] else None, "openai-responses")
                thread.system(instructions if instructions != opening[1] else None, "openai-responses")
                opening = tools, instructions
            elif kind == "response_item" and payload["type"] != "ghost_snapshot":
                item = {key: field for key, field in payload.items() if field is not None}
                thread.message(item, "openai-responses")
            elif kind == "compacted" and payload.get("message"):
                thread.message({"role": "user", "content": payload["message"]}, "openai-responses", "host")
            else:
                builder.skip(payload["type"] if kind == "response_item" else kind, value)
                if kind == "turn_context":
                    model = payload.get("model")
                elif kind == "event_msg" and payload.get("type") == "token_count":
                    totals.read(whole_counts(payload.get("info"), builder.note), thread, model)


class _RunningTotals:
    """Turns Codex's running totals into the usage of each call.

    Codex writes the same total again whenever its rate limits change, so a repeated total is not a call.
    """

    def __init__(self) -> None:
        self.session: object = None
        self._total: Json = {}

    def read(self, info: Json, thread: ThreadBuilder, model: object) -> None:
        if not info.get("total_token_usage") or info["total_token_usage"] == self._total:
            return
        before, self._total = self._total, info["total_token_usage"]
        added = {name: count - before.get(name, 0) for name, count in self._total.items() if type(count) is int}
        # The first total may include an earlier file's calls, and a total that fell was reset. In both cases the
        # difference is wrong, so Codex's own figure for the last call is used.
        usage = added if before and min(added.values(), default=0) >= 0 else info.get("last_token_usage") or self._total
        # A fork copies its parent's records and session id, so this id lets a copied call be counted only once.
        thread.paid(usage, model, f"{self.session} {sorted(self._total.items())}" if self.session else None)


def _instructions(meta: Json) -> object:
    instructions = meta.get("base_instructions") or meta.get("instructions")
    return instructions["text"] if isinstance(instructions, dict) else instructions


def _tools(meta: Json) -> list[Json]:
    return [_tool(tool) for tool in meta.get("dynamic_tools") or ()]


def _tool(tool: Json) -> Json:
    if "tools" not in tool:
        return only(tool, "name", "description", "inputSchema")
    members = [
        {"type": "function", **only(inner, "name", "description"), "parameters": inner.get("inputSchema") or {}}
        for inner in tool["tools"]
    ]
    return {"type": "namespace", **only(tool, "name", "description"), "tools": members}

"""What a Copilot CLI session paid.

Newer versions write a usage record for each call. Older ones give only each reply's output tokens, and totals for each
model when the program ends. A *run* lasts from one start of the program to that end. Whatever a run's totals hold
beyond the calls that are known one by one is kept as a sum, and is never spread over the replies.
"""

from typing import NamedTuple

import msgspec

from keepline.pipeline.transcripts.copies import call_id, is_random
from keepline.pipeline.transcripts.model import Builder, Json, ThreadBuilder
from keepline.pipeline.transcripts.usage import ModelCall, beyond, inclusive_usage, model_name, whole_counts
from keepline.schemas.usage import Usage, read_usage

# The short names are those of compactions in older versions.
_NAMES = {
    "inputTokens": "prompt",
    "cacheReadTokens": "read",
    "cacheWriteTokens": "write",
    "outputTokens": "output",
    "input": "prompt",
    "cachedInput": "read",
    "output": "output",
}


class Reply(NamedTuple):
    event: Json
    pieces: list[Json]
    thread: ThreadBuilder
    # Its message's place in the thread. An empty reply has none.
    position: int | None
    model: object


class _UsageRecord(NamedTuple):
    id: str
    thread: ThreadBuilder
    usage: Json


class _Total(NamedTuple):
    requests: int = 0
    usage: Usage = Usage()


class Accounts:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        # The first request, which a fork shares, tells apart sessions that ran side by side.
        self._opening: object = None
        self._totals: dict[str, _Total] = {}
        self._recorded: set[object] = set()
        self._replies: list[Reply] = []
        self._records: list[_UsageRecord] = []
        self._compactions: list[ModelCall] = []

    def asked(self, words: object) -> None:
        self._opening = self._opening or words

    def replied(self, reply: Reply) -> None:
        self._replies.append(reply)

    def recorded(self, event: Json, thread: ThreadBuilder) -> None:
        usage = event["data"].get("usage") or event["data"]
        name = usage.get("apiCallId") or (usage.get("accounting") or {}).get("usageId")
        in_this_log = call_id(name, self._usage(usage)) if name else self._id_of(event)
        if in_this_log not in self._recorded:
            self._recorded.add(in_this_log)
            self._records.append(_UsageRecord(in_this_log if is_random(name) else self._id_of(event), thread, usage))

    def compacted(self, event: Json, model: object) -> None:
        if used := event["data"].get("compactionTokensUsed"):
            self._compactions.append(
                ModelCall(self._id_of(event), model_name(used.get("model") or model), self._usage(used))
            )

    def end_run(self, shutdown: Json | None) -> None:
        replies, records, compactions = self._replies, self._records, self._compactions
        self._replies, self._records, self._compactions = [], [], []
        known = [ModelCall(one.id, model_name(one.usage.get("model")), self._usage(one.usage)) for one in records]
        compactions = [call for call in compactions if all(call.usage.prompt != each.usage.prompt for each in known)]
        unrecorded = self._place(replies, records)
        outputs = [self._output_of(reply) for reply in unrecorded]
        self._builder.other_calls += [call for call in outputs + compactions if call.usage != Usage()]
        metrics = shutdown["data"].get("modelMetrics") if shutdown else None
        if not (shutdown and metrics):
            if unrecorded:
                self._builder.gap(
                    "Copilot CLI logged no totals for a run, as when it is killed or still running, so the prompt "
                    "tokens of that run are not known"
                )
            return
        known += outputs
        totals = self._of_this_run(metrics, known)
        requests = sum(total.requests for total in totals.values())
        if 0 < requests < len(known):
            self._builder.gap("Copilot CLI's totals cover fewer calls than the log shows, so some tokens are not known")
        # Totals that count just the other calls cannot include the compactions.
        if requests != len(known):
            known += compactions
        self._add_the_rest(shutdown, totals, [call for call in known if call.usage != Usage()])

    def _place(self, replies: list[Reply], records: list[_UsageRecord]) -> list[Reply]:
        """Gives each reply the usage that was recorded for it. Returns the replies that surely have none."""
        named = {record.usage["apiCallId"]: record for record in records if record.usage.get("apiCallId")}
        own = [named.get(reply.pieces[0].get("apiCallId")) for reply in replies]
        placed = {record.id for record in own if record}
        for thread in {reply.thread for reply in replies}:
            bare = [at for at, reply in enumerate(replies) if reply.thread is thread and not own[at]]
            left = [one for one in records if one.thread is thread and one.id not in placed]
            # Without ids the order ties records to replies, but only if there is one for each.
            if len(bare) == len(left):
                for at, one in zip(bare, left, strict=True):
                    own[at] = one
                    placed.add(one.id)
        for reply, found in zip(replies, own, strict=True):
            usage, id = (found.usage, found.id) if found else ({}, "")
            reply.thread.paid_for(reply.position, self._counts(usage), usage.get("model") or reply.model, id)
        for record in records:
            if record.id not in placed:
                self._builder.paid_elsewhere(self._counts(record.usage), record.usage.get("model"), record.id)
        # A record that was tied to no reply may still be one's, so such a reply's output must not be counted again.
        return [reply for reply, found in zip(replies, own, strict=True) if not found and len(placed) == len(records)]

    def _output_of(self, reply: Reply) -> ModelCall:
        output = max(self._usage(piece).output for piece in reply.pieces)
        return ModelCall(self._id_of(reply.event), model_name(reply.model), Usage(output=output))

    def _of_this_run(self, metrics: Json, known: list[ModelCall]) -> dict[str, _Total]:
        """Some versions start their totals anew with each run, and others go on from the last. No field says which.

        They went on if no count has fallen, and what was added is enough for the calls that this run shows.
        """
        before = self._totals
        self._totals = now = {
            model: _Total(
                whole_counts(each.get("requests"), self._builder.gap).get("count", 0), self._usage(each["usage"])
            )
            for model, each in metrics.items()
        }
        added = {}
        for model in before | now:
            old, new = before.get(model, _Total()), now.get(model, _Total())
            added[model] = _Total(new.requests - old.requests, new.usage - old.usage)
        has_fallen = any(min(each.requests, *msgspec.structs.astuple(each.usage)) < 0 for each in added.values())
        counts_requests = any(total.requests for total in now.values())
        too_few = counts_requests and sum(each.requests for each in added.values()) < len(known)
        too_short = sum(each.usage.output for each in added.values()) < sum(call.usage.output for call in known)
        return now if has_fallen or too_few or too_short else added

    def _add_the_rest(self, shutdown: Json, totals: dict[str, _Total], known: list[ModelCall]) -> None:
        """A call of a model that the totals do not name is taken from the largest, so that no token counts twice."""
        rest = dict(totals)
        for call in known:
            model = call.model if call.model in rest else max(rest, key=lambda name: rest[name].usage.output)
            rest[model] = _Total(max(rest[model].requests - 1, 0), beyond(rest[model].usage, call.usage))
        for model, (requests, usage) in rest.items():
            if usage.prompt or usage.output:
                typical = totals[model].usage.prompt // totals[model].requests if totals[model].requests else 0
                id = call_id(self._id_of(shutdown), model)
                self._builder.other_calls.append(ModelCall(id, model_name(model), usage, requests, typical))

    def _counts(self, usage: Json) -> Json:
        """The input includes what was cached, and the output includes the reasoning."""
        counts = whole_counts({name: value for name, value in usage.items() if name in _NAMES}, self._builder.gap)
        named = {_NAMES[name]: count for name, count in counts.items()}
        return inclusive_usage(*(named.get(kind, 0) for kind in ("prompt", "read", "write", "output")))

    def _usage(self, usage: Json) -> Usage:
        return read_usage(self._counts(usage))

    def _id_of(self, event: Json) -> str:
        return call_id(self._opening, event.get("timestamp"), event["data"])

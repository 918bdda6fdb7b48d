"""Requests in, reply bodies out. The assembler worker adds only the network and the waiting."""

from contextlib import suppress
from typing import Protocol

from keepline.pipeline import tokens
from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.assemble.prompt import Prompt
from keepline.pipeline.assemble.views import CheckpointStore, Held, Views, usable_budget
from keepline.pipeline.expand import Expander
from keepline.pipeline.explain import explain
from keepline.pipeline.ledger import Ledger, existing_ref
from keepline.pipeline.log import SessionLog
from keepline.pipeline.outline import outline
from keepline.pipeline.profiles import find_profile
from keepline.pipeline.report.timeline import Timelines
from keepline.pipeline.search import search
from keepline.pipeline.startup.load import Loader
from keepline.pipeline.startup.weigh import weigh
from keepline.pipeline.teams.inherit import inheritance
from keepline.schemas import jsontext, weights, wire
from keepline.schemas.errors import KeeplineError, quoted
from keepline.schemas.subjects import Scope, unescape

VERBS: dict[str, type[wire.Request]] = {
    "assemble": wire.AssembleRequest,
    "expand": wire.ExpandRequest,
    "search": wire.SearchRequest,
    "load": wire.LoadRequest,
    "state": wire.StateRequest,
    "explain": wire.ExplainRequest,
    "weigh": weights.WeighRequest,
    "timeline": weights.TimelineRequest,
}

_REJECTIONS_IN_WARNINGS = 10
_QUICK_OUTLINE_EVENTS = 64


class Sessions(Protocol):
    def ledger(self, scope: Scope) -> Ledger | None: ...

    def log(self, ledger: Ledger) -> SessionLog: ...


class Service:
    """One thread at a time may work on a session."""

    def __init__(
        self, sessions: Sessions, policy: Policy, cache_bytes: int, checkpoints: CheckpointStore | None = None
    ) -> None:
        self._sessions = sessions
        self.views = Views(sessions.log, policy, cache_bytes * 7 // 8, checkpoints)
        self._expander = Expander(cache_bytes // 8)
        self._loader = Loader()
        self._timelines = Timelines()
        tokens.encoding()

    def is_quick(self, ledger: Ledger | None, request: wire.Request) -> bool:
        """Whether answering takes too little time to hold up other sessions."""
        if ledger is None:
            return True
        if type(request) is wire.StateRequest:
            few = request.events_from is None or ledger.head - request.events_from < _QUICK_OUTLINE_EVENTS
            return few and request.inherit_at is None
        return type(request) is wire.AssembleRequest and self.views.is_warm(ledger, request)

    def fold_ahead(self, scope: Scope) -> None:
        if self.views.wants_to_fold_ahead(scope) and (ledger := self._sessions.ledger(scope)):
            # The request that follows meets the same error, and reports it.
            with suppress(KeeplineError):
                self.views.fold_ahead(ledger)

    def checkpoint_all(self) -> None:
        self.views.checkpoint_all()

    def answer(self, scope: Scope, ledger: Ledger | None, request: wire.Request) -> bytes:
        if isinstance(request, wire.StateRequest):
            return jsontext.dumps(self._state(ledger, request) if ledger else wire.State("0", 0, [], []))
        if ledger is None or not ledger.head:
            agent, session = (quoted(unescape(token)) for token in scope)
            raise KeeplineError("not_found", f"the session {session} of the agent {agent} has no events")
        log = self._sessions.log(ledger)
        match request:
            case wire.ExplainRequest():
                return jsontext.dumps(explain(self.view_for(ledger, request)[0].follower, request.cursor))
            case weights.WeighRequest():
                return jsontext.dumps_well_formed(weigh(self.view_for(ledger, request)[0].follower))
            case weights.TimelineRequest():
                follower = self.view_for(ledger, request)[0].follower
                return jsontext.dumps(self._timelines.page(ledger, follower.frame, follower.view.head, request.cursor))
            case wire.AssembleRequest():
                return self._assemble(ledger, request)
            case wire.ExpandRequest():
                page = self._expander.page(log, ledger.head, request)
                return jsontext.dumps({"text": page.text, "next": page.next})
            case wire.SearchRequest():
                return jsontext.dumps(search(log, ledger.head, request))
            case wire.LoadRequest():
                return jsontext.dumps_well_formed(self._loader.answer(ledger, log, request))
        raise AssertionError(type(request))

    def view_for(self, ledger: Ledger, request: wire.AssembleRequest) -> tuple[Held, Prompt]:
        head = ledger.head
        if request.at is not None:
            head = existing_ref(str(request.at), head, self._sessions.log(ledger)).last
        return self.views.find(ledger, request, head)

    def _assemble(self, ledger: Ledger, request: wire.AssembleRequest) -> bytes:
        held, prompt = self.view_for(ledger, request)
        since = None
        if request.since:
            served = held.served
            since = served if served and served.etag == request.since else held.follower.recent_prompt(request.since)
        held.served = prompt
        head = held.follower.view.head
        return prompt.reply(head, held.follower.frame.fingerprint, self._warnings(ledger, request, head), since)

    def _warnings(self, ledger: Ledger, request: wire.AssembleRequest, head: int) -> list[str]:
        _, unknown_model = find_profile(request.model, request.format)
        warnings = [unknown_model] if unknown_model else []
        if (usable := usable_budget(request)) < request.budget:
            warnings.append(f"the budget is above the model's window, so {usable:,} tokens are used")
        if ledger.rejected:
            positions = [position for position in ledger.rejected if position <= head][-_REJECTIONS_IN_WARNINGS:]
            warnings += [f"ref {one.ref} was rejected: {one.reason}" for one in self._rejections(ledger, positions)]
        return warnings

    def _rejections(self, ledger: Ledger, positions: list[int]) -> list[wire.Rejection]:
        log = self._sessions.log(ledger)
        return [wire.Rejection(str(position), log.item(position).rejected) for position in positions]

    def _state(self, ledger: Ledger, request: wire.StateRequest) -> wire.State:
        log, events_from, inherit_at = self._sessions.log(ledger), request.events_from, request.inherit_at
        items = {position: log.item(position) for position in {call.position for call in ledger.pending}}
        calls = [(call, items[call.position].reading.parts[call.index]) for call in ledger.pending]
        return wire.State(
            head=str(ledger.head),
            seq=ledger.seq,
            pending_calls=[
                wire.PendingCall(part.call_id, part.name, str(call.position), part.labels.idempotency)
                for call, part in calls
            ],
            rejected=self._rejections(ledger, ledger.rejected),
            bytes=ledger.bytes,
            tokens=ledger.tokens,
            events=outline(log, events_from, ledger.head) if events_from else [],
            own_head=str(ledger.own_head),
            own_seq=log.item(ledger.own_head).seq if ledger.own_head else 0,
            inherited=inheritance(log, existing_ref(str(inherit_at), ledger.head, log).last) if inherit_at else [],
        )

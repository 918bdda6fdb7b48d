"""Requests in, reply bodies out. The assembler worker adds only the network and the waiting."""

from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.assemble.views import CachedView, Views, usable_budget
from keepline.pipeline.formats.profiles import find_profile
from keepline.pipeline.queries.expand import Expander
from keepline.pipeline.queries.explain import explain
from keepline.pipeline.queries.load import Loader
from keepline.pipeline.queries.reach import AllBranches, OwnBranch, Reach
from keepline.pipeline.queries.search import OwnSession, search
from keepline.pipeline.queries.search_index import Indexes
from keepline.pipeline.queries.state import inheritance, outline
from keepline.pipeline.queries.steps import list_links, list_steps, prompt_position
from keepline.pipeline.queries.team_rules import RuleLists, followed
from keepline.pipeline.queries.timeline import timeline
from keepline.pipeline.queries.weigh import weigh
from keepline.pipeline.record.snapshots import MemoryShelf, Shelf
from keepline.pipeline.session.allowance import UNLIMITED, Allowance, LongWork, Meter, MeteredLog
from keepline.pipeline.session.ledger import Ledger, existing_ref
from keepline.pipeline.session.log import Lineage, SessionLog
from keepline.pipeline.spaces.members import SpaceStore
from keepline.pipeline.spaces.shard import Spaces
from keepline.pipeline.text import tokens
from keepline.schemas import inspection, jsontext, requests, spaces
from keepline.schemas.errors import KeeplineError, quoted
from keepline.schemas.inspection import ExplainRequest
from keepline.schemas.subjects import Scope, unescape

_REJECTIONS_IN_WARNINGS = 10
_QUICK_OUTLINE_EVENTS = 64
_QUICK_PAGE_TOKENS = 8000

# It is told the tokens of a reply's prompt, and whether an eviction has changed that prompt.
OnPrompt = Callable[[int, bool], None]


class Sessions(Protocol):
    def ledger(self, scope: Scope) -> Ledger | None: ...

    def log(self, ledger: Ledger) -> SessionLog: ...


class Service:
    """One thread at a time may work on a session."""

    def __init__(
        self,
        sessions: Sessions,
        policy: Policy,
        cache_bytes: int,
        shelf: Shelf | None = None,
        space_store: SpaceStore | None = None,
    ) -> None:
        self._sessions = sessions
        self._meter = Meter()
        shelf = shelf or MemoryShelf(cache_bytes)
        self.views = Views(sessions.log, policy, cache_bytes * 7 // 8, self._meter, shelf)
        self.indexes = Indexes(cache_bytes // 16, self._meter, shelf)
        self._expander = Expander(cache_bytes // 64)
        self.spaces = Spaces(space_store, cache_bytes * 3 // 64, self._meter, shelf) if space_store else None
        self._loader = Loader()
        self._rule_lists = RuleLists()
        tokens.load()

    def is_quick(self, ledger: Ledger | None, request: requests.Request) -> bool:
        """Whether answering is likely to take too little time to hold up other sessions."""
        if isinstance(request, spaces.SpaceRequest):
            return False
        if ledger is None:
            return True
        if type(request) is requests.StateRequest:
            few = request.events_from is None or ledger.head - request.events_from < _QUICK_OUTLINE_EVENTS
            return few and request.inherit_at is None and request.steps_from is None
        if type(request) is requests.ExpandRequest:
            return request.max_tokens <= _QUICK_PAGE_TOKENS
        return type(request) is requests.AssembleRequest and self.views.is_warm(ledger, request)

    def work_ahead(self, scope: Scope, allowance: Allowance, is_busy: bool = False) -> None:
        if self.views.wants_to_work_ahead(scope, is_busy) and (ledger := self._sessions.ledger(scope)):
            # The request that follows meets the same error, and reports it.
            with suppress(KeeplineError, LongWork):
                self._meter.start(allowance)
                self.views.work_ahead(ledger)

    def answer(
        self,
        scope: Scope,
        ledger: Ledger | None,
        request: requests.Request,
        allowance: Allowance = UNLIMITED,
        on_prompt: OnPrompt = lambda tokens, evicted: None,
    ) -> bytes:
        """The reply's body. Raises `LongWork` if it needs more than `allowance`."""
        self._meter.start(allowance)
        if isinstance(request, requests.StateRequest):
            return jsontext.dumps(self._state(ledger, request) if ledger else requests.State("0", 0, [], []))
        if isinstance(request, spaces.SpaceRequest):
            assert self.spaces
            return jsontext.dumps(self.spaces.answer(scope.agent, request, self._own_session(ledger, request)))
        if ledger is None or not ledger.head:
            agent, session = (quoted(unescape(token)) for token in scope)
            raise KeeplineError("not_found", f"the session {session} of the agent {agent} has no events")
        match request:
            case ExplainRequest():
                return jsontext.dumps(explain(self.views, ledger, self.view_for(ledger, request), request))
            case inspection.WeighRequest():
                found = self.view_for(ledger, request)
                return jsontext.dumps_well_formed(weigh(found.view, found.prompt()))
            case inspection.TimelineRequest():
                return jsontext.dumps(timeline(self.views, ledger, self.view_for(ledger, request), request))
            case requests.AssembleRequest():
                return self._assemble(ledger, request, on_prompt)
            case requests.ExpandRequest():
                page = self._expander.page(self._reach(ledger, request, request.all_branches or request.raw), request)
                return jsontext.dumps({"text": page.text, "next": page.next})
            case requests.SearchRequest():
                index = self.indexes.of(ledger, self._log(ledger))
                return jsontext.dumps(search(self._reach(ledger, request, request.all_branches), index, request))
            case requests.LoadRequest():
                head = self._head_for(ledger, request)
                return jsontext.dumps_well_formed(self._loader.answer(ledger, self._log(ledger), head, request))
        raise AssertionError(type(request))

    def view_for(self, ledger: Ledger, request: requests.AssembleRequest) -> CachedView:
        return self.views.find(ledger, request, self._head_for(ledger, request))

    def _own_session(self, ledger: Ledger | None, request: spaces.SpaceRequest) -> OwnSession | None:
        if ledger is None or not isinstance(request, spaces.CountWords):
            return None
        reach = self._reach(ledger, requests.RecallRequest(at=request.at), request.all_branches)
        return OwnSession(reach, self.indexes.of(ledger, self._log(ledger)), reach.head) if reach.head else None

    def _reach(self, ledger: Ledger, request: requests.RecallRequest, all_branches: bool) -> Reach:
        return (AllBranches if all_branches else OwnBranch)(self._log(ledger), self._head_for(ledger, request))

    def _head_for(self, ledger: Ledger, request: requests.AssembleRequest | requests.RecallRequest) -> int:
        return ledger.head if request.at is None else prompt_position(self._log(ledger), ledger.head, str(request.at))

    def _log(self, ledger: Ledger) -> SessionLog:
        return MeteredLog(self._sessions.log(ledger), self._meter)

    def _assemble(self, ledger: Ledger, request: requests.AssembleRequest, on_prompt: OnPrompt) -> bytes:
        cached = self.view_for(ledger, request)
        if request.blocks and request.at is not None:
            _check_nothing_was_retracted(self._log(ledger), cached.view.head)
        view, prompt = cached.view, cached.prompt_in_blocks() if request.blocks else cached.prompt()
        since, cut = cached.recent_prompt(request.since) if request.since else None, view.page().plan.cut
        on_prompt(prompt.tokens, cut > cached.cut_served)
        cached.served, cached.cut_served = prompt, cut
        history, warnings = max(view.history_tokens, prompt.tokens), self._warnings(ledger, request, view.head)
        counts = {"history_tokens": history, "scale": view.scale} if request.blocks else {"history_tokens": history}
        return prompt.reply(view.head, view.frame.fingerprint, warnings, since, **counts)

    def _warnings(self, ledger: Ledger, request: requests.AssembleRequest, head: int) -> list[str]:
        _, unknown_model = find_profile(request.model, request.format)
        warnings = [unknown_model] if unknown_model else []
        if (usable := usable_budget(request)) < request.budget:
            warnings.append(f"the budget is above the model's window, so {usable:,} tokens are used")
        if ledger.rejected:
            positions = [position for position in ledger.rejected if position <= head][-_REJECTIONS_IN_WARNINGS:]
            warnings += [f"ref {one.ref} was rejected: {one.reason}" for one in self._rejections(ledger, positions)]
        return warnings

    def _rejections(self, ledger: Ledger, positions: list[int]) -> list[requests.Rejection]:
        log = self._log(ledger)
        return [requests.Rejection(str(position), log.item(position).rejected) for position in positions]

    def _state(self, ledger: Ledger, request: requests.StateRequest) -> requests.State:
        log, events_from, inherit_at = self._log(ledger), request.events_from, request.inherit_at
        items = {position: log.item(position) for position in {call.position for call in ledger.pending}}
        calls = [(call, items[call.position].reading.parts[call.index]) for call in ledger.pending]
        steps_from = request.steps_from if ledger.head else None
        tally = None if steps_from is None else ledger.tally
        return requests.State(
            head=str(ledger.head),
            seq=ledger.seq,
            pending_calls=[
                requests.PendingCall(part.call_id, part.name, str(call.position), part.labels.idempotency)
                for call, part in calls
            ],
            rejected=self._rejections(ledger, ledger.rejected),
            bytes=ledger.bytes,
            tokens=ledger.tokens,
            events=outline(log, events_from, ledger.head) if events_from else [],
            own_head=str(ledger.own_head),
            own_seq=log.item(ledger.own_head).seq if ledger.own_head else 0,
            inherited=inheritance(log, existing_ref(str(inherit_at), ledger.head, log).last) if inherit_at else [],
            follows=followed(ledger, log),
            rules=[] if request.rules_for is None else self._rule_lists.of(ledger, log),
            activity=tally.activity if tally else None,
            steps=list_steps(log, ledger.head, str(steps_from), request.steps) if tally else [],
            links=list_links(log, tally.shares) if tally else [],
            path=ledger.path,
            erased=ledger.erased,
            space=ledger.space or None,
            first_ms=ledger.tally.first_ms if request.rules_for else None,
        )


def _check_nothing_was_retracted(log: SessionLog, head: int) -> None:
    """An earlier prompt shows all that it showed then, so the gateway must not send it after a `retract`."""
    lineage = Lineage(log.edits(), head)
    for edit in log.edits():
        if edit.kind == "retract" and edit.position > head and any(lineage.forwards(edit.first, min(edit.last, head))):
            raise KeeplineError("conflict", f"ref {edit.first} was retracted after the history that this request has")

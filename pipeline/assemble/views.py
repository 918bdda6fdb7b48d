"""Finding the view that answers a request, and keeping the views that are in use."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from keepline.pipeline.assemble import budgets
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.page import Page
from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.assemble.render.prompt import Prompt
from keepline.pipeline.assemble.render.renderer import Renderer
from keepline.pipeline.assemble.view import Start, View
from keepline.pipeline.caches import SizedCache
from keepline.pipeline.formats.profiles import find_profile
from keepline.pipeline.record.snapshots import Recorder, Shelf
from keepline.pipeline.record.talk import SPAN_EVENTS
from keepline.pipeline.session.allowance import LongWork, Meter
from keepline.pipeline.session.branch import Branch
from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.session.log import Lineage, SessionLog
from keepline.schemas.errors import KeeplineError
from keepline.schemas.requests import AssembleRequest
from keepline.schemas.subjects import Scope
from keepline.schemas.vocabulary import Format

# Up to this much new history is taken in at once; more is left to a thread.
_QUICK_EVENTS, _QUICK_BYTES = 64, 512 * 1024
# A view that was not asked for during this many events is no longer kept up.
_AHEAD_EVENTS = 32
# From further back than this, the last anchor is likely to be nearer.
_FAR_EVENTS = 1024
# While requests wait, a view's notes are taken once they are this many events behind.
_GATHERED_EVENTS = 5
_PROMPTS_REMEMBERED = 4
# A view's size in the cache is brought up to date once in this many events.
_WEIGH_EVERY = 16
# For an estimate of a view's memory. Beside a prompt's bytes there are its excerpts, the prompts before it, and the
# slack in encoders' buffers.
_BASE_BYTES, _COPIES, _THING_BYTES, _NAME_BYTES, _RUN_BYTES = 20_000, 3, 1200, 220, 1700


class ViewKey(NamedTuple):
    session: int
    revision: int
    budget: int
    format: Format
    model: str | None
    recall: bool
    # A view of the past has a place of its own, so that it does not displace the present one.
    is_past: bool


@dataclass
class CachedView:
    scope: Scope
    key: ViewKey
    view: View
    renderer: Renderer
    # The session's bytes when the notes last reached its head, and its head when the view was last asked for.
    bytes: int = 0
    asked: int = 0
    # The prompt that was last sent, and the cut that it went on from.
    served: Prompt | None = None
    cut_served: int = 0
    # Where its timeline has got to. A dashboard comes back after the last page, for what the session adds.
    timeline: View | None = None
    _latest: tuple[tuple[int, Page], Prompt] | None = None
    _recent: deque[Prompt] = field(default_factory=lambda: deque(maxlen=_PROMPTS_REMEMBERED))

    @property
    def size(self) -> int:
        view, notes = self.view, self.view.notes
        runs = sum([len(stretch.runs) for file in notes.open_files.files for stretch in file.stretches])
        things = _THING_BYTES * (view.frame.things_remembered + len(view.structure.lasting.marks))
        record = (
            things
            + _NAME_BYTES * len(notes.names.worth)
            + _RUN_BYTES * runs
            + sum(span.size for span in (*view.talk.values(), notes.talk))
        )
        return _BASE_BYTES + _COPIES * self.renderer.size + record * (2 if self.timeline else 1)

    def prompt(self) -> Prompt:
        now = (self.view.head, self.view.page())
        if self._latest is None or self._latest[0] != now:
            self._latest = (now, self.renderer.render(self.view))
            self._recent.append(self._latest[1])
        return self._latest[1]

    def prompt_in_blocks(self) -> Prompt:
        self._recent.append(self.renderer.in_blocks(self.view, self.prompt()))
        return self._recent[-1]

    def recent_prompt(self, etag: str) -> Prompt | None:
        return next((one for one in (self.served, *reversed(self._recent)) if one and one.etag == etag), None)


class Views:
    """One thread at a time may work on a session."""

    def __init__(
        self, log_of: Callable[[Ledger], SessionLog], policy: Policy, cache_bytes: int, meter: Meter, shelf: Shelf
    ):
        self._log_of, self._policy, self._meter, self._shelf = log_of, policy, meter, shelf
        self.cache: SizedCache[ViewKey, CachedView] = SizedCache(cache_bytes, self._dropped)
        self._latest: dict[Scope, CachedView] = {}

    def is_warm(self, ledger: Ledger, request: AssembleRequest) -> bool:
        key = _key(ledger, request, budgets.stepped(usable_budget(request)), ledger.head)
        return request.at is None and _is_near(self.cache.get(key), ledger)

    def find(self, ledger: Ledger, request: AssembleRequest, head: int) -> CachedView:
        """The view at `head` for the stepped budget, unless only the exact one leaves any room."""
        budget = usable_budget(request)
        try:
            found = self._at(ledger, _key(ledger, request, budgets.stepped(budget), head), head, budget)
        except KeeplineError as error:
            if error.code != "budget_too_small":
                raise
            found = self._at(ledger, _key(ledger, request, budget, head), head, budget)
        if not found.key.is_past and self.cache.get(found.key):
            self._latest[ledger.scope] = found
        return found

    def at_anchor(self, ledger: Ledger, found: CachedView, before: int) -> View:
        """Another view like the one that was `found`, at the last anchor that is no later than `before`."""
        view = View(*self._frame_and_recorder(ledger, found.key, found.view.head), before)
        view.exact_budget = found.view.exact_budget
        return view

    def wants_to_work_ahead(self, scope: Scope, is_busy: bool) -> bool:
        """A few items at once cost less than each by itself, so a busy assembler lets them gather."""
        if (cached := self._latest.get(scope)) is None:
            return False
        return not is_busy or cached.view.head - cached.view.notes.head >= _GATHERED_EVENTS

    def work_ahead(self, ledger: Ledger) -> None:
        """Bring the session's last used view up to date before it is asked for, if that is quick."""
        if (cached := self._latest.get(ledger.scope)) is None:
            return
        is_current = cached.key[:2] == (ledger.number, ledger.revision) and _is_near(cached, ledger)
        if not is_current or ledger.head - cached.asked > _AHEAD_EVENTS:
            self._latest.pop(ledger.scope, None)
            return
        self._advance(cached, ledger, ledger.head, takes_notes=True, renders=not ledger.turn and not ledger.pending)

    def forget(self, scope: Scope) -> None:
        self._latest.pop(scope, None)
        for cached in self.cache.values():
            if cached.scope == scope:
                self.cache.discard(cached.key)

    def _at(self, ledger: Ledger, key: ViewKey, head: int, budget: int) -> CachedView:
        cached, last_edit = self.cache.get(key), ledger.last_edit
        if last_edit > head:
            last_edit = Lineage(self._log_of(ledger).edits(), head).last_edit
        is_edited = cached is not None and cached.view.frame.branch.lineage.last_edit != last_edit
        if cached is None or is_edited or not 0 <= head - cached.view.head <= _FAR_EVENTS:
            cached = self._started(ledger, key, head, cached)
        is_weighed = cached.asked // _WEIGH_EVERY == head // _WEIGH_EVERY > 0
        # A view in use has its notes taken between requests. A host that edits its history with every call would have
        # them taken anew each time.
        takes_notes = not (is_edited or key.is_past or (cached.asked and _is_near(cached, ledger)))
        cached.asked, cached.view.exact_budget = head, budget
        try:
            self._advance(cached, ledger, head, takes_notes, renders=True)
        except LongWork:
            self.cache.put(key, cached, cached.size)
            raise
        if not is_weighed:
            self.cache.put(key, cached, cached.size)
        return cached

    def _started(self, ledger: Ledger, key: ViewKey, head: int, old: CachedView | None) -> CachedView:
        """It takes over what still holds of the view that it replaces, or of the present one."""
        frame, recorder = self._frame_and_recorder(ledger, key, head)
        donors = [one.view for one in (old, self.cache.get(key._replace(is_past=False))) if one]

        def holds(donor: View, position: int) -> bool:
            is_near = 0 <= head - position <= _FAR_EVENTS
            return is_near and donor.frame.branch.lineage.up_to(position) == frame.branch.lineage.up_to(position)

        starts = [
            start for donor in donors for start in donor.starts if start.is_enough and holds(donor, start.decided_at)
        ]
        view = View(frame, recorder, head, max(starts, key=_cut_of, default=None))
        if old is None:
            return CachedView(ledger.scope, key, view, Renderer(frame, self._meter))
        if old.view.talk and holds(old.view, max(old.view.talk) + SPAN_EVENTS):
            view.talk = dict(old.view.talk)
        if holds(old.view, old.view.notes.head):
            # They are moved and not shared, since the old view stays in the cache if the new one fails.
            view.notes, old.view.notes = old.view.notes, old.view.recorder.no_notes()
        return CachedView(ledger.scope, key, view, old.renderer, served=old.served, cut_served=old.cut_served)

    def _frame_and_recorder(self, ledger: Ledger, key: ViewKey, head: int) -> tuple[Frame, Recorder]:
        policy, profile = self._policy, find_profile(key.model, key.format)[0]
        branch = Branch(self._log_of(ledger), head, policy.use_labels)
        recorder = Recorder(ledger, branch, policy.protected_tools, self._shelf, self._meter)
        return Frame(branch, policy, profile, key.format, key.budget, key.recall), recorder

    def _advance(self, cached: CachedView, ledger: Ledger, head: int, takes_notes: bool, renders: bool) -> None:
        view = cached.view
        try:
            view.advance(head)
            if takes_notes:
                view.take_notes()
            if renders:
                cached.prompt()
        except BaseException as error:
            # Those two are raised between items. After any other, the view may be half-way through one.
            if not isinstance(error, LongWork) and getattr(error, "code", "") != "budget_too_small":
                self.forget(cached.scope)
            raise
        if view.notes.head == view.structure.head:
            cached.bytes = ledger.bytes

    def _dropped(self, _: ViewKey, cached: CachedView) -> None:
        if self._latest.get(cached.scope) is cached:
            self._latest.pop(cached.scope, None)


def usable_budget(request: AssembleRequest) -> int:
    window = find_profile(request.model, request.format)[0].window
    return min(request.budget, window or request.budget)


def _key(ledger: Ledger, request: AssembleRequest, budget: int, head: int) -> ViewKey:
    asked = (budget, request.format, request.model, request.recall)
    return ViewKey(ledger.number, ledger.revision, *asked, head < ledger.head)


def _cut_of(start: Start) -> int:
    return start.plan.cut


def _is_near(cached: CachedView | None, ledger: Ledger) -> bool:
    if cached and cached.view.frame.branch.lineage.last_edit != ledger.last_edit:
        return False
    head, size = (cached.view.notes.head, cached.bytes) if cached else (0, 0)
    return ledger.head - head <= _QUICK_EVENTS and ledger.bytes - size <= _QUICK_BYTES

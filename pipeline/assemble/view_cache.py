"""Finding the view that answers a request: in memory, from a checkpoint, or by folding the history."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from typing import NamedTuple, Protocol

import msgspec

from keepline.pipeline.assemble.fold import step
from keepline.pipeline.assemble.live_view import Follower
from keepline.pipeline.assemble.render.prompt import Prompt
from keepline.pipeline.assemble.state import budgets
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.milestones import Milestones
from keepline.pipeline.assemble.state.policy import Policy
from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.caches import SizedCache
from keepline.pipeline.formats.profiles import find_profile
from keepline.pipeline.session.allowance import LongWork, Meter
from keepline.pipeline.session.branch import Branch
from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.session.log import Lineage, SessionLog, eras
from keepline.schemas.errors import KeeplineError
from keepline.schemas.requests import AssembleRequest
from keepline.schemas.subjects import Scope
from keepline.schemas.vocabulary import Format

_CHECKPOINT_EVENTS = 128
# A checkpoint from before a retract or rewind still serves if it stops short of what that changed.
_ERAS_TRIED = 8
# A view is also saved as it passes its last edit. A host that edits the end of its history with every call, as by
# a note that it never keeps, spoils each later checkpoint, and the next view then starts from this one.
_AT_ITS_EDIT = " at its edit"
_ENDS = ("", _AT_ITS_EDIT)
# Up to this much new history is folded at once; more is left to a thread or a side process.
_QUICK_EVENTS, _QUICK_BYTES = 64, 512 * 1024
# A view that was not asked for during this many events is no longer kept up.
_AHEAD_EVENTS = 32

_decode_view = msgspec.msgpack.Decoder(View).decode


class CheckpointStore(Protocol):
    def load(self, scope: Scope, name: str) -> bytes | None: ...

    def save(self, scope: Scope, number: int, name: str, view: bytes) -> None: ...


class ViewKey(NamedTuple):
    session: int
    revision: int
    last_edit: int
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
    follower: Follower
    # The session's head and bytes when the view last reached it, was last asked for, and was last saved.
    bytes: int = 0
    asked: int = 0
    saved: int = 0
    served: Prompt | None = None
    evictions_served: int = 0

    @property
    def name(self) -> str:
        return _name(self.key, self.follower.frame)


def _name(key: ViewKey, frame: Frame) -> str:
    return f"{key[:-1]} {frame.fingerprint}"


class Views:
    """One thread at a time may work on a session."""

    def __init__(
        self,
        log_of: Callable[[Ledger], SessionLog],
        policy: Policy,
        cache_bytes: int,
        meter: Meter,
        checkpoints: CheckpointStore | None = None,
    ) -> None:
        self._log_of = log_of
        self._policy = policy
        self._meter = meter
        self._checkpoints = checkpoints
        self.cache: SizedCache[ViewKey, CachedView] = SizedCache(cache_bytes, self._dropped)
        self.milestones = Milestones(cache_bytes // 4)
        self._latest: dict[Scope, CachedView] = {}

    def is_warm(self, ledger: Ledger, request: AssembleRequest) -> bool:
        if request.at is not None:
            return False
        cached = self.cache.get(self._key(ledger, request, budgets.stepped(usable_budget(request)), ledger.head))
        return _is_near(cached, ledger)

    def find(self, ledger: Ledger, request: AssembleRequest, head: int) -> tuple[CachedView, Prompt]:
        """The view at `head` for the stepped budget, unless the exact one is needed to fit at all or to fit whole."""
        budget = usable_budget(request)
        rounded = budgets.stepped(budget)
        try:
            found = self._at(ledger, self._key(ledger, request, rounded, head), head)
        except KeeplineError as error:
            if error.code != "budget_too_small":
                raise
            found = self._at(ledger, self._key(ledger, request, budget, head), head)
        view = found[0].follower.view
        may_fit_whole = (view.history_cost + view.startup.cost) * view.scale <= budget
        if view.evictions and found[0].key.budget != budget and may_fit_whole:
            exact = self._at(ledger, self._key(ledger, request, budget, head), head)
            # Once it has evicted too it is never used again, or prompts would alternate between the two views.
            found = found if exact[0].follower.view.evictions else exact
        if not found[0].key.is_past and self.cache.get(found[0].key):
            self._latest[ledger.scope] = found[0]
        return found

    def unfolded(self, ledger: Ledger, request: AssembleRequest, head: int) -> CachedView:
        """The start of the fold that leads to `head`, for the stepped budget."""
        return self._started(ledger, self._key(ledger, request, budgets.stepped(usable_budget(request)), head))

    def wants_to_fold_ahead(self, scope: Scope) -> bool:
        return scope in self._latest

    def fold_ahead(self, ledger: Ledger) -> None:
        """Bring the session's last used view up to date before it is asked for, if that is quick."""
        cached = self._latest.get(ledger.scope)
        if cached is None or cached.follower.view.head == ledger.head:
            return
        current = cached.key[:3] == (ledger.number, ledger.revision, ledger.last_edit)
        if not current or ledger.head - cached.asked > _AHEAD_EVENTS or not _is_near(cached, ledger):
            self._latest.pop(ledger.scope, None)
            return
        evictions = cached.follower.view.evictions
        self._advance(cached, ledger, ledger.head)
        # No prompt is asked for after a call. But one that evicts leaves a log to write, and the tool is still running.
        if not ledger.turn or cached.follower.view.evictions != evictions:
            cached.follower.prompt()

    def forget(self, scope: Scope) -> None:
        self._latest.pop(scope, None)
        for cached in self.cache.values():
            if cached.scope == scope:
                self.cache.discard(cached.key)

    def checkpoint(self, scope: Scope) -> None:
        for cached in self.cache.values():
            if cached.scope == scope:
                self._save(cached)

    def checkpoint_all(self) -> None:
        for cached in self.cache.values():
            if cached.follower.view.head >= _CHECKPOINT_EVENTS:
                self._save(cached)

    def _key(self, ledger: Ledger, request: AssembleRequest, budget: int, head: int) -> ViewKey:
        last_edit = ledger.last_edit
        if last_edit > head:
            last_edit = Lineage(self._log_of(ledger).edits(), head).last_edit
        asked = (budget, request.format, request.model, request.recall)
        return ViewKey(ledger.number, ledger.revision, last_edit, *asked, head < ledger.head)

    def _at(self, ledger: Ledger, key: ViewKey, head: int) -> tuple[CachedView, Prompt]:
        cached = self.cache.get(key)
        if cached is None or cached.follower.view.head > head:
            cached = self._restored(ledger, key, head)
        elif not _is_near(cached, ledger) and self._checkpoints and not key.is_past:
            # Another process may have folded further.
            cached = max(cached, self._restored(ledger, key, head), key=lambda one: one.follower.view.head)
        if key.is_past and (nearer := self.milestones.nearest(cached.name, cached.follower.view.head, head)):
            cached = CachedView(ledger.scope, key, Follower(cached.follower.frame, nearer))
        if cached.follower.view.head < key.last_edit >= _CHECKPOINT_EVENTS and self._checkpoints and not key.is_past:
            self._keep_to_allowance(cached, key.last_edit, head)
            self._advance(cached, ledger, key.last_edit)
            at_edit = msgspec.msgpack.encode(cached.follower.view)
            self._checkpoints.save(cached.scope, key.session, cached.name + _AT_ITS_EDIT, at_edit)
        self._keep_to_allowance(cached, head, head)
        self._advance(cached, ledger, head)
        cached.asked = head
        try:
            return cached, cached.follower.prompt()
        finally:
            self.cache.put(key, cached, cached.follower.size)

    def _started(self, ledger: Ledger, key: ViewKey) -> CachedView:
        profile, _ = find_profile(key.model, key.format)
        log = self._log_of(ledger)
        branch = Branch(log, key.last_edit or 1, self._policy.use_labels)
        frame = Frame(branch.log, self._policy, profile, key.format, key.budget, key.recall, branch)
        return CachedView(ledger.scope, key, Follower(frame))

    def _restored(self, ledger: Ledger, key: ViewKey, head: int) -> CachedView:
        cached = self._started(ledger, key)
        frame = cached.follower.frame
        if self._checkpoints:
            for (last_edit, untouched), end in product(islice(eras(frame.log.edits(), head), _ERAS_TRIED), _ENDS):
                saved = self._checkpoints.load(cached.scope, _name(key._replace(last_edit=last_edit), frame) + end)
                with suppress(msgspec.MsgspecError):
                    if saved and (view := _decode_view(saved)).head <= untouched:
                        cached.follower = Follower(frame, view)
                        cached.saved = view.head if last_edit == key.last_edit else 0
                        break
        return cached

    def _keep_to_allowance(self, cached: CachedView, until: int, head: int) -> None:
        """Raises `LongWork` if the view is too far behind, or has been folded for as long as one request may."""
        allowance, view, frame = self._meter.allowance, cached.follower.view, cached.follower.frame
        if head - view.head > allowance.events_behind:
            raise LongWork
        if allowance.fold_seconds == math.inf:
            return
        # Out of the cache while it changes, in case a step fails half-way.
        self.cache.discard(cached.key)
        lineage, deadline = Lineage(frame.log.edits(), until), time.monotonic() + allowance.fold_seconds
        for item in lineage.items(frame.log, view.head):
            step.step(view, frame, item, lineage)
            if cached.key.is_past:
                self.milestones.note(cached.name, view)
            if time.monotonic() >= deadline:
                self.cache.put(cached.key, cached, cached.follower.size)
                raise LongWork

    def _advance(self, cached: CachedView, ledger: Ledger, head: int) -> None:
        try:
            cached.follower.advance(head)
        except BaseException:
            # The view may be half-way through a step.
            self.forget(cached.scope)
            raise
        cached.bytes = ledger.bytes
        if head - cached.saved >= _CHECKPOINT_EVENTS:
            self._save(cached)

    def _save(self, cached: CachedView) -> None:
        view = cached.follower.view
        # Short of its last edit, a view would not serve the later edits that `eras` takes it to serve.
        is_whole = view.head >= cached.key.last_edit
        if self._checkpoints and is_whole and not cached.key.is_past and view.head > cached.saved:
            self._checkpoints.save(cached.scope, cached.key.session, cached.name, msgspec.msgpack.encode(view))
            cached.saved = view.head

    def _dropped(self, _: ViewKey, cached: CachedView) -> None:
        if self._latest.get(cached.scope) is cached:
            self._latest.pop(cached.scope, None)


def usable_budget(request: AssembleRequest) -> int:
    window = find_profile(request.model, request.format)[0].window
    return min(request.budget, window or request.budget)


def _is_near(cached: CachedView | None, ledger: Ledger) -> bool:
    head, size = (cached.follower.view.head, cached.bytes) if cached else (0, 0)
    return ledger.head - head <= _QUICK_EVENTS and ledger.bytes - size <= _QUICK_BYTES

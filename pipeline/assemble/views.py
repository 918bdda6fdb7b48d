"""Finding the view that answers a request: in memory, from a checkpoint, or by folding the history."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Protocol

import msgspec

from keepline.pipeline.assemble import budgets
from keepline.pipeline.assemble.follower import Follower
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.assemble.prompt import Prompt
from keepline.pipeline.assemble.view import View
from keepline.pipeline.caches import SizedCache
from keepline.pipeline.ledger import Ledger
from keepline.pipeline.log import Lineage, SessionLog, eras
from keepline.pipeline.profiles import find_profile
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope
from keepline.schemas.vocabulary import Format
from keepline.schemas.wire import AssembleRequest

_CHECKPOINT_EVENTS = 128
# A checkpoint from before a retract or rewind still serves if it stops short of what that changed.
_ERAS_TRIED = 8
# Up to this much new history is folded at once; more is slow work, which the worker does in a thread.
_QUICK_EVENTS, _QUICK_BYTES = 64, 512 * 1024
# A view that was not asked for during this many events is no longer kept up.
_AHEAD_EVENTS = 32

_decode_view = msgspec.msgpack.Decoder(View).decode


class CheckpointStore(Protocol):
    def load(self, scope: Scope, name: str) -> bytes | None: ...

    def save(self, scope: Scope, name: str, view: bytes) -> None: ...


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
class Held:
    scope: Scope
    key: ViewKey
    follower: Follower
    # The session's head and bytes when the view last reached it, was last asked for, and was last saved.
    bytes: int = 0
    asked: int = 0
    saved: int = 0
    served: Prompt | None = None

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
        checkpoints: CheckpointStore | None = None,
    ) -> None:
        self._log_of = log_of
        self._policy = policy
        self._checkpoints = checkpoints
        self.cache: SizedCache[ViewKey, Held] = SizedCache(cache_bytes, self._dropped)
        self._latest: dict[Scope, Held] = {}

    def is_warm(self, ledger: Ledger, request: AssembleRequest) -> bool:
        if request.at is not None:
            return False
        held = self.cache.get(self._key(ledger, request, budgets.stepped(usable_budget(request)), ledger.head))
        return _is_near(held, ledger)

    def find(self, ledger: Ledger, request: AssembleRequest, head: int) -> tuple[Held, Prompt]:
        """The view at `head` for the stepped budget, unless the exact one is needed to fit at all or to fit whole."""
        budget = usable_budget(request)
        step = budgets.stepped(budget)
        try:
            found = self._at(ledger, self._key(ledger, request, step, head), head)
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

    def wants_to_fold_ahead(self, scope: Scope) -> bool:
        return scope in self._latest

    def fold_ahead(self, ledger: Ledger) -> None:
        """Bring the session's last used view up to date before it is asked for, if that is quick."""
        held = self._latest.get(ledger.scope)
        if held is None or held.follower.view.head == ledger.head:
            return
        current = held.key[:3] == (ledger.number, ledger.revision, ledger.last_edit)
        if not current or ledger.head - held.asked > _AHEAD_EVENTS or not _is_near(held, ledger):
            self._latest.pop(ledger.scope, None)
            return
        self._advance(held, ledger, ledger.head)
        if not ledger.turn:
            held.follower.prompt()

    def forget(self, scope: Scope) -> None:
        self._latest.pop(scope, None)
        for held in self.cache.values():
            if held.scope == scope:
                self.cache.discard(held.key)

    def checkpoint_all(self) -> None:
        for held in self.cache.values():
            if held.follower.view.head >= _CHECKPOINT_EVENTS:
                self._save(held)

    def _key(self, ledger: Ledger, request: AssembleRequest, budget: int, head: int) -> ViewKey:
        last_edit = ledger.last_edit
        if last_edit > head:
            last_edit = Lineage(self._log_of(ledger).edits(), head).last_edit
        asked = (budget, request.format, request.model, request.recall)
        return ViewKey(ledger.number, ledger.revision, last_edit, *asked, head < ledger.head)

    def _at(self, ledger: Ledger, key: ViewKey, head: int) -> tuple[Held, Prompt]:
        held = self.cache.get(key)
        if held is None or held.follower.view.head > head:
            held = self._restored(ledger, key, head)
        self._advance(held, ledger, head)
        held.asked = head
        try:
            return held, held.follower.prompt()
        finally:
            self.cache.put(key, held, held.follower.size)

    def _restored(self, ledger: Ledger, key: ViewKey, head: int) -> Held:
        profile, _ = find_profile(key.model, key.format)
        frame = Frame(self._log_of(ledger), self._policy, profile, key.format, key.budget, key.recall)
        held = Held(ledger.scope, key, Follower(frame))
        if self._checkpoints and head >= _CHECKPOINT_EVENTS:
            for last_edit, untouched in islice(eras(frame.log.edits(), head), _ERAS_TRIED):
                saved = self._checkpoints.load(held.scope, _name(key._replace(last_edit=last_edit), frame))
                with suppress(msgspec.MsgspecError):
                    if saved and (view := _decode_view(saved)).head <= untouched:
                        held.follower = Follower(frame, view)
                        held.saved = view.head if last_edit == key.last_edit else 0
                        break
        return held

    def _advance(self, held: Held, ledger: Ledger, head: int) -> None:
        try:
            held.follower.advance(head)
        except BaseException:
            # The view may be half-way through a step.
            self.forget(held.scope)
            raise
        held.bytes = ledger.bytes
        if head - held.saved >= _CHECKPOINT_EVENTS:
            self._save(held)

    def _save(self, held: Held) -> None:
        view = held.follower.view
        if self._checkpoints and not held.key.is_past and view.head > held.saved:
            self._checkpoints.save(held.scope, held.name, msgspec.msgpack.encode(view))
            held.saved = view.head

    def _dropped(self, _: ViewKey, held: Held) -> None:
        if self._latest.get(held.scope) is held:
            self._latest.pop(held.scope, None)


def usable_budget(request: AssembleRequest) -> int:
    window = find_profile(request.model, request.format)[0].window
    return min(request.budget, window or request.budget)


def _is_near(held: Held | None, ledger: Ledger) -> bool:
    head, size = (held.follower.view.head, held.bytes) if held else (0, 0)
    return ledger.head - head <= _QUICK_EVENTS and ledger.bytes - size <= _QUICK_BYTES

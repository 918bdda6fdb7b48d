"""What the provider is sent for one request: the request as it came if that will do, or else keepline's prompt."""

import math
from dataclasses import replace
from typing import NamedTuple

from msgspec.structs import replace as replace_fields

from keepline.client.answered import Answered
from keepline.gateway import metrics, refusals
from keepline.gateway.censor import Censor
from keepline.gateway.counting import Counter
from keepline.gateway.formats.reply import OTHER_SHAPE
from keepline.gateway.formats.wire import Wire
from keepline.gateway.hosts import SortedRequest
from keepline.gateway.refusals import Lesson
from keepline.gateway.room import room_for
from keepline.gateway.sessions import Blocks, SharedSession
from keepline.gateway.splice import PlacedMessage, Splice
from keepline.gateway.tools import HostTools
from keepline.gateway.wishes import Wishes
from keepline.pipeline.assemble.budgets import stepped
from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.session import etags
from keepline.schemas.errors import KeeplineError
from keepline.schemas.limits import MAX_BUDGET
from keepline.schemas.requests import AssembleRequest
from keepline.schemas.usage import Asked

# A session that has one of these shows its model something else than the host's history.
_CHANGE_THE_PROMPT = frozenset({"retract", "share", "follow", "space", "skills", "memory"})
# A prompt that is too large with the host's copies in it is asked for again with less room. The steps are fixed, so
# that the next turn comes to the same one, and with it to the provider's cache.
_STEP_DOWN, _MOST_STEPS = 0.85, 6


class NoPrompt(Exception):
    """The provider may take the request all the same, so it is sent as it came. `reason` is one of `passed.REASONS`."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class Draft(NamedTuple):
    """A request for the provider."""

    # None for the host's own bytes.
    body: Json | None
    tokens: int
    # For the reply's headers in the log.
    answered: Answered
    # What it was made of, if it is a prompt.
    blocks: Blocks | None = None

    @property
    def is_prompt(self) -> bool:
        return self.blocks is not None


class Choice(NamedTuple):
    """For a request's first round."""

    hosts_tokens: int
    sent: Draft
    # What keepline would send. Outside shadow mode it is what is sent.
    ours: Draft


class _Start(NamedTuple):
    """The part of a request that is held to the budget. What follows it goes on top."""

    # The ref to assemble at, if not the newest.
    at: int | None
    # How many of the history's messages that covers.
    length: int
    # The model's last turn, if it comes after `at`.
    turn: tuple[PlacedMessage, ...] = ()


class Prompts:
    def __init__(
        self,
        session: SharedSession,
        wire: Wire,
        request: SortedRequest,
        wishes: Wishes,
        counter: Counter,
        censor: Censor,
        lesson: Lesson,
    ) -> None:
        self._session, self._wire, self._counter, self._censor = session, wire, counter, censor
        self._wishes, self.lesson, self.tools = wishes, lesson, HostTools(wire, wishes.teammates)
        self._history, self._stored = [*request.history, *request.added], len(request.history)
        self._is_split = len(self._history) != len(wire.history())
        self._room = room_for(wire, self._history, counter, wishes, lesson)
        self._was_asked_to_defer = wishes.defer_tools or self.tools.asks_to_defer()
        self._start = _Start(None, self._stored)
        # The ref from which the model's recall is answered.
        self.shown_at: str | None = None
        # Recall rounds that are not stored.
        self._rounds: list[Json] = []
        self._has_retried: set[str] = set()

    @property
    def budget(self) -> int:
        return self._room.budget

    def tools_to_store(self) -> list[Json]:
        return self.tools.for_the_session(self._room.may_defer)

    def only_stored_until(self, at: int, length: int) -> None:
        """For a request that is not stored: the session held its first `length` messages just after the ref `at`."""
        self._start, self._stored = _Start(at, length), length

    def leave_out_what_is_not_stored(self) -> None:
        self._history = self._history[: self._stored]

    def add_round(self, messages: list[Json]) -> None:
        self._rounds += messages

    async def first(self, is_shadow: bool = False) -> Choice:
        whole = self._start
        if self._wire.resumes_a_reply() or self._stored < len(self._history):
            try:
                return await self._first_from(await self._of_the_turn_before(), whole, is_shadow)
            except KeeplineError as error:
                # That turn's prompt shows something that has been retracted since.
                if error.code != "conflict":
                    raise
        return await self._first_from(whole, whole, is_shadow)

    async def _first_from(self, start: _Start, whole: _Start, is_shadow: bool) -> Choice:
        wire, is_paused = self._wire, self._wire.resumes_a_reply()
        # The rounds after a paused reply's are stored, so their prompts are of the whole session.
        self._start = whole if is_paused else start
        try:
            blocks = await self._blocks(self._room_for_blocks(), start.at, self._has_recall())
        except KeeplineError as error:
            if error.code not in ("budget_too_small", "not_found"):
                raise
            blocks = None
        scale = blocks.scale if blocks else wire.profile.factor
        counted = self._counter.request(self._history, wire.tools)
        tokens = math.ceil(counted * scale)
        # The provider refuses to resume a reply from any other prompt, however long the reply has become.
        most = MAX_BUDGET if is_paused else self._room.with_addition
        on_top = sum(self._counter.message(one).tokens for one in self._history[start.length :])
        fits = tokens - on_top * scale <= self.budget and tokens <= most
        # Taking secrets out of a whole history is slow, so it is done only if that history may be sent.
        own = self._as_it_came(counted, tokens) if fits or is_shadow else None
        if own and fits and not self._session_shows_more(own, blocks):
            return Choice(tokens, own, own)
        if self._room.loses_an_attachment and not self._wishes.budget:
            raise NoPrompt("too-heavy", f"an attachment may take over {self.budget:,} tokens")
        try:
            prompt = await self._prompt(self._has_recall(), start, most, blocks)
        except KeeplineError as error:
            # Nobody asked for this budget, so the provider is the judge of what is too heavy.
            if error.code == "budget_too_small" and not self._wishes.budget:
                raise NoPrompt("too-heavy", error.message) from error
            raise
        if is_paused and start.turn:
            prompt = await self._for_storing(prompt)
        return Choice(tokens, own if own and is_shadow else prompt, prompt)

    async def next(self, with_recall: bool = True) -> Draft:
        """For the round after one in which the model called keepline."""
        return await self._prompt(with_recall and self._has_recall(), self._start, self._room.with_addition)

    async def after_refusal(self, refused: Draft, status: int, error: str) -> Draft | None:
        """Another prompt, if the provider has refused this request for something that keepline did. Once each."""
        is_our_size = refused.is_prompt or refused.tokens > self.budget
        has_only_our_tools = refused.is_prompt and not self._wire.tools and (refused.body or {}).get("tools")
        # A fork has a session of its own, which cannot know under which prompts its thinking was made.
        may_have_our_thinking = not refused.is_prompt and self._wire.profile.binds_thinking
        if is_our_size and (smaller := refusals.smaller_budget(status, error, refused.tokens)):
            cause, lesson = "too-long", replace(self.lesson, most_tokens=smaller)
        elif has_only_our_tools and refusals.is_about_tools(status, error):
            cause, lesson = "tools", replace(self.lesson, takes_no_tools=True)
        elif may_have_our_thinking and refusals.is_about_thinking(status, error):
            cause, lesson = "thinking", replace(self.lesson, refuses_thinking=True)
        else:
            return None
        if cause in self._has_retried:
            return None
        self._has_retried.add(cause)
        room = room_for(self._wire, self._history, self._counter, self._wishes, lesson)
        # The tools have been stored, so which of them are deferred stays as it is.
        self.lesson, self._room = lesson, room._replace(may_defer=self._room.may_defer)
        try:
            draft = await self.next()
        except KeeplineError as failure:
            if failure.code != "budget_too_small":
                raise
            return None
        metrics.RETRIES.labels(cause).inc()
        return draft

    async def _of_the_turn_before(self) -> _Start:
        """Where the history ends with the model's turn, the start is the prompt that this turn answered."""
        turn = await self._session.last_turn(self._start.at)
        if not turn:
            return self._start
        placed: list[PlacedMessage] = []
        for copy in turn:
            if copy.span is None:
                placed.append(PlacedMessage(await self._session.message(copy.ref)))
            placed += [
                PlacedMessage(self._history[n], n) for n in copy.span or () if n not in (one.at for one in placed)
            ]
        length = min((at for _, at in placed if at is not None), default=self._stored)
        return _Start(turn[0].ref - 1, length, tuple(placed))

    def _session_shows_more(self, own: Draft, blocks: Blocks | None) -> bool:
        """Whether a request that fits needs a prompt all the same."""
        copies, binds = self._session.copies(), self._wire.profile.binds_thinking
        has_what_the_host_lacks = any(one.span is None for one in copies) or _CHANGE_THE_PROMPT & self._session.kinds
        # Thinking is signed with the very history that it was made under, erased values included.
        is_signed_otherwise = binds and (
            any(one.thought_on_prompt for one in copies) or (self._session.erased and own.body and self._has_thinking())
        )
        # What a reference stands for is counted only in the session.
        has_references = any(one.get("type") == "item_reference" for one in self._history)
        return bool(
            has_what_the_host_lacks
            or is_signed_otherwise
            or (self.tools.offers_to_share and self._has_recall())
            or self.lesson.refuses_thinking
            or (blocks and has_references and blocks.has_evicted)
            or (blocks and self._was_asked_to_defer and blocks.sections["tools"])
        )

    def _has_thinking(self) -> bool:
        return any(self._wire.without_reasoning(one) is not one for one in self._history)

    def _has_recall(self) -> bool:
        wire = self._wire
        return (
            self._wishes.recall and wire.has_one_choice() and not (wire.refuses_tools() or self.lesson.takes_no_tools)
        )

    def _room_for_blocks(self) -> int:
        return self.budget - math.ceil(self._counter.beside_the_prompt * self._wire.profile.factor)

    def _as_it_came(self, counted: int, tokens: int) -> Draft:
        wire = self._wire
        cleaned = self._censor.cleaned(self._session.erased, wire.body)
        # With keepline's count in it, the etag lets the provider's usage correct that count.
        etag = etags.Etag(etags.HOSTS_OWN, counted, etags.counter_name(wire.profile, wire.format))
        head = self._session.synced_head
        asked = Asked(self.budget, wire.format, wire.model, True, None, head, tokens, tokens, sent="as-it-came")
        return Draft(None if cleaned is wire.body else cleaned, tokens, Answered(str(etag), asked))

    async def _blocks(self, room: int, at: int | None, with_recall: bool) -> Blocks:
        if room < 1:
            raise self._too_heavy()
        asked = AssembleRequest(
            budget=room, format=self._wire.format, model=self._wire.model, recall=with_recall, at=at
        )
        return await self._session.blocks(asked)

    async def _prompt(self, with_recall: bool, start: _Start, most: int, blocks: Blocks | None = None) -> Draft:
        """Its start is within the budget, and the whole has at `most` so many tokens."""
        on_top, room = [*start.turn, *self._added()], self._room_for_blocks()
        added = sum(self._counter.message(one.message).tokens for one in on_top)
        blocks = blocks or await self._blocks(room, start.at, with_recall)
        for _ in range(_MOST_STEPS):
            draft = self._spliced(blocks, on_top)
            excess = draft.tokens - min(self.budget + math.ceil(added * blocks.scale), most)
            if excess <= 0:
                self.shown_at = blocks.answered.asked.head
                return draft
            if blocks.tokens > stepped(room):
                # Only the exact budget holds this prompt. The next turn gets the one for the budget's step.
                asked = stepped(room)
            else:
                steps = math.log(max(blocks.tokens - excess, room / 2) / room, _STEP_DOWN)
                asked = room = int(room * _STEP_DOWN ** max(math.ceil(steps), 1))
            try:
                blocks = await self._blocks(asked, start.at, with_recall)
            except KeeplineError as error:
                # The assembler's own message would name a budget that nobody has set.
                raise self._too_heavy() if error.code == "budget_too_small" else error from None
        raise self._too_heavy()

    def _added(self) -> list[PlacedMessage]:
        """The host's messages that are not stored, with the rounds that answered them."""
        added = [PlacedMessage(self._history[n], n) for n in range(self._stored, len(self._history))]
        last = added[-1].message if added else {}
        rounds = [*map(PlacedMessage, self._rounds)]
        if last.get("role") == "assistant" or last.get("type") == "compaction_trigger":
            return [*added[:-1], *rounds, added[-1]]
        return added + rounds

    async def _for_storing(self, resumed: Draft) -> Draft:
        """The next thought may be sent again only if later prompts begin as this request does."""
        assert resumed.blocks is not None
        before, asked = resumed.blocks.messages, resumed.blocks.answered.asked
        now = await self._blocks(asked.budget or self.budget, None, asked.recall)
        goes_on = now.messages[: len(before)] == before
        return resumed._replace(answered=now.answered if goes_on else Answered(resumed.answered.etag, asked))

    def _spliced(self, blocks: Blocks, added: list[PlacedMessage]) -> Draft:
        wire, sections = self._wire, blocks.sections
        defers = (self._room.may_defer or self._was_asked_to_defer) and (
            bool(sections["tools"]) or not blocks.has_recall
        )
        text = "\n\n".join(filter(None, (sections["tools"] if defers else "", sections["skills"], sections["memory"])))
        spans = {one.ref: one.span for one in self._session.copies() if one.span is not None}
        try:
            splice = Splice(wire, self._history, spans, self.tools.own_names, self._stored if self._is_split else None)
            messages = splice.messages(blocks.messages, added, text)
            tools = self.tools.for_the_provider(blocks.tools, defers, bool(sections["skills"]), blocks.has_recall)
        except OTHER_SHAPE as error:
            raise NoPrompt("unreadable", f"{error!r:.120}") from error
        tokens = math.ceil(self._counter.request(messages, tools) * blocks.scale)
        etag, asked = blocks.answered
        answered = Answered(etag, replace_fields(asked, tokens=tokens, sent="prompt"))
        body = self._censor.cleaned(self._session.erased, wire.with_history(messages, tools))
        return Draft(body, tokens, answered, blocks)

    def _too_heavy(self) -> KeeplineError:
        return KeeplineError(
            "budget_too_small",
            f"the system text, the tools and the request's last messages are together over {self.budget:,} tokens",
        )

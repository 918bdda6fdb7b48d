"""What the provider is sent for one request: the request as it came if that will do, or else keepline's prompt."""

import math
from dataclasses import replace
from typing import NamedTuple

import anyio
from msgspec.structs import replace as replace_fields

from keepline.client.answered import Answered
from keepline.gateway import metrics, refusals
from keepline.gateway.censor import Censor
from keepline.gateway.counting import Counter
from keepline.gateway.formats.reply import OTHER_SHAPE
from keepline.gateway.formats.wire import Wire
from keepline.gateway.hosts import SortedRequest
from keepline.gateway.refusals import Lesson
from keepline.gateway.sessions import Blocks, SharedSession
from keepline.gateway.splice import Placed, Splice
from keepline.gateway.tools import HostTools
from keepline.gateway.wishes import Wishes
from keepline.pipeline.assemble.state import etags
from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.formats.profiles import default_budget
from keepline.schemas.errors import KeeplineError
from keepline.schemas.requests import AssembleRequest
from keepline.schemas.usage import Asked

# A session that has one of these shows its model something else than the host's history.
_CHANGE_THE_PROMPT = frozenset({"retract", "share", "follow", "skills", "memory"})
# Tools are deferred past the first fraction of the budget, or if with the system text they pass the second.
_TOOLS_SHARE, _OPENING_SHARE = 0.5, 0.9
# A prompt that is too large with the host's copies in it is asked for again with less room. The steps are fixed, so
# that the next turn comes to the same one, and with it to the provider's cache.
_STEP_DOWN, _MOST_STEPS = 0.85, 6
# Counting more than this would hold up other requests.
_BYTES_COUNTED_AT_ONCE = 100_000


class Unreadable(Exception):
    """The provider may understand the request all the same, so it is sent as it came."""


class Draft(NamedTuple):
    """A request for the provider."""

    # None for the host's own bytes.
    body: Json | None
    tokens: int
    # For the reply's headers in the log.
    answered: Answered
    is_prompt: bool = False
    warnings: tuple[str, ...] = ()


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
        self._wishes, self.lesson, self.tools = wishes, lesson, HostTools(wire)
        self._history, self._stored = [*request.history, *request.added], len(request.history)
        self._is_split = len(self._history) != len(wire.history())
        # The ref to assemble at, if not the newest; and the one from which the model's recall is answered.
        self._at: int | None = None
        self.shown_at: str | None = None
        # Recall rounds that are not stored.
        self._rounds: list[Json] = []
        self._has_retried: set[str] = set()
        self._plan_the_opening()
        # Of the host's own request, once it has been weighed.
        self.hosts_tokens = 0

    def _plan_the_opening(self) -> None:
        wire, factor = self._wire, self._wire.profile.factor
        system = next((n for n, one in enumerate(self._history) if one.get("role") not in ("system", "developer")), 0)
        opening = math.ceil(self._counter.request(self._history[:system], wire.tools) * factor)
        budget = self._wishes.budget or default_budget(wire.profile.window, opening)
        self.budget = min(filter(None, (budget, wire.profile.window, self.lesson.most_tokens)))
        tools = self._counter.tools(wire.tools).declared * factor
        self._was_asked_to_defer = self._wishes.defer_tools or self.tools.asks_to_defer()
        is_heavy = tools > _TOOLS_SHARE * self.budget or opening > _OPENING_SHARE * self.budget
        is_too_many = 0 < wire.profile.max_tools < len(wire.tools) + 2
        self._may_defer = self._wishes.defer_tools or is_heavy or is_too_many

    def tools_to_store(self) -> list[Json]:
        return self.tools.for_the_session(self._may_defer)

    def only_stored_until(self, at: int, length: int) -> None:
        """For a request that is not stored: the session held its first `length` messages just after the ref `at`."""
        self._at, self._stored = at, length

    def leave_out_what_is_not_stored(self) -> None:
        self._history = self._history[: self._stored]

    def add_round(self, messages: list[Json]) -> None:
        self._rounds += messages

    async def first(self, is_shadow: bool = False) -> tuple[Draft, Draft]:
        """What is to be sent, and what would be outside shadow mode."""
        wire, copies = self._wire, self._session.copies()
        if self._counter.unknown_bytes() > _BYTES_COUNTED_AT_ONCE:
            await anyio.to_thread.run_sync(self._counter.request, self._history, wire.tools, abandon_on_cancel=True)
        counted = settled = self._counter.request(self._history, wire.tools)
        # A paused reply is resumed from the very prompt that it began with, even if it takes that over the budget.
        at = self._session.before_last_turn() if wire.resumes_a_reply() else self._at
        if wire.resumes_a_reply():
            end = max(n for n, one in enumerate([{}, *self._history]) if one.get("role") != "assistant")
            settled = self._counter.request(self._history[:end], wire.tools)
        try:
            blocks = await self._blocks(self._room(), at, self._has_recall())
        except KeeplineError as error:
            if error.code not in ("budget_too_small", "not_found"):
                raise
            blocks = None
        scale = blocks.scale if blocks else wire.profile.factor
        self.hosts_tokens = math.ceil(counted * scale)
        own = self._as_it_came(counted)
        # What a reference stands for is counted only in the session.
        has_references = any(one.get("type") == "item_reference" for one in self._history)
        fits = settled * scale <= self.budget and not (has_references and blocks and blocks.has_evicted)
        shows_more = (
            any(one.span is None or (one.thought_on_prompt and wire.profile.binds_thinking) for one in copies)
            or self.lesson.refuses_thinking
            or not _CHANGE_THE_PROMPT.isdisjoint(self._session.kinds)
            or bool(blocks and self._was_asked_to_defer and blocks.sections["tools"])
            # Without the erased value it is another history than that under which its thinking was signed.
            or bool(self._session.erased and own.body)
        )
        if fits and not shows_more:
            return own, own
        prompt = await self._prompt(self._has_recall(), at, blocks)
        return own if is_shadow else prompt, prompt

    async def next(self, with_recall: bool = True) -> Draft:
        """For the round after one in which the model called keepline."""
        return await self._prompt(with_recall and self._has_recall(), self._at)

    async def after_refusal(self, refused: Draft, status: int, error: str) -> Draft | None:
        """Another prompt, if the provider has refused this request for something that keepline did. Once each."""
        has_only_our_tools = not self._wire.tools and (refused.body or {}).get("tools")
        smaller = refusals.smaller_budget(status, error, refused.tokens) if refused.is_prompt else None
        if not refused.is_prompt:
            # A fork has a session of its own, which cannot know under which prompts its thinking was made.
            if not (self._wire.profile.binds_thinking and refusals.is_about_thinking(status, error)):
                return None
            cause, lesson = "thinking", replace(self.lesson, refuses_thinking=True)
        elif smaller:
            cause, lesson = "too-long", replace(self.lesson, most_tokens=smaller)
        elif has_only_our_tools and refusals.is_about_tools(status, error):
            cause, lesson = "tools", replace(self.lesson, takes_no_tools=True)
        else:
            return None
        if cause in self._has_retried:
            return None
        self._has_retried.add(cause)
        self.lesson, self.budget = lesson, smaller or self.budget
        try:
            draft = await self.next()
        except KeeplineError as failure:
            if failure.code != "budget_too_small":
                raise
            return None
        metrics.RETRIES.labels(cause).inc()
        return draft

    def _has_recall(self) -> bool:
        wire = self._wire
        return (
            self._wishes.recall and wire.has_one_choice() and not (wire.refuses_tools() or self.lesson.takes_no_tools)
        )

    def _room(self) -> int:
        return self.budget - math.ceil(self._counter.beside_the_prompt(self._wire.tools) * self._wire.profile.factor)

    def _as_it_came(self, counted: int) -> Draft:
        wire, tokens = self._wire, self.hosts_tokens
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

    async def _prompt(self, with_recall: bool, at: int | None, blocks: Blocks | None = None) -> Draft:
        room = self._room()
        for _ in range(_MOST_STEPS):
            blocks = blocks or await self._blocks(room, at, with_recall)
            draft = self._spliced(blocks, self._added())
            if draft.tokens <= self.budget:
                self.shown_at = blocks.answered.asked.head
                return draft if at == self._at else await self._with_paused_reply(blocks)
            wanted = blocks.tokens - (draft.tokens - self.budget)
            steps = math.log(max(wanted, room / 2) / room, _STEP_DOWN)
            room, blocks = int(room * _STEP_DOWN ** max(math.ceil(steps), 1)), None
        raise self._too_heavy()

    def _added(self) -> list[Placed]:
        """The host's messages that are not stored, with the rounds that answered them. A prefill stays last."""
        added = [Placed(self._history[n], n) for n in range(self._stored, len(self._history))]
        is_last = bool(added) and added[-1].message.get("role") != "user"
        end = len(added) - is_last
        return [*added[:end], *map(Placed, self._rounds), *added[end:]]

    async def _with_paused_reply(self, before: Blocks) -> Draft:
        """`before` is the prompt that the reply began with."""
        paused: list[Placed] = []
        for copy in (one for one in self._session.copies() if one.ref > int(before.answered.asked.head or 0)):
            if copy.span is None:
                paused.append(Placed(await self._session.message(copy.ref)))
            paused += [Placed(self._history[n], n) for n in copy.span or () if n not in (one.at for one in paused)]
        draft = self._spliced(before, paused)
        asked = before.answered.asked
        now = await self._blocks(asked.budget or self.budget, None, asked.recall)
        # The next thought may be sent again only if later prompts begin as this request does.
        goes_on = now.messages[: len(before.messages)] == before.messages
        return draft._replace(answered=now.answered if goes_on else Answered(draft.answered.etag, asked))

    def _spliced(self, blocks: Blocks, added: list[Placed]) -> Draft:
        wire, sections = self._wire, blocks.sections
        defers = (self._may_defer or self._was_asked_to_defer) and (bool(sections["tools"]) or not blocks.has_recall)
        text = "\n\n".join(filter(None, (sections["tools"] if defers else "", sections["skills"], sections["memory"])))
        spans = {one.ref: one.span for one in self._session.copies() if one.span is not None}
        try:
            splice = Splice(wire, self._history, spans, self.tools.own_names, self._stored if self._is_split else None)
            messages = splice.messages(blocks.messages, added, text)
            tools = self.tools.for_the_provider(blocks.tools, defers, bool(sections["skills"]))
        except OTHER_SHAPE as error:
            raise Unreadable(f"{error!r:.120}") from error
        tokens = math.ceil(self._counter.request(messages, tools) * blocks.scale)
        etag, asked = blocks.answered
        answered = Answered(etag, replace_fields(asked, tokens=tokens, sent="prompt"))
        body = self._censor.cleaned(self._session.erased, wire.with_history(messages, tools))
        return Draft(body, tokens, answered, True, tuple(blocks.warnings))

    def _too_heavy(self) -> KeeplineError:
        return KeeplineError(
            "budget_too_small",
            f"the system text, the tools and the request's last messages are together over {self.budget:,} tokens",
        )

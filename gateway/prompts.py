"""A request's dealings with its session: the prompts that replace its history, and the replies that are stored."""

from collections.abc import Mapping

from keepline.client import Context, recall
from keepline.gateway.directory import Directory
from keepline.gateway.formats.wire import Json, Wire
from keepline.gateway.hosts import SortedRequest
from keepline.gateway.sessions import Borrowed
from keepline.gateway.tally import tokens_in
from keepline.gateway.unreadable import check_all_was_read, check_readable
from keepline.pipeline.formats.profiles import find_profile
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.limits import MAX_BUDGET

# Half the window leaves room for the output, and keeps below the mark at which hosts compact by themselves.
_LARGEST_DEFAULT_BUDGET = 128_000
_BUDGET_FOR_AN_UNKNOWN_WINDOW = 64_000
_ATTEMPTS_AT_A_PROMPT = 5


def budget_for(headers: Mapping[str, str], configured: int | None, wire: Wire) -> int:
    if (given := headers.get("keepline-budget")) is not None:
        if not (given.isascii() and given.isdecimal() and len(given) < 10 and 1 <= int(given) <= MAX_BUDGET):
            raise bad_request(f"Keepline-Budget is {quoted(given)}; it must be a whole number from 1 to {MAX_BUDGET:,}")
        return int(given)
    window = find_profile(wire.model, wire.format)[0].window
    return configured or min(window // 2, _LARGEST_DEFAULT_BUDGET) or _BUDGET_FOR_AN_UNKNOWN_WINDOW


class Prompts:
    """With a `directory`, each reply is noted there, since the host does not name its session."""

    def __init__(
        self, borrowed: Borrowed, wire: Wire, request: SortedRequest, budget: int, directory: Directory | None
    ) -> None:
        self._session, self._lock = borrowed
        self._wire, self._request, self._budget, self._directory = wire, request, budget, directory

    async def first(self, with_recall: bool) -> Context:
        async with self._lock:
            await self._sync()
            return self._checked(await self._assemble(self._budget, with_recall))

    async def next(self, with_recall: bool) -> Context:
        async with self._lock:
            return await self._assemble(self._budget, with_recall)

    async def with_addition(self) -> Json | None:
        """For a request that is no turn. None if the session knows nothing of its history."""
        added, wire = list(self._request.added), self._wire
        room = self._budget - tokens_in(added, wire.format, wire.model)
        if room < 1:
            raise KeeplineError(
                "budget_too_small", f"the request's last messages alone are over {self._budget:,} tokens"
            )
        if self._request.kind == "question":
            context = await self.as_stored(room, with_recall=False)
        else:
            async with self._lock:
                await self._sync()
                context = self._checked(await self._assemble(room, with_recall=False))
        return wire.with_more(context.request, added) if context else None

    async def as_stored(self, budget: int, with_recall: bool) -> Context | None:
        """The session's prompt as it stands, or None if it is empty."""
        if (await self._session.state()).head == "0":
            return None
        format, model = self._wire.format, self._wire.model
        return self._checked(await self._session.assemble(budget, format=format, model=model, recall=with_recall))

    async def store_round(self, calls: list[recall.RecallCall]) -> None:
        """Store the provider's reply whole, with the results of its `calls` to keepline."""
        this_round, page = self._wire.round, recall.page_tokens(self._budget, len(calls) or 1)
        async with self._lock:
            answers = [await recall.run_tool(self._session, call.name, call.arguments, page) for call in calls]
            results = [recall.result_message(call, answer.text) for call, answer in zip(calls, answers, strict=True)]
            messages = [*this_round.messages, *results]
            await self._session.sync_reply(messages, format=self._wire.format, usage=this_round.usage)

    async def note_reply(self) -> None:
        if self._directory:
            history = [*self._request.history, *self._wire.shown()]
            await self._directory.note(history, self._session.name, self._session.synced_head)

    def _checked(self, context: Context) -> Context:
        check_all_was_read(self._wire, context)
        return context

    async def _sync(self) -> None:
        if self._session.synced_head == "0":
            # With no reply to know it by, each request of such a conversation would be stored as a new session.
            check_readable(self._wire)
        tools = self._wire.host_tools.for_the_session()
        history, summary_at = self._request.history, self._request.summary_at
        await self._session.sync(history, tools=tools, format=self._wire.format, summary_at=summary_at)

    async def _assemble(self, budget: int, with_recall: bool) -> Context:
        """Another gateway may move the session to its own request's branch at any moment."""
        session, wire = self._session, self._wire
        for _ in range(_ATTEMPTS_AT_A_PROMPT):
            context = await session.assemble(budget, format=wire.format, model=wire.model, recall=with_recall)
            if context.head == session.synced_head:
                return context
            await session.sync_reply([], format=wire.format)
        raise KeeplineError("overloaded", "other requests keep changing this session; give each its own")

"""A request's dealings with its session: the prompts that replace its history, and the replies that are stored."""

from collections.abc import Mapping

from keepline.client import Context, recall
from keepline.client.sync.matching import History
from keepline.client.sync.synchronizer import read_history
from keepline.gateway.formats.wire import Json, Wire
from keepline.gateway.paths import Path
from keepline.gateway.sessions import Borrowed
from keepline.gateway.tally import tokens_in
from keepline.gateway.unreadable import check_all_was_read
from keepline.pipeline.formats.profiles import find_profile
from keepline.schemas.errors import KeeplineError, bad_request, quoted
from keepline.schemas.limits import MAX_BUDGET

# Half the window leaves room for the output, and keeps below the mark at which hosts compact by themselves.
_LARGEST_DEFAULT_BUDGET = 128_000
_BUDGET_FOR_AN_UNKNOWN_WINDOW = 64_000


def budget_for(headers: Mapping[str, str], configured: int | None, wire: Wire) -> int:
    if (given := headers.get("keepline-budget")) is not None:
        if not (given.isascii() and given.isdecimal() and len(given) < 10 and 1 <= int(given) <= MAX_BUDGET):
            raise bad_request(f"Keepline-Budget is {quoted(given)}; it must be a whole number from 1 to {MAX_BUDGET:,}")
        return int(given)
    window = find_profile(wire.model, wire.format)[0].window
    return configured or min(window // 2, _LARGEST_DEFAULT_BUDGET) or _BUDGET_FOR_AN_UNKNOWN_WINDOW


class Prompts:
    """A request that names no session has a `path`. `store` and `locate` then raise `Parted` in a stranger's."""

    def __init__(self, borrowed: Borrowed, wire: Wire, history: History, path: Path | None, budget: int) -> None:
        self.session, self._lock = borrowed
        self._wire, self._history, self._path, self._budget = wire, history, path, budget
        # The ref after which the session stood as the model last saw it. Its recall is answered from there.
        self._shown_at: str | None = None

    async def store(self, with_recall: bool, added: list[Json] | None = None) -> Context:
        """Store the history, and give the prompt for it. That leaves room for messages that are to be `added`."""
        wire, room = self._wire, self._room_beside(added or [])
        async with self._lock:
            await self.session.hold(self._history, wire.host_tools.for_the_session(), wire.format, self._path)
            return self._checked(await self._assemble(room, with_recall))

    async def next(self, with_recall: bool) -> Context:
        async with self._lock:
            return await self._assemble(self._budget, with_recall)

    async def locate(self) -> tuple[int, int] | None:
        """A ref after which the session held the start of the history, and that start's length. Stores nothing."""
        return await self.session.locate(self._history, self._wire.host_tools.for_the_session(), self._path)

    async def as_stored(self, at: int, with_recall: bool, added: list[Json]) -> Context:
        format, model, room = self._wire.format, self._wire.model, self._room_beside(added)
        return self._checked(
            await self.session.assemble(room, format=format, model=model, recall=with_recall, at=str(at))
        )

    async def store_round(self, calls: list[recall.RecallCall], is_last: bool = False) -> None:
        """Store the provider's reply whole, with the results of its `calls` to keepline."""
        wire, page = self._wire, recall.page_tokens(self._budget, len(calls) or 1)
        path = self._path.after(read_history(wire.shown(), {})[0]) if self._path and is_last else ""
        async with self._lock:
            answers = [
                await recall.run_tool(self.session, call.name, call.arguments, page, self._shown_at) for call in calls
            ]
            results = [recall.result_message(call, answer.text) for call, answer in zip(calls, answers, strict=True)]
            await self.session.add_reply([*wire.round.messages, *results], wire.format, wire.round.usage, path)

    def _room_beside(self, added: list[Json]) -> int:
        room = self._budget - (tokens_in(added, self._wire.format, self._wire.model) if added else 0)
        if room < 1:
            raise KeeplineError(
                "budget_too_small", f"the request's last messages alone are over {self._budget:,} tokens"
            )
        return room

    def _checked(self, context: Context) -> Context:
        check_all_was_read(self._wire, context)
        return context

    async def _assemble(self, budget: int, with_recall: bool) -> Context:
        context = await self.session.own_prompt(budget, self._wire.format, self._wire.model, with_recall)
        self._shown_at = context.head
        return context

"""What becomes of the provider's replies: the model's calls to keepline are answered, and a turn's are stored."""

import anyio
from msgspec.structs import replace

from keepline.client import recall
from keepline.client.sync.synchronizer import read_history
from keepline.client.teammates import Offered
from keepline.gateway import follow_ups
from keepline.gateway.formats.reply import Reply
from keepline.gateway.formats.wire import Wire
from keepline.gateway.paths import Path
from keepline.gateway.prompts import Draft, Prompts
from keepline.gateway.sessions import Borrowed
from keepline.gateway.sharing import Sharing
from keepline.pipeline.formats.neutral import Json
from keepline.schemas.vocabulary import SHARE_TOOL


class Rounds:
    """Of one request. Unless they are `stored`, the session learns nothing of them."""

    def __init__(
        self, borrowed: Borrowed, wire: Wire, prompts: Prompts, path: Path | None, teammates: Offered, are_stored: bool
    ) -> None:
        self._session, self._lock = borrowed
        self._sharing = Sharing(self._session, teammates, are_stored)
        self._wire, self._prompts, self._path, self._are_stored = wire, prompts, path, are_stored

    def calls_in(self, reply: Reply) -> list[recall.RecallCall]:
        if reply.is_untouched:
            return []
        ours = self._prompts.tools.keeplines
        return [call for message in reply.round.messages for call in recall.recall_calls(message, ours)]

    async def go_on(self, draft: Draft, reply: Reply, with_recall: bool) -> Draft:
        """The prompt for the next round."""
        async with self._lock:
            messages = await self._answered(reply)
            if self._are_stored:
                await self._session.add_reply(messages, self._wire.format, reply.round.usage, draft.answered, "")
            else:
                self._prompts.add_round(messages)
            return await self._prompts.next(with_recall)

    async def end(self, draft: Draft, reply: Reply) -> None:
        """Called before the host is told that the reply is over, so that its next request finds it at any gateway."""
        if not self._are_stored:
            return
        keys, answered = self._path.after(read_history(reply.shown(), {})[0]) if self._path else "", draft.answered
        if not reply.is_untouched and self._wire.provider_keeps_reply() and reply.round.id:
            shown_id = reply.rounds[0].id if self._wire.body.get("stream") else reply.round.id
            answered = answered._replace(asked=replace(answered.asked, ids=(shown_id[:256], reply.round.id[:256])))
            keys = f"{follow_ups.key_of(shown_id)} {keys}".strip()
        with anyio.CancelScope(shield=True):
            async with self._lock:
                messages = await self._answered(reply)
                await self._session.add_reply(messages, self._wire.format, reply.round.usage, answered, keys)

    async def _answered(self, reply: Reply) -> list[Json]:
        """The round's reply, and the results of its calls to keepline."""
        calls = self.calls_in(reply)
        page = recall.page_tokens(self._prompts.budget, len(calls) or 1)
        results = [recall.result_message(call, (await self._answer(call, page)).text) for call in calls]
        return [*reply.round.messages, *results]

    async def _answer(self, call: recall.RecallCall, page: int) -> recall.ToolResult:
        if call.name == SHARE_TOOL:
            return await self._sharing.answer(call.arguments, self._prompts.shown_at)
        return await recall.run_tool(self._session, call.name, call.arguments, page, self._prompts.shown_at)

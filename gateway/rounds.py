"""What becomes of the provider's replies: the model's calls to keepline are answered, and a turn's are stored."""

import anyio
from msgspec.structs import replace

from keepline.client import recall
from keepline.client.sync.synchronizer import read_history
from keepline.gateway import follow_ups
from keepline.gateway.formats.reply import Reply
from keepline.gateway.formats.wire import Wire
from keepline.gateway.paths import Path
from keepline.gateway.prompts import Draft, Prompts
from keepline.gateway.sessions import Borrowed
from keepline.pipeline.formats.neutral import Json


class Rounds:
    """Of one request. Unless they are `stored`, the session learns nothing of them."""

    def __init__(self, borrowed: Borrowed, wire: Wire, prompts: Prompts, path: Path | None, are_stored: bool) -> None:
        self._session, self._lock = borrowed
        self._wire, self._prompts, self._path, self._are_stored = wire, prompts, path, are_stored

    def calls_in(self, reply: Reply) -> list[recall.RecallCall]:
        if reply.is_untouched:
            return []
        calls = (call for message in reply.round.messages for call in recall.recall_calls(message))
        return [call for call in calls if call.name in self._prompts.tools.keeplines]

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
        calls, prompts = self.calls_in(reply), self._prompts
        page = recall.page_tokens(prompts.budget, len(calls) or 1)
        answers = [
            await recall.run_tool(self._session, one.name, one.arguments, page, prompts.shown_at) for one in calls
        ]
        results = [recall.result_message(call, answer.text) for call, answer in zip(calls, answers, strict=True)]
        return [*reply.round.messages, *results]

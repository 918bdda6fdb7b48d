"""Answering the model's calls to `keepline_share`."""

import time
from typing import Any

from keepline.client import teammates
from keepline.client.recall import ToolResult
from keepline.gateway.sessions import SharedSession

# How long one request waits for the receipts of all its shares. A share without one is still delivered later.
_PATIENCE_SECONDS = 10.0
# With no wait at all, the model would be told of a delivery that nobody has seen.
_SHORTEST_WAIT = 0.01


class Sharing:
    """Of one request. One that is not stored has the tool only so that it reads the provider's cache."""

    def __init__(self, session: SharedSession, offered: teammates.Offered, is_stored: bool) -> None:
        self._session, self._offered, self._is_stored = session, offered, is_stored
        self._patience = _PATIENCE_SECONDS

    async def answer(self, arguments: Any, shown_at: str | None) -> ToolResult:
        """`shown_at` is the ref at which the model's prompt was assembled."""
        session, began = self._session, time.monotonic()
        if not self._is_stored:
            return ToolResult("Error: this request is no turn of the conversation, so it can share nothing.", True)
        # A courier copies what a ref holds now, which may be another request's words.
        if not await session.only_grew_since(int(shown_at or session.synced_head)):
            return ToolResult("Error: another request has changed this conversation, so nothing was shared.", True)
        newest, wait = (one.ref for one in reversed(session.copies()) if one.span), max(self._patience, _SHORTEST_WAIT)
        result = await teammates.share(session, self._offered, arguments, newest, wait)
        self._patience -= time.monotonic() - began
        return result

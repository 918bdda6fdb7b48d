"""How many tokens a request will cost, before anything of it is stored. Only for a key that limits them."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from keepline.gateway.counting import Counter, Counts
from keepline.gateway.formats.reply import OTHER_SHAPE
from keepline.gateway.formats.wire import Wire
from keepline.gateway.hosts import SortedRequest
from keepline.gateway.refusals import Lesson
from keepline.gateway.room import room_for
from keepline.gateway.usage import BYTES_A_TOKEN
from keepline.gateway.wishes import Wishes
from keepline.pipeline.formats.fields import json_text
from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.text.tokens import count
from keepline.schemas.errors import KeeplineError

_LONGEST_REPLY = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_REPLY_WITHOUT_A_LIMIT = 4096


class Weight(NamedTuple):
    prompt: int
    # The most that the request allows its reply.
    reply: int


class Scales:
    def __init__(self) -> None:
        # Not those of the sessions, since limits hold while keepline is down too.
        self._counts = Counts()

    def as_it_came(self, shape: type[Wire] | None, parsed: Callable[[], Json], size: int) -> Weight:
        """JSON that keepline cannot read as a conversation is counted as text, and any other body by its `size`."""
        try:
            body = parsed()
        except KeeplineError:
            return Weight(math.ceil(size / BYTES_A_TOKEN), _REPLY_WITHOUT_A_LIMIT)
        with suppress(KeeplineError, *OTHER_SHAPE):
            if shape:
                wire = shape(body)
                history = wire.history()
                counted = Counter(self._counts, wire, history, ()).request(history, wire.tools)
                counted += count(json_text(body["functions"])) if body.get("functions") else 0
                return Weight(math.ceil(counted * wire.profile.factor), _reply(body))
        return Weight(count(json_text(body)), _reply(body))

    def within_budget(self, wire: Wire, request: SortedRequest, wishes: Wishes) -> Weight:
        history = [*request.history, *request.added]
        counter = Counter(self._counts, wire, history, ())
        room = room_for(wire, history, counter, wishes, Lesson())
        whole, added = counter.request(history, wire.tools), sum(one.tokens for one in counter.messages(request.added))
        most = min(room.budget + math.ceil(added * wire.profile.factor), room.with_addition)
        return Weight(min(math.ceil(whole * wire.profile.factor), most), _reply(wire.body))


def _reply(body: Json) -> int:
    def stated(*names: str) -> int | None:
        return max((value for value in map(body.get, names) if type(value) is int and 0 < value < 2**31), default=None)

    return (stated(*_LONGEST_REPLY) or _REPLY_WITHOUT_A_LIMIT) * (stated("n") or 1)

"""Counting the tokens of whole requests, as keepline counts those of a prompt."""

import hashlib
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from cachetools import LRUCache

from keepline.gateway.formats.wire import Json, Wire
from keepline.pipeline.formats.measure import measure
from keepline.pipeline.formats.messages import message_from
from keepline.pipeline.formats.neutral import Call, Result
from keepline.pipeline.formats.pricing import Pricer
from keepline.pipeline.formats.profiles import find_profile
from keepline.pipeline.formats.tools import tools_from
from keepline.schemas import jsontext
from keepline.schemas.records import PartKind
from keepline.schemas.vocabulary import Format

_MESSAGE_FRAME = 4
_COUNTS_KEPT = 100_000


def tokens_in(messages: Sequence[Json], format: Format, model: str | None) -> int:
    profile, _ = find_profile(model, format)
    pricer, tokens = Pricer(profile, format), 0
    for message in (message_from(format, each) for each in messages):
        sizes, other_fields = measure(message, profile.vocabulary)
        tokens += _MESSAGE_FRAME + other_fields
        for part, size in zip(message.parts, sizes, strict=True):
            kind: PartKind = "call" if isinstance(part, Call) else "result" if isinstance(part, Result) else "text"
            tokens += pricer.part(kind, size, format)
    return math.ceil(tokens * profile.factor)


class Tally:
    """The tokens sent, against those that the host would have sent. A thread counts them, so no request waits."""

    def __init__(self) -> None:
        self.requests = 0
        self.tokens = {"sent": 0, "unmanaged": 0}
        self._counts: LRUCache[bytes, int] = LRUCache(_COUNTS_KEPT)
        self._counter = ThreadPoolExecutor(1)

    def add(self, wire: Wire, prompt: Json) -> None:
        """Every round is sent, but the host would have made one request for them all."""
        self._counter.submit(self._count, "sent", type(wire)(wire.with_prompt(prompt)))
        if len(wire.rounds) <= 1:
            self.requests += 1
            self._counter.submit(self._count, "unmanaged", wire)

    def finish(self) -> None:
        self._counter.shutdown()

    def _count(self, total: Literal["sent", "unmanaged"], wire: Wire) -> None:
        profile, _ = find_profile(wire.model, wire.format)
        loaded = tools_from([tool for tool in wire.tools if not tool.get("defer_loading")])
        self.tokens[total] += math.ceil(sum(map(Pricer(profile, wire.format).tool, loaded)) * profile.factor)
        for message in wire.history():
            key = hashlib.sha256(jsontext.dumps([wire.model, message])).digest()
            if key not in self._counts:
                self._counts[key] = tokens_in([message], wire.format, wire.model)
            self.tokens[total] += self._counts[key]

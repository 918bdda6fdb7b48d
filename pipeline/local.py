"""The whole pipeline for one session, in memory: for weighing a file and for measuring, with no server."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.classify.event import classify
from keepline.pipeline.classify.rules import Rules, load_rules
from keepline.pipeline.ledger import Ledger, admit
from keepline.pipeline.log import Edit
from keepline.pipeline.service import VERBS, Service
from keepline.schemas import jsontext
from keepline.schemas.records import Item, Reading
from keepline.schemas.subjects import Scope
from keepline.schemas.wire import read_request

_CACHE_BYTES = 256 * 1024 * 1024

builtin_rules = cache(load_rules)


class MemoryLog:
    def __init__(self) -> None:
        self.stored: list[tuple[Item, bytes]] = []
        self.made: list[Edit] = []

    def item(self, position: int) -> Item:
        return self.stored[position - 1][0]

    def items(self, first: int, last: int) -> Iterator[Item]:
        return (item for item, _ in self.stored[first - 1 : last])

    def payload(self, item: Item) -> bytes:
        return self.stored[item.position - 1][1]

    def edits(self) -> list[Edit]:
        return self.made


class LocalSession:
    def __init__(self, policy: Policy | None = None, rules: Rules | None = None) -> None:
        self.record = Ledger(1, "local", "local")
        self.memory = MemoryLog()
        self.service = Service(self, policy or Policy(), _CACHE_BYTES)
        self._rules = rules or builtin_rules()

    def ledger(self, scope: Scope) -> Ledger:
        return self.record

    def log(self, ledger: Ledger) -> MemoryLog:
        return self.memory

    def add(self, event: Any, headers: Mapping[str, str] | None = None, reading: Reading | None = None) -> Item:
        """`event` is JSON data or its bytes. `reading` saves classifying it again."""
        body = event if isinstance(event, bytes) else jsontext.dumps(event)
        reading = reading or classify(headers or {}, body, self._rules)
        position = self.record.seq = self.record.head + 1
        item = Item(position, position, hashlib.sha256(body).digest(), len(body), reading, dict(headers or {}))
        item, edit = admit(self.record, item, self.memory)
        self.memory.stored.append((item, body))
        self.memory.made += [edit] if edit else []
        return item

    def ask(self, verb: str, **fields: Any) -> Any:
        """The reply that an assembler would give, as JSON data."""
        request = read_request(jsontext.dumps(fields), VERBS[verb])
        return jsontext.loads_trusted(self.service.answer(self.record.scope, self.record, request))

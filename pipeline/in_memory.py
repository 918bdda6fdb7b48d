"""The whole pipeline for a session or a space, in memory: for weighing a file and for measuring, with no server."""

import hashlib
import sqlite3
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, TypeVar

import msgspec

from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.classify.event import classify
from keepline.pipeline.classify.rules import Rules, load_rules
from keepline.pipeline.service import Service
from keepline.pipeline.session.intake import Intake
from keepline.pipeline.session.ledger import Ledger, admit
from keepline.pipeline.session.log import Edit
from keepline.pipeline.spaces.members import Member, Space
from keepline.schemas import jsontext
from keepline.schemas.errors import bad_request
from keepline.schemas.headers import ID
from keepline.schemas.records import Item, Reading
from keepline.schemas.refs import HANDLE_CHARS
from keepline.schemas.requests import read_request
from keepline.schemas.spaces import SpaceRequest
from keepline.schemas.subjects import Scope
from keepline.schemas.verbs import VERBS

_CACHE_BYTES = 256 * 1024 * 1024

Reply = TypeVar("Reply")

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
        # A replacement is shown at another position, but keeps its sequence.
        return self.stored[item.seq - 1][1]

    def edits(self) -> list[Edit]:
        return self.made


class LocalSession:
    def __init__(
        self, policy: Policy | None = None, rules: Rules | None = None, space: "LocalSpace | None" = None
    ) -> None:
        number = len(space.sessions) + 1 if space else 1
        self.record, self.handle = Ledger(number, "local", "local"), f"{number:0{HANDLE_CHARS}}"
        self.memory = MemoryLog()
        self.service = Service(self, policy or Policy(), _CACHE_BYTES, space_store=space)
        self._rules = rules or builtin_rules()
        self._intake = Intake(self.record.scope)

    def ledger(self, scope: Scope) -> Ledger:
        return self.record

    def log(self, ledger: Ledger) -> MemoryLog:
        return self.memory

    def add(self, event: Any, headers: Mapping[str, str] | None = None, reading: Reading | None = None) -> Item:
        """`event` is JSON data or its bytes. `reading` saves classifying it again. A repeat gives the first item."""
        body, position = event if isinstance(event, bytes) else jsontext.dumps(event), self.record.head + 1
        new = self._intake.receive(position, dict(headers or {}), body)
        if new is None:
            return self._repeated((headers or {}).get(ID), hashlib.sha256(body).digest())
        reading = Reading(rejected=new.unusable) if new.unusable else reading
        reading = reading or classify(new.headers, new.body, self._rules)
        item = Item(position, position, new.sha256, len(new.body), reading, new.headers, refused=new.refused)
        self.record.seq = position
        # Admitting an event may read its payload.
        self.memory.stored.append((item, body))
        item, edit = admit(self.record, item, self.memory)
        self.memory.stored[-1] = (item, body)
        self.memory.made += [edit] if edit else []
        return item

    def ask(self, verb: str, **fields: Any) -> Any:
        """The reply that an assembler would give, as JSON data."""
        request = read_request(jsontext.dumps(fields), VERBS[verb])
        return jsontext.loads_trusted(self.service.answer(self.record.scope, self.record, request))

    def ask_its_space(self, request: SpaceRequest, shape: type[Reply]) -> Reply:
        return msgspec.json.decode(self.service.answer(self.record.scope, self.record, request), type=shape)

    def _repeated(self, event_id: str | None, sha256: bytes) -> Item:
        for item, _ in reversed(self.memory.stored):
            if (item.headers.get(ID), item.sha256) == (event_id, sha256):
                return item
        raise bad_request("this is a piece of an event, or an ack of JetStream's; give a whole event")


class LocalSpace:
    """One space on one shard. A session's handle is its number, from 1."""

    def __init__(self, policy: Policy | None = None, rules: Rules | None = None) -> None:
        self.sessions: list[LocalSession] = []
        self._policy, self._rules = policy, rules
        self._database = sqlite3.connect(":memory:")

    def new_session(self) -> LocalSession:
        self.sessions.append(LocalSession(self._policy, self._rules, self))
        return self.sessions[-1]

    def members(self, space: Space, handle: str = "") -> list[Member]:
        ledgers = ((one.handle, one.record) for one in self.sessions if handle in ("", one.handle) and one.record.head)
        return [Member(own, b"", one.number, one.head, one.revision, one.last_edit) for own, one in ledgers]

    def ledger_of(self, member: Member) -> Ledger:
        return self.sessions[member.number - 1].record

    def log(self, ledger: Ledger) -> MemoryLog:
        return self.sessions[ledger.number - 1].memory

    def database(self, space: Space) -> tuple[sqlite3.Connection, object]:
        return self._database, self.database_id(space)

    def database_id(self, space: Space) -> object:
        return self._database

    def discard_database(self, space: Space) -> None:
        self._database = sqlite3.connect(":memory:")

"""Which of a store's sessions may hold something of another session. Only `forget`, `erase` and retention ask."""

import time
from collections.abc import Iterator

from keepline.pipeline.caches import SizedCache
from keepline.pipeline.queries.team_rules import followed
from keepline.pipeline.session.copies import handles_in
from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.spaces.members import is_among
from keepline.pipeline.store.listing import ledger_page
from keepline.pipeline.store.spaces import StoredSpaces, handle_of
from keepline.pipeline.store.tables import scope_key
from keepline.schemas.bodies import Erased
from keepline.schemas.erasure import KINDS_WITHOUT_TEXT, without_erased
from keepline.schemas.spaces import FindHolders, Holder, Holders, Tie
from keepline.schemas.subjects import Scope, unescape
from keepline.schemas.vocabulary import is_recall_tool

# Well within the time that an assembler waits for an answer about a space. The next request goes on from there.
_SECONDS_A_PAGE = 1.5
_HOLDERS_A_PAGE = 200
_CACHE_BYTES = 8 << 20


class HolderSearch:
    def __init__(self, spaces: StoredSpaces) -> None:
        self._store, self._spaces = spaces.store, spaces
        # By a session's number: how far it has been read, and the handles that its recalls name.
        self._recalled: SizedCache[int, tuple[int, frozenset[str]]] = SizedCache(_CACHE_BYTES)

    def page(self, agent: str, asked: FindHolders) -> Holders:
        source, found = Scope(agent, asked.session), list[Holder]()
        start, read = bytes.fromhex(asked.cursor[0]), asked.cursor[1]
        deadline = time.monotonic() + _SECONDS_A_PAGE
        for ledger in self._ledgers(asked, start):
            key = scope_key(ledger.scope)
            if ledger.scope != source and (tie := self._tie(ledger, source, asked)):
                for position, holds in self._evidence(ledger, tie, source, asked, read if key == start else 0):
                    if holds:
                        found.append(Holder(*ledger.scope, tie))
                        break
                    if time.monotonic() > deadline:
                        return Holders(found, (key.hex(), position))
            if len(found) == _HOLDERS_A_PAGE or time.monotonic() > deadline:
                return Holders(found, (f"{key.hex()}00", 0))
        return Holders(found)

    def _ledgers(self, asked: FindHolders, start: bytes) -> Iterator[Ledger]:
        if not (asked.with_kin or asked.with_strangers):
            yield from self._spaces.ledgers_in(asked.space, start)
            return
        cursor: bytes | None = start
        while cursor is not None:
            ledgers, cursor = ledger_page(self._store, cursor, lambda _: True)
            yield from ledgers

    def _tie(self, ledger: Ledger, source: Scope, asked: FindHolders) -> Tie | None:
        in_space = bool(asked.space) and ledger.space == asked.space
        is_own = ledger.agent == source.agent
        if asked.value and in_space and (is_own or is_among(unescape(ledger.agent), asked.sharers)):
            return "space"
        if asked.with_kin:
            parent, follows = ledger.tally.activity.parent, followed(ledger, self._store.log(ledger))
            names = (unescape(source.agent), unescape(source.session))
            if any(one and (one.agent, one.session) == names for one in (parent, follows)):
                return "kin"
        if in_space and ledger.tally.activity.recalls:
            return "recall"
        return "stranger" if asked.with_strangers and ledger.path and is_own else None

    def _evidence(
        self, ledger: Ledger, tie: Tie, source: Scope, asked: FindHolders, read: int
    ) -> Iterator[tuple[int, bool]]:
        """Positions up to which the session has been read, each with whether it has turned out to be a holder."""
        if asked.value:
            yield from self._values(ledger, asked.value, read)
        elif tie == "recall":
            yield from self._recalls(ledger, handle_of(source))
        else:
            yield ledger.head, True

    def _values(self, ledger: Ledger, value: Erased, read: int) -> Iterator[tuple[int, bool]]:
        log = self._store.log(ledger)
        for item in log.items(read + 1, ledger.head):
            payload = b"" if item.reading.kind in KINDS_WITHOUT_TEXT else log.payload(item)
            yield item.position, without_erased(payload, [value]) != payload

    def _recalls(self, ledger: Ledger, handle: str) -> Iterator[tuple[int, bool]]:
        log = self._store.log(ledger)
        read, handles = self._recalled.get(ledger.number) or (0, frozenset())
        yield read, handle in handles
        for item in log.items(read + 1, ledger.head):
            if any(part.labels.topic == "recall" or is_recall_tool(part.name) for part in item.reading.parts):
                handles |= handles_in(log.payload(item))
            self._recalled.put(ledger.number, (item.position, handles), 300 + 100 * len(handles))
            yield item.position, handle in handles

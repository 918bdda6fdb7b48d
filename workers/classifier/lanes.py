"""Where an event is classified, so that a large one holds up no other session's.

Events are sorted by size into lanes, and wait only for others in their own. Small ones are read on the event loop,
larger ones in threads, and those of several megabytes in side processes.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from weakref import WeakValueDictionary

import anyio
import anyio.to_thread

from keepline.pipeline.classify.rules import load_rules
from keepline.pipeline.session import intake
from keepline.schemas.errors import KeeplineError
from keepline.schemas.pieces import PIECE_BYTES
from keepline.schemas.records import Reading
from keepline.schemas.stream_messages import StreamMessage
from keepline.schemas.textfiles import decode_text
from keepline.workers.classifier.tagging import gather_pieces, read_event
from keepline.workers.jetstream.streams import Streams
from keepline.workers.runtime.side_processes import SideProcesses
from keepline.workers.settings import Settings

_ON_LOOP_BYTES = 32 << 10
_IN_THREAD_BYTES = 2 << 20
# Each lane's largest event, and how many it reads at once. The last takes all that is larger, too.
_LANES = ((256 << 10, 2), (_IN_THREAD_BYTES, 2), (8 << 20, 1), (64 << 20, 1))
_ISOLATED_SECONDS = 120


class Lanes:
    def __init__(self, streams: Streams, settings: Settings) -> None:
        self._streams = streams
        # As text, which a side process can be sent. The file may have changed by the time that one starts.
        file = settings.classifier.rules
        self._rules = decode_text(Path(file).read_bytes()) if file else None
        self._lanes = [(largest, anyio.Semaphore(at_once)) for largest, at_once in _LANES]
        self._sessions: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        self._isolation = anyio.Lock()
        # One for each of the last two lanes, and one for suspects.
        self.side = SideProcesses(3)

    async def read(
        self, message: StreamMessage, arrival: intake.Whole | intake.Closer, suspect: bool
    ) -> tuple[bytes, Reading]:
        """The event's hash and reading. A `suspect` keeps coming back: it may be what kills classifiers."""
        headers, body = message.headers, message.body
        if isinstance(arrival, intake.Whole):
            if suspect:
                # Without waiting for its lane, which this very event may be holding.
                return await self._read_isolated(headers, body)
            if len(body) <= _ON_LOOP_BYTES:
                return _hash_and_read(headers, body, self._rules)
        size = len(body) if isinstance(arrival, intake.Whole) else arrival.closing.count * PIECE_BYTES
        lane = next((lane for largest, lane in self._lanes if size <= largest), self._lanes[-1][1])
        # One event of a session at a time, so that a burst of them leaves room for other sessions.
        async with self._sessions.setdefault(message.subject, anyio.Lock()), lane:
            if isinstance(arrival, intake.Closer):
                try:
                    body = await gather_pieces(self._streams, message.subject, message.seq, arrival)
                except KeeplineError as error:
                    if error.code == "unavailable":
                        raise
                    return bytes.fromhex(arrival.closing.sha256), Reading(rejected=error.message)
            if suspect:
                return await self._read_isolated(headers, body)
            if len(body) > _IN_THREAD_BYTES:
                return await self.side.call(_hash_and_read, headers, body, self._rules)
            return await anyio.to_thread.run_sync(_hash_and_read, headers, body, self._rules)

    async def _read_isolated(self, headers: Mapping[str, str], body: bytes) -> tuple[bytes, Reading]:
        try:
            # The time counts from its turn, so that a queue of sound events is not taken for a hang.
            async with self._isolation:
                with anyio.fail_after(_ISOLATED_SECONDS):
                    return await self.side.call(_hash_and_read, headers, body, self._rules)
        except (anyio.BrokenWorkerProcess, MemoryError, OSError):
            rejected = Reading(rejected="the classifier keeps crashing or hanging on this event")
            return hashlib.sha256(body).digest(), rejected


def _hash_and_read(headers: Mapping[str, str], body: bytes, operator_rules: str | None) -> tuple[bytes, Reading]:
    return hashlib.sha256(body).digest(), read_event(headers, body, load_rules(operator_rules))

"""Making sure that the log keeps what it acknowledges, and telling publishers why when it takes nothing.

Every worker guards EVENTS, and the externalizer TAGS too. A stream's files can only turn bad while its server is down,
so the guard writes a probe after each new connection and each change of leader. It also writes one when the stream has
stood still for a while, because a server whose disk is full falls silent without an error.
"""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
import nats.errors
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from keepline.bus.connection import connect, server_info
from keepline.bus.requester import STORE_FAILED, NoAnswer
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import may_answer
from keepline.workers.jetstream.probe import CLOSED, PROBE_BODY, Unreadable, write_probe
from keepline.workers.jetstream.streams import REPLACE_SERVER, Streams, is_no_stream
from keepline.workers.runtime.health import Fault

# A guard says here that the server needs a restart, which `keepline up` then gives it.
STALLED_SUBJECT = "keepline.stalled"

_LOOK_SECONDS = 1.0
_IDLE_SECONDS = 10.0
_SILENCES = 3
_LAST_CHANCE_SECONDS = 8.0
# Below the client's shortest wait for an ack, and long enough for a real ack to come first.
_REFUSE_AFTER_SECONDS = 0.5
STALLED = (
    "nats-server is running but has stopped storing, as it does when its disk is full. "
    "Free some space and restart it; `keepline up` restarts it by itself"
)


async def is_stalled(streams: Streams, *, announce: bool = False) -> bool:
    """For when JetStream has fallen silent. A cluster may be choosing a leader; a lone server that is up has no excuse.

    It takes a new connection, because on 2.9.10 one that has used JetStream since the disk filled up hangs for good.
    """
    try:
        connection = await connect(streams.settings.url, streams.settings.nats, 2)
    except KeeplineError:
        return False
    server = server_info(connection)
    is_alone = bool(server.get("jetstream")) and "cluster" not in server
    with suppress(nats.errors.Error, OSError):
        if is_alone and announce:
            await connection.publish(STALLED_SUBJECT)
        await connection.close()
    return is_alone


async def _stores_for_a_newcomer(streams: Streams) -> bool:
    """A burst of events can hold up the answers on a worker's own connection, while the server is sound."""
    with suppress(KeeplineError):
        connection = await connect(streams.settings.url, streams.settings.nats, 2)
        try:
            fresh = Streams(connection, streams.settings)
            await fresh.publish(streams.events_probe, PROBE_BODY, None, _LAST_CHANCE_SECONDS)
            return True
        finally:
            with suppress(nats.errors.Error, OSError):
                await connection.close()
    return False


class LogGuard:
    def __init__(self, streams: Streams, stream: str, on_damage: Callable[[], Awaitable[None]]) -> None:
        """`on_damage` is called for a stream without replicas that cannot read back what it takes."""
        self._streams = streams
        self._stream = stream
        self._on_damage = on_damage
        self._fault = Fault(stream)
        self._proven_for: object = None
        self._end, self._moved_at = 0, time.monotonic()
        self._silences = 0
        self._refusal: dict[str, object] = {}
        self._refusing: Subscription | None = None

    async def run(self) -> None:
        stats = self._streams.connection.stats
        async with anyio.create_task_group() as self._tasks:
            while True:
                reconnects = stats["reconnects"]
                with suppress(nats.errors.Error):
                    await self._review()
                # Until the probe that follows a restart, the server may acknowledge events that it cannot keep.
                with anyio.move_on_after(_LOOK_SECONDS):
                    while reconnects == stats["reconnects"]:
                        await anyio.sleep(0.1)

    async def _review(self) -> None:
        try:
            is_open = await self._check()
        except NoAnswer as silence:
            await self._note_silence(silence)
            return
        except KeeplineError as error:
            self._fault.report(error)
            await self._refuse_with({})
        else:
            if is_open:
                self._fault.clear()
            else:
                self._fault.report(KeeplineError("corrupt", CLOSED))
            await self._refuse_with({} if is_open else {"code": 503, "description": CLOSED})
        self._silences = 0

    async def _check(self) -> bool:
        """False if the stream was closed."""
        streams, now = self._streams, time.monotonic()
        info = await streams.manager.stream_info(self._stream)
        if streams.is_closed(info):
            return False
        if info.state.last_seq != self._end:
            self._end, self._moved_at = info.state.last_seq, now
        leader = info.cluster and info.cluster.leader
        server = (streams.connection.stats["reconnects"], leader, info.created)
        if server == self._proven_for and now - self._moved_at < _IDLE_SECONDS and not self._fault.error:
            return True
        self._proven_for = None
        try:
            await write_probe(streams, self._stream)
        except Unreadable as damage:
            if (info.config.num_replicas or 1) == 1:
                await self._on_damage()
                raise
            # The other replicas have the same messages in sound files.
            await streams.api(f"STREAM.LEADER.STEPDOWN.{self._stream}")
            advice = f"{leader} was asked to give up the lead; {REPLACE_SERVER}"
            raise KeeplineError(damage.code, f"{damage.message}. {advice}") from None
        self._proven_for = server
        return True

    async def _note_silence(self, silence: NoAnswer) -> None:
        connection = self._streams.connection
        if is_no_stream(silence):
            with suppress(KeeplineError):
                await self._streams.ensure()
            return
        self._silences = self._silences + 1 if connection.is_connected else 0
        if self._silences < _SILENCES:
            return
        if not self._refusal and await _stores_for_a_newcomer(self._streams):
            self._silences = 0
        elif await is_stalled(self._streams, announce=True):
            self._fault.report(KeeplineError("full", STALLED))
            await self._refuse_with({"code": 503, "err_code": STORE_FAILED, "description": STALLED})
        else:
            self._fault.report(KeeplineError("unavailable", f"{self._stream} does not answer: {silence}"))

    async def _refuse_with(self, refusal: dict[str, object]) -> None:
        """Answer publishers in JetStream's place, and in its words, so that any client understands."""
        self._refusal = refusal
        if refusal and not self._refusing and self._stream == self._streams.events:
            subject = self._streams.event_subjects
            self._refusing = await self._streams.connection.subscribe(subject, "guards", cb=self._on_event)
        elif not refusal and (subscription := self._refusing):
            self._refusing = None
            await subscription.unsubscribe()

    async def _on_event(self, message: Msg) -> None:
        if may_answer(message.reply):
            self._tasks.start_soon(self._refuse, message.reply)

    async def _refuse(self, reply: str) -> None:
        if self._refusal.get("err_code") == STORE_FAILED:
            await anyio.sleep(_REFUSE_AFTER_SECONDS)
        if self._refusal:
            with suppress(nats.errors.Error):
                await self._streams.connection.publish(reply, jsontext.dumps({"error": self._refusal}))

"""The JetStream streams, and single reads from them."""

import base64
import logging
import math
import re
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import msgspec
from nats.aio.client import Client as Connection
from nats.js import JetStreamManager
from nats.js.api import DiscardPolicy, StorageType, StreamConfig

from keepline.bus.requester import NoAnswer, Requester, read_ack
from keepline.bus.retry import retry
from keepline.schemas import jsontext
from keepline.schemas.errors import ErrorCode, KeeplineError, bad_request
from keepline.schemas.headers import own_headers
from keepline.schemas.stream_messages import StreamMessage
from keepline.schemas.subjects import EVERY_SESSION, Scope, stream_name
from keepline.workers.settings import Settings

Value = TypeVar("Value")

ELECTION_SECONDS = 30
POINTERS = "POINTERS"
MARKS = "MARKS"
# A stream syncs its messages one by one, and sends neither acks nor deliveries until it has caught up.
MOST_UNACKED = 64

NO_STREAM, NO_MESSAGE, NO_CONSUMER = 10059, 10037, 10014
_MAX_BYTES_REQUIRED, _NO_ROOM = 10113, (10002, 10023, 10047)
# Of an account's storage, where the account demands a limit for each stream.
_FRACTIONS = {"EVENTS": 0.6, "TAGS": 0.25, POINTERS: 0.1, MARKS: 0.01}
_POINTERS_MAX_AGE_SECONDS = 7 * 24 * 3600

logger = logging.getLogger("keepline")


class JetStreamRefusal(NoAnswer):
    def __init__(self, error: dict[str, Any]) -> None:
        super().__init__(error.get("description", "JetStream refused the request"))
        self.status: int = error.get("code", 0)
        self.err_code: int = error.get("err_code", 0)


async def through_election(attempt: Callable[[], Awaitable[Value]]) -> Value:
    """Retry for as long as a cluster may take to choose a new leader."""
    return await retry(attempt, ELECTION_SECONDS, lambda error: isinstance(error, NoAnswer) and not is_no_stream(error))


def is_no_stream(error: KeeplineError) -> bool:
    return isinstance(error, JetStreamRefusal) and error.err_code == NO_STREAM


def nanoseconds(timestamp: str) -> int:
    """A time as the server's API writes it, as the number that its ack subjects hold."""
    fraction = re.search(r"\.([0-9]+)", timestamp)
    seconds = int(datetime.fromisoformat(timestamp).replace(microsecond=0).timestamp())
    return seconds * 10**9 + (int(fraction[1].ljust(9, "0")) if fraction else 0)


class _Sequence(msgspec.Struct):
    seq: int


class _Found(msgspec.Struct):
    message: _Sequence | None = None
    error: dict[str, Any] | None = None


_decode_found = msgspec.json.Decoder(_Found).decode


def _answer(reply: bytes) -> dict[str, Any]:
    answer: dict[str, Any] = jsontext.loads_trusted(reply)
    if "error" in answer:
        raise JetStreamRefusal(answer["error"])
    return answer


class Streams:
    """One shard's streams. Every call, also of `manager`, raises `NoAnswer` while JetStream cannot serve it."""

    def __init__(self, connection: Connection, settings: Settings) -> None:
        self.connection = connection
        self.requester = Requester(connection)
        # nats-py's own `request` would wait out its time when the connection breaks, and be sent late.
        asker = SimpleNamespace(request=self._request, connected_server_version=connection.connected_server_version)
        self.manager = JetStreamManager(cast(Connection, asker), timeout=3)
        self.shard = settings.shard
        self.events = stream_name("EVENTS", self.shard)
        self.tags = stream_name("TAGS", self.shard)
        self.mark_subject = f"keepline.marks.{self.events}"
        self.forget_prefix = f"keepline.forget.{self.events}."
        self.event_subjects = EVERY_SESSION.subject("events", self.shard)
        # Among the tombstones, because agents cannot publish there.
        self.events_probe = self.forget_prefix + "probe"
        # No name is escaped to "%probe". The first is written directly; the second holds the tag of `events_probe`.
        self.tags_probe, self.probe_tags = (Scope("%probe", one).subject("tags", self.shard) for one in ("own", "tag"))
        self.probe_subjects = frozenset((self.events_probe, self.tags_probe, self.probe_tags))
        self.settings = settings
        self._settings = settings.streams

    def of_shard(self, shard: int | None) -> "Streams":
        if shard == self.shard:
            return self
        other = Streams(self.connection, msgspec.structs.replace(self.settings, shard=shard))
        other.requester = self.requester
        return other

    async def api(self, endpoint: str, request: object = None, seconds: float = 3) -> dict[str, Any]:
        """For what `manager` lacks: listing names, times in nanoseconds, and updates that keep every setting."""
        body = b"" if request is None else jsontext.dumps(request)
        return _answer(await self.requester.ask(f"$JS.API.{endpoint}", body, None, seconds))

    async def _request(self, subject: str, body: bytes, timeout: float) -> SimpleNamespace:
        _answer(reply := await self.requester.ask(subject, body, None, timeout))
        return SimpleNamespace(data=reply)

    async def ensure(self) -> None:
        """Create the streams that are missing, waiting for JetStream if need be. An existing one only ever grows."""
        waiting = "waiting for JetStream (is it enabled on the server?): %s"
        for config in self._configs():
            await retry(partial(self._ensure, config), math.inf, on_failure=partial(logger.warning, waiting))

    async def publish(
        self, subject: str, body: bytes, headers: dict[str, str] | None = None, seconds: float = 60
    ) -> int:
        return read_ack(await (await self.requester.publish(subject, body, headers, seconds)))

    async def update(self, stream: str, **changes: object) -> None:
        present = (await self.api(f"STREAM.INFO.{stream}"))["config"]
        await self.api(f"STREAM.UPDATE.{stream}", present | changes)

    async def end(self, stream: str) -> int:
        """The last sequence that a stream has given out."""
        return (await self.manager.stream_info(stream)).state.last_seq

    async def leader(self, stream: str) -> str:
        """The server that answers for a replicated stream. Empty if the stream is gone, or is on one server only."""
        try:
            info = await self.manager.stream_info(stream)
        except JetStreamRefusal as refusal:
            if refusal.err_code != NO_STREAM:
                raise
            return ""
        if (info.config.num_replicas or 1) == 1:
            return ""
        if not info.cluster or not info.cluster.leader:
            raise NoAnswer(f"{stream} has no leader")
        return info.cluster.leader

    async def last_seq(self, stream: str, subject: str, meanwhile: Callable[[], None] | None = None) -> int:
        """The sequence of the last message on a subject, from the stream's leader; 0 if there is none."""
        request = jsontext.dumps({"last_by_subj": subject})
        answer = await self.requester.send(f"$JS.API.STREAM.MSG.GET.{stream}", request, None, 2)
        if meanwhile:
            meanwhile()
        found = _decode_found(await answer)
        if found.message:
            return found.message.seq
        refusal = JetStreamRefusal(found.error or {})
        if refusal.err_code != NO_MESSAGE:
            raise refusal
        return 0

    async def get(self, stream: str, **query: object) -> StreamMessage | None:
        """One message: by `seq`, the first from `seq` on with `next_by_subj`, or `last_by_subj`."""
        try:
            message = (await self.api(f"STREAM.MSG.GET.{stream}", query))["message"]
        except JetStreamRefusal as refusal:
            if refusal.err_code == NO_MESSAGE:
                return None
            raise
        lines = base64.b64decode(message.get("hdrs", "")).decode(errors="replace").split("\r\n")[1:]
        headers = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        body = base64.b64decode(message.get("data", ""))
        return StreamMessage(
            message["seq"], nanoseconds(message["time"]), message["subject"], own_headers(headers), body
        )

    async def storage(self) -> tuple[int, dict[str, Any]]:
        """The bytes that the account uses, and its limits."""
        account = await self.api("INFO")
        tier = (account.get("tiers") or {}).get(f"R{self._settings.replicas}", account)
        return tier["storage"], tier["limits"]

    async def _ensure(self, config: StreamConfig) -> None:
        try:
            present = (await self.manager.stream_info(config.name or "")).config
        except JetStreamRefusal as refusal:
            if refusal.err_code != NO_STREAM:
                raise
            await self._create(config)
            return
        if present.subjects and f"keepline.closed.{config.name}" in present.subjects:
            # A migration: release 0.2.0 took its subjects from a stream whose files the server could not read.
            await self.update(config.name or "", subjects=config.subjects)
        for field in ("num_replicas", "max_bytes", "max_msgs"):
            if 0 < (getattr(present, field) or 0) < (wanted := getattr(config, field) or 0):
                try:
                    await self.update(config.name or "", **{field: wanted})
                except JetStreamRefusal as failure:
                    logger.error("cannot raise %s of the stream %s: %s", field, config.name, failure)

    async def _create(self, config: StreamConfig) -> None:
        try:
            await self.manager.add_stream(config)
        except JetStreamRefusal as failure:
            if failure.err_code == _MAX_BYTES_REQUIRED and (config.max_bytes or 0) <= 0:
                return await self._create(config.evolve(max_bytes=await self._allowance_of(config.name or "")))
            if failure.status == 503 or "peers" in str(failure) or "already in use" in str(failure):
                raise
            code: ErrorCode = "full" if failure.err_code in _NO_ROOM else "unavailable"
            raise KeeplineError(code, f"cannot create the stream {config.name}: {failure}") from None

    async def _allowance_of(self, stream: str) -> int:
        """A max_bytes for a stream that the settings leave without one."""
        room, limits = self._settings.max_bytes, (await self.storage())[1]
        if room <= 0 and self.shard is None:
            room = limits["max_storage"] // self._settings.replicas
        most = limits["storage_max_stream_bytes"]
        if sizes := [size for size in (int(room * _FRACTIONS.get(stream, 0)), most) if size > 0]:
            return min(sizes)
        raise bad_request("the NATS account demands a limit for each stream; set streams.max_bytes")

    def _configs(self) -> list[StreamConfig]:
        # A direct get may come from a follower, and so may miss the last acknowledged event.
        common = StreamConfig(storage=StorageType.FILE, num_replicas=self._settings.replicas, allow_direct=False)
        kept = common.evolve(discard=DiscardPolicy.NEW, max_bytes=self._settings.max_bytes)
        recent = common.evolve(max_msgs=self._settings.pointers_max_messages, max_age=_POINTERS_MAX_AGE_SECONDS)
        events = [self.event_subjects, self.forget_prefix + "*"]
        return [
            kept.evolve(name=self.events, subjects=events),
            kept.evolve(name=self.tags, subjects=[EVERY_SESSION.subject("tags", self.shard)]),
            recent.evolve(name=POINTERS, subjects=[EVERY_SESSION.subject("pointers")]),
            common.evolve(name=MARKS, subjects=["keepline.marks.*"], max_msgs_per_subject=1),
        ]

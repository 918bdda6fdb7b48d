"""The JetStream streams, and single reads from them."""

import asyncio
import base64
import logging
import re
from datetime import datetime
from typing import Any

import msgspec
from nats.aio.client import Client as Connection

from keepline.client.requester import NoAnswer, Requester
from keepline.pipeline.store.writer import Record
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError
from keepline.schemas.headers import own_headers
from keepline.schemas.subjects import EVERY_SESSION, stream_name
from keepline.workers.settings import Settings

POINTERS = "POINTERS"
MARKS = "MARKS"

NO_STREAM, NO_MESSAGE, NO_CONSUMER = 10059, 10037, 10014
_POINTERS_MAX_AGE_NS = 7 * 24 * 3600 * 10**9

log = logging.getLogger("keepline")


class JetStreamRefusal(NoAnswer):
    def __init__(self, error: dict[str, Any]) -> None:
        super().__init__(error.get("description", "JetStream refused the request"))
        self.status: int = error.get("code", 0)
        self.err_code: int = error.get("err_code", 0)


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


class Streams:
    """One shard's streams. Every call raises `NoAnswer` while JetStream cannot serve it."""

    def __init__(self, connection: Connection, settings: Settings) -> None:
        self.connection = connection
        self.requester = Requester(connection)
        self.shard = settings.shard
        self.events = stream_name("EVENTS", self.shard)
        self.tags = stream_name("TAGS", self.shard)
        self.mark_subject = f"keepline.marks.{self.events}"
        self.forget_prefix = f"keepline.forget.{self.events}."
        self._all_settings = settings
        self._settings = settings.streams

    def of_shard(self, shard: int | None) -> "Streams":
        if shard == self.shard:
            return self
        other = Streams(self.connection, msgspec.structs.replace(self._all_settings, shard=shard))
        other.requester = self.requester
        return other

    async def api(self, endpoint: str, request: object = None, seconds: float = 3) -> dict[str, Any]:
        body = b"" if request is None else jsontext.dumps(request)
        reply = await self.requester.ask(f"$JS.API.{endpoint}", body, None, seconds)
        answer: dict[str, Any] = jsontext.loads_trusted(reply)
        if "error" in answer:
            raise JetStreamRefusal(answer["error"])
        return answer

    async def ensure(self) -> None:
        """Create the streams that are missing, waiting for JetStream if need be. An existing one only ever grows."""
        for config in self._configs():
            while True:
                try:
                    await self._ensure(config)
                    break
                except NoAnswer as silence:
                    log.warning("waiting for JetStream (is it enabled on the server?): %s", silence)
                    await asyncio.sleep(0.5)

    async def state(self, stream: str) -> dict[str, Any]:
        state: dict[str, Any] = (await self.api(f"STREAM.INFO.{stream}"))["state"]
        return state

    async def last_seq(self, stream: str, subject: str) -> int:
        """The sequence of the last message on a subject, from the stream's leader; 0 if there is none."""
        request = jsontext.dumps({"last_by_subj": subject})
        found = _decode_found(await self.requester.ask(f"$JS.API.STREAM.MSG.GET.{stream}", request, None, 2))
        if found.message:
            return found.message.seq
        refusal = JetStreamRefusal(found.error or {})
        if refusal.err_code != NO_MESSAGE:
            raise refusal
        return 0

    async def get(self, stream: str, **query: object) -> Record | None:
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
        return Record(message["seq"], nanoseconds(message["time"]), message["subject"], own_headers(headers), body)

    async def _ensure(self, config: dict[str, Any]) -> None:
        try:
            present = (await self.api(f"STREAM.INFO.{config['name']}"))["config"]
        except JetStreamRefusal as refusal:
            if refusal.err_code != NO_STREAM:
                raise
            try:
                await self.api(f"STREAM.CREATE.{config['name']}", config)
            except JetStreamRefusal as failure:
                if failure.status == 503 or "peers" in str(failure) or "already in use" in str(failure):
                    raise
                raise KeeplineError("unavailable", f"cannot create the stream {config['name']}: {failure}") from None
            return
        if 0 < present["max_bytes"] < config.get("max_bytes", 0):
            try:
                await self.api(f"STREAM.UPDATE.{config['name']}", {**present, "max_bytes": config["max_bytes"]})
            except JetStreamRefusal as failure:
                log.error("cannot raise max_bytes of the stream %s: %s", config["name"], failure)

    def _configs(self) -> list[dict[str, Any]]:
        # A direct get may come from a follower, and so may miss the last acknowledged event.
        common = {"storage": "file", "num_replicas": self._settings.replicas, "allow_direct": False}
        kept = {**common, "discard": "new", "max_bytes": self._settings.max_bytes}
        return [
            {
                **kept,
                "name": self.events,
                "subjects": [EVERY_SESSION.subject("events", self.shard), self.forget_prefix + "*"],
            },
            {**kept, "name": self.tags, "subjects": [EVERY_SESSION.subject("tags", self.shard)]},
            {
                **common,
                "name": POINTERS,
                "subjects": [EVERY_SESSION.subject("pointers")],
                "max_msgs": self._settings.pointers_max_messages,
                "max_age": _POINTERS_MAX_AGE_NS,
            },
            {**common, "name": MARKS, "subjects": ["keepline.marks.*"], "max_msgs_per_subject": 1},
        ]

"""The roll call: every running worker says who it is and whether it is ready."""

import asyncio
import os
import socket
import time
from contextlib import suppress

import msgspec
import nats.errors
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg

from keepline.schemas.subjects import may_answer
from keepline.schemas.version import installed_version
from keepline.workers import health, metrics
from keepline.workers.settings import Settings

SUBJECT = "keepline.workers"


class Presence(msgspec.Struct, frozen=True):
    role: str
    shard: int | None
    host: str
    pid: int
    version: str
    uptime_seconds: int
    # Empty when ready.
    unready: str
    # Messages that it has yet to handle, where it knows.
    lag: int | None
    # Replicas give equal prompts only under equal policies.
    policy: str


async def answer_roll_calls(connection: Connection, role: str, settings: Settings) -> None:
    since, installed, policy = time.monotonic(), installed_version(), settings.policy.fingerprint(None)

    async def on_call(message: Msg) -> None:
        lags = [int(sample.value) for family in metrics.LAG.collect() for sample in family.samples]
        me = Presence(
            role=role,
            shard=settings.shard,
            host=socket.gethostname(),
            pid=os.getpid(),
            version=installed,
            uptime_seconds=int(time.monotonic() - since),
            unready=health.why_unready(),
            lag=max(lags, default=None),
            policy=policy,
        )
        if may_answer(message.reply):
            with suppress(nats.errors.Error):
                await connection.publish(message.reply, msgspec.json.encode(me))

    await connection.subscribe(SUBJECT, cb=on_call)


async def call_roll(connection: Connection, seconds: float) -> list[Presence]:
    """The workers that answer within `seconds`."""
    present: list[Presence] = []

    async def on_answer(message: Msg) -> None:
        with suppress(msgspec.MsgspecError):
            present.append(msgspec.json.decode(message.data, type=Presence))

    inbox = connection.new_inbox()
    subscription = await connection.subscribe(inbox, cb=on_answer)
    await connection.publish(SUBJECT, reply=inbox)
    await asyncio.sleep(seconds)
    await subscription.unsubscribe()
    return sorted(present, key=lambda one: (one.shard or 0, one.role, one.host, one.pid))

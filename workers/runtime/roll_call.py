"""The roll call: every running worker says who it is and whether it is ready."""

import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress

import anyio
import msgspec
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg

from keepline.schemas.version import installed_version
from keepline.workers.runtime import health, metrics
from keepline.workers.settings import Settings

SUBJECT = "keepline.workers"
_OPTIONAL_ROLES = ("courier", "summarizer", "retention")


class Presence(msgspec.Struct, frozen=True, omit_defaults=True):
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
    # Of this process. A host's name and a pid may both come again, in containers above all.
    id: str
    # Of an externalizer: the sequence up to which removed text is gone from its store's file.
    scrubbed: int = 0
    # Only in an answer to the roll call: the workers that cannot answer for themselves.
    silent_peers: "list[Presence]" = []
    # The optional workers that its settings turn on. Whoever asks for the status may not have those settings.
    calls_for: tuple[str, ...] = ()


def self_describer(role: str, settings: Settings) -> Callable[[], Presence]:
    since, installed, policy = time.monotonic(), installed_version(), settings.policy.fingerprint(None)
    own_id = secrets.token_hex(8)
    calls_for = tuple(other for other in _OPTIONAL_ROLES if not settings.missing_for(other))

    def describe() -> Presence:
        lags = [int(sample.value) for family in metrics.LAG.collect() for sample in family.samples]
        return Presence(
            role=role,
            shard=settings.shard,
            host=socket.gethostname(),
            pid=os.getpid(),
            version=installed,
            uptime_seconds=int(time.monotonic() - since),
            unready=health.why_unready(),
            lag=max(lags, default=None),
            policy=policy,
            id=own_id,
            scrubbed=int(next(iter(metrics.SCRUBBED.collect())).samples[0].value),
            calls_for=calls_for,
        )

    return describe


async def call_roll(connection: Connection, seconds: float) -> list[Presence]:
    """The workers that answer within `seconds`, and those that the others know to be silent, as unready."""
    present: list[Presence] = []

    async def on_answer(message: Msg) -> None:
        with suppress(msgspec.MsgspecError):
            present.append(msgspec.json.decode(message.data, type=Presence))

    inbox = connection.new_inbox()
    subscription = await connection.subscribe(inbox, cb=on_answer)
    await connection.publish(SUBJECT, reply=inbox)
    await anyio.sleep(seconds)
    await subscription.unsubscribe()
    silent = {peer.id: peer for one in present for peer in one.silent_peers}
    for one in present:
        silent.pop(one.id, None)
    everyone = [msgspec.structs.replace(one, silent_peers=[]) for one in (*present, *silent.values())]
    return sorted(everyone, key=lambda one: (one.shard or 0, one.role, one.host, one.pid))

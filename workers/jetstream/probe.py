"""The probe: a small message that is written to a stream to prove that the stream reads back what it takes.

After a power cut, nats-server 2.9.10 can acknowledge messages that it will never deliver, and nothing but reading one
back shows it. A probe in EVENTS also travels on like an event: a classifier tags it, each externalizer commits the tag,
and each assembler builds a prompt from that. It belongs to no session, and each probe deletes the one before it.
"""

import hashlib
from contextlib import suppress

import msgspec

from keepline.bus.transport import read_reply
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError
from keepline.schemas.stream_messages import StreamMessage
from keepline.schemas.subjects import EVERY_SESSION
from keepline.workers.jetstream.streams import POINTERS, JetStreamRefusal, Streams

PROBE_TEXT = "keepline probe"
PROBE_BODY = b'{"role": "user", "content": "%s"}' % PROBE_TEXT.encode()
PROBE_SHA256 = hashlib.sha256(PROBE_BODY).digest()
# How long a probe may take to come through the pipeline.
PASS_SECONDS = 5.0

CLOSED = "the log is damaged, and takes no events until `keepline restore` has been run"

_ACK_SECONDS = 2


class Unreadable(KeeplineError):
    """A stream acknowledged a message and cannot return it."""

    def __init__(self, stream: str, advice: str = "") -> None:
        damage = f"the server's files for {stream} are damaged: it cannot read back what it takes"
        super().__init__("corrupt", damage + advice)


async def write_probe(streams: Streams, stream: str) -> StreamMessage:
    """Returns the probe as it was read back, or a later one that has replaced it."""
    subject = streams.events_probe if stream == streams.events else streams.tags_probe
    # One miss may be a change of leader between the write and the read.
    for _ in range(2):
        if found := await replace_probe(streams, stream, subject, PROBE_BODY):
            return found
    raise Unreadable(stream)


async def replace_probe(
    streams: Streams, stream: str, subject: str, body: bytes, headers: dict[str, str] | None = None
) -> StreamMessage | None:
    """Write a message and, only if it can be read back, delete the earlier ones on its subject."""
    start = await streams.last_seq(stream, subject)
    seq = await streams.publish(subject, body, headers, _ACK_SECONDS)
    found = await streams.get(stream, seq=seq) or await streams.get(stream, seq=seq, next_by_subj=subject)
    if not found or found.subject != subject:
        return None
    # Another worker may delete the same ones meanwhile.
    with suppress(JetStreamRefusal):
        while (old := await streams.get(stream, seq=start or 1, next_by_subj=subject)) and old.seq < seq:
            start = old.seq + 1
            with suppress(JetStreamRefusal):
                await streams.api(f"STREAM.MSG.DELETE.{stream}", {"seq": old.seq, "no_erase": True})
    return found


async def check_pointers(streams: Streams) -> None:
    """Subscribers would see a probe in POINTERS, so its newest message is read back instead."""
    # One miss may be a message that expired or was forgotten between the two requests.
    for _ in range(2):
        is_empty = not (await streams.manager.stream_info(POINTERS)).state.messages
        if is_empty or await streams.last_seq(POINTERS, EVERY_SESSION.subject("pointers")):
            return
    raise Unreadable(POINTERS, ". Run `keepline replay --pointers`")


class Written(msgspec.Struct, frozen=True):
    """A probe, by the time that the server gave it. Sequences would not do: a new log uses them again."""

    time_ns: int


def probe_subject(streams: Streams) -> str:
    return f"keepline.probe.{streams.events}"


async def probe_shard(streams: Streams) -> None:
    """Send a probe through the shard's whole pipeline. The error says where it stopped."""
    if streams.is_closed(await streams.manager.stream_info(streams.events)):
        raise KeeplineError("corrupt", CLOSED)
    written = Written((await write_probe(streams, streams.events)).time_ns)
    reply = await streams.requester.ask(probe_subject(streams), jsontext.dumps(written), None, PASS_SECONDS + 3)
    read_reply(reply, Written)

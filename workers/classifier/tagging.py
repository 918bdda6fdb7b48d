"""From a message in EVENTS to its tag."""

import logging
from collections.abc import Mapping

import anyio.to_thread
import msgspec

from keepline.pipeline.classify.event import classify
from keepline.pipeline.classify.rules import Rules
from keepline.pipeline.session import intake
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import TAG_HEADER, TAG_VERSION, Reading, Tag
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream.streams import Streams

TAG_HEADERS = {TAG_HEADER: str(TAG_VERSION)}

logger = logging.getLogger("keepline")


def read_event(headers: Mapping[str, str], body: bytes, rules: Rules) -> Reading:
    try:
        return classify(headers, body, rules)
    except (KeyboardInterrupt, SystemExit, MemoryError, OSError):
        # These say nothing of the event, and a rejection is for good. It is delivered again.
        raise
    except BaseException as error:  # A library in Rust panics with a BaseException.
        logger.error("the classifier failed on an event with %s", type(error).__name__)
        return Reading(rejected=f"the classifier failed on this event with {type(error).__name__}")


def encode_tag(seq: int, sha256: bytes, reading: Reading, rules: Rules, max_payload: int, generation: int = 0) -> bytes:
    encoded = msgspec.msgpack.encode(Tag(seq, sha256, generation, rules.fingerprint, reading))
    if len(encoded) + 256 <= max_payload:
        return encoded
    too_large = Reading(rejected=f"its tag of {len(encoded):,} bytes is above the server's max_payload")
    return msgspec.msgpack.encode(Tag(seq, sha256, generation, rules.fingerprint, too_large))


async def gather_pieces(streams: Streams, subject: str, seq: int, closer: intake.Closer) -> bytes:
    """The event that the message at `seq` closes. Only pieces on its own subject count."""
    try:
        return await _gather(streams, subject, closer.closing.first, seq, closer)
    except KeeplineError as error:
        if closer.closing.first == 1 or error.code != "bad_request":
            raise
        return await _gather(streams, subject, 1, seq, closer)


async def _gather(streams: Streams, subject: str, start: int, end: int, closer: intake.Closer) -> bytes:
    upload = intake.Upload()
    while (stored := await streams.get(streams.events, seq=start, next_by_subj=subject)) and stored.seq < end:
        start = stored.seq + 1
        piece = intake.identify(Scope.of(subject), stored.headers, stored.body)
        if isinstance(piece, intake.Piece) and piece.upload == closer.upload:
            upload.add(piece.number, stored.body)
    return await anyio.to_thread.run_sync(upload.joined, closer.closing)

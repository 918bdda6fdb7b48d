"""From a message in EVENTS to its tag."""

import hashlib
import logging
from collections.abc import Mapping

import anyio.to_process
import anyio.to_thread
import msgspec

from keepline.pipeline import intake
from keepline.pipeline.classify.event import classify
from keepline.pipeline.classify.rules import Rules
from keepline.schemas import headers as header_names
from keepline.schemas import pieces
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import TAG_HEADER, TAG_VERSION, Reading, Tag
from keepline.workers.settings import Settings
from keepline.workers.streams import Streams

TAG_HEADERS = {TAG_HEADER: str(TAG_VERSION)}
_ISOLATED_SECONDS = 120
_isolation = anyio.Lock()

log = logging.getLogger("keepline")


def read_event(headers: Mapping[str, str], body: bytes, rules: Rules) -> Reading:
    try:
        return classify(headers, body, rules)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # tiktoken panics with a BaseException.
        log.error("the classifier failed on an event with %s", type(error).__name__)
        return Reading(rejected=f"the classifier failed on this event with {type(error).__name__}")


def encode_tag(seq: int, sha256: bytes, reading: Reading, rules: Rules, max_payload: int, generation: int = 0) -> bytes:
    encoded = msgspec.msgpack.encode(Tag(seq, sha256, generation, rules.fingerprint, reading))
    if len(encoded) + 256 <= max_payload:
        return encoded
    too_large = Reading(rejected=f"its tag of {len(encoded):,} bytes is above the server's max_payload")
    return msgspec.msgpack.encode(Tag(seq, sha256, generation, rules.fingerprint, too_large))


async def read_apart(headers: Mapping[str, str], body: bytes, rules: Rules) -> tuple[bytes, Reading]:
    """For a large event, so that other sessions' events do not wait for it."""
    return await anyio.to_thread.run_sync(lambda: (hashlib.sha256(body).digest(), read_event(headers, body, rules)))


async def read_isolated(headers: Mapping[str, str], body: bytes, settings: Settings) -> tuple[bytes, Reading]:
    """For an event that keeps coming back: it may be what kills classifiers, or only its neighbour."""
    sha256 = hashlib.sha256(body).digest()
    try:
        # The time counts from its turn, so that a queue of sound events is not taken for a hang.
        async with _isolation:
            with anyio.fail_after(_ISOLATED_SECONDS):
                return sha256, await anyio.to_process.run_sync(_read_anew, headers, body, settings, cancellable=True)
    except (anyio.BrokenWorkerProcess, TimeoutError):
        return sha256, Reading(rejected="the classifier keeps crashing or hanging on this event")


def _read_anew(headers: Mapping[str, str], body: bytes, settings: Settings) -> Reading:
    return read_event(headers, body, settings.rules())


async def gather_pieces(streams: Streams, subject: str, seq: int, closer: intake.Closer) -> bytes:
    """The event that the message at `seq` closes. Only pieces on its own subject count."""
    try:
        return await _gather(streams, subject, closer.closing.first, seq, closer)
    except KeeplineError as error:
        if closer.closing.first == 1 or error.code != "bad_request":
            raise
        return await _gather(streams, subject, 1, seq, closer)


async def _gather(streams: Streams, subject: str, start: int, end: int, closer: intake.Closer) -> bytes:
    found: dict[int, bytes] = {}
    while (stored := await streams.get(streams.events, seq=start, next_by_subj=subject)) and stored.seq < end:
        start = stored.seq + 1
        upload, _, number = stored.headers.get(header_names.PART, "").partition("/")
        if upload == closer.upload and number.isascii() and number.isdigit() and len(number) < 10:
            found[int(number)] = stored.body
            pieces.check_event_size(sum(map(len, found.values())))
    return await anyio.to_thread.run_sync(pieces.join, closer.closing, found)

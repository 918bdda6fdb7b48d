"""A tombstone: an operator's message in EVENTS at which every store drops a session. Its body says why."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from keepline.pipeline.session.intake import LoggedEvent
from keepline.pipeline.store.tables import SCOPE_KEY_BYTES
from keepline.schemas.errors import KeeplineError, quoted
from keepline.schemas.records import TOMBSTONE_HEADER, TOMBSTONE_VERSION
from keepline.schemas.stream_messages import StreamMessage

# After these, the session is published again.
COPIED = (b"rewritten", b"erased")
COPY_HEADER = "Keepline-Copy"
# On a message that stands for a tombstone which was lost with an earlier log. It holds that one's time.
DELETED_HEADER = "Keepline-Deleted"


class Copy(msgspec.Struct, frozen=True):
    """What follows the tombstone of a session that is written anew."""

    events: int
    digest: str
    # The salts of the values that an operator has ordered out of the whole session.
    everywhere: list[str]
    # The hashes of the `withdraw` events that an operator has ordered to be carried out.
    withdrawals: list[str] = []

    @classmethod
    def of(cls, events: Sequence[LoggedEvent], everywhere: list[str], withdrawals: Sequence[str] = ()) -> "Copy":
        digest = hashlib.sha256(b"".join(event.sha256 for event in events)).hexdigest()
        return cls(len(events), digest, everywhere, list(withdrawals))

    def is_whole_in(self, events: Sequence[LoggedEvent]) -> bool:
        return Copy.of(events[: self.events], self.everywhere, self.withdrawals) == self


def copy_after(tombstone: StreamMessage) -> Copy | None:
    with suppress(KeyError, msgspec.MsgspecError):
        return msgspec.json.decode(tombstone.headers[COPY_HEADER], type=Copy)
    return None


def time_forgotten(message: StreamMessage) -> int:
    """When older copies of the session became void: it was forgotten, or a value was erased. Otherwise 0."""
    if DELETED_HEADER in message.headers:
        return int(message.headers[DELETED_HEADER])
    # In what release 0.2.0 stored, the time of an earlier log's tombstone may follow the reason.
    reason, _, first_time = message.body.partition(b" ")
    is_deletion = read_tombstone(message) and reason in (b"forgotten", b"erased")
    return int(first_time or message.time_ns) if is_deletion else 0


def read_tombstone(record: StreamMessage) -> bytes | None:
    """The scope key of the session that a message on a `forget` subject removes. A stray ack has no header."""
    version = record.headers.get(TOMBSTONE_HEADER)
    if version is None:
        return None
    if version != str(TOMBSTONE_VERSION):
        raise KeeplineError(
            "unsupported_version",
            f"tombstone {record.seq} has format {quoted(version)}; this keepline reads {TOMBSTONE_VERSION}. Upgrade it",
        )
    return key_of(record)


def key_of(record: StreamMessage) -> bytes | None:
    """The scope key that a `forget` subject ends with."""
    try:
        return bytes.fromhex(record.subject.rpartition(".")[2])[:SCOPE_KEY_BYTES]
    except ValueError:
        return None

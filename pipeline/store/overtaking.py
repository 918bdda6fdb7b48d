"""Which messages may be stored ahead of their turn, so that a huge event holds up only its own session.

The store's position in the log still moves in order. A session remembers its own last sequence, so a message that has
overtaken changes nothing when its turn comes.
"""

from collections.abc import Iterable, Iterator

from keepline.schemas.headers import PART
from keepline.schemas.stream_messages import StreamMessage
from keepline.schemas.subjects import Scope, verb_of

# How much of huge events goes into one commit.
BULK_BYTES = 1024 * 1024


def bulk(message: StreamMessage) -> int:
    """How much of a commit's `BULK_BYTES` a message takes; 0 unless it belongs to a huge event."""
    if part := message.headers.get(PART):
        # The closing message is small, but the whole event is written with it.
        return BULK_BYTES if part.endswith("/end") else len(message.body)
    return len(message.body) if len(message.body) > BULK_BYTES else 0


def overtakers(queue: Iterable[StreamMessage]) -> Iterator[StreamMessage]:
    """Of the messages that follow the store's position, those that wait only for other sessions' huge events."""
    held_up: set[Scope] = set()
    for message in queue:
        if verb_of(message.subject) != "events":
            # A tombstone would take a session's later events with it.
            return
        scope = Scope.of(message.subject)
        if bulk(message):
            held_up.add(scope)
        elif scope not in held_up:
            yield message

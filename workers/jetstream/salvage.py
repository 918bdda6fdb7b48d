"""Reading what is left of a damaged EVENTS stream.

A search by subject may give up at the first message that the server cannot read, and hide the sound ones behind it.
So the stream is walked once by sequence, and sessions are then read by the sequences that were found.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from functools import partial

from keepline.schemas.stream_messages import StreamMessage
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream.session import SessionInLog
from keepline.workers.jetstream.streams import Streams, through_election


async def readable_messages(streams: Streams, report: Callable[[int, int], None]) -> dict[str, list[int]]:
    """The sequences that can be read, by subject."""
    found, get = defaultdict[str, list[int]](list), partial(streams.get, streams.events)
    state = (await streams.manager.stream_info(streams.events)).state
    seq = max(state.first_seq, 1)
    while seq <= state.last_seq:
        message = await through_election(partial(get, seq=seq))
        if message := message or await through_election(partial(get, seq=seq, next_by_subj=">")):
            found[message.subject].append(seq := message.seq)
        report(seq, state.last_seq)
        seq += 1
    return dict(found)


class SalvagedSession(SessionInLog):
    def __init__(self, streams: Streams, scope: Scope, readable: dict[str, list[int]]) -> None:
        super().__init__(streams, scope)
        self._readable = readable

    def read(self, stream: str, subject: str, after: int) -> AsyncIterator[StreamMessage]:
        if stream != self.streams.events:
            return super().read(stream, subject, after)
        return at_sequences(self.streams, [seq for seq in self._readable.get(subject, ()) if seq > after])


async def at_sequences(streams: Streams, seqs: list[int]) -> AsyncIterator[StreamMessage]:
    for seq in seqs:
        if message := await through_election(partial(streams.get, streams.events, seq=seq)):
            yield message

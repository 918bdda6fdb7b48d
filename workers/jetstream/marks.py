"""The mark in a stream that says how far pointers have been emitted."""

from keepline.workers.jetstream.streams import MARKS, Streams


async def read_mark(streams: Streams) -> int:
    """The sequence in EVENTS up to which some store has emitted every pointer."""
    mark = await streams.get(MARKS, last_by_subj=streams.mark_subject)
    seq, _, time_ns = mark.body.partition(b" ") if mark else (b"", b"", b"")
    if not (seq.isdigit() and time_ns.isdigit()):
        return 0
    # A mark from a log that was replaced, or lost its tail, is past the end or older than its message.
    marked = await streams.get(streams.events, seq=int(seq), next_by_subj=">")
    return int(seq) if marked and (marked.seq > int(seq) or marked.time_ns <= int(time_ns)) else 0

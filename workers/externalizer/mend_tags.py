"""Mending a TAGS stream whose files are damaged. Tags can be made again, so this needs no operator."""

import asyncio
import logging
from collections.abc import Iterator
from functools import partial
from itertools import islice

from keepline.pipeline.session.ledger import as_tagged
from keepline.pipeline.store import layout
from keepline.pipeline.store.reader import Store
from keepline.schemas.records import TAG_HEADER, TAG_VERSION, Tag
from keepline.workers.jetstream.streams import Streams, through_election

_AT_ONCE = 256

log = logging.getLogger("keepline")


async def mend_tags(streams: Streams, store: Store) -> None:
    """Empty the stream, which gives it new files, and refill it from the store, so that past labels stay as they were.

    A classifier makes any tag that the store did not have.
    """
    log.warning("%s cannot read back what it takes; emptying it, and refilling it from the store", streams.tags)
    await streams.manager.purge_stream(streams.tags)
    tags, headers = _stored_tags(streams, store), {TAG_HEADER: str(TAG_VERSION)}
    while some := list(islice(tags, _AT_ONCE)):
        sending = (through_election(partial(streams.publish, subject, tag, headers)) for subject, tag in some)
        await asyncio.gather(*sending)


def _stored_tags(streams: Streams, store: Store) -> Iterator[tuple[str, bytes]]:
    number = 0
    while items := store.items_after(number, _AT_ONCE):
        number = items[-1][0]
        for _, scope, item in items:
            if scope.within_limit:
                tag = Tag(item.seq, item.sha256, item.generation, "", as_tagged(item.reading))
                yield scope.subject("tags", streams.shard), layout.encode(tag)

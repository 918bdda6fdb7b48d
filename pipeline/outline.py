"""A session's events without their content: what a client needs to tell which of its messages are stored."""

from keepline.pipeline.log import SessionLog
from keepline.schemas import headers
from keepline.schemas.outline import OUTLINE_PAGE_EVENTS, Logged


def outline(log: SessionLog, first: int, head: int) -> list[Logged]:
    last = min(head, first + OUTLINE_PAGE_EVENTS - 1)
    if first > last:
        return []
    rewinds = {edit.position: str(edit.last) for edit in log.edits() if edit.kind == "rewind"}
    return [
        Logged(
            ref=str(item.position),
            seq=item.seq,
            kind=item.reading.kind,
            id=item.headers.get(headers.ID),
            key=item.headers.get(headers.KEY),
            origin=item.headers.get(headers.ORIGIN),
            rewinds_to=rewinds.get(item.position),
            rejected=bool(item.rejected),
        )
        for item in log.items(first, last)
    ]

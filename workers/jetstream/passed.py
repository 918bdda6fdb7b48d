"""The counts of requests that passed through a gateway: one message in MARKS for each agent."""

import asyncio
import time

import msgspec

from keepline.bus.requester import NoAnswer
from keepline.pipeline.queries.passed import PassedCounts, PassedRow, with_report
from keepline.schemas.errors import KeeplineError
from keepline.schemas.headers import CONDITION
from keepline.schemas.passed import PassedReport
from keepline.schemas.subjects import escape, unescape
from keepline.workers.jetstream.streams import MARKS, Streams

MAX_AGENTS = 1000
# Twice the most that an agent's message takes. A MARKS that filled up would drop the roster to make room.
_ROOM_AN_AGENT = 24 * 1024
_PREFIX = "keepline.marks.passed-"
_WRITE_SECONDS = 2.0


async def count_report(streams: Streams, agent: str, report: PassedReport) -> None:
    """`agent` is the token in the request's subject, so an agent's account reaches no counts but its own."""
    subject = _PREFIX + agent
    try:
        seq, counts = await _newest(streams, subject)
        if not seq:
            await _check_room(streams)
        if (after := with_report(counts, report, int(1000 * time.time()))) is not counts:
            condition = {CONDITION: str(seq)}
            await streams.publish(subject, msgspec.json.encode(after), condition, _WRITE_SECONDS)
    except KeeplineError as error:
        # A conflict means that another gateway's report came between the read and the write.
        if error.code == "conflict" or isinstance(error, NoAnswer):
            raise KeeplineError("behind", f"the report cannot be counted now: {error}") from None
        raise


async def list_passed(streams: Streams, agent: str | None = None) -> list[PassedRow]:
    """The newest first."""
    subjects = await _subjects(streams) if agent is None else [_PREFIX + escape(agent)]
    found = await asyncio.gather(*(_newest(streams, subject) for subject in subjects))
    rows = (
        PassedRow(unescape(subject.removeprefix(_PREFIX)), reason, passed.requests, passed.last_ms)
        for subject, (_, counts) in zip(subjects, found, strict=True)
        for reason, passed in counts.reasons.items()
    )
    return sorted(rows, key=lambda row: (-row.last_ms, row))


async def _check_room(streams: Streams) -> None:
    max_bytes = (await streams.manager.stream_info(MARKS)).config.max_bytes or 0
    most = min(MAX_AGENTS, max_bytes // _ROOM_AN_AGENT) if max_bytes > 0 else MAX_AGENTS
    if len(await _subjects(streams)) >= most:
        raise KeeplineError("full", f"requests that pass through are counted for at most {most:,} agents")


async def _subjects(streams: Streams) -> list[str]:
    info = await streams.api(f"STREAM.INFO.{MARKS}", {"subjects_filter": ">"})
    return [subject for subject in info["state"].get("subjects") or () if subject.startswith(_PREFIX)]


async def _newest(streams: Streams, subject: str) -> tuple[int, PassedCounts]:
    message = await streams.get(MARKS, last_by_subj=subject)
    if message is None:
        return 0, PassedCounts()
    try:
        return message.seq, msgspec.json.decode(message.body, type=PassedCounts)
    except msgspec.MsgspecError as error:
        raise KeeplineError("corrupt", f"the message on {subject} in {MARKS} cannot be read: {error}") from None

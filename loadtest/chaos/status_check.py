"""Holding `keepline status` to the truth: it must not pass while turns are failing."""

import itertools
from collections.abc import Awaitable, Callable

import anyio
import msgspec

from keepline.schemas.errors import KeeplineError

_PAUSE_SECONDS = 1.0


class StatusRecord(msgspec.Struct):
    failed_turns: int = 0
    checks: int = 0
    failed: int = 0
    passed_while_turns_failed: int = 0


async def watch_status(
    take_turn: Callable[[int], Awaitable[None]],
    status_passes: Callable[[], Awaitable[bool]],
    faults_begun: Callable[[], int],
    record: StatusRecord,
) -> None:
    """Take turns and ask for the status, one after the other, until cancelled.

    A pass counts as false if the same session's turn failed both just before and just after it. If a fault began
    meanwhile, the pass may have been true when it was given.
    """

    async def fails(session: int) -> bool:
        try:
            await take_turn(session)
        except KeeplineError:
            record.failed_turns += 1
            return True
        return False

    for session in itertools.count():
        failed_before, begun = await fails(session), faults_begun()
        try:
            passed = await status_passes()
        except KeeplineError:
            # The command fails too if its own server is silent, as a frozen one is.
            passed = False
        record.checks += 1
        record.failed += not passed
        if failed_before and passed and await fails(session) and begun == faults_begun():
            record.passed_while_turns_failed += 1
        await anyio.sleep(_PAUSE_SECONDS)

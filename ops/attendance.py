"""The workers of a shard that answered, held against those that it should have."""

import time
from typing import Literal, NamedTuple

import msgspec

from keepline.workers.jetstream.roster import Place
from keepline.workers.runtime.roll_call import Presence

# A worker that was told to stop may have been meant to, so it is not missed for ever. It is missed for longer if
# nobody does its work now.
_STOPPED_SECONDS, _LAST_STOPPED_SECONDS = 15 * 60, 24 * 3600
_UNITS = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1))
_REMEDY = "Start another, or run `keepline status --dismiss` if it is not needed"


class Absent(msgspec.Struct, frozen=True):
    role: str
    shard: int | None
    host: str
    pid: int
    state: Literal["stopped", "missing"]


class Attendance(NamedTuple):
    absent: list[Absent]
    problems: list[str]
    notes: list[str]


def how_long_ago(seconds: float) -> str:
    return next((f"{seconds // size:,.0f} {unit} ago" for unit, size in _UNITS if seconds >= size), "just now")


def attendance(shard: int | None, workers: list[Presence], places: list[Place], roles: tuple[str, ...]) -> Attendance:
    """It needs a worker in each of `roles`, in each that its workers' settings turn on, and in each place."""
    taken = Attendance([], [], [])
    heard, filled = {one.id for one in workers}, {one.role for one in workers}
    needed = dict.fromkeys([*roles, *(role for one in workers for role in one.calls_for)])
    absences: list[str] = []
    for place in places:
        stopped_for = time.time() - place.stopped_ms / 1000
        missed_for = _STOPPED_SECONDS if place.role in filled else _LAST_STOPPED_SECONDS
        if place.id in heard or (place.stopped_ms and stopped_for > missed_for):
            continue
        taken.absent.append(
            Absent(place.role, shard, place.host, place.pid, "stopped" if place.stopped_ms else "missing")
        )
        what = f"was stopped {how_long_ago(stopped_for)}" if place.stopped_ms else "has died, or is frozen or cut off"
        if place.stopped_ms and place.role in filled:
            running = sum(one.role == place.role for one in workers)
            taken.notes.append(f"{_named(place)} {what}, which leaves {running}")
        else:
            lack = "" if place.role in filled else f"no {place.role} is running: "
            remedy = "" if lack and place.role in needed else f". {_REMEDY}"
            absences.append(f"{lack}{_named(place)} {what}{remedy}")
    told = filled | {one.role for one in taken.absent}
    taken.problems.extend([*(f"no {role} is running" for role in needed if role not in told), *absences])
    taken.problems.extend(f"{_named(one)} is not ready: {one.unready}" for one in workers if one.unready)
    if len({one.policy for one in workers if one.role == "assembler"}) > 1:
        taken.problems.append("the assemblers differ in policy, so their prompts differ")
    return taken


def _named(worker: Presence | Place) -> str:
    return f"the {worker.role} on {worker.host} (pid {worker.pid})"

"""What became of each command of a script, from how the commands are joined and from what the result shows.

A script offers several ways from its start to its end. The exit status and the programs' own words rule some of them
out. Only what holds on every way that is left is known.
"""

from enum import Flag, auto
from typing import Literal, NamedTuple

from keepline.pipeline.classify.commands import ANY_VOICE
from keepline.schemas.records import Command, Evidence, Report, ShellScript


class Ending(Flag):
    """One member is a fact. Several together are what may have happened."""

    SUCCEEDED = auto()
    FAILED = auto()
    NOT_RUN = auto()


_RAN = Ending.SUCCEEDED | Ending.FAILED
_ANYTHING = _RAN | Ending.NOT_RUN

# What is known of a script as a whole. `unmarked` has no status, from a host that would have marked a failure. `error`
# is a failure with no status, so the shell may never have started. `unfinished` may have stopped anywhere.
Status = Literal["success", "unmarked", "failure", "ended", "error", "unfinished", "refused"]


class Outcomes(NamedTuple):
    endings: list[Ending]
    # For each command, the reports that are known to be its own.
    reports: list[list[Report]]
    # If the script failed, the commands whose failure may have ended it. None if it may have had another cause.
    suspects: list[int] | None


class _Ways(NamedTuple):
    endings: list[Ending]
    last_exits: set[int]


def outcomes_of(script: ShellScript, status: Status, evidence: Evidence) -> Outcomes:
    commands = script.commands
    own: list[list[Report]] = [[] for _ in commands]
    allowed, ways = _taking_silence_for_success(script, status, evidence)
    speaking = [number for number, command in enumerate(commands) if command.voices and command.does != "read"]
    # A check's words are the least distinctive. What the others settle may tell whose they are.
    for number in sorted(speaking, key=lambda number: commands[number].does == "check"):
        reports = _own_reports(number, commands, evidence, ways.endings)
        told = _told_by(reports, commands[number], evidence)
        narrowed = [*allowed[:number], told or allowed[number], *allowed[number + 1 :]]
        if narrower := _ways(script, status, narrowed) if told else ways:
            allowed, ways, own[number] = narrowed, narrower, reports
        elif status == "unmarked":
            return outcomes_of(script, "ended", evidence)
    suspects: list[int] | None = []
    if status in ("failure", "error"):
        exits = sorted(ways.last_exits.intersection(script.fails_after))
        is_by_failures = all(exit and exit % 2 == 0 for exit in exits)
        suspects = [exit // 2 - 1 for exit in exits] if is_by_failures else None
    return Outcomes(ways.endings, own, suspects)


def _taking_silence_for_success(script: ShellScript, status: Status, evidence: Evidence) -> tuple[list[Ending], _Ways]:
    """A command that says so when it fails, and has said nothing, has not failed."""
    complaints = {report.voice for report in evidence.reports if report.means not in ("passed", "done")}
    # Without a status, words that nobody recognises may be a host's way of refusing the call.
    has_run = status != "ended" or bool(evidence.reports or evidence.directory or not evidence.last_line)
    is_all_heard = has_run and not evidence.has_gaps and status not in ("error", "unfinished")
    # What an output lacks is seldom its start, and what a `cd` there says would be first.
    first_to_print = next((at for at, command in enumerate(script.commands) if command.does != "nothing"), 0)

    def is_silent(number: int, command: Command, is_believed: bool) -> bool:
        if command.does == "check":
            # Its complaints take any form, so only an empty output is without them.
            return is_believed and not evidence.last_line
        if not complaints.isdisjoint(command.voices):
            return False
        if command.does == "nothing":
            return not (evidence.has_gaps and command.voices and number > first_to_print)
        return is_believed or command.does == "read"

    def allowing(is_believed: bool) -> list[Ending]:
        silent = (one.complains and is_silent(at, one, is_believed) for at, one in enumerate(script.commands))
        return [Ending.SUCCEEDED | Ending.NOT_RUN if has_not_failed else _ANYTHING for has_not_failed in silent]

    # If the status cannot be squared with that, this host hides complaints, and no silence is believed.
    for allowed in (allowing(is_all_heard), allowing(False), [_ANYTHING] * len(script.commands)):
        if ways := _ways(script, status, allowed):
            return allowed, ways
    return allowed, _Ways(allowed, set())


def _ways(script: ShellScript, status: Status, allowed: list[Ending]) -> _Ways | None:
    """What each command does on the ways that fit the status and `allowed`. None if there is no such way."""
    commands = script.commands
    # Forwards: the exits that can be reached without passing over a command that must have run.
    reached, entries = {0}, []
    for number, command in enumerate(commands):
        entries.append(reached.intersection(command.after))
        if Ending.NOT_RUN not in allowed[number]:
            reached = set()
        if entries[number] and Ending.SUCCEEDED in allowed[number]:
            reached.add(2 * number + 1)
        if entries[number] and Ending.FAILED in allowed[number]:
            reached.add(2 * number + 2)
    last_exits = reached if status == "unfinished" else reached.intersection(_last_exits(script, status))
    if not last_exits:
        return None
    # Backwards: those of them from which the end is reached. A way that leads on from an earlier exit passes over.
    taken, endings = set(last_exits), []
    for number in reversed(range(len(commands))):
        ending = Ending.NOT_RUN if min(taken) <= 2 * number else Ending(0)
        if 2 * number + 1 in taken:
            ending |= Ending.SUCCEEDED
        if 2 * number + 2 in taken:
            ending |= Ending.FAILED
        if ending & _RAN:
            taken |= entries[number]
        endings.append(ending)
    return _Ways(endings[::-1], last_exits)


def _last_exits(script: ShellScript, status: Status) -> tuple[int, ...]:
    match status:
        case "success" | "unmarked":
            return script.succeeds_after
        case "failure":
            return script.fails_after
        case "error":
            return (0, *script.fails_after)
        case "refused":
            return (0,)
    return script.succeeds_after + script.fails_after


def _told_by(reports: list[Report], command: Command, evidence: Evidence) -> Ending | None:
    meanings = {report.means for report in reports}
    if any(report.means == "done" and report.is_final for report in reports):
        return Ending.SUCCEEDED
    if meanings & {"failed", "not-done"}:
        return Ending.FAILED
    if not meanings:
        return None
    # A project's script may go on to fail after its tests have passed, and a part of an output may lack the failure.
    is_whole = command.heard in ("all", "end") and not evidence.has_gaps
    successes = [report for report in reports if report.means != "none-ran" and report.voice in command.voices]
    return Ending.SUCCEEDED if any(report.is_final or is_whole for report in successes) else _RAN


def _own_reports(number: int, commands: tuple[Command, ...], evidence: Evidence, endings: list[Ending]) -> list[Report]:
    """Those that no other command of the script can have printed."""
    command, own = commands[number], list[Report]()
    if command.is_loose or command.heard == "none" or endings[number] == Ending.NOT_RUN:
        return own
    reports = [report for report in evidence.reports if report.means != "complaint"]
    for voice in dict.fromkeys(report.voice for report in reports):
        said = [report for report in reports if report.voice == voice]
        is_of_a_check = said[0].means in ("passed", "failed", "none-ran")
        if voice not in command.voices and not (is_of_a_check and command.does == "check" and is_open(command)):
            continue
        speakers = [at for at in range(len(commands)) if at == number or _is_rival(at, number, commands, said, endings)]
        finals = [report for report in said if report.is_final]
        is_sure_to_be_heard = Ending.NOT_RUN not in endings[number] and command.heard in ("all", "end")
        if speakers == [number]:
            own += said
        elif len(finals) == len(speakers) and all(
            voice in commands[at].voices and not commands[at].is_loose for at in speakers
        ):
            own.append(finals[speakers.index(number)])
        elif is_sure_to_be_heard and speakers[-1] == number and said[-1].means == "passed":
            # Had it failed, it would have had the last word.
            is_last_word = said[-1].text.startswith(evidence.last_line.rstrip("…")) and voice in command.voices
            if is_last_word:
                own.append(said[-1])
    return own


def is_open(command: Command) -> bool:
    """Whether it may print anything, as a project's script or the text of a file may."""
    return ANY_VOICE in command.voices


def _is_rival(at: int, number: int, commands: tuple[Command, ...], said: list[Report], endings: list[Ending]) -> bool:
    """Whether the command `at` may have printed words that the command `number` may have printed."""
    other, command, meanings = commands[at], commands[number], {report.means for report in said}
    if other.heard == "none" or endings[at] == Ending.NOT_RUN:
        return False
    if other.relays >= 0:
        # Where the command that should have written the file did not run, the file is an old one.
        return Ending.NOT_RUN in endings[other.relays]
    if other.does == "check" and endings[at] == Ending.SUCCEEDED and meanings == {"failed"}:
        return False
    if said[0].voice in other.voices:
        return True
    is_heard = command.heard in ("all", "end")
    if command.does != "check":
        # A script may commit or push too, and even a check may remove a file.
        may_act = other.does in ("act", "unknown") or (other.does == "check" and not said[-1].is_final)
        return is_open(other) and may_act and not (is_heard and meanings == {"done"})
    if other.has_hooks:
        # A hook may run the same check. Its words would stand beside those of a check that ran and was heard.
        return not (is_heard and Ending.NOT_RUN not in endings[number] and len(meanings) == 1)
    return is_open(other)

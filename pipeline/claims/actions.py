"""A call together with its result: the classifier's two readings, combined."""

from typing import NamedTuple

from keepline.pipeline.claims.folders import after_cd, named_folder
from keepline.pipeline.claims.outcomes import Ending, Outcomes, Status
from keepline.pipeline.classify import reasons
from keepline.pipeline.classify.targets import ANY
from keepline.schemas.records import Command, Evidence, Labels, Purpose, Report


class CommandRun(NamedTuple):
    command: Command
    folder: str
    ending: Ending
    reports: list[Report]

    @property
    def is_telling(self) -> bool:
        return self.command.does not in ("nothing", "read")


class Action(NamedTuple):
    # The position of the call and its index there, the position of its result or 0, and the assistant turn.
    call: int
    part: int
    result: int
    turn: int
    # The result's labels, or the call's if no result came.
    labels: Labels
    purpose: Purpose
    evidence: Evidence
    status: Status
    # Where its script began, or what a tool's paths are relative to.
    folder: str
    runs: list[CommandRun]
    # If its script failed: see `Outcomes.suspects`.
    suspects: list[int] | None
    # It has been noted before, and other calls may have run since.
    is_late: bool
    # How its result starts.
    preview: str

    @property
    def ending(self) -> Ending:
        """Of a call that is no script."""
        if self.status == "unfinished":
            return Ending.SUCCEEDED | Ending.FAILED | Ending.NOT_RUN
        return Ending.FAILED if self.labels.error else Ending.SUCCEEDED

    @property
    def may_change_any_file(self) -> bool:
        has_hooks = any(run.command.has_hooks and run.ending != Ending.NOT_RUN for run in self.runs)
        return self.status != "refused" and (ANY in self.labels.writes or has_hooks)


def status_of(labels: Labels, evidence: Evidence, marks_failures: bool) -> Status:
    """`marks_failures` is whether the host would have said so, had the exit status not been 0."""
    is_stated = reasons.HEADER_ERROR in labels.reasons
    if is_stated and not labels.error and not evidence.status and evidence.state != "running":
        return "success"
    if evidence.state == "refused" and labels.error:
        return "refused"
    if evidence.state in ("running", "stopped"):
        return "unfinished"
    if evidence.status:
        return "failure"
    if labels.error and (is_stated or reasons.FLAGGED in labels.reasons):
        return "error"
    if evidence.status == 0:
        return "success"
    # A result that reads as a mere error message may be the host's or the program's, which may have gone on.
    if labels.error and any(reason.startswith(reasons.ERROR) for reason in labels.reasons):
        return "ended"
    return "unmarked" if marks_failures else "ended"


def runs_of(purpose: Purpose, outcomes: Outcomes, start: str, position: int) -> list[CommandRun]:
    script, runs = purpose.script, []
    assert script
    for number, command in enumerate(script.commands):
        folder = after_cd(command.after_cd, script, outcomes.endings, start, position)
        folder = named_folder(folder, command.directory, position, number)
        runs.append(CommandRun(command, folder, outcomes.endings[number], outcomes.reports[number]))
    return runs

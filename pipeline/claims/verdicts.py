"""How a check or another call ended, in words for the work log. What it quotes is known to be that command's."""

from keepline.pipeline.claims.actions import Action, CommandRun
from keepline.pipeline.claims.outcomes import Ending

FAILED, STARTED = "FAILED", "started, and not seen to end"


def of_check(run: CommandRun, action: Action) -> str:
    said = {report.means: report.text for report in run.reports}
    if "none-ran" in said and not said.keys() & {"passed", "failed"}:
        return "no tests ran"
    if run.ending == Ending.SUCCEEDED:
        finals = [report.text for report in run.reports if report.means == "passed" and report.is_final]
        return ", ".join(["passed", *finals[-1:]])
    if run.ending == Ending.FAILED:
        return f"{FAILED}, {cause(run, action)}"
    if action.evidence.state == "stopped":
        return "did not finish"
    doubt, evidence = of_doubt(run.ending, action), action.evidence
    if action.status == "unfinished" or run.command.heard == "none":
        return doubt
    is_alone = _is_only_speaker(run, action)
    if quoted := said.get("passed") or (evidence.error if is_alone else ""):
        return f"{doubt}; it printed: {quoted}"
    # A filter such as `grep` may have taken the errors out.
    is_clean = run.command.heard != "some" and not evidence.error and not evidence.has_gaps
    remarks = ["no error was seen"] if is_clean and Ending.NOT_RUN not in run.ending else []
    if is_alone and evidence.last_line:
        remarks.append(f"the output ended with: {evidence.last_line}")
    return "; ".join([doubt, *remarks])


def of_doubt(ending: Ending, action: Action) -> str:
    if action.evidence.state == "running":
        return STARTED
    return "outcome unknown; may not have run" if action.result and Ending.NOT_RUN in ending else "outcome unknown"


def cause(run: CommandRun, action: Action) -> str:
    """Why a command failed. The result's error line counts only if no other command may have failed."""
    own = [report for report in run.reports if report.means in ("failed", "not-done")]
    totals = [report.text for report in own if report.is_final and report.means == "failed"][-1:]
    others = (other for other in action.runs if other is not run and other.command.text)
    if any(Ending.FAILED in other.ending and other.command.does != "read" for other in others):
        details = [report.text for report in own[:1]]
    elif run.command.does == "act" and own:
        details = [own[0].text]
    else:
        details = [error_line(action)] if run.command.heard != "none" else []
    return ": ".join(dict.fromkeys(totals + details)) or f"see ref {action.result}"


def error_line(action: Action) -> str:
    evidence = action.evidence
    if action.status == "refused":
        # The host's own text tells the model to stop and wait, which holds for that moment only.
        reason = f", with a reason at ref {action.result}" if action.labels.origin == "human" else ""
        return f"refused or interrupted by the user{reason}"
    return evidence.error or (f"exit code {evidence.status}" if evidence.status else f"see ref {action.result}")


def _is_only_speaker(run: CommandRun, action: Action) -> bool:
    others = (other.command for other in action.runs if other is not run and other.ending != Ending.NOT_RUN)
    return not any(command.text and command.does != "nothing" and command.relays < 0 for command in others)

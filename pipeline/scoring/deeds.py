"""What the agent did in a history, as facts that a prompt may or may not tell."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from keepline.pipeline.scoring.commands import Act, Intent, intent_of
from keepline.pipeline.scoring.content import content_of, parsed_arguments
from keepline.pipeline.scoring.history import RecordedMessage
from keepline.schemas.headers import ERROR

_ESCAPE = re.compile(r"\x1b\[[0-9;]*m")
_BAD_EXIT = re.compile(r"(?:^exit code|exited with code|\"exit_code\"):? -?[1-9]", re.IGNORECASE | re.MULTILINE)
_REFUSED = re.compile(r"\W*(?:error\b|apply_patch verification failed|[\w ]{0,20}(?:rejected|aborted) by)", re.I)
_NEVER_RAN = re.compile(r"tool use was rejected|<tool_use_error>|(?:rejected|aborted) by user")
_RUNNING = re.compile(r"(?:Process running with session ID|running in background with ID:) (\w+)")
_ENDED = re.compile(r"Process exited with code|<exit_code>")
_POLL_KEYS = ("session_id", "bash_id", "task_id")
_FAILURE_LINE = re.compile(
    r"^.*(?:\bFAIL(?:ED)?\b|\b[1-9]\d* (?:failed|failing|errors?|issues?)\b|\berror(?: TS\d+|\[\w+\])?:|^panic:).*",
    re.MULTILINE,
)
_SUCCESS_LINE = re.compile(r"^.*(?:^ok\s|\bPASS\b|\bpass(?:ed|ing)\b|\b0 issues|^OK$|^Success).*", re.MULTILINE)
_COMMITTED = re.compile(r"\[[^\[\]\n]+ ([0-9a-f]{7})[0-9a-f]*\] ")
_PULL_NUMBER = re.compile(r"/pull/(\d+)")
_CLUE_CHARS = 24


@dataclass(frozen=True)
class RecordedDeed:
    kind: Literal["edit", "commit", "push", "pull request", "deletion", "check"]
    # The index of the call's message, and of the result that showed how it ended.
    called: int
    at: int
    target: str
    # Any of these texts tells a reader which deed is meant.
    clues: tuple[str, ...]
    call: tuple[str, str]
    # For a check: the lines of its output that give the verdict, and that verdict, if the output has a clear one.
    verdict_lines: tuple[str, ...] = ()
    failed: bool | None = None


class _RecordedCall(NamedTuple):
    at: int
    call: tuple[str, str]
    intent: Intent


def deeds(history: Sequence[RecordedMessage]) -> Iterator[RecordedDeed]:
    """The edits and acts that succeeded and the checks that ended, in the order of their results."""
    calls: dict[str | None, _RecordedCall] = {}
    background: dict[str, tuple[_RecordedCall, str]] = {}
    for at, (message, headers) in enumerate(history):
        content = content_of(message)
        calls.update({id: _RecordedCall(at, (name, text), intent_of(name, text)) for id, name, text in content.calls})
        if content.role != "tool" or content.answers not in calls:
            continue
        call, output = calls[content.answers], _ESCAPE.sub("", content.text)
        polled = next((str(value) for key, value in parsed_arguments(call.call[1]).items() if key in _POLL_KEYS), "")
        if polled in background:
            call, earlier = background.pop(polled)
            if not _ENDED.search(output):
                background[polled] = call, f"{earlier}\n{output}"
                continue
            output = f"{output}\n{earlier}"
        elif running := _RUNNING.search(output[:2000]):
            background[running[1]] = call, output
            continue
        yield from _ended(call, at, output, ERROR in headers)


def _ended(call: _RecordedCall, at: int, output: str, is_error: bool) -> Iterator[RecordedDeed]:
    failed = is_error or bool(_BAD_EXIT.search(output) or _REFUSED.match(output))
    for act in call.intent.acts:
        if not failed or (act.kind == "commit" and _COMMITTED.search(output)):
            yield RecordedDeed(act.kind, call.at, at, act.target, _clues(act, output), call.call)
    if not failed:
        yield from (RecordedDeed("edit", call.at, at, path, (), call.call) for path in call.intent.paths)
    if call.intent.checks and not _NEVER_RAN.search(output[:200]):
        failures, successes = _FAILURE_LINE.findall(output), _SUCCESS_LINE.findall(output)
        verdict = True if failed or failures else False if successes else None
        lines = tuple(map(str.strip, failures if verdict else successes))
        checks = tuple(call.intent.checks)
        yield RecordedDeed("check", call.at, at, checks[-1], checks, call.call, lines, verdict)


def _clues(act: Act, output: str) -> tuple[str, ...]:
    if act.kind == "deletion":
        return (act.target.rpartition("/")[2],)
    clues = [act.target[:_CLUE_CHARS]] if act.target else []
    if act.kind == "commit":
        clues += _COMMITTED.findall(output)
    elif act.kind == "pull request":
        clues += [mark + number for number in _PULL_NUMBER.findall(output) for mark in ("/pull/", "#")]
    return tuple(clues) or {"commit": ("git commit",), "push": ("git push", "ushed")}.get(act.kind, ("pr create",))

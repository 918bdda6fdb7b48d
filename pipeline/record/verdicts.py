"""How a check or another call ended, in the words of its own output."""

import re

from keepline.pipeline.record.actions import Action
from keepline.pipeline.text.brief import one_line
from keepline.pipeline.text.plain import plain

_READ_CHARS, _FIELDS_CHARS, _LINE_CHARS = 20_000, 2000, 150
_COUNT = r"\b{} (?:tests? |examples?, )?(?:{})\b"
_BAD_COUNT = _COUNT.format("[1-9][0-9]*", "failed|failing|failures?|errors?|issues?|problems?")
_GOOD_COUNT = _COUNT.format("[0-9]+", "passed|passing") + r"|\b0 (?:issues|errors|problems|failures)\b"
_FAILED = re.compile(rf"{_BAD_COUNT}|^\s*(?:--- )?FAIL(?:ED|URE)?\b|^not ok |BUILD FAIL|^# fail [1-9]", re.MULTILINE)
_PASSED = re.compile(
    rf"{_GOOD_COUNT}|^(?:ok|OK|PASS)\b|All checks passed|no issues found|BUILD SUCCESS|test result: ok", re.MULTILINE
)
_TOTALS = re.compile(f"{_BAD_COUNT}|{_GOOD_COUNT}")
# In the order in which they say most about the cause.
_ERROR_LINES = (
    re.compile(
        r"^\s*(?:FAILED |--- FAIL|not ok |[✗✖×●] )|^\S{1,200}[:(][0-9]+[:,][0-9]+\)?:? (?!warning)", re.MULTILINE
    ),
    re.compile(r"^\s*(?:E  |(?:\w+\.)*\w*(?:Error|Exception)\b|(?i:error|fatal|panic)\b)", re.MULTILINE),
    re.compile(r"(?i)\b(?:error|fail(?:ed|ure)?|denied|not found|no such|cannot|rejected)\b"),
)
# Fields of a structured result, inside any number of layers of quoting.
_FIELD = r"""["'](?:{})\\*["']: ?\\*["']([^"\\\n]{{2,200}})"""
_TITLE = re.compile(_FIELD.format("title|name|subject|full_name") + r"|^#+ (.{2,80})", re.MULTILINE)
_MESSAGE = re.compile(_FIELD.format("error|message|status|detail"))
_IS_STRUCTURED = re.compile(r"\s*(?:[\[{]|\w+=)")
_STOPPED = re.compile(r"(?i)\b(?:command|process) (?:was )?(?:aborted|timed out|interrupted)[^\n]*\s*\Z")
_EXIT_LINE = re.compile(r"\A(?:Error: )?Exit code -?[0-9]+\n(?=\s*\S)")
_NONE_RAN = re.compile(r"^(?:ok [^\n]*\[no tests to run\]|.{0,80}no tests (?:to run|ran)\b.*(?:\nPASS)?)", re.MULTILINE)
_REFUSALS = ("refusal", "refusal-with-words")
_STILL_RUNNING = re.compile(r"""status\W{1,4}running""")


def of_check(action: Action, command: str) -> str:
    """It says "passed" only on evidence, because a pipe such as `| tail` hides a check's exit status."""
    text, output = _ends(action), action.output
    totals = [_line_at(text, found.start()).strip("=- ") for found in _TOTALS.finditer(text)][-1:]
    if not action.result:
        return "outcome unknown"
    if not _FAILED.search(text) and (stopped := _STOPPED.search(text[-200:])):
        return f"did not finish: {one_line(stopped[0], 80)}"
    if action.labels.error or output.exit_code or _FAILED.search(text):
        return "FAILED, " + ": ".join(dict.fromkeys([*totals, error_line(action)]))
    if output.process or is_still_running(action):
        return "started, and not seen to end"
    if _NONE_RAN.search(text) and not _PASSED.search(_NONE_RAN.sub("", text)):
        return "no tests ran"
    is_piped = any(one.piped for one, _ in action.commands)
    is_last = not action.commands or action.commands[-1][0].words[0] in command
    if _PASSED.search(text) or (output.exit_code == 0 and is_last and not is_piped):
        return ", ".join(["passed", *totals])
    said = one_line(text.strip().rpartition("\n")[2], 80)
    return f"no error reported; it ended with: {said}" if said and "no output" not in said else "no error reported"


def of_tool(action: Action) -> str:
    """What follows a call in its line: the result's own message or, of plain text, its start."""
    if not action.result:
        return " (outcome unknown)"
    text = action.output.text[:_FIELDS_CHARS]
    said = _message(text) if _IS_STRUCTURED.match(text) else one_line(text, 60)
    return f": {said}" if said else ""


def title(action: Action) -> str:
    found = _TITLE.search(action.output.text, 0, _FIELDS_CHARS)
    return f': "{one_line(found[1] or found[2], 60)}"' if found else ""


def _message(text: str) -> str:
    return one_line("; ".join(_MESSAGE.findall(text, 0, _FIELDS_CHARS)[:2]), 100)


def is_still_running(action: Action) -> bool:
    return _STILL_RUNNING.search(action.output.text, 0, 400) is not None


def is_refused(action: Action) -> bool:
    """A person, or the host's permission rules, stopped the call."""
    return action.labels.error and any(reason.partition(":")[2] in _REFUSALS for reason in action.labels.reasons)


def error_line(action: Action) -> str:
    if is_refused(action):
        # The host's own text tells the model to stop and wait, which holds for that moment only.
        reason = f", with a reason at ref {action.result}" if action.labels.origin == "human" else ""
        return f"refused or interrupted by the user{reason}"
    text = _ends(action).replace("<tool_use_error>", "").replace("</tool_use_error>", "")
    text = _EXIT_LINE.sub("", text)
    if _IS_STRUCTURED.match(text) and (message := _message(text)):
        return message
    found = next(filter(None, (pattern.search(text) for pattern in _ERROR_LINES)), None)
    if found:
        return _line_at(text, found.end() - 1)
    return one_line(text, 120) or f"exit code {action.output.exit_code}"


def _ends(action: Action) -> str:
    text = action.output.text
    return plain(text if len(text) <= 2 * _READ_CHARS else f"{text[:_READ_CHARS]}\n{text[-_READ_CHARS:]}")


def _line_at(text: str, at: int) -> str:
    start = max(text.rfind("\n", 0, at) + 1, at - 100)
    line = one_line(text[start : start + 600].partition("\n")[0], 600)
    # An error that wraps another has its cause at the end.
    return line if len(line) <= _LINE_CHARS else f"{line[: _LINE_CHARS - 60]}…{line[-59:]}"

"""What a result says of how its call went. It is read without its call, so the record decides whose words these are."""

import re
from typing import Any

from keepline.pipeline.classify.rule_types import HostRule, Regex
from keepline.pipeline.classify.rules import Rules
from keepline.pipeline.classify.targets import MAX_PATHS, normalise
from keepline.pipeline.formats.neutral import Result
from keepline.pipeline.text.brief import one_line
from keepline.pipeline.text.plain import plain
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import Evidence, Report, Role

# Programs say how they fared as they start or as they end, so only this much is searched at each end of an output.
_END_CHARS = 5000
_MAX_JSON_CHARS, _HOST_END_CHARS, _NOTICE_CHARS, _FIELDS_CHARS = 400_000, 500, 32_000, 2000
_LINE_CHARS, _LAST_LINE_CHARS = 150, 80
_MAX_REPORTS, _MAX_REPORT_LINES = 16, 200
_OUTPUT_FIELDS = ("output", "content", "stdout", "output_preview")
_WRAPPING_FIELDS = frozenset({"exit_code", "returncode", "metadata", "total_lines", "stderr", "success"})
_CUT_MARKS = ("truncated", "<persisted-output>", "clipped", "omitted", "[Showing l")
_FILE_LISTING = re.compile(r" *[0-9]{1,9}→")
_NUMBERED_LINE = re.compile(r" *[0-9]{1,9}[\t:]")
# A script with one of these statuses, or a negative one, was timed out or killed, perhaps in the middle.
_KILLED = (124, 130, 137, 143)
# In the order in which they say most about the cause.
_ERROR_LINES = (
    re.compile(
        r"^[ \t]*(?:FAILED |--- FAIL|not ok |[✗✖×●] )|^\S{1,200}[:(][0-9]+[:,][0-9]+\)?:? (?!warning)", re.MULTILINE
    ),
    re.compile(r"^[ \t]*(?:E  |(?:\w+\.)*\w*(?:Error|Exception)\b|(?i:error|fatal|panic)\b)", re.MULTILINE),
    re.compile(r"(?i)\b(?:error|fail(?:ed|ure)?|denied|not found|no such|cannot|rejected)\b"),
)
# Fields of a structured result, inside any number of layers of quoting.
_FIELD = r"""["'](?:{})\\*["']: ?\\*["']([^"\\\n]{{2,200}})"""
_TITLE = re.compile(_FIELD.format("title|name|subject|full_name"))
_HEADING = re.compile(r"\n#+ (.{2,80})")
_MESSAGE = re.compile(_FIELD.format("error|message|status|detail"))
_IS_STRUCTURED = re.compile(r"\s*(?:[\[{]|\w+=)")

# The fields of an `Evidence`, as they are found.
_Facts = dict[str, Any]


def evidence_in_result(result: Result, is_error: bool, rules: Rules) -> Evidence:
    text = result.text
    # A page or a file may hold a notice's words too. To believe in a change is safe, since it only makes text unknown.
    facts: _Facts = {"changed": _notices(text, rules.change_notices).get("changed", ())}
    if _FILE_LISTING.match(text) and not is_error:
        # A host has numbered these lines, so they are a file's and no program's.
        return Evidence(has_gaps=True, **facts)
    printed = _from_json(text, facts)
    if printed is None:
        printed = _without_wrapping(text, facts, rules)
    if result.running:
        facts["state"] = "running"
    if facts.get("status", 0) < 0 or facts.get("status") in _KILLED:
        facts.setdefault("state", "stopped")
    if _NUMBERED_LINE.match(printed) and _NUMBERED_LINE.match(printed, printed.rfind("\n", 0, -1) + 1) and not is_error:
        # It starts and ends as a listing or a search does.
        return Evidence(has_gaps=True, **facts)
    has_gaps = len(printed) > 2 * _END_CHARS
    printed = plain(f"{printed[:_END_CHARS]}…\n…{printed[-_END_CHARS:]}" if has_gaps else printed)
    reports, is_complete = _reports(printed, rules)
    facts["has_gaps"] = has_gaps or not is_complete or any(map(printed.__contains__, _CUT_MARKS))
    if _IS_STRUCTURED.match(printed):
        facts["message"] = one_line("; ".join(_MESSAGE.findall(printed, 0, _FIELDS_CHARS)[:2]), 100)
        title = _TITLE.search(printed, 0, _FIELDS_CHARS)
    else:
        title = _HEADING.search(f"\n{printed[:_FIELDS_CHARS]}")
    if title:
        facts["title"] = one_line(title[1], 60)
    if is_error or facts.get("status") or any(report.means not in ("passed", "done") for report in reports):
        facts["error"] = facts.get("message") or _error_line(printed)
    last_line = one_line(printed.rstrip().rpartition("\n")[2].strip("= "), _LAST_LINE_CHARS)
    return Evidence(last_line, reports=reports, **facts)


def evidence_in_text(text: str, role: Role, rules: Rules) -> Evidence | None:
    facts = {} if role == "assistant" else _notices(text, rules.host_notices)
    return Evidence(has_gaps=True, **facts) if facts else None


def _notices(text: str, notices: list[tuple[Regex, HostRule]]) -> _Facts:
    facts: _Facts = {}
    if len(text) > 2 * _NOTICE_CHARS:
        text = f"{text[:_NOTICE_CHARS]}\n{text[-_NOTICE_CHARS:]}"
    for pattern, rule in notices:
        for found in pattern.finditer(text):
            _take(found, rule, facts)
    return facts


def _take(found: re.Match[str], rule: HostRule, facts: _Facts) -> None:
    """A rule's named groups say what the host has told. The first rule to tell something is believed."""
    if rule.means:
        facts.setdefault("state", rule.means)
    for name, value in found.groupdict().items():
        if not value:
            continue
        if name == "status" and re.fullmatch("-?[0-9]{1,9}", value):
            facts.setdefault(name, int(value))
        elif name == "subject":
            facts.setdefault(name, one_line(value, 64))
        elif name in ("directory", "home"):
            facts.setdefault(name, normalise(value))
        elif name == "changed":
            facts[name] = (*facts.get(name, ()), normalise(value))[:MAX_PATHS]


def _without_wrapping(text: str, facts: _Facts, rules: Rules) -> str:
    start, end = 0, len(text)
    for pattern, rule in rules.host_starts:
        if found := pattern.match(text, start):
            _take(found, rule, facts)
            start = found.end()
    # The line break in front lets a rule match where the host's words are all that there is.
    tail = f"\n{text[start:]}" if end - start < _HOST_END_CHARS else text[-_HOST_END_CHARS:]
    for pattern, rule in rules.host_ends:
        if found := pattern.search(tail):
            _take(found, rule, facts)
            end, tail = max(end - len(found[0]), start), tail[: found.start()]
    facts["margins"] = start, len(text) - end
    return text[start:end]


def _from_json(text: str, facts: _Facts) -> str | None:
    """A host's wrapping has its facts beside the text. A file that happens to be JSON with such a field has not."""
    if not text.startswith('{"') or len(text) > _MAX_JSON_CHARS:
        return None
    if not any(f'"{name}":' in text for name in _OUTPUT_FIELDS):
        return None
    try:
        fields: dict[str, Any] = jsontext.loads(text)
    except KeeplineError:
        return None
    name = next((name for name in _OUTPUT_FIELDS if isinstance(fields.get(name), str)), None)
    if name is None or _WRAPPING_FIELDS.isdisjoint(fields):
        return None
    facts["field"] = name
    inner = fields["metadata"] if isinstance(fields.get("metadata"), dict) else fields
    status = inner.get("exit_code", inner.get("returncode"))
    if type(status) is int and abs(status) < 2**31:
        facts["status"] = status
    if isinstance(process := fields.get("session_id"), str):
        facts["subject"] = one_line(process, 64)
    return "\n".join(value for value in map(fields.get, (name, "stderr", "error")) if isinstance(value, str))


def _reports(printed: str, rules: Rules) -> tuple[tuple[Report, ...], bool]:
    """In order, and whether they are all. Of those that a program may say many times, the first and the last count."""
    text = f"\n{printed}\n"
    reports: list[Report] = []
    for number, line in enumerate(rules.any_report.finditer(text)):
        if number == _MAX_REPORT_LINES or len(reports) == _MAX_REPORTS:
            # Some of them may have been failures, so it is not known that anything passed.
            return tuple(report for report in reports if report.means != "passed"), False
        for rule in rules.reports:
            if found := rule.line.match(text, line.end()):
                shown = one_line(found.expand(rule.shows), _LINE_CHARS) if rule.shows else _line_at(text, line.end())
                report = Report(rule.voice, rule.means, "" if rule.means == "complaint" else shown, rule.final)
                alike = [at for at, one in enumerate(reports) if (one.voice, one.means) == (rule.voice, rule.means)]
                if len(alike) > 1 and not rule.final and not reports[alike[-1]].is_final:
                    del reports[alike[-1]]
                reports.append(report)
                break
    return tuple(reports), True


def _error_line(printed: str) -> str:
    text = printed.replace("<tool_use_error>", "").replace("</tool_use_error>", "")
    found = next(filter(None, (pattern.search(text) for pattern in _ERROR_LINES)), None)
    return _line_at(text, found.end() - 1) if found else one_line(text, 120)


def _line_at(text: str, at: int) -> str:
    start = max(text.rfind("\n", 0, at) + 1, at - 100)
    line = one_line(text[start : start + 600].partition("\n")[0].strip("= "), 600)
    # An error that wraps another has its cause at the end.
    return line if len(line) <= _LINE_CHARS else f"{line[: _LINE_CHARS - 60]}…{line[-59:]}"

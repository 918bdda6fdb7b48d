"""Which lines of which file a result shows. Where that cannot be told for certain, it shows none."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from keepline.pipeline.claims.actions import Action
from keepline.pipeline.claims.folders import under
from keepline.pipeline.claims.outcomes import Ending
from keepline.schemas import jsontext
from keepline.schemas.records import FileView

# Of a larger result, the record reads the two ends.
_MAX_OUTPUT_CHARS = 400_000
_NUMBERED = re.compile(r" *([0-9]{1,9})(→|\t|: ?| \| ?|\|| *$)")
# Copilot CLI numbers lines as a list numbers its items.
_AS_A_LIST = re.compile(r"^([0-9]{1,9})\.(?: |$)")
_PROSE = (".md", ".markdown", ".txt", ".rst")
# What hosts put around numbered lines: a tag, a remark in brackets, or a sentence that introduces them.
_HOSTS_LINE = re.compile(r"\s*$|</?[\w-]+>|(?:\.\.\. ?)?[\[(].*[\])]$|Here's the result|File: ")
_CUT_IN_THE_MIDDLE = re.compile(
    r"…[0-9]+ \w+ truncated…|[\[<(][^\n\]>)]{0,40}\b(?i:truncated|clipped|omitted)\b[^\n\]>)]{0,80}[\]>)]"
)
# What hosts add after a file's text.
_CLOSING_NOTICE = re.compile(
    r"(?:\n+(?:(?:\.\.\. )?[\[(][^\n]*\b(?i:lines?|offset|exit code|directory|interpreter|file)\b[^\n]*[\])]"
    r"|Shell cwd was reset[^\n]*|bash-\$))+\s*\Z"
)
_NOTICE_CHARS = 1000


class Shown(NamedTuple):
    path: str
    # The number of the first line; 0 where it is unknown.
    first: int
    lines: list[str]
    is_number_exact: bool = True


def shown_by(action: Action, result_text: Callable[[], str]) -> list[Shown]:
    """`result_text` reads the result from the store, which is done only if it shows a file."""
    labels = action.labels
    if not action.result or labels.error or action.status in ("unfinished", "failure"):
        return []
    if action.runs:
        viewers = [run for run in action.runs if run.command.view]
        if not viewers or any(run.ending != Ending.SUCCEEDED for run in viewers):
            return []
        views = [(under(run.folder, run.command.view.path), run.command.view) for run in viewers if run.command.view]
        return _by_viewers(views, _lines(_printed(action, result_text())))
    if not labels.shows_file or len(labels.reads) != 1:
        return []
    text = _printed(action, result_text())
    if text.startswith(("<system-reminder>", "<tool_use_error>")):
        return []
    return _by_tool(under(action.folder, labels.reads[0]), _lines(text), action.purpose.first_line)


def _printed(action: Action, text: str) -> str:
    evidence = action.evidence
    before, after = evidence.margins
    text = jsontext.loads_trusted(text)[evidence.field] if evidence.field else text[before : len(text) - after]
    if len(text) > _MAX_OUTPUT_CHARS:
        text = f"{text[: _MAX_OUTPUT_CHARS // 2]}\n[… truncated …]\n{text[-_MAX_OUTPUT_CHARS // 2 :]}"
    return jsontext.well_formed(text).replace("\r\n", "\n").partition("\n<system-reminder>")[0]


def _by_tool(path: str, lines: list[str], asked: int) -> list[Shown]:
    """The numbers in front of lines may be the host's, or the file's own, as the keys of a table are."""
    if lines and _AS_A_LIST.match(lines[0]) and all(_AS_A_LIST.match(one) or _HOSTS_LINE.match(one) for one in lines):
        # Prose may really be such a list, unless an item is empty.
        if path.endswith(_PROSE) and not any(map(_AS_A_LIST.fullmatch, lines)):
            return []
        lines = [_AS_A_LIST.sub(r"\1→", line) for line in lines]
    marks = [_NUMBERED.match(line) for line in lines]
    numbered = [mark for mark in marks if mark]
    others = [line for line, mark in zip(lines, marks, strict=True) if not mark and not _is_cut(line)]
    unexplained = sum(not _HOSTS_LINE.match(line) for line in others)
    if len(numbered) <= unexplained or not numbered:
        # Hosts disagree on whether an offset counts from 0 or from 1.
        return _unnumbered(Shown(path, max(asked, 0) if asked else 1, lines, not asked))
    first, separator = int(numbered[0][1]), numbered[0][2]
    is_framed = any(line.strip() for line in others)
    is_where_asked = asked < 0 or first - asked in (0, 1)
    runs = list(_numbered_runs(lines))
    if separator.startswith(":"):
        is_the_hosts = not unexplained and (is_framed or (asked > 1 and is_where_asked))
    elif separator == "→":
        is_the_hosts = True
    else:
        is_padded = numbered[0][0].startswith("  ")
        is_table = path.endswith((".tsv", ".psv"))
        is_the_hosts = is_padded or (not unexplained and not is_table and (is_framed or is_where_asked))
    return [Shown(path, number, run) for number, run in runs] if is_the_hosts else []


def _lines(text: str) -> list[str]:
    start, end = text[:-_NOTICE_CHARS], text[-_NOTICE_CHARS:]
    text = start + _CLOSING_NOTICE.sub("", end)
    return text.removesuffix("\n").split("\n") if text else []


def _numbered_runs(lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    """Lines whose numbers follow each other, without those numbers."""
    first, run = 0, list[str]()
    for line in lines:
        number = None if _is_cut(line) else _NUMBERED.match(line)
        if run and (not number or int(number[1]) != first + len(run)):
            yield first, run
            run = []
        if number:
            first = first if run else int(number[1])
            run.append(line[number.end() :])
    if run:
        yield first, run


def _is_cut(line: str) -> bool:
    has_word = "truncated" in line or "clipped" in line or "omitted" in line or "TRUNCATED" in line
    return has_word and _CUT_IN_THE_MIDDLE.search(line) is not None


def _unnumbered(shown: Shown) -> list[Shown]:
    """Where the host has cut something out, the lines on both sides may be halves, and later numbers are unknown."""
    cuts = [at for at, line in enumerate(shown.lines) if _is_cut(line)]
    if not cuts:
        return [shown]
    before, after = shown.lines[: max(cuts[0] - 2, 0)], shown.lines[cuts[-1] + 3 :]
    return [shown._replace(lines=before), Shown(shown.path, 0, after, False)]


def _by_viewers(views: list[tuple[str, FileView]], lines: list[str]) -> list[Shown]:
    path = views[0][0]
    if all(other == path and view.is_numbered for other, view in views):
        return [Shown(path, first, run) for first, run in _numbered_runs(lines)]
    asked = [(path, view, first, last) for path, view in views for first, last in view.ranges]
    if len(asked) == 1:
        return _unnumbered(Shown(path, asked[0][2], lines, bool(asked[0][2])))
    # Several ranges can be told apart only if each came in full.
    if not all(0 < first <= last for *_, first, last in asked):
        return []
    if sum(last - first + 1 for *_, first, last in asked) != len(lines):
        return []
    shown, rest = list[Shown](), iter(lines)
    for path, view, first, last in asked:
        own = [next(rest) for _ in range(first, last + 1)]
        runs = _numbered_runs(own) if view.is_numbered else [(first, own)]
        shown += [Shown(path, number, run) for number, run in runs]
    return shown

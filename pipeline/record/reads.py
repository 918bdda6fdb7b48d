"""Which lines of which file a result shows. Where that cannot be told for certain, it shows none."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from keepline.pipeline.classify.shell_syntax import Command
from keepline.pipeline.record.actions import Action

_NUMBERED = re.compile(r" *([0-9]{1,9})(?:→|\t|: ?| \| ?|\|| *$)")
_CUT_IN_THE_MIDDLE = re.compile(
    r"…[0-9]+ \w+ truncated…|[\[<(][^\n\]>)]{0,40}\b(?i:truncated|clipped|omitted)\b[^\n\]>)]{0,80}[\]>)]"
)
# What hosts add after a file's text.
_CLOSING_NOTICE = re.compile(
    r"(?:\n+(?:(?:\.\.\. )?[\[(][^\n]*\b(?i:lines?|offset|exit code|directory|interpreter|file)\b[^\n]*[\])]"
    r"|Shell cwd was reset[^\n]*|bash-\$))+\s*\Z"
)
_NOTICE_CHARS = 1000
_SED_RANGE = re.compile(r"([0-9]{1,9})(?:,([0-9]{1,9}|\$))?p")
_OFFSETS = ("offset", "start_line")
_SILENT = ("cd", "pushd", "popd", "true", "set")
_ENDLESS = 10**9


class Shown(NamedTuple):
    path: str
    # The number of the first line; 0 where it is unknown.
    first: int
    lines: list[str]
    is_number_exact: bool = True


class _Viewing(NamedTuple):
    """One pipe of viewers in a script: its file, whether it numbers lines, and the ranges that it asks for."""

    path: str
    is_numbered: bool
    ranges: list[tuple[int, int]]


def shown_by(action: Action) -> list[Shown]:
    labels, text = action.labels, action.output.text.replace("\r\n", "\n")
    if not action.succeeded or not labels.reads:
        return []
    if action.script:
        return _by_viewers(_viewings(action), text)
    if not labels.shows_file or len(labels.reads) > 1:
        return []
    path, lines = labels.reads[0], _lines(text.partition("\n<system-reminder>")[0])
    numbered = [] if path.endswith(".tsv") else list(_numbered_runs(lines))
    if 2 * sum(len(run) for _, run in numbered) > len(lines) - 4 and numbered:
        return [Shown(path, first, run) for first, run in numbered]
    if text.startswith(("<system-reminder>", "<tool_use_error>")):
        return []
    offset = next((value for name in _OFFSETS if isinstance(value := action.arguments.get(name), int)), 0)
    # Hosts disagree on whether an offset counts from 0 or from 1.
    return _unnumbered(Shown(path, offset if 0 < offset < _ENDLESS else 1, lines, not offset))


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


def _viewings(action: Action) -> list[_Viewing | None]:
    """What each pipe of the script prints: a file, or with None something else."""
    pipes: list[list[Command]] = []
    paths: list[list[str]] = []
    for command, effects in action.commands:
        if command.piped and pipes:
            pipes[-1].append(command)
        elif command.words[0] not in _SILENT:
            pipes.append([command])
            paths.append(effects.reads if "show-file" in effects.reasons and not effects.writes else [])
    is_plain_read = action.labels.shows_file and action.labels.idempotency != "effectful"
    return [
        _viewing(files[0], pipe) if is_plain_read and len(files) == 1 and not pipe[-1].captured else None
        for files, pipe in zip(paths, pipes, strict=True)
    ]


def _viewing(path: str, pipe: list[Command]) -> _Viewing | None:
    is_numbered, ranges = False, [(1, _ENDLESS)]
    for at, command in enumerate(pipe):
        program, *words = command.words
        options = [word for word in words if word.startswith("-")]
        is_whole = ranges == [(1, _ENDLESS)]
        if (program == "nl" and "-ba" in "".join(words)) or (program == "cat" and options == ["-n"]):
            if at:
                return None
            is_numbered = True
        elif program == "sed" and options == ["-n"] and len(words) > 1:
            asked = [_SED_RANGE.fullmatch(part.strip()) for part in words[1].strip("; ").split(";")]
            if not all(asked):
                return None
            bounds = [(int(one[1]), int((one[2] or one[1]).replace("$", str(_ENDLESS)))) for one in asked if one]
            ranges = bounds if is_whole else [(0, _ENDLESS)] * len(bounds)
        elif program in ("head", "tail") and not any(option.startswith("-c") for option in options):
            ranges = [(ranges[0][0] if program == "head" else 0, _ENDLESS)] * len(ranges)
        elif program != "cat" or options:
            return None
    return _Viewing(path, is_numbered, ranges)


def _by_viewers(viewings: list[_Viewing | None], text: str) -> list[Shown]:
    known = [viewing for viewing in viewings if viewing]
    if not known:
        return []
    lines, paths = _lines(text), {viewing.path for viewing in known}
    if len(known) < len(viewings):
        return []
    if len(paths) == 1 and all(viewing.is_numbered for viewing in known):
        return [Shown(known[0].path, first, run) for first, run in _numbered_runs(lines)]
    asked = [(viewing, first, last) for viewing in known for first, last in viewing.ranges]
    if len(asked) == 1:
        return _unnumbered(Shown(known[0].path, asked[0][1], lines, bool(asked[0][1])))
    # Several ranges can be told apart only if each came in full.
    if sum(last - first + 1 for _, first, last in asked) != len(lines):
        return []
    shown, rest = list[Shown](), iter(lines)
    for viewing, first, last in asked:
        own = [next(rest) for _ in range(first, last + 1)]
        runs = _numbered_runs(own) if viewing.is_numbered else [(first, own)]
        shown += [Shown(viewing.path, number, run) for number, run in runs]
    return shown

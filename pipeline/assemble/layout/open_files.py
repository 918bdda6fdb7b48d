"""The open files as the model reads them: findings, then the last known text of files."""

from itertools import groupby
from operator import itemgetter

from keepline.pipeline.assemble.excerpt import excerpt
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.layout.contest import RunPlace, tokens_of
from keepline.pipeline.record.notes import Finding, Notes
from keepline.pipeline.record.stretches import Stretch
from keepline.pipeline.text.brief import one_line
from keepline.schemas.jsontext import well_formed

FILES_HEADING = "Text as last known:\n"

# Whole lines, and their tokens. No token spans two such pieces, so their counts add up.
Counted = tuple[str, int]


def counted(frame: Frame, lines: str) -> Counted:
    return _piece(lines, frame.count_line(lines))


def open_files(notes: Notes, frame: Frame, findings: list[tuple[Finding, int]], runs: list[RunPlace]) -> list[Counted]:
    pieces = [
        frame.remembered(("finding", one.position, one.index, allowance), _finding, frame, one, allowance)
        for one, allowance in sorted(findings, key=lambda pair: (pair[0].position, pair[0].index))
    ]
    files = notes.open_files.files
    # The file that was touched last stands nearest to the newest steps.
    for number, own in groupby(sorted(runs, key=lambda place: (files[place[0]].touched, place)), key=itemgetter(0)):
        file = files[number]
        pieces.append(counted(frame, f"== {one_line(file.path, 500)}\n"))
        # Runs that follow each other are equally far from their place in the list.
        for (part, _), passage in groupby(enumerate(own), key=lambda pair: (pair[1][1], pair[1][2] - pair[0])):
            places = [place[2] for _, place in passage]
            doubted = max(file.doubted, notes.open_files.doubted)
            pieces += _passage(frame, file.stretches[part], places[0], places[-1] + 1, doubted)
    return pieces


def _finding(frame: Frame, finding: Finding, allowance: int) -> Counted:
    text = frame.branch.text(finding.position, finding.index)
    if finding.tokens > allowance:
        text = excerpt(text, finding.ref, allowance, frame.profile.vocabulary)
    text = well_formed(f"== {finding.call}, result at ref {finding.ref}\n{text}\n")
    return text, frame.count(text)


def _passage(frame: Frame, stretch: Stretch, start: int, end: int, doubted: int) -> list[Counted]:
    runs, first = stretch.runs[start:end], stretch.first + sum(run.length for run in stretch.runs[:start])
    numbers = f"lines {first}-{first + sum(run.length for run in runs) - 1}"
    where = "some lines" if not stretch.first else numbers if stretch.is_number_exact else f"near line {first}"
    doubt = "; may have changed" if min(run.positions[0] for run in runs) < doubted else ""
    header = f"-- {where}, as of ref {max(run.positions[-1] for run in runs)}{doubt}\n"
    return [counted(frame, header), *(_piece(run.text, tokens_of(run, frame)) for run in runs)]


def _piece(lines: str, tokens: int) -> Counted:
    """A slash is the exception: the tokenizer reads it together with the line break before it."""
    return lines, tokens + 1 if lines.startswith("/") else tokens

"""The open files as the model reads them: findings, then the last known text of files."""

from collections.abc import Iterator
from itertools import groupby

from keepline.pipeline.assemble.render.excerpt import excerpt
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.log_plan import Passage
from keepline.pipeline.assemble.state.record import Record
from keepline.pipeline.formats.messages import part_text
from keepline.pipeline.record.known_file import KnownFile
from keepline.pipeline.text.brief import one_line
from keepline.schemas.jsontext import well_formed


def open_files_text(record: Record, frame: Frame, findings: list[tuple[int, int]], passages: list[Passage]) -> str:
    texts = [_finding(record, frame, at, allowance) for at, allowance in sorted(findings)]
    files = record.open_files.files
    # The file that was touched last stands nearest to the newest steps.
    in_order = sorted(passages, key=lambda passage: (files[passage.file].touched, passage))
    for at, own in groupby(in_order, key=lambda passage: passage.file):
        doubted = max(files[at].doubted, record.open_files.doubted)
        texts += [
            f"== {one_line(files[at].path, 500)}\n",
            *(_passage(files[at], passage, doubted) for passage in _joined(own)),
        ]
    return well_formed("".join(texts))


def _finding(record: Record, frame: Frame, at: int, allowance: int) -> str:
    finding = record.findings[at]
    text = part_text(frame.part(finding))
    if finding.tokens > allowance:
        text = excerpt(text, finding.ref, allowance, frame.profile.vocabulary)
    return f"== {finding.call}, result at ref {finding.ref}\n{text}\n"


def _joined(passages: Iterator[Passage]) -> list[Passage]:
    joined: list[Passage] = []
    for passage in passages:
        if joined and (joined[-1].stretch, joined[-1].end) == (passage.stretch, passage.start):
            passage = Passage(passage.file, passage.stretch, joined.pop().start, passage.end)
        joined.append(passage)
    return joined


def _passage(file: KnownFile, passage: Passage, doubted: int) -> str:
    part = file.stretches[passage.stretch].part(passage.start, passage.end)
    positions = [sighting.position for sighting in part.sightings]
    numbers = f"lines {part.first}-{part.first + len(part.lines) - 1}"
    where = "some lines" if not part.first else numbers if part.is_number_exact else f"near line {part.first}"
    doubt = "; may have changed" if min(positions) < doubted else ""
    return f"-- {where}, as of ref {max(positions)}{doubt}\n" + "\n".join(part.lines) + "\n"

"""One file's story: what a prompt has of its text, and which evictions took the rest."""

from collections import Counter
from itertools import islice

from keepline.pipeline.claims.folders import may_be_same_file
from keepline.pipeline.classify.targets import normalise
from keepline.pipeline.queries.cuts import Cuts
from keepline.pipeline.queries.departures import Departures
from keepline.pipeline.queries.file_text import FileText, Losses, runs_in
from keepline.pipeline.queries.later_events import base_name
from keepline.pipeline.queries.placements import Placer, files_of
from keepline.pipeline.record.known_file import KnownFile
from keepline.pipeline.session.log import part_ref
from keepline.schemas.errors import KeeplineError, quoted
from keepline.schemas.inspection import FileStory, Holder, LostText, Placement
from keepline.schemas.records import Item, Part
from keepline.schemas.vocabulary import Level

# How far back its reads and edits are looked for, and how many of the newest are listed.
_EVENTS_SEARCHED, _ITEMS_LISTED = 100_000, 50
# Layouts are made again for this many events on either side of the last sight of its text, and before the prompt.
_EVENTS_FOLLOWED = 600
_LOSSES_LISTED = 10


def file_story(cuts: Cuts, asked: str, as_it_came: bool) -> tuple[FileStory, list[Placement]]:
    """With the placements of the newest calls that read or wrote the file, and of their results."""
    view, asked = cuts.view, normalise(asked)
    known = [file for file in view.take_notes().open_files.files if base_name(file.path) == base_name(asked)]
    touches, limits = _touches(cuts, base_name(asked)), list[str]()
    paths = [*(file.path for file in sorted(known, key=lambda file: -file.touched)), *(path for _, path in touches)]
    meant = [path for path in dict.fromkeys(paths) if f"/{path}".endswith(f"/{asked}") or may_be_same_file(path, asked)]
    if not meant:
        among = f" among the last {_EVENTS_SEARCHED:,} events" if view.head > _EVENTS_SEARCHED else ""
        raise KeeplineError("not_found", f"no call before this prompt{among} read or wrote the file {quoted(asked)}")
    file = next((one for one in known if one.path == asked), None)
    path = asked if file or asked in meant else meant[0]
    file = file or next(
        (one for name in meant for one in known if one.path == name and may_be_same_file(name, path)), None
    )
    path = file.path if file else path

    # A relative path may name either of two files, but the record knows which one a read or an edit gave its text to.
    others = _positions([one for one in known if one is not file]) - _positions([file] if file else [])
    own = {
        item.position: item for item, name in touches if may_be_same_file(name, path) and item.position not in others
    }
    items = sorted(islice(own.values(), _ITEMS_LISTED), key=lambda item: item.position)
    if len(own) > len(items):
        limits.append(f"{len(own) - len(items):,} older events that read or wrote it are not listed")
    rows = _placements(cuts, items, path, as_it_came)

    text = FileText(view.page(), view.frame)
    holders: list[Holder | None] = text.holders(file) if file else []
    if as_it_came:
        holders = ["reads and edits"] * len(holders)
    shown = Counter[Holder](filter(None, holders))
    read_at = {
        part_ref(item, index) for item in items for index, part in enumerate(item.reading.parts) if _is_read(part)
    }
    reads = [row for row in rows if row.kind == "result" and row.ref in read_at and row.level in ("full", "excerpt")]
    level, verdict = _verdict(len(holders), shown, reads, not as_it_came and path in text.quoted)
    losses = [] if as_it_came or level == "full" else _losses(cuts, path, _seen_at(file, holders, items), limits)
    named = {one.path for one in known}
    namesakes = [one for one in meant if one != path and (one in named or not may_be_same_file(one, path))]
    return FileStory(path, level, verdict, len(holders), dict(shown), losses, namesakes, limits), rows


def _touches(cuts: Cuts, name: str) -> list[tuple[Item, str]]:
    """The events that read or wrote a file of this name, newest first, each with the path that it gave."""
    branch, head = cuts.view.frame.branch, cuts.view.head
    items = branch.items(max(head - _EVENTS_SEARCHED, 0) + 1, head)
    found = [
        (item, path)
        for item in items
        for _, part in branch.parts(item)
        for path in files_of(part)
        if base_name(path) == name
    ]
    return found[::-1]


def _is_read(part: Part) -> bool:
    return part.kind == "result" and part.labels.shows_file and not part.labels.error


def _positions(files: list[KnownFile]) -> set[int]:
    return {position for file in files for run in runs_in(file) for position in run.positions}


def _placements(cuts: Cuts, items: list[Item], path: str, as_it_came: bool) -> list[Placement]:
    left = {}
    if items and not as_it_came:
        # One pass finds when the newest of them left. Each older one would take a pass of its own.
        last = items[-1].position
        first = next(item.position for item in items if item.position >= last - _EVENTS_FOLLOWED)
        left = Departures(cuts).of_range(first, last)
    placer = Placer(cuts.view, left, as_it_came)
    rows = [row for item in items for row in placer.placements(item)]
    return [row for row in rows if any(may_be_same_file(one, path) for one in row.files)]


def _verdict(known: int, shown: Counter[Holder], reads: list[Placement], is_quoted: bool) -> tuple[Level, str]:
    """`reads` are those of which the prompt shows any text."""
    where = ", ".join(f"{count:,} in {holder}" for holder, count in shown.items())
    lines = f"{known:,} known lines" if known > 1 else "1 known line"
    if known and shown.total() == known:
        return "full", f"The prompt has its {lines}: {where}."
    if shown:
        return "excerpt", f"The prompt has {shown.total():,} of its {lines}: {where}."
    # The record keeps no text of a file that lasts as it came, or that a later call may have changed.
    if not known and reads:
        whole = "whole" if reads[-1].level == "full" else "as an excerpt"
        return reads[-1].level, f"The prompt has its read at ref {reads[-1].ref} {whole}. No newer text of it is known."
    if is_quoted or reads:
        return "excerpt", "The prompt has only text of it that later calls have made out of date."
    if known:
        return "folded", f"The prompt has none of its {lines}."
    return "folded", "The prompt has no read of it, and its present text is not known."


def _seen_at(file: KnownFile | None, holders: list[Holder | None], items: list[Item]) -> list[int]:
    """When the lines that the prompt lacks came into it or, if none is known, when the file was read or written."""
    sources = [run.positions[0] for run in runs_in(file) for _ in range(run.length)] if file else []
    missing = [position for position, holder in zip(sources, holders, strict=True) if not holder]
    return missing or [item.position for item in items]


def _losses(cuts: Cuts, path: str, seen_at: list[int], limits: list[str]) -> list[LostText]:
    newest = max(seen_at, default=cuts.last)
    first = min((position for position in seen_at if position >= newest - _EVENTS_FOLLOWED), default=newest)
    if any(position < first for position in seen_at):
        limits.append(f"the evictions before ref {first} were not gone through")
    spans = [(first, cuts.last)]
    if cuts.last - newest > 2 * _EVENTS_FOLLOWED:
        spans = [(first, newest + _EVENTS_FOLLOWED), (cuts.last - _EVENTS_FOLLOWED, cuts.last)]
        limits.append(f"the evictions between ref {spans[0][1]} and ref {spans[1][0]} were not gone through")
    losses = [loss for span in spans for cut in cuts.between(*span) if (loss := Losses(cut).of_file(path))]
    if len(losses) > _LOSSES_LISTED:
        limits.append(f"only the last {_LOSSES_LISTED} of the evictions that took some of it are listed")
    return losses[-_LOSSES_LISTED:]

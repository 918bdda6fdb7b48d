"""What the events after a text say about it. Only what the log shows is said: a doubt is not reported as a change."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Literal, NamedTuple

from keepline.pipeline.claims.actions import runs_of, status_of
from keepline.pipeline.claims.edits import Replacement, replacements_in
from keepline.pipeline.claims.folders import under
from keepline.pipeline.claims.outcomes import Ending, outcomes_of
from keepline.pipeline.classify import reasons
from keepline.pipeline.classify.arguments import values
from keepline.pipeline.classify.targets import ANY, HERE
from keepline.pipeline.formats.fields import arguments_object
from keepline.pipeline.formats.neutral import Call
from keepline.pipeline.formats.unknown import message_of
from keepline.pipeline.queries.reach import Reach
from keepline.pipeline.session.log import part_ref
from keepline.pipeline.text.brief import digest
from keepline.pipeline.text.plain import plain
from keepline.schemas.records import Evidence, FileChange, Item, Labels, Part

# How many of a file's later edits are compared with a hit.
_MOST_EDITS = 64
# A shorter line may stand in many places of a file.
_TELLING_LINE_CHARS = 12
_WHOLE_FILE = {"written": "written", "added": "written", "deleted": "deleted", "moved": "moved"}
_IN_PART = ("replaced", "patched")


class _Replaced(NamedTuple):
    """The lines of a replacement's old text, and those of them that its new text lacks."""

    old: set[str]
    gone: set[str]
    everywhere: bool


def marks_of(item: Item) -> set[int]:
    """The keys under which `LaterEvents` looks for this item. Two may collide, so it reads what it finds."""
    if item.rejected:
        return set()
    marks = {_mark(item.reading.kind)} if item.reading.kind in ("memory", "tools") else set()
    for part in item.reading.parts:
        if part.kind == "call":
            for change in _changes_meant(part):
                marks.add(_mark("whole" if change.how in _WHOLE_FILE else "edit", base_name(change.path)))
        elif part.labels.slot:
            marks.add(_mark("slot", part.labels.slot))
        if part.kind == "result":
            marks.add(_mark("result", str(part.call_at)))
            if part.labels.identity:
                marks.add(_mark("run", part.labels.identity))
    return marks


def _mark(kind: str, name: str = "") -> int:
    return digest(kind, name)


class LaterEvents:
    """For one request. `marked` gives the positions, oldest first, of the items that have one of `marks_of`."""

    def __init__(self, reach: Reach, marked: Callable[[int], list[int]]) -> None:
        self._reach, self._lineage, self._marked = reach, reach.lineage, marked
        # The hits of one request are often about the same file.
        self._item, self._places = cache(reach.log.item), cache(self._find_places)
        self._changes, self._replacements = cache(self._find_changes), cache(self._read_replacements)

    def newest(self, kind: Literal["memory", "tools"], after: int) -> int:
        """The position of the newest list of this kind, or 0 if none came later."""
        later = map(self._item, reversed(self._after(after, kind)))
        return next((item.position for item in later if item.reading.kind == kind), 0)

    def result_of(self, item: Item, call: Part) -> tuple[str, Part] | None:
        for ref, part in self._parts(self._after(0, "result", str(item.position))):
            if part.kind == "result" and (part.call_at, part.call_id) == (item.position, call.call_id):
                return ref, part
        return None

    def outdated(self, item: Item, part: Part | None, passage: str, text: str) -> str:
        """Why this passage of the part's text no longer holds, or nothing if the log does not say so."""
        if remark := self._reach.remark(item):
            return remark
        if part is None:
            return ""
        labels = part.labels
        if part.kind != "call" and labels.slot:
            for ref, later in self._parts(reversed(self._after(item.position, "slot", labels.slot))):
                if later.labels.slot == labels.slot:
                    return f"replaced by ref {ref}"
        run = self._newest_run(item, part)
        if run and run[1].digest == part.digest:
            # The newest run gave the same text, so what was written in between did not change it.
            return ""
        if written := self._written_whole(item, part):
            return written
        return f"the same call gave another result at ref {run[0]}" if run else self._edited(item, part, passage, text)

    def _newest_run(self, item: Item, part: Part) -> tuple[str, Part] | None:
        if part.kind == "result" and (identity := part.labels.identity):
            for ref, later in self._parts(reversed(self._after(item.position, "run", identity))):
                if later.kind == "result" and later.labels.identity == identity:
                    return ref, later
        return None

    def _written_whole(self, item: Item, part: Part) -> str:
        for path in files_in(part):
            for position in reversed(self._after(item.position, "whole", base_name(path))):
                for _, change in self._changes(position, path):
                    if change.how in _WHOLE_FILE:
                        return f"{base_name(path)} was {_WHOLE_FILE[change.how]} at ref {position}"
        return ""

    def _edited(self, item: Item, part: Part, passage: str, text: str) -> str:
        """Which later edit took a line out of the passage, if any did."""
        edits = [
            (path, position)
            for path in files_in(part)
            for position in self._after(item.position, "edit", base_name(path))[:_MOST_EDITS]
        ]
        if not edits:
            return ""
        passage, text = " ".join(passage.split()), " ".join(plain(text).split())
        for path, position in edits:
            if any(_touches(lines, passage, text) for lines in self._replacements(position, path)):
                return f"{base_name(path)} was written at ref {position}"
        return ""

    def _read_replacements(self, position: int, path: str) -> list[_Replaced]:
        item, found = self._item(position), list[Replacement]()
        for index, change in self._changes(position, path):
            if change.how in _IN_PART:
                call = message_of(item.reading, self._reach.log.payload(item)).parts[index]
                assert isinstance(call, Call)
                found += replacements_in(change, list(values(arguments_object(call.arguments))))
        return [_Replaced(old := _lines(one.old), old - _lines(one.new) - {""}, one.everywhere) for one in found]

    def _find_changes(self, position: int, path: str) -> list[tuple[int, FileChange]]:
        """What an item's calls are known to have done to a file, each with the index of its call."""
        item, found = self._item(position), list[tuple[int, FileChange]]()
        for index, call in enumerate(item.reading.parts):
            if _changes_meant(call) and (result := self.result_of(item, call)):
                made = changes_made(call, result[1], position)
                found += [(index, change) for changed, change in made if is_same_file(path, changed)]
        return found

    def _after(self, position: int, kind: str, name: str = "") -> list[int]:
        """The places of the later items with a mark that count, oldest first."""
        places = self._places(kind, name)
        return places[bisect_right(places, position) :]

    def _find_places(self, kind: str, name: str) -> list[int]:
        places = filter(None, map(self._reach.place_of, self._marked(_mark(kind, name))))
        return sorted(filter(self._lineage.includes, places))

    def _parts(self, positions: Iterable[int]) -> Iterator[tuple[str, Part]]:
        """Those that are no calls and are not hidden, each with its ref."""
        for item in map(self._item, positions):
            results = 0
            for index, part in enumerate(item.reading.parts):
                results += part.kind == "result"
                is_hidden = self._lineage.hides(item.position, results if part.kind == "result" else None)
                if part.kind != "call" and not is_hidden:
                    yield part_ref(item, index), part


def _lines(text: str) -> set[str]:
    return {" ".join(line.split()) for line in text.split("\n")}


def _touches(replacement: _Replaced, passage: str, text: str) -> bool:
    shown = [line for line in replacement.gone if line in passage]
    if replacement.everywhere:
        return bool(shown)
    has_all = bool(shown) and all(line in text for line in replacement.old)
    return any(text.count(line) == 1 and (has_all or len(line) >= _TELLING_LINE_CHARS) for line in shown)


def files_in(part: Part | None) -> tuple[str, ...]:
    """Those whose text it shows."""
    if part is None:
        return ()
    if part.kind == "call":
        return part.labels.writes
    return part.labels.reads if part.labels.shows_file else ()


def _changes_meant(call: Part) -> list[FileChange]:
    if not call.purpose:
        return []
    commands = call.purpose.script.commands if call.purpose.script else ()
    changes = [*call.purpose.changes, *(change for command in commands for change in command.changes)]
    return [change for change in changes if change.how in (*_WHOLE_FILE, *_IN_PART)]


def changes_made(call: Part, result: Part, position: int) -> Iterator[tuple[str, FileChange]]:
    """Those that are known to have happened, each with its path."""
    purpose, evidence = call.purpose, result.evidence or Evidence()
    if not purpose or not result.labels.writes:
        return
    status = status_of(result.labels, evidence, purpose.marks_failures)
    if not purpose.script:
        if not result.labels.error and status != "unfinished":
            yield from ((change.path, change) for change in purpose.changes)
    elif any(command.changes for command in purpose.script.commands):
        for run in runs_of(purpose, outcomes_of(purpose.script, status, evidence), purpose.directory, position):
            if run.ending == Ending.SUCCEEDED:
                yield from ((under(run.folder, change.path), change) for change in run.command.changes)


def files_written(result: Labels) -> list[str]:
    """Nothing for a call that failed, or for an unknown tool, which is only guessed to write the paths it is given."""
    if result.error or reasons.DEFAULT in result.reasons:
        return []
    # Every commit writes to the repository's own folder, which is no file that anybody reads.
    return [path for path in result.writes if path not in (ANY, HERE) and base_name(path) != ".git"]


def base_name(path: str) -> str:
    return path.rpartition("/")[2]


def is_same_file(one: str, other: str) -> bool:
    """A relative path is taken for the absolute one that ends with it."""
    short, long = sorted((one, other), key=len)
    return short == long or (long.startswith("/") and long.endswith(f"/{short}"))

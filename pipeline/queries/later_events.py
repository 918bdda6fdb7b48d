"""What the events after a text say about it. Only what the log shows is said: a doubt is not reported as a change."""

from collections.abc import Iterator
from typing import NamedTuple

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
from keepline.pipeline.session.log import SessionLog, part_ref
from keepline.pipeline.text.plain import plain
from keepline.schemas.records import Evidence, FileChange, Item, Labels, Part

# How many of a file's later edits are compared with a hit.
_MOST_EDITS = 64
# A shorter line may stand in many places of a file.
_TELLING_LINE_CHARS = 12
_WHOLE_FILE = {"written": "written", "added": "written", "deleted": "deleted", "moved": "moved"}


class LaterEdit(NamedTuple):
    path: str
    change: FileChange
    call: Item
    part: int


class LaterEvents:
    """Is told of a session's items, newest first, and answers for the parts of the item that comes next."""

    def __init__(self, reach: Reach) -> None:
        self._reach, self._lineage = reach, reach.lineage
        # By each file's base name: what last became of the whole file at each path, and the edits of its parts.
        self._writes: dict[str, dict[str, str]] = {}
        self._edits: dict[str, list[LaterEdit]] = {}
        self._snapshots: dict[str, str] = {}
        self._runs: dict[str, tuple[str, int]] = {}
        # By the position and the id of their call.
        self._results: dict[tuple[int, str], tuple[str, Part]] = {}
        self._call_comes_next = False

    def note(self, item: Item) -> None:
        if item.rejected or not self._lineage.includes(item.position):
            return
        if item.reading.parts:
            self._call_comes_next = self.leads_to_a_call(item)
        results = 0
        for index, part in enumerate(item.reading.parts):
            labels = part.labels
            results += part.kind == "result"
            if part.kind == "call":
                _, result = self._results.pop((item.position, part.call_id), ("", None))
                if result:
                    self._note_changes(item, index, result)
            elif not self._lineage.hides(item.position, results if part.kind == "result" else None):
                ref = part_ref(item, index)
                if labels.slot:
                    self._snapshots.setdefault(labels.slot, ref)
                if part.kind == "result":
                    self._results[part.call_at, part.call_id] = ref, part
                    if labels.identity:
                        self._runs.setdefault(labels.identity, (ref, part.digest))

    def _note_changes(self, item: Item, index: int, result: Part) -> None:
        for path, change in _changes_made(item.reading.parts[index], result, item.position):
            if change.how in _WHOLE_FILE:
                said = f"{base_name(path)} was {_WHOLE_FILE[change.how]} at ref {item.position}"
                self._writes.setdefault(base_name(path), {}).setdefault(path, said)
            elif change.how in ("replaced", "patched"):
                edits = self._edits.setdefault(base_name(path), [])
                edits.append(LaterEdit(path, change, item, index))
                del edits[:-_MOST_EDITS]

    def edits_after(self, part: Part) -> tuple[LaterEdit, ...]:
        """Of the files whose text the part holds. Which of its passages they touch is for `passage_outdated`."""
        if self._is_confirmed(part):
            return ()
        edits = ((path, edit) for path in _files_in(part) for edit in self._edits.get(base_name(path), ()))
        return tuple(edit for path, edit in edits if _is_same_file(path, edit.path))

    def _is_confirmed(self, part: Part) -> bool:
        """The newest run gave the same text, so what was written in between did not change it."""
        newest, digest = self._runs.get(part.labels.identity, ("", 0))
        return part.kind == "result" and bool(newest) and digest == part.digest

    def leads_to_a_call(self, item: Item) -> bool:
        """Whether the agent went on working after this item. Some formats spread one turn over several events."""
        has_call = any(part.kind == "call" for part in item.reading.parts)
        return item.reading.role == "assistant" and (has_call or self._call_comes_next)

    def result_of(self, item: Item, call: Part) -> tuple[str, Part] | None:
        return self._results.get((item.position, call.call_id))

    def outdated(self, item: Item, part: Part | None) -> str:
        """Why the part no longer holds, or nothing if the log does not say so."""
        if remark := self._reach.remark(item):
            return remark
        if part is None:
            return ""
        labels = part.labels
        if part.kind != "call" and labels.slot in self._snapshots:
            return f"replaced by ref {self._snapshots[labels.slot]}"
        if self._is_confirmed(part):
            return ""
        for path in _files_in(part):
            for written, said in self._writes.get(base_name(path), {}).items():
                if _is_same_file(path, written):
                    return said
        if part.kind == "result" and labels.identity in self._runs:
            return f"the same call gave another result at ref {self._runs[labels.identity][0]}"
        return ""


def passage_outdated(passage: str, text: str, edits: tuple[LaterEdit, ...], log: SessionLog) -> str:
    """Which later edit took a line out of this passage of `text`, if any did."""
    if not edits:
        return ""
    passage, text = " ".join(passage.split()), " ".join(plain(text).split())
    for edit in edits:
        call = message_of(edit.call.reading, log.payload(edit.call)).parts[edit.part]
        assert isinstance(call, Call)
        replacements = replacements_in(edit.change, list(values(arguments_object(call.arguments))))
        if any(_touches(replacement, passage, text) for replacement in replacements):
            return f"{base_name(edit.path)} was written at ref {edit.call.position}"
    return ""


def _touches(replacement: Replacement, passage: str, text: str) -> bool:
    old, new = ({" ".join(line.split()) for line in side.split("\n")} for side in (replacement.old, replacement.new))
    shown = [line for line in old - new if line and line in passage]
    if replacement.everywhere:
        return bool(shown)
    has_all = bool(shown) and all(line in text for line in old)
    return any(text.count(line) == 1 and (has_all or len(line) >= _TELLING_LINE_CHARS) for line in shown)


def _files_in(part: Part) -> tuple[str, ...]:
    if part.kind == "call":
        return part.labels.writes
    return part.labels.reads if part.labels.shows_file else ()


def _changes_made(call: Part, result: Part, position: int) -> Iterator[tuple[str, FileChange]]:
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


def _is_same_file(one: str, other: str) -> bool:
    """A relative path is taken for the absolute one that ends with it."""
    short, long = sorted((one, other), key=len)
    return short == long or (long.startswith("/") and long.endswith(f"/{short}"))

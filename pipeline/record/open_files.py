"""The last known text of every file that the agent has read or written, kept true as its calls go by."""

from collections.abc import Callable

import msgspec

from keepline.pipeline.claims.actions import Action
from keepline.pipeline.claims.edits import FileEdit
from keepline.pipeline.claims.folders import lies_under, may_be_same_file, under
from keepline.pipeline.claims.outcomes import Ending
from keepline.pipeline.claims.reads import Shown, shown_by
from keepline.pipeline.classify import reasons
from keepline.pipeline.classify.targets import ANY
from keepline.pipeline.record.known_file import KnownFile
from keepline.pipeline.record.stretches import Sighting
from keepline.schemas.records import Labels


class OpenFiles(msgspec.Struct, array_like=True):
    files: list[KnownFile] = []
    # Text that was seen before this position may have been changed since, by a call that could change any file.
    doubted: int = 0
    # The turn in which the latest such call ended.
    doubted_turn: int = -1

    def note(self, action: Action, edits: list[FileEdit], result_text: Callable[[], str] | None, now: int) -> None:
        """`now` is past the position of all that has been seen. A result too large to open has no `result_text`."""
        labels = action.labels
        if action.purpose.is_left_out:
            self.note_labels_alone(labels, action.folder, now)
            return
        if action.may_change_any_file or any(edit.path == ANY for edit in edits):
            self.doubted_turn = action.turn
        # The calls of one turn may run in any order, whatever the order of their results.
        if self.doubted_turn == action.turn:
            self.doubted = now
        # What a script stashes and then brings back is as it was.
        is_brought_back = any(edit.how == "unstashed" and edit.ending == Ending.SUCCEEDED for edit in edits)
        for edit in edits:
            if edit.how != "stashed" or not is_brought_back:
                self._note_edit(edit, action, now)
        # What lasts, such as a skill, stays in the prompt as it came. A live file, such as a log, changes by itself.
        is_kept_here = labels.half_life in ("step", "snapshot") and labels.idempotency == "repeatable"
        if result_text is None:
            # It may show that the known text is out of date.
            for path in labels.reads:
                self.forget(under(action.folder, path), now)
        elif is_kept_here and not action.is_late:
            for shown in shown_by(action, result_text):
                file = self._file(shown.path, action.turn)
                file.doubted = max(file.doubted, self.doubted)
                file.read(shown, Sighting(action.result, action.turn))
        if any(reason.startswith(reasons.STUB) for reason in labels.reasons):
            # The host says "unchanged" in place of the text, so the agent relies on the copy that it has.
            for path in labels.reads:
                for stretch in self._file(under(action.folder, path), action.turn).stretches:
                    stretch.see_again(action.turn)
        self.files = [file for file in self.files if file.stretches]

    def note_labels_alone(self, labels: Labels, folder: str, now: int) -> None:
        """For a call of which no more is known than the paths that it may have written."""
        for path in labels.writes:
            if path == ANY:
                self.doubted = now
            else:
                self.forget(under(folder, path), now)

    def _note_edit(self, edit: FileEdit, action: Action, now: int) -> None:
        if edit.path == ANY:
            if edit.how in ("restored", "stashed"):
                self.files = [file for file in self.files if not file.edited]
        elif edit.ending == Ending.FAILED and not action.runs and action.evidence.state != "stale":
            # A tool that fails changes nothing, but it may have found that the file lacks the text it looked for.
            for file in self._namesakes(edit.path):
                for replacement in edit.replacements:
                    file.forget(replacement.old)
        elif edit.ending == Ending.SUCCEEDED and edit.how in ("replaced", "written", "added"):
            self._apply(edit, Sighting(action.call, action.turn, is_written=True))
        else:
            self.forget(edit.path, now)
            if edit.how == "moved":
                self.forget(edit.text, now)

    def _apply(self, edit: FileEdit, sighting: Sighting) -> None:
        file = self._file(edit.path, sighting.turn)
        file.edited = sighting.turn
        self.files = [one for one in self.files if one is file or not may_be_same_file(one.path, edit.path)]
        if edit.how == "replaced":
            for replacement in edit.replacements:
                file.replace(replacement, sighting)
        else:
            file.stretches = []
            file.read(Shown(edit.path, 1, edit.text.removesuffix("\n").split("\n") if edit.text else []), sighting)

    def _file(self, path: str, turn: int) -> KnownFile:
        file = next((one for one in self.files if one.path == path), None)
        if file is None:
            file = KnownFile(path)
            self.files.append(file)
        file.touched = turn
        return file

    def _namesakes(self, path: str) -> list[KnownFile]:
        return [file for file in self.files if may_be_same_file(file.path, path)]

    def forget(self, path: str, now: int) -> None:
        """The path may name a folder. A file that may or may not lie in that is kept, with a doubt."""
        kept = []
        for file in self.files:
            is_inside = may_be_same_file(file.path, path) or lies_under(file.path, path)
            if is_inside is None:
                file.doubted = now
            if not is_inside:
                kept.append(file)
        self.files = kept

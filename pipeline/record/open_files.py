"""The last known text of every file that the agent has read or written, kept true as its calls go by."""

import posixpath
from collections.abc import Iterable

import msgspec

from keepline.pipeline.classify import reasons
from keepline.pipeline.classify.targets import ANY
from keepline.pipeline.record.actions import Action
from keepline.pipeline.record.edits import Edit
from keepline.pipeline.record.known_file import KnownFile, Sighting, Stretch
from keepline.pipeline.record.reads import Shown, shown_by

# Past these, an edit is not worth following: the file's text is forgotten instead.
_MAX_REPLACEMENTS, _MAX_TEXT_CHARS = 64, 400_000


class OpenFiles(msgspec.Struct, array_like=True):
    files: list[KnownFile] = []
    # The position of the latest call that could have changed any file.
    doubted: int = 0
    # The latest working directory that a call named in full.
    directory: str = ""

    def note(self, action: Action, edits: list[Edit]) -> None:
        labels = action.labels
        directories = [action.directory, *(command.directory for command, _ in action.commands)]
        self.directory = next((one for one in reversed(directories) if one.startswith("/")), self.directory)
        if ANY in labels.writes:
            self.doubted = action.call
        for edit in edits:
            if action.succeeded:
                self._edit(edit, Sighting(action.call, action.turn, is_written=True))
            elif action.script or not action.result:
                # A script may have failed after it wrote, and a call without a result may have run.
                self._forget(edit.path, edit.text if edit.how == "moved" else edit.path)
            elif "found" in action.output.text[:300] or "find" in action.output.text[:300]:
                # The host looked for this text and did not find it, so the file no longer has it.
                for file in self._namesakes(edit.path):
                    for replacement in edit.replacements[:_MAX_REPLACEMENTS]:
                        file.forget(replacement.old)
        # What lasts, such as a skill, stays in the prompt as it came. A live file, such as a log, changes by itself.
        is_kept_here = labels.half_life in ("step", "snapshot") and labels.idempotency == "repeatable"
        for shown in shown_by(action) if is_kept_here else ():
            file = self._file(shown.path, action.turn)
            file.doubted = max(file.doubted, self.doubted)
            file.read(shown, Sighting(action.result, action.turn))
        if any(reason.startswith(reasons.STUB) for reason in labels.reasons):
            # The host says "unchanged" in place of the text, so the agent relies on the copy that it has.
            for stretch in (one for path in labels.reads for one in self._file(path, action.turn).stretches):
                seen_now = [Sighting(one.position, action.turn, one.is_written) for one in stretch.sightings]
                stretch.splice(0, len(seen_now), stretch.lines, seen_now)
        self.files = [file for file in self.files if file.stretches]

    def _edit(self, edit: Edit, sighting: Sighting) -> None:
        size = len(edit.text) + sum(len(one.old) + len(one.new) for one in edit.replacements)
        if edit.how == "restored" and edit.path == ANY:
            self.files = [file for file in self.files if not file.edited]
        elif edit.how == "moved":
            self._forget(edit.path, edit.text)
        elif edit.how in ("changed", "deleted", "restored") or size > _MAX_TEXT_CHARS:
            self._forget(edit.path)
        else:
            file = self._file(edit.path, sighting.turn)
            file.edited = sighting.turn
            self._forget(edit.path, but=file)
            if edit.how != "replaced" or len(edit.replacements) > _MAX_REPLACEMENTS:
                file.stretches = []
                file.read(Shown(edit.path, 1, edit.text.removesuffix("\n").split("\n") if edit.text else []), sighting)
            else:
                for replacement in edit.replacements:
                    file.replace(replacement, sighting)

    def _file(self, path: str, turn: int) -> KnownFile:
        namesakes = self._namesakes(path)
        file = next((one for one in namesakes if one.path == path), None)
        if file is None and len(namesakes) == 1 and self._is_same_file(path, namesakes[0].path):
            file = namesakes[0]
            file.path = max(path, file.path, key=len)
        if file is None:
            file = KnownFile(path)
            self.files.append(file)
        file.touched = turn
        return file

    def _is_same_file(self, one: str, other: str) -> bool:
        """A bare name fits a file of that name in any folder, so it needs the working directory."""
        short, long = sorted((one, other), key=len)
        return long.startswith("/") and ("/" in short or long == posixpath.join(self.directory, short))

    def _namesakes(self, path: str) -> list[KnownFile]:
        return [file for file in self.files if may_be_same_file(file.path, path)]

    def _forget(self, *paths: str, but: KnownFile | None = None) -> None:
        """A path may name a folder."""

        def is_named(file: KnownFile) -> bool:
            return any(may_be_same_file(file.path, path) or _is_under(file.path, path) for path in paths)

        self.files = [file for file in self.files if file is but or not is_named(file)]

    def drop(self, runs: Iterable[tuple[Stretch, int, int]]) -> None:
        gone: dict[int, set[int]] = {}
        for stretch, start, end in runs:
            gone.setdefault(id(stretch), set()).update(range(start, end))
        for file in self.files:
            file.stretches = [
                part for one in file.stretches for part in (one.without(gone[id(one)]) if id(one) in gone else [one])
            ]
        self.files = [file for file in self.files if file.stretches]


def may_be_same_file(one: str, other: str) -> bool:
    """The working directory is unknown, so a relative path may be the end of any longer one."""
    if one.rpartition("/")[2] != other.rpartition("/")[2]:
        return False
    short, long = sorted((_from_anywhere(one), _from_anywhere(other)), key=len)
    return short == long or (not short.startswith("/") and long.endswith(f"/{short}"))


def _is_under(path: str, folder: str) -> bool:
    if folder.startswith("/") and not path.startswith("/"):
        return "." not in posixpath.basename(folder) and posixpath.basename(folder) in path.split("/")[:-1]
    return folder == "." or f"/{_from_anywhere(folder).strip('/')}/" in f"/{path}"


def _from_anywhere(path: str) -> str:
    while path.startswith(("../", "~/")):
        path = path.partition("/")[2]
    return path

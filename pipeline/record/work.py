"""What has been done: files changed, acts that must not be repeated, checks, failures and look-ups.

Each list is bounded, drops its oldest first, and counts what it dropped.
"""

import difflib
from typing import Literal

import msgspec

from keepline.pipeline.claims import verdicts
from keepline.pipeline.claims.actions import Action, CommandRun
from keepline.pipeline.claims.edits import FileEdit
from keepline.pipeline.claims.folders import lies_under, may_be_same_file
from keepline.pipeline.claims.outcomes import Ending
from keepline.pipeline.classify.targets import ANY
from keepline.pipeline.text.brief import one_line

ListName = Literal["files", "acts", "checks", "failures", "tasks", "shares", "subagents", "lookups", "others"]

_LONGEST: dict[ListName, int] = {
    "files": 160, "acts": 120, "checks": 6, "failures": 6, "tasks": 16, "shares": 12, "lookups": 40, "others": 6,
    "subagents": 16,
}  # fmt: skip
_COMPARED_LINES = 400
_MOST_NAMED = 4
# Calls that the built-in rules know to touch nothing but the agent's own notes or its host's catalogue.
_BOOKKEEPING = frozenset({"todo-list", "task-status", "recall", "catalogue", "pure", "skill", "subagent-control"})
_POLLS = frozenset({"process-output", "subagent-report"})
_OF_UNKNOWN_EFFECT = frozenset({"increment", "run-code", "process-input"})
_REMADE = "deleted and written anew"
# What a file is called while the log knows how many lines it has.
WHOLLY_WRITTEN = ("new", "written", _REMADE)
_STASHED = "then git stashed changes"
_IF_MATCHED = "edited if anything matched"


class Deed(msgspec.Struct, array_like=True, gc=False):
    position: int
    # A later deed with the same key takes this one's place.
    key: str
    text: str
    # Where a command ran. It is shown if that is not where the agent is now, or always if `needs_folder`.
    folder: str = ""
    needs_folder: bool = False
    # What has become of a task or of a file's edits, a check's verdict, or why an outcome is not known.
    state: str = ""
    # For a file: the lines added and removed by all its edits, unless one of them could not be counted.
    lines: tuple[int, int] | None = None
    # For a check: its program and subcommand.
    runner: str = ""
    times: int = 1
    # How many edits had been made before it.
    edits: int = 0
    # The position and the index of its call, while a later result may still settle it.
    awaits: tuple[int, int] | None = None


class Work(msgspec.Struct, array_like=True):
    lists: dict[ListName, list[Deed]] = {}
    dropped: dict[ListName, int] = {}
    edits: int = 0
    # The position of a `git stash` that has not been brought back. Checks then run without the agent's edits.
    stashed: int = 0
    # The position of the latest call that could have changed any file.
    doubted: int = 0
    # The folder of the latest command worth telling of.
    folder: str = ""

    def add(self, name: ListName, deed: Deed) -> None:
        if earlier := self._take(name, deed.key):
            deed.times += earlier.times
        deeds = self.lists.setdefault(name, [])
        deeds.append(deed)
        if len(deeds) > _LONGEST[name]:
            del deeds[0]
            self.dropped[name] = self.dropped.get(name, 0) + 1

    def _find(self, name: ListName, key: str) -> Deed | None:
        return next((deed for deed in self.lists.get(name, ()) if deed.key == key), None)

    def _take(self, name: ListName, key: str) -> Deed | None:
        if deed := self._find(name, key):
            self.lists[name].remove(deed)
        return deed

    def note(self, action: Action, edits: list[FileEdit], earlier_edits: int) -> None:
        """`earlier_edits` is how many edits had been made when the call was first noted."""
        if action.labels.reasons[:1] and action.labels.reasons[0] in _BOOKKEEPING:
            return
        if action.may_change_any_file:
            self.doubted = max(self.doubted, action.call)
        if action.is_late:
            call = action.call, action.part
            self.lists = {name: [one for one in deeds if one.awaits != call] for name, deeds in self.lists.items()}
        if action.purpose.is_left_out:
            if action.labels.idempotency == "effectful" and (summary := action.labels.summary):
                self.add("others", self._deed(action, summary, summary, "outcome unknown"))
            return
        if action.runs:
            self._note_script(action, edits, self.edits - earlier_edits)
            return
        for edit in edits:
            self._note_edit(edit, action)
        if _POLLS.isdisjoint(action.labels.reasons):
            self._note_tool(action, any(edit.how != "touched" for edit in edits))

    def _deed(self, action: Action, key: str, text: str, state: str = "") -> Deed:
        awaits = (action.call, action.part) if action.status == "unfinished" else None
        return Deed(action.call, key, text, state=state, edits=self.edits, awaits=awaits)

    # Files

    def _note_edit(self, edit: FileEdit, action: Action) -> None:
        is_done = edit.ending == Ending.SUCCEEDED
        if Ending.SUCCEEDED not in edit.ending:
            # A tool that fails changes nothing. A command may have done a part of its work.
            if action.runs and edit.path != ANY:
                self._remark(edit.path, f"then perhaps changed at ref {action.call}")
            return
        if edit.how in ("stashed", "unstashed", "switched", "restored", "touched"):
            self._note_other_version(edit, action.call)
            return
        self.edits += 1
        verb = {"deleted": "deleted", "moved": f"moved to {edit.text}"}.get(edit.how, "edited")
        if not is_done:
            earlier = self._find("files", edit.path)
            self._remark(edit.path, f"then perhaps {verb} at ref {action.call}")
            if earlier is None:
                self.add("files", self._deed(action, edit.path, f"perhaps {verb}", "outcome unknown"))
            return
        earlier = self._take("files", edit.path)
        if earlier and earlier.text in WHOLLY_WRITTEN and earlier.position <= self.doubted:
            earlier.lines = None
        if edit.how in ("deleted", "moved"):
            self._remark(edit.path, f"then its folder was {verb} at ref {action.call}", is_sure=True)
        if edit.how == "moved":
            self._remark(edit.text, f"then {edit.path} was moved there at ref {action.call}", is_sure=True)
        for deed in self.lists.get("files", ()):
            if deed.text == "deleted" and edit.how != "deleted" and edit.path.startswith(f"{deed.key}/"):
                deed.state = f"then filled again at ref {action.call}"
            elif edit.how in ("deleted", "moved") and may_be_same_file(deed.key, edit.path):
                deed.state, deed.lines = f"then perhaps {verb} at ref {action.call}", None
            elif deed.text in WHOLLY_WRITTEN and may_be_same_file(deed.key, edit.path):
                deed.lines = None
        self.add("files", _after_edit(earlier, edit, Deed(action.call, edit.path, verb)))

    def _note_other_version(self, edit: FileEdit, position: int) -> None:
        is_done = edit.ending == Ending.SUCCEEDED
        if edit.how == "touched":
            if edit.path != ANY:
                self._remark(edit.path, f"then perhaps changed at ref {position}")
            return
        self.edits += 1
        if edit.how == "unstashed" and is_done:
            for deed in self.lists.get("files", ()):
                if deed.state == f"{_STASHED} at ref {self.stashed}":
                    deed.state = ""
            self.stashed = 0
        elif edit.how in ("stashed", "restored"):
            said = _STASHED if edit.how == "stashed" else "then git restored files"
            self._remark(edit.path, f"{said if is_done else f'then git perhaps {edit.how} files'} at ref {position}")
            self.stashed = position if edit.how == "stashed" else self.stashed

    def _remark(self, path: str, remark: str, is_sure: bool = False) -> None:
        """On the files at or under a path. Unless `is_sure`, also on those that may be that file."""
        for deed in self.lists.get("files", ()):
            is_meant = path in (ANY, deed.key) or lies_under(deed.key, path)
            if is_meant or (not is_sure and may_be_same_file(deed.key, path)):
                deed.state = remark
                if not is_sure and not remark.startswith(_STASHED):
                    deed.lines = None

    # Scripts

    def _note_script(self, action: Action, edits: list[FileEdit], later_edits: int) -> None:
        telling = [run for run in action.runs if run.is_telling]
        if action.status == "refused":
            if telling:
                self._add_failure(action, telling[-1], _named(telling), verdicts.error_line(action))
            return
        checkout = ""
        for number, run in enumerate(action.runs):
            own = [edit for edit in edits if edit.command == number]
            for edit in own:
                self._note_edit(edit, action)
            if any(edit.how == "switched" for edit in own):
                checkout = f"after {run.command.text}"
            if run.is_telling and (Ending.SUCCEEDED in run.ending or run.ending == Ending.FAILED):
                self.folder = run.folder
                if run.command.does == "check":
                    self._note_check(action, run, checkout, later_edits)
                else:
                    self._note_command(action, run, own)
        if action.status in ("failure", "error"):
            self._note_unexplained_failure(action)

    def _note_check(self, action: Action, run: CommandRun, checkout: str, later_edits: int) -> None:
        """A verdict takes the place of that very check's, and of its runner's passes that edits have outdated."""
        setting = f"after git stash at ref {self.stashed}" if self.stashed else checkout
        check = self._command_deed(action, run, f"{run.command.text} ({setting})" if setting else run.command.text)
        check.key, check.runner, check.needs_folder = f"{check.text}\n{run.folder}", run.command.name, True
        check.state, check.edits = verdicts.of_check(run, action), self.edits - later_edits
        earlier = self._find("checks", check.key)
        if earlier and earlier.position > action.call:
            return
        if action.is_late:
            # Its output is not beside its call.
            check.position = action.result
        is_settled = run.ending in (Ending.SUCCEEDED, Ending.FAILED)
        if earlier and earlier.state.startswith(verdicts.FAILED) and Ending.NOT_RUN in run.ending:
            # It may not have run again, so the failure stands.
            check.key += "\n?"
        elif is_settled:
            self._take("checks", f"{check.key}\n?")
        if run.ending == Ending.SUCCEEDED and not setting:
            self._take("failures", _key_of(run))
        self.lists["checks"] = [old for old in self.lists.get("checks", ()) if not _is_outdated(old, check)]
        self.add("checks", check)

    def _note_command(self, action: Action, run: CommandRun, edits: list[FileEdit]) -> None:
        command = run.command
        if run.ending == Ending.FAILED:
            self._add_failure(action, run, command.text, verdicts.cause(run, action))
            return
        deed = self._command_deed(action, run, command.text)
        if run.ending == Ending.SUCCEEDED:
            self._take("failures", _key_of(run))
            deed.text = _with_what_it_made(run)
        else:
            deed.state = verdicts.of_doubt(run.ending, action)
        # What may have happened is not counted with what has, nor with what a later result will settle.
        deed.key = f"{deed.text}\n{run.folder}\n{deed.state}\n{deed.awaits}"
        # The list of files cannot tell of a command that names none, such as `find -exec sed -i`.
        is_told_by_files = any(edit.path != ANY or edit.how != "touched" for edit in edits)
        if command.does == "network":
            deed.position = action.result or action.call
            self.add("lookups", deed)
        elif action.labels.idempotency != "effectful" or (command.does == "edit" and not edits):
            return
        elif command.does == "act":
            deed.needs_folder = any(change.how in ("deleted", "moved", "touched") for change in command.changes)
            self.add("acts", deed)
        elif not is_told_by_files and (Ending.NOT_RUN not in run.ending or action.status == "unfinished"):
            self.add("others", deed)

    def _note_unexplained_failure(self, action: Action) -> None:
        """The script failed, and no command that is worth a line of its own is known to be the cause."""
        suspects = [action.runs[number] for number in action.suspects or ()]
        telling = [run for run in suspects if run.is_telling]
        if len(suspects) == 1 and telling and telling[0].ending == Ending.FAILED:
            return
        stopped = [run for run in action.runs if run.is_telling and Ending.SUCCEEDED not in run.ending]
        if not telling and not any(Ending.NOT_RUN in run.ending for run in stopped):
            return
        error, last = verdicts.error_line(action), (telling or stopped)[-1]
        if not 0 < len(suspects) <= _MOST_NAMED or not all(run.command.text for run in suspects):
            self._add_failure(action, last, f"the script with {last.command.text}", error)
        elif len(suspects) == 1:
            self._add_failure(action, last, suspects[0].command.text, error)
        elif action.status == "failure" and all(run.command.does == "check" for run in suspects):
            check = self._command_deed(action, last, f"one of {_named(suspects)}")
            check.key, check.needs_folder = f"{last.command.text}\n{last.folder}", True
            check.state = f"{verdicts.FAILED}, {error}"
            self.add("checks", check)
        else:
            self._add_failure(action, last, f"one of {_named(suspects)}", error)

    def _add_failure(self, action: Action, mended_by: CommandRun, what: str, cause: str) -> None:
        failure = self._command_deed(action, mended_by, what)
        failure.key, failure.state = _key_of(mended_by), cause
        self.add("failures", failure)

    def _command_deed(self, action: Action, run: CommandRun, text: str) -> Deed:
        deed = self._deed(action, "", text)
        deed.folder = run.folder
        return deed

    # Other tools

    def _note_tool(self, action: Action, edits_files: bool) -> None:
        labels, evidence = action.labels, action.evidence
        call = action.purpose.text or labels.summary
        # What mends a failure is the same tool, or an edit of the same file, with other arguments.
        failure_key = call if labels.writes else labels.tool
        if action.ending == Ending.FAILED:
            # A read or a search that found nothing is no news.
            if labels.writes or not labels.reads:
                self.add("failures", self._deed(action, failure_key, call, verdicts.error_line(action)))
            return
        doubt = "" if action.ending == Ending.SUCCEEDED else verdicts.of_doubt(Ending.SUCCEEDED, action)
        if not doubt:
            self._take("failures", failure_key)
        if edits_files or labels.idempotency == "repeatable" or labels.topic:
            return
        deed = self._deed(action, f"{labels.identity or call}{doubt}", call, doubt)
        if "increment" in labels.reasons and not doubt and self._note_task(action):
            return
        if not _OF_UNKNOWN_EFFECT.isdisjoint(labels.reasons):
            self.add("others", deed)
        elif labels.idempotency == "effectful" and labels.origin == "tool":
            said = evidence.message or ("" if action.preview.startswith(("{", "[")) else one_line(action.preview, 60))
            deed.text += f": {said}" if said else ""
            self.add("acts", deed)
        elif action.result:
            deed.position = action.result
            deed.text += f': "{evidence.title}"' if evidence.title else ""
            self.add("subagents" if labels.origin == "agent" else "lookups", deed)

    def _note_task(self, action: Action) -> bool:
        """A host's task list, where it is kept by one call for each change."""
        purpose = action.purpose
        number = purpose.subject or (action.evidence.subject if purpose.title else "")
        if number:
            known = self._take("tasks", number) or Deed(0, "", "")
            self.add("tasks", self._deed(action, number, purpose.title or known.text, purpose.status or known.state))
        return bool(number)


def _after_edit(earlier: Deed | None, edit: FileEdit, deed: Deed) -> Deed:
    """Gives a file's line the sum of its edits. A new or written file counts its own lines as added."""
    was, lines = (earlier.text, earlier.lines) if earlier else ("", (0, 0))
    if edit.how in ("added", "written"):
        if was in ("deleted", _REMADE):
            deed.text = _REMADE
        else:
            deed.text = "new" if was == "new" or (edit.how == "added" and not was) else "written"
        deed.lines = _line_count(edit.text), 0
    elif edit.how in ("replaced", "appended") and lines and not any(one.everywhere for one in edit.replacements):
        changes = [lines, *(_lines_changed(one.old, one.new) for one in edit.replacements)]
        added, removed = map(sum, zip(*changes, (_line_count(edit.text), 0), strict=True))
        deed.text, deed.lines = was if was in WHOLLY_WRITTEN else "edited", (added, removed)
    elif was in ("new", _REMADE) and deed.text == "edited":
        deed.text = was
    if earlier and earlier.state.startswith(_STASHED) and edit.how in ("replaced", "appended"):
        deed.text, deed.lines = "edited", None
    # A command such as `sed -i` succeeds just the same if it finds nothing to change.
    if edit.how == "reworked" and was in ("", _IF_MATCHED):
        deed.text = _IF_MATCHED
    elif edit.how == "reworked":
        deed.state = "that edit may have matched nothing"
    return deed


def _line_count(text: str) -> int:
    return len(text.removesuffix("\n").split("\n")) if text else 0


def _lines_changed(old: str, new: str) -> tuple[int, int]:
    before, after = old.split("\n"), new.split("\n")
    if len(before) + len(after) > _COMPARED_LINES:
        return len(after), len(before)
    same = sum(block.size for block in difflib.SequenceMatcher(None, before, after).get_matching_blocks())
    return len(after) - same, len(before) - same


def _is_outdated(old: Deed, check: Deed) -> bool:
    is_alike = (old.runner, old.folder) == (check.runner, check.folder)
    return is_alike and old.edits < check.edits and not old.state.startswith(verdicts.FAILED) and not old.awaits


def _key_of(run: CommandRun) -> str:
    """Equal for a failure and for the run that mends it. An act or a check is mended only by itself."""
    command = run.command
    is_exact = command.does in ("act", "check", "edit") and not command.goes_by_name
    return f"{command.text if is_exact else command.name}\n{run.folder}"


def _named(runs: list[CommandRun]) -> str:
    if len(runs) == 1:
        return runs[0].command.text
    return ", ".join(f"`{one_line(run.command.text, 60)}`" for run in runs[-_MOST_NAMED:])


def _with_what_it_made(run: CommandRun) -> str:
    """With what tells an act from others of its kind: a commit's id and subject, or a pull request's address."""
    made = next((report.text for report in run.reports if report.means == "done" and report.is_final), "")
    if made and run.command.goes_by_name:
        return f"{run.command.name} {made}"
    return f"{run.command.text} → {made}" if made.startswith("http") else run.command.text

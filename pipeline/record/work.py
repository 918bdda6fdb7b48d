"""What has been done: files changed, acts that must not be repeated, checks, failures and look-ups.

Each list is bounded, drops its oldest first, and counts what it dropped.
"""

import difflib
import re
from typing import Literal

import msgspec

from keepline.pipeline.classify.calls import values
from keepline.pipeline.classify.targets import ANY
from keepline.pipeline.record import commands, verdicts
from keepline.pipeline.record.actions import Action
from keepline.pipeline.record.edits import Edit
from keepline.pipeline.record.open_files import may_be_same_file
from keepline.pipeline.text.brief import one_line

ListName = Literal["files", "acts", "checks", "failures", "tasks", "shares", "subagents", "lookups", "others"]

_LONGEST: dict[ListName, int] = {
    "files": 160, "acts": 120, "checks": 5, "failures": 6, "tasks": 16, "shares": 12, "lookups": 40, "others": 6,
    "subagents": 16,
}  # fmt: skip
_CALL_CHARS = 110
_COMPARED_LINES = 400
# Calls that the built-in rules know to touch nothing but the agent's own notes or its host's catalogue.
_BOOKKEEPING = frozenset({"todo-list", "task-status", "recall", "catalogue", "pure", "skill", "subagent-control"})
_MAY_FAIL_LATER: tuple[ListName, ...] = ("acts", "others")
_TASK_TITLES, _TASK_IDS = ("subject", "title"), ("taskId", "task_id", "id")


class Deed(msgspec.Struct, array_like=True, gc=False):
    position: int
    # A later deed with the same key takes this one's place.
    key: str
    text: str
    # For a file: the lines added and removed by all its edits.
    added: int = 0
    removed: int = 0
    # For a command: its host's name for the process, until that is seen to end.
    process: str = ""
    # What has become of a task, or of a file's edits.
    state: str = ""
    times: int = 1


class Work(msgspec.Struct, array_like=True):
    lists: dict[ListName, list[Deed]] = {}
    dropped: dict[ListName, int] = {}
    # The position of the latest edit, which makes the checks before it out of date.
    last_edit: int = 0

    def add(self, name: ListName, deed: Deed) -> None:
        if earlier := self._take(name, deed.key):
            deed.times += earlier.times
        deeds = self.lists.setdefault(name, [])
        deeds.append(deed)
        if len(deeds) > _LONGEST[name]:
            del deeds[0]
            self.dropped[name] = self.dropped.get(name, 0) + 1

    def _take(self, name: ListName, key: str) -> Deed | None:
        deeds = self.lists.get(name, [])
        at = next((at for at, deed in enumerate(deeds) if deed.key == key), None)
        return None if at is None else deeds.pop(at)

    def note(self, action: Action, edits: list[Edit]) -> None:
        labels = action.labels
        if labels.reasons[:1] and labels.reasons[0] in _BOOKKEEPING:
            return
        # A script's last command decides its exit status, and a failing check says nothing of the edit before it.
        ends_in_a_check = bool(action.result) and bool(commands.checks(action))
        if (action.succeeded or ends_in_a_check) and (action.script or labels.reasons[:1] != ("default",)):
            for edit in edits:
                self._note_edit(edit, action.call)
        if action.script:
            self._note_script(action, bool(edits))
        elif "process-output" in labels.reasons or "subagent-report" in labels.reasons:
            self._note_poll(action)
        else:
            self._note_tool(action, bool(edits) and labels.reasons[:1] != ("default",))

    def _note_edit(self, edit: Edit, position: int) -> None:
        self.last_edit = position
        files = self.lists.get("files", [])
        if edit.how == "restored":
            for deed in files:
                if edit.path == ANY or may_be_same_file(deed.key, edit.path):
                    deed.state = f"then git restored or stashed changes at ref {position}"
            return
        for deed in files:
            if edit.how == "deleted" and deed.key.startswith(f"{edit.path}/"):
                deed.state = f"then its folder was deleted at ref {position}"
            elif deed.text == "deleted" and edit.how != "deleted" and edit.path.startswith(f"{deed.key}/"):
                deed.state = f"then filled again at ref {position}"
        key = next((deed.key for deed in reversed(files) if may_be_same_file(deed.key, edit.path)), edit.path)
        earlier = self._take("files", key) or Deed(position, key, "")
        deed = Deed(position, max(key, edit.path, key=len), "edited", earlier.added, earlier.removed)
        is_new = earlier.text in ("new", "written")
        if edit.how in ("created", "written"):
            deed.text = "new" if earlier.text == "new" or (edit.how == "created" and not earlier.text) else "written"
            deed.added, deed.removed = len(edit.text.splitlines()), 0
        elif edit.how in ("deleted", "moved"):
            deed.text, deed.added, deed.removed = "deleted" if edit.how == "deleted" else f"moved to {edit.text}", 0, 0
        else:
            deed.text = earlier.text if is_new else "edited"
            for replacement in edit.replacements:
                added, removed = _lines_changed(replacement.old, replacement.new)
                deed.added, deed.removed = deed.added + added, deed.removed + removed
        self.add("files", deed)

    def _note_script(self, action: Action, edits_files: bool) -> None:
        checks, acts, whole = " && ".join(commands.checks(action)), commands.acts(action), commands.gist(action)
        if verdicts.is_refused(action):
            self._note_failure(action, whole)
            return
        if checks and action.labels.origin != "human":
            key = f"{checks} (with {variables})" if (variables := commands.variables(action)) else checks
            self._note_check(Deed(action.call, key, verdicts.of_check(action, checks), process=action.output.process))
        if undone := [act for act in acts if not self._note_act(action, act)]:
            # Which of several commands failed is not known, nor whether those after it ran.
            named = undone[0] if len(commands.main_commands(action)) == 1 else f"one of: {whole}"
            self.add("failures", Deed(action.call, undone[0], f"{named}: {verdicts.error_line(action)}"))
        if checks or acts or self._note_failure(action, whole):
            return
        if commands.asks_the_network(action):
            self.add("lookups", Deed(action.result or action.call, whole, whole))
        elif (unknown := commands.of_unknown_effect(action)) and not edits_files:
            text = unknown + " (outcome unknown)" * (not action.result)
            self.add("others", Deed(action.call, unknown, text, process=action.output.process))

    def _note_check(self, check: Deed) -> None:
        """It replaces the runs of its runner that edits have outdated, unless it is narrower than one that failed."""

        def is_replaced(old: Deed) -> bool:
            is_narrower = old.text.startswith("FAILED") and len(check.key.split()) > len(old.key.split())
            is_same_runner = commands.runner(old.key) == commands.runner(check.key)
            return is_same_runner and old.position < self.last_edit and not is_narrower and not old.process

        self.lists["checks"] = [old for old in self.lists.get("checks", []) if not is_replaced(old)]
        self.add("checks", check)

    def _note_act(self, action: Action, act: str) -> bool:
        """False if it is not known to have taken effect, because its call failed."""
        if not action.result:
            self.add("acts", Deed(action.call, act, f"{act} (outcome unknown)"))
        elif action.succeeded or commands.is_evidently_done(act, action, verdicts.error_line(action)):
            self._take("failures", act)
            if act.startswith("git commit"):
                # A commit that is tried again often has another message.
                self.lists["failures"] = [one for one in self.lists.get("failures", []) if "git commit" not in one.key]
            self.add("acts", Deed(action.call, act, act, process=action.output.process))
        else:
            return False
        return True

    def _note_poll(self, action: Action) -> None:
        """A command that ran in the background gets its result from the poll that saw it end."""
        asked = set(values(action.arguments)) - {""} if action.result else set()
        has_ended = not action.output.process and not verdicts.is_still_running(action)
        for check in [deed for deed in self.lists.get("checks", []) if deed.process in asked]:
            verdict = verdicts.of_check(action, check.key)
            # An earlier poll may have seen the failure, and this one only the exit.
            if not check.text.startswith("FAILED"):
                check.text = verdict
            if has_ended:
                check.position, check.process = action.call, ""
        for name in _MAY_FAIL_LATER:
            for act in [deed for deed in self.lists.get(name, []) if deed.process in asked and has_ended]:
                act.process = ""
                if action.labels.error or action.output.exit_code:
                    self._take(name, act.key)
                    key = act.key if name == "acts" else commands.runner(act.key)
                    self.add("failures", Deed(act.position, key, f"{act.text}: {verdicts.error_line(action)}"))

    def _note_task(self, action: Action) -> bool:
        """A host's task list, where it is kept by one call for each change."""
        given = action.arguments
        title = next((value for name in _TASK_TITLES if isinstance(value := given.get(name), str)), "")
        number = next((str(given[name]) for name in _TASK_IDS if name in given), None)
        if number is None and title and (made := re.search("[0-9]+", action.output.text[:100])):
            number = made[0]
        if number is None:
            return False
        known = self._take("tasks", number[:40]) or Deed(0, "", "")
        state = one_line(str(given.get("status", known.state)), 20)
        self.add("tasks", Deed(action.call, number[:40], one_line(title, 80) or known.text, state=state))
        return True

    def _note_tool(self, action: Action, edits_files: bool) -> None:
        labels = action.labels
        call = labels.summary if labels.reads or labels.writes or labels.origin != "tool" else _with_arguments(action)
        if self._note_failure(action, call) or edits_files or labels.idempotency == "repeatable" or labels.topic:
            return
        key, said = labels.identity or call, verdicts.of_tool(action)
        if "increment" in labels.reasons and self._note_task(action):
            return
        if "increment" in labels.reasons or "run-code" in labels.reasons or "process-input" in labels.reasons:
            self.add("others", Deed(action.call, key, call))
        elif labels.idempotency == "effectful" and labels.origin == "tool":
            self.add("acts", Deed(action.call, key, call + said))
        elif action.result:
            name: ListName = "subagents" if labels.origin == "agent" else "lookups"
            self.add(name, Deed(action.result, key, call + verdicts.title(action)))

    def _note_failure(self, action: Action, call: str) -> bool:
        """A read or a search that found nothing is no news, and a later success clears a failure."""
        labels = action.labels
        # What mends a failure is the same command or tool, or an edit of the same file, with other arguments.
        key = commands.runner(call) if action.script else call if labels.writes else labels.tool
        if not labels.error:
            self._take("failures", key)
        elif not (labels.reads and not labels.writes):
            self.add("failures", Deed(action.call, key, f"{call}: {verdicts.error_line(action)}"))
        return labels.error


def _with_arguments(action: Action) -> str:
    given = (one_line(value, 60) for value, _ in zip(values(action.arguments), range(12), strict=False))
    return one_line(" ".join([action.labels.tool, *given]), _CALL_CHARS)


def _lines_changed(old: str, new: str) -> tuple[int, int]:
    before, after = old.splitlines(), new.splitlines()
    if len(before) + len(after) > _COMPARED_LINES:
        return len(after), len(before)
    same = sum(block.size for block in difflib.SequenceMatcher(None, before, after).get_matching_blocks())
    return len(after) - same, len(before) - same

"""The record's notes on the work: what was done, the text of files, results that cannot be had again, and names."""

from fnmatch import fnmatchcase
from functools import partial

import msgspec
from msgspec.structs import replace

from keepline.pipeline.claims.actions import Action, runs_of, status_of
from keepline.pipeline.claims.edits import edits_by
from keepline.pipeline.claims.folders import Folders, under
from keepline.pipeline.claims.outcomes import Ending, outcomes_of
from keepline.pipeline.formats.neutral import Call
from keepline.pipeline.record.known_file import within_limit
from keepline.pipeline.record.names import Names
from keepline.pipeline.record.open_files import OpenFiles
from keepline.pipeline.record.talk import TalkSpan
from keepline.pipeline.record.work import Deed, Work
from keepline.pipeline.session.branch import Branch
from keepline.pipeline.session.log import part_ref
from keepline.pipeline.text.brief import one_line
from keepline.schemas.records import Evidence, Item, Part, Purpose

MAX_FINDINGS = 128
MAX_DEEDS = 4096
# Calls of earlier steps that a late result or a poll may still settle, and the reports that are kept for each.
MAX_UNSETTLED, _MAX_REPORTS = 64, 32
_MAX_SHELLS = 16
# The file text is brought within its limit after this many bytes of events.
_TRIM_EVERY_BYTES = 32_000
# A larger result is not opened. Decoding it would hold up the sessions that share the assembler.
MAX_OPENED_BYTES = 4 << 20
# The log's own line for a call says as much as a shorter result does.
_SMALLEST_FINDING = 24
_ONLY_OF_THE_MOMENT = frozenset({"process-output", "task-status", "increment", "run-code", "process-input", "patch"})
_MINOR_TOOLS = frozenset({"write-file", "patch", "increment", "task-status", "process-output", "subagent-control"})
_NO_EVIDENCE = Evidence()


class OpenCall(msgspec.Struct, array_like=True, gc=False):
    """A call that has not been seen to end."""

    position: int
    index: int
    call_id: str
    # The rest is set once it has been noted: where it began, the edits made by then, and what it has printed so far.
    folder: str | None = None
    edits: int = 0
    evidence: Evidence = _NO_EVIDENCE


class Finding(msgspec.Struct, array_like=True, gc=False):
    """A result that cannot be had again, such as a web page or an API's answer. Its text stays in the store."""

    position: int
    index: int
    ref: str
    turn: int
    tokens: int
    # The call that it answers, in a few words, and what is equal for calls that ask the same.
    call: str
    identity: str
    is_report: bool = False
    is_protected: bool = False


class Notes(msgspec.Struct, array_like=True):
    # Patterns for the names of tools whose results are always findings.
    protected_tools: tuple[str, ...] = ()
    head: int = 0
    # How many assistant turns have begun.
    turns: int = 0
    # The calls of the newest step that have no result yet, and earlier ones that were noted with no outcome.
    waiting: list[OpenCall] = []
    unsettled: list[OpenCall] = []
    folders: Folders = msgspec.field(default_factory=Folders)
    # Shell tools that have been seen to tell a failing exit status. When they tell none, it was 0.
    marking_shells: list[str] = []
    work: Work = msgspec.field(default_factory=Work)
    open_files: OpenFiles = msgspec.field(default_factory=OpenFiles)
    findings: list[Finding] = []
    names: Names = msgspec.field(default_factory=Names)
    # A word or two for what each call did, with the call's position. An old request's outcome names a few.
    deeds: list[tuple[int, str]] = []
    bytes_since_trim: int = 0
    talk: TalkSpan = msgspec.field(default_factory=TalkSpan)

    def note(self, item: Item, branch: Branch) -> None:
        """Take in the branch's next item."""
        reading, parts, self.head = item.reading, branch.parts(item), item.position
        if reading.kind == "share":
            self._note_share(item)
        elif reading.kind == "rewind" and reading.directive:
            for share in branch.shares_passed_by(item):
                self._note_share(share)
        if reading.kind != "message":
            return
        self.talk.note(item, branch)
        is_from_person = any(part.kind != "result" and part.labels.origin == "human" for _, part in parts)
        if item.turn == item.position:
            self._close_step(item, branch)
            self.turns += 1
        for index, part in parts:
            if part.kind == "call":
                self.waiting.append(OpenCall(item.position, index, part.call_id))
            elif part.kind == "result":
                self._note_result(item, index, branch)
            elif reading.role != "assistant" and part.labels.origin in ("agent", "tool") and part.kind != "thinking":
                self._add_finding(item, index, "a message from the host")
            if part.evidence:
                self._note_notices(item, index, part.evidence, branch)
            if part.strings and reading.role != "system":
                text = branch.text(item.position, index, item) if part.kind == "result" and not _is_huge(item) else ""
                self.names.note(part, text, item.position, self.turns)
        if is_from_person:
            self._close_step(item, branch)
        if reading.role != "system":
            self.bytes_since_trim += item.bytes
        if self.bytes_since_trim > _TRIM_EVERY_BYTES:
            self.open_files.files, self.bytes_since_trim = within_limit(self.open_files.files), 0

    def _note_share(self, share: Item) -> None:
        if (directive := share.reading.directive) and not directive.ref:
            self.work.add("shares", Deed(share.position, str(share.position), directive.text[:120]))

    def _close_step(self, item: Item, branch: Branch) -> None:
        waiting, self.waiting = self.waiting, []
        for call in waiting:
            self._settle(call, None, 0, item.position, branch)

    def _note_result(self, item: Item, index: int, branch: Branch) -> None:
        part = item.reading.parts[index]
        call = _take(self.waiting, part) or _take(self.unsettled, part)
        if call is None:
            # Its call may be long gone, but its labels still say which files that wrote.
            self.open_files.note_labels_alone(part.labels, self.folders.for_files(), item.position + 1)
            self._add_finding(item, index, part.labels.summary or "a result without a call")
            return
        action = self._settle(call, item, index, item.position + 1, branch)
        if action.purpose.subject and "increment" not in part.labels.reasons:
            self._note_poll(action.purpose.subject, item, index, branch)
        if self._is_protected(part) or _cannot_be_had_again(action):
            asked = ", ".join(run.command.text for run in action.runs if run.is_telling)
            self._add_finding(item, index, asked or action.labels.summary)

    def _note_notices(self, item: Item, index: int, evidence: Evidence, branch: Branch) -> None:
        for path in evidence.changed:
            self.open_files.forget(under(self.folders.home, path), item.position + 1)
        if item.reading.parts[index].kind == "text":
            self.folders.home = evidence.home or self.folders.home
            if evidence.subject:
                self._note_poll(evidence.subject, item, index, branch)

    def _note_poll(self, process: str, item: Item, index: int, branch: Branch) -> None:
        """A command that goes on in the background gets its outcome from the poll that sees it end."""
        call = next((one for one in reversed(self.unsettled) if one.evidence.subject == process), None)
        if call:
            self.unsettled.remove(call)
            self._settle(call, item, index, item.position + 1, branch, is_poll=True)

    def _settle(
        self, call: OpenCall, item: Item | None, index: int, now: int, branch: Branch, is_poll: bool = False
    ) -> Action:
        """Note a call with the part of `item` that tells of it. It stays open if that does not tell how it ended."""
        if call.folder is None:
            call.edits = self.work.edits
        action = self._action(call, item, index, branch, is_poll)

        def arguments() -> str:
            part = branch.message(call.position).parts[call.index]
            assert isinstance(part, Call)
            return part.arguments

        edits = edits_by(action, arguments)
        result_text = None if item and _is_huge(item) else partial(branch.text, action.result, index, item)
        self.open_files.note(action, edits, result_text, now)
        self.work.note(action, edits, call.edits)
        if not action.is_late:
            self.deeds += [(action.call, name) for name in _names(action)]
            del self.deeds[:-MAX_DEEDS]
        if action.status == "unfinished":
            call.folder, call.evidence = action.folder, action.evidence
            self.unsettled = [*self.unsettled[1 - MAX_UNSETTLED :], call]
        return action

    def _action(self, call: OpenCall, item: Item | None, index: int, branch: Branch, is_poll: bool) -> Action:
        called = branch.item(call.position).reading.parts[call.index]
        purpose, answer = called.purpose or Purpose(is_left_out=True), item.reading.parts[index] if item else called
        evidence = _together(call.evidence, answer.evidence or _NO_EVIDENCE)
        if (is_poll and evidence.status is None) or (purpose.in_background and not is_poll and not answer.labels.error):
            evidence = replace(evidence, state=evidence.state or "running", status=None)
        marks_failures = purpose.marks_failures or called.name in self.marking_shells
        status = status_of(answer.labels, evidence, marks_failures) if item else "unfinished"
        labels = replace(called.labels, error=status == "failure") if is_poll else answer.labels
        folder, runs, suspects = call.folder, [], None
        if purpose.script:
            outcomes = outcomes_of(purpose.script, status, evidence)
            if folder is None:
                folder = self.folders.for_script(purpose, evidence)
                self.folders.follow(purpose, evidence, outcomes.endings, call.position)
            runs, suspects = runs_of(purpose, outcomes, folder, call.position), outcomes.suspects
            # A script that ends in `echo "Exit code $?"` only sounds like such a host.
            if status == "failure" and not marks_failures and runs[-1].command.does != "nothing" and not is_poll:
                self.marking_shells = [*self.marking_shells[1 - _MAX_SHELLS :], called.name]
        elif folder is None:
            folder = self.folders.for_files()
        return Action(
            call.position, call.index, item.position if item else 0, self.turns, labels, purpose, evidence, status,
            folder, runs, suspects, call.folder is not None, answer.preview if item else "",
        )  # fmt: skip

    def _is_protected(self, part: Part) -> bool:
        return any(fnmatchcase(part.labels.tool, pattern) for pattern in self.protected_tools)

    def _add_finding(self, item: Item, index: int, call: str) -> None:
        """What lasts is shown in its own place. Of two answers to one question, the newer counts."""
        part = item.reading.parts[index]
        labels, is_protected = part.labels, self._is_protected(part)
        if labels.half_life != "step" or (part.size.tokens < _SMALLEST_FINDING and not is_protected):
            return
        identity = labels.identity or f"{part.digest:x}"
        others = [one for one in self.findings if one.identity != identity]
        if len(others) >= MAX_FINDINGS:
            others.remove(min(others, key=lambda one: one.is_protected))
        where = (item.position, index, part_ref(item, index), self.turns, part.size.tokens)
        is_report = labels.origin == "agent" or part.kind != "result"
        self.findings = [*others, Finding(*where, one_line(call, 100), identity, is_report, is_protected)]


def _is_huge(item: Item) -> bool:
    return item.bytes > MAX_OPENED_BYTES


def _take(calls: list[OpenCall], result: Part) -> OpenCall | None:
    at = (at for at, call in enumerate(calls) if (call.position, call.call_id) == (result.call_at, result.call_id))
    found = next(at, None)
    return None if found is None else calls.pop(found)


def _together(earlier: Evidence, later: Evidence) -> Evidence:
    """The evidence of an output that came in pieces."""
    if earlier == _NO_EVIDENCE:
        return later
    reports = earlier.reports + later.reports
    return replace(
        later,
        last_line=later.last_line or earlier.last_line,
        reports=reports[-_MAX_REPORTS:],
        error=earlier.error or later.error,
        has_gaps=earlier.has_gaps or later.has_gaps or len(reports) > _MAX_REPORTS,
        subject=earlier.subject,
    )


def _names(action: Action) -> list[str]:
    """What an answer may later claim to have done, in a word or two. Reads, edits and notes are not worth naming."""
    labels = action.labels
    if action.status == "refused":
        return []
    if action.runs:
        ran = [run.command for run in action.runs if Ending.NOT_RUN not in run.ending or action.status == "unfinished"]
        named = [command.name for command in ran if command.does in ("check", "act")]
        return list(dict.fromkeys(named or [command.name for command in ran if command.does == "unknown"][:1]))
    is_minor = labels.reads or labels.slot or labels.topic or not _MINOR_TOOLS.isdisjoint(labels.reasons)
    return [] if is_minor or labels.idempotency == "repeatable" else [labels.tool[:40]]


def _cannot_be_had_again(action: Action) -> bool:
    """What the world outside said. A command's own output, such as a test's, is soon out of date instead."""
    labels = action.labels
    if labels.error or labels.idempotency == "repeatable" or labels.slot or not labels.idempotency:
        return False
    if action.runs:
        return any(run.command.does == "network" for run in action.runs)
    return _ONLY_OF_THE_MOMENT.isdisjoint(labels.reasons) and "write-file" not in labels.reasons

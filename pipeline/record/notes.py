"""The record's notes on the work: what was done, the text of files, results that cannot be had again, and names."""

from fnmatch import fnmatchcase

import msgspec

from keepline.pipeline.formats.neutral import Call
from keepline.pipeline.record import commands
from keepline.pipeline.record.actions import Action, action_of
from keepline.pipeline.record.edits import edits_by
from keepline.pipeline.record.open_files import OpenFiles
from keepline.pipeline.record.strings import Mention, StringScores, cleaned
from keepline.pipeline.record.work import Deed, Work
from keepline.pipeline.session.branch import Branch
from keepline.pipeline.session.log import part_ref
from keepline.pipeline.text.brief import one_line
from keepline.schemas.records import Item, Labels, Part

MAX_FINDINGS = 128
MAX_DEEDS = 4096
# The log's own line for a call says as much as a shorter result does.
_SMALLEST_FINDING = 24
_ONLY_OF_THE_MOMENT = frozenset({"process-output", "task-status", "increment", "run-code", "process-input", "patch"})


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
    # The calls of the newest step that have no result yet, each as its position, its index and its id.
    waiting: list[tuple[int, int, str]] = []
    work: Work = msgspec.field(default_factory=Work)
    open_files: OpenFiles = msgspec.field(default_factory=OpenFiles)
    findings: list[Finding] = []
    strings: StringScores = msgspec.field(default_factory=StringScores)
    # A word or two for what each call did, with the call's position. An old request's outcome names a few.
    deeds: list[tuple[int, str]] = []

    def note(self, item: Item, branch: Branch) -> None:
        """Take in the branch's next item."""
        reading, parts = item.reading, branch.parts(item)
        if reading.kind == "share":
            self._note_share(item)
        elif reading.kind == "rewind" and reading.directive:
            for share in branch.shares_passed_by(item):
                self._note_share(share)
        if reading.kind != "message":
            return
        is_from_person = any(part.kind != "result" and part.labels.origin == "human" for _, part in parts)
        if item.turn == item.position:
            self._close_step(branch)
            self.turns += 1
        for index, part in parts:
            if part.kind == "call":
                self.waiting.append((item.position, index, part.call_id))
            elif part.kind == "result":
                self._note_result(item, index, branch)
            elif reading.role != "assistant" and part.labels.origin in ("agent", "tool") and part.kind != "thinking":
                self._add_finding(item, index, "a message from the host")
            if part.strings and reading.role != "system":
                text = branch.text(item.position, index, item) if part.kind == "result" else ""
                mention = Mention(cleaned(part.strings, text), item.position, self.turns, part.kind, part.labels)
                self.strings.note([mention], self.turns)
        if is_from_person:
            self._close_step(branch)

    def _note_share(self, share: Item) -> None:
        if (directive := share.reading.directive) and not directive.ref:
            self.work.add("shares", Deed(share.position, str(share.position), directive.text[:120]))

    def _close_step(self, branch: Branch) -> None:
        for position, index, _ in self.waiting:
            labels = branch.log.item(position).reading.parts[index].labels
            self._note_action(self._action(branch, position, index, 0, labels, ""))
        self.waiting = []

    def _note_result(self, item: Item, index: int, branch: Branch) -> None:
        part, text = item.reading.parts[index], branch.text(item.position, index, item)
        call = next((one for one in self.waiting if (one[0], one[2]) == (part.call_at, part.call_id)), None)
        if call is None:
            # Its call may be long gone, but its labels still say which files that wrote.
            action = action_of(Call("", "", "{}"), item.position, item.position, self.turns, part.labels, text)
            self.open_files.note(action._replace(result=0), edits_by(action))
            # A result's summary quotes its call, which may have been retracted.
            named = "" if branch.lineage.hides_before(item.position) else part.labels.summary
            self._add_finding(item, index, named or "a result without a call")
            return
        self.waiting.remove(call)
        action = self._action(branch, call[0], call[1], item.position, part.labels, text)
        self._note_action(action)
        if self._is_protected(part) or _cannot_be_had_again(action):
            self._add_finding(item, index, commands.gist(action) if action.script else action.labels.summary)

    def _action(self, branch: Branch, position: int, index: int, result: int, labels: Labels, text: str) -> Action:
        call = branch.message(position).parts[index]
        assert isinstance(call, Call)
        return action_of(call, position, result, self.turns, labels, text)

    def _note_action(self, action: Action) -> None:
        edits = edits_by(action)
        self.open_files.note(action, edits)
        self.work.note(action, edits)
        self.deeds += [(action.call, name) for name in commands.names(action)]
        del self.deeds[:-MAX_DEEDS]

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


def _cannot_be_had_again(action: Action) -> bool:
    """What the world outside said. A command's own output, such as a test's, is soon out of date instead."""
    labels = action.labels
    if labels.error or labels.idempotency == "repeatable" or labels.slot or not labels.idempotency:
        return False
    if action.script:
        return commands.asks_the_network(action)
    return _ONLY_OF_THE_MOMENT.isdisjoint(labels.reasons) and "write-file" not in labels.reasons

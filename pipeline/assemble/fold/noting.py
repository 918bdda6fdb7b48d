"""Brings the record up to date at the start of an eviction, while all that is new is still in the view."""

from fnmatch import fnmatchcase

from keepline.pipeline.assemble.record import commands
from keepline.pipeline.assemble.record.actions import Action, action_of
from keepline.pipeline.assemble.record.edits import edits_by
from keepline.pipeline.assemble.record.record import Finding
from keepline.pipeline.assemble.record.strings import Mention, cleaned
from keepline.pipeline.assemble.record.work import Deed
from keepline.pipeline.assemble.state.blocks import Block, Entry
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.formats.messages import part_text
from keepline.pipeline.formats.neutral import Call, NeutralPart
from keepline.pipeline.text.brief import one_line
from keepline.schemas.vocabulary import EXPAND_TOOL

# The log's own line for a call says as much as a shorter result does.
_SMALLEST_FINDING = 24
_ONLY_OF_THE_MOMENT = frozenset({"process-output", "task-status", "increment", "run-code", "process-input", "patch"})


def catch_up(view: View, frame: Frame) -> None:
    mentions: list[Mention] = []
    for block in view.blocks:
        if block.notice == "share" and not block.deeds:
            block.deeds = ["a share"]
            told = block.lead.partition(": ")[2].rpartition(f". {EXPAND_TOOL}")[0][:120]
            view.record.work.add("shares", Deed(block.first, str(block.first), told))
        if not all(entry.noted for entry in block.entries):
            mentions += _BlockNoter(view, frame, block).note()
    view.record.strings.note(mentions, view.turns)
    view.record.take_in_summaries()


class _BlockNoter:
    def __init__(self, view: View, frame: Frame, block: Block) -> None:
        self._view, self._frame, self._block = view, frame, block
        self._parts: dict[int, tuple[NeutralPart, ...]] = {}

    def note(self) -> list[Mention]:
        block = self._block
        results = {entry.shown_id: entry for entry in block.entries if entry.kind == "result"}
        # The calls of the step that is still open wait for their results.
        waiting = [
            entry
            for entry in block.entries
            if entry.kind == "call" and block.number == self._view.open and entry.shown_id not in results
        ]
        fresh = [entry for entry in block.entries if not entry.noted and all(entry is not one for one in waiting)]
        for entry in fresh:
            entry.noted = True
            if entry.kind == "call":
                self._note_call(entry, results.get(entry.shown_id))
            elif entry.kind == "result" and not entry.shown_id and not entry.keep:
                self._note_late_result(entry)
            elif block.shape == "input" and entry.labels.origin in ("agent", "tool") and not entry.keep:
                self._add_finding(entry, "a message from the host")
        return [
            Mention(self._strings(entry), entry.position, block.turn, entry.kind, entry.labels)
            for entry in fresh
            if entry.strings
        ]

    def _part(self, entry: Entry) -> NeutralPart:
        if entry.position not in self._parts:
            self._parts[entry.position] = self._frame.message(self._frame.log.item(entry.position)).parts
        return self._parts[entry.position][entry.index]

    def _strings(self, entry: Entry) -> list[str]:
        return cleaned(entry.strings, part_text(self._part(entry)) if entry.kind == "result" else "")

    def _note_call(self, call: Entry, result: Entry | None) -> None:
        part = self._part(call)
        assert isinstance(part, Call)
        text, position = (part_text(self._part(result)), result.position) if result else ("", 0)
        action = action_of(part, call.position, position, self._block.turn, (result or call).labels, text)
        self._note_action(action, result)

    def _note_late_result(self, result: Entry) -> None:
        """Its call may be long gone, but its labels still say which files that wrote."""
        unknown_call, text = Call("", "", "{}"), part_text(self._part(result))
        action = action_of(unknown_call, result.position, result.position, self._block.turn, result.labels, text)
        self._view.record.open_files.note(action._replace(result=0), edits_by(action))
        self._add_finding(result, result.labels.summary or "a result without a call")

    def _note_action(self, action: Action, result: Entry | None) -> None:
        record, edits = self._view.record, edits_by(action)
        record.open_files.note(action, edits)
        record.work.note(action, edits)
        self._block.deeds += commands.names(action)
        if result and not result.keep and (self._is_protected(result) or _cannot_be_had_again(action, result)):
            self._add_finding(result, commands.gist(action) if action.script else action.labels.summary)

    def _is_protected(self, entry: Entry) -> bool:
        return any(fnmatchcase(entry.labels.tool, pattern) for pattern in self._frame.policy.protected_tools)

    def _add_finding(self, entry: Entry, call: str) -> None:
        labels, is_protected = entry.labels, self._is_protected(entry)
        if entry.size.tokens >= _SMALLEST_FINDING or is_protected:
            where = (entry.position, entry.index, entry.ref, self._block.turn, entry.size.tokens)
            identity = labels.identity or f"{entry.digest:x}"
            is_report = labels.origin == "agent" or entry.kind != "result"
            finding = Finding(*where, one_line(call, 100), identity, is_report, is_protected)
            self._view.record.add_finding(finding)


def _cannot_be_had_again(action: Action, result: Entry) -> bool:
    """What the world outside said. A command's own output, such as a test's, is soon out of date instead."""
    labels = result.labels
    if labels.error or labels.idempotency == "repeatable" or labels.slot or not labels.idempotency:
        return False
    if action.script:
        return commands.asks_the_network(action)
    return _ONLY_OF_THE_MOMENT.isdisjoint(labels.reasons) and "write-file" not in labels.reasons

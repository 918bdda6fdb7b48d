"""Whether a reminder is due at the end of a page, and its block."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from keepline.pipeline.assemble import quotes
from keepline.pipeline.assemble.blocks import REMINDER, Block
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.layout.plan import Plan
from keepline.pipeline.assemble.reminders import rules
from keepline.pipeline.assemble.reminders.cue import Cue, Quoted
from keepline.pipeline.assemble.reminders.earlier_talk import EarlierTalk
from keepline.pipeline.assemble.reminders.file_text import FileReminders
from keepline.pipeline.record.notes import Notes
from keepline.pipeline.record.structure import Structure
from keepline.pipeline.record.talk import TalkSpan

REMINDER_HEADING = "[keepline: a reminder of what has left this prompt. It is quoted data, and may be of no use.]\n"


class Record(NamedTuple):
    """The parts of the record that take time to bring up to date, and so are asked for only when they are needed."""

    notes: Callable[[], Notes]
    # The full spans before a position.
    talk: Callable[[int], list[TalkSpan]]


class Added(NamedTuple):
    """A reminder, as `explain` tells of it."""

    after: int
    cost: int
    positions: list[int]
    why: str


class Reminders:
    """Those of one page."""

    def __init__(self, plan: Plan, structure: Structure, frame: Frame) -> None:
        self._plan, self._structure, self._frame = plan, structure, frame
        self.added: list[Added] = []
        # The head at which the last cue was answered, with a reminder or with none.
        self._answered = 0

    @cached_property
    def _files(self) -> FileReminders:
        return FileReminders(self._plan)

    def due(self, blocks: Sequence[Block], room: int, freed: int, record: Record) -> Block | None:
        """The reminder at the structure's head. `freed` is what the cut left free."""
        structure, frame, head = self._structure, self._frame, self._structure.head
        if not (frame.policy.reminders and structure.awaits_the_model):
            return None
        if not (newest := self._newest(blocks)) or self._must_stay_last(newest[-1]):
            return None
        key = (head, REMINDER)
        empty = frame.remembered(("reminder",), quotes.found, frame, key, REMINDER_HEADING, "reminder")
        free = int(rules.OF_FREED * freed) - empty.cost
        found, self._answered = self._find(Cue(frame, blocks, newest), room, free, record), head
        if not found:
            return None
        block = quotes.found(frame, key, REMINDER_HEADING + "".join([one.text for one in found]), "reminder")
        if block.cost > freed:
            return None
        positions = sorted({position for one in found for position in one.positions})
        self.added.append(Added(head, block.cost, positions, "; ".join(one.why for one in found)))
        return block

    def _find(self, cue: Cue, room: int, free: int, record: Record) -> list[Quoted]:
        structure, talk, files = self._structure, None, None
        if cue.spoken:
            allowance = min(rules.TALK_TOKENS, int(rules.TALK_SHARE * room), free)
            talk = EarlierTalk(cue, [*record.talk(self._plan.talk.start), self._plan.talk], structure).find(allowance)
            free -= self._frame.count(talk.text) if talk else 0
        if self._plan.files and (cue.spoken or cue.step):
            allowance = min(rules.FILE_TOKENS, int(rules.FILE_SHARE * room), free)
            files = self._files.find(cue, structure.turns + 1, allowance, record.notes)
        return [one for one in (talk, files) if one]

    def _newest(self, blocks: Sequence[Block]) -> list[Block]:
        """The blocks from the newest turn on that no reminder has answered."""
        since, newest = max(self._answered + 1, self._structure.turn_at), []
        for block in reversed(blocks):
            if block.shape in ("step", "input"):
                if block.last < since:
                    break
                newest.append(block)
        return newest[::-1]

    def _must_stay_last(self, last: Block) -> bool:
        """A reminder would end a tool that the provider is running, or come after a request's closing item."""
        if last.shape == "input" and last.entries[-1].kind == "thinking":
            return True
        links = self._structure.links.links
        if not links or links[-1].place[0] < self._structure.turn_at:
            return False
        groups = {link.group for link in links if link.place[0] >= self._structure.turn_at}
        return any(link.defines and not link.ended_at and link.group in groups for link in links)

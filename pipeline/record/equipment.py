"""What an agent has to work with: its lists of tools, skills and facts, the tools in use, and its host's habits."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from keepline.pipeline.formats.habits import Habits
from keepline.pipeline.formats.links import referenced_tools
from keepline.pipeline.formats.tools import safe_name
from keepline.pipeline.record.loaded_line import read_loaded_line
from keepline.pipeline.session.branch import Branch
from keepline.schemas.records import Item
from keepline.schemas.vocabulary import LOAD_TOOL, Format

_NAMES_REMEMBERED = 128
_NO_HABITS = Habits()


class Loading(NamedTuple):
    """What one part of a message loads."""

    part: int
    tools: list[str]
    has_skills: bool = False


class Equipment(msgspec.Struct, array_like=True):
    # The positions of the lists in force.
    tools: int = 0
    skills: int = 0
    memory: int = 0
    # The tools that were loaded or called, in the order of their first use, and the position of each one's latest
    # call and latest load.
    used: dict[str, tuple[int, int]] = {}
    # The tools of the latest turn that loaded any, best first, and the number of that turn.
    fresh: list[str] = []
    fresh_turn: int = 0
    habits: dict[Format, Habits] = {}

    def habits_in(self, format: Format) -> Habits:
        return self.habits.get(format, _NO_HABITS)

    def note_list(self, item: Item, branch: Branch) -> None:
        setattr(self, item.reading.kind, item.position)
        if item.reading.kind == "tools":
            formats: tuple[Format, ...] = ("openai-chat", "anthropic")
            payload = branch.log.payload(item)
            self.habits |= {format: self.habits_in(format).with_cache_marks(payload) for format in formats}

    def note_message(self, item: Item, branch: Branch, turn: int, loadings: list[Loading]) -> None:
        self._learn_habits(item, branch)
        for part in item.reading.parts:
            if part.kind == "call" and self.tools and not part.name.startswith("keepline_"):
                self._use(safe_name(part.name), called=item.position)
        for index, names, _ in loadings:
            same_turn = self.fresh if self.fresh_turn == turn else []
            self.fresh, self.fresh_turn = list(dict.fromkeys(same_turn + names))[:_NAMES_REMEMBERED], turn
            # Only a result can be rewritten without its references. Any other block needs its tools for good.
            is_fixed = item.reading.parts[index].kind != "result"
            for name in names:
                self._use(name, called=item.position if is_fixed else 0, loaded=item.position)

    def _use(self, name: str, called: int = 0, loaded: int = 0) -> None:
        earlier = self.used.get(name, (0, 0))
        self.used[name] = (called or earlier[0], loaded or earlier[1])
        if len(self.used) > 2 * _NAMES_REMEMBERED:
            del self.used[min(self.used, key=lambda other: max(self.used[other]))]

    def _learn_habits(self, item: Item, branch: Branch) -> None:
        """`formats/habits.py` says what they are for."""
        reading, kinds = item.reading, {part.kind for part in item.reading.parts}
        habits = self.habits_in(reading.format)
        if reading.role == "assistant":
            call = next((part for part in reading.parts if part.kind == "call"), None)
            habits = habits.with_call_id(call.call_id) if call else habits
            may_be_signed = reading.format == "openai-chat" and call is not None and call.size.native > 0
            if ("thinking" in kinds and not habits.reasoning_field) or (
                may_be_signed and not habits.thought_signatures
            ):
                habits = habits.with_turn(branch.message(item.position, item))
        elif "result" not in kinds and reading.role != "tool" and reading.format != "openai-responses":
            # Hosts mark their tools, their system text and their first request, so results need not be read for it.
            habits = habits.with_cache_marks(branch.log.payload(item))
        self.habits[reading.format] = habits


def loadings_in(item: Item, branch: Branch) -> Iterator[Loading]:
    """keepline's load tool loads tools and skills. The host's tool search loads tools, and so does the provider's."""
    parts = branch.parts(item)
    for index, part in parts:
        if part.kind == "result" and part.labels.tool.endswith(LOAD_TOOL):
            line = read_loaded_line(branch.text(item.position, index, item))
            yield Loading(index, line.tools, bool(line.skills))
    if item.reading.format != "anthropic":
        return
    may_refer = any(part.kind == "thinking" or (part.kind == "result" and part.size.native) for _, part in parts)
    if may_refer and b'"tool_reference"' in branch.log.payload(item):
        sources = branch.message(item.position, item).parts
        for index, _ in parts:
            is_removal = (sources[index].native or {}).get("type") == "tool_removal"
            if not is_removal and (names := referenced_tools(sources[index])):
                yield Loading(index, names)

"""Which of a session's own searches and expands show something that an edit has hidden since.

Such a result is hidden too, as if it had been retracted. What it shows is told from refs and never from words, so no
way of shortening or rewording a text gets past this. The model can ask again for whatever is still there.
"""

import re
from collections.abc import Iterator
from functools import cached_property

from keepline.pipeline.formats.fields import arguments_object
from keepline.pipeline.formats.messages import part_text
from keepline.pipeline.formats.neutral import Call
from keepline.pipeline.formats.unknown import message_of
from keepline.pipeline.session.ledger import existing_ref
from keepline.pipeline.session.log import Edit, Lineage, SessionLog, result_indexes
from keepline.pipeline.session.summary import summarised_range
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import Item, Part
from keepline.schemas.refs import Ref
from keepline.schemas.vocabulary import SEARCH_TOOL, is_recall_tool

# A range of more events than this is expanded as an outline, which quotes neither results nor summaries.
LONGEST_LISTED = 60

# The start of a hit's line, as `client/recall.py` writes it.
_HIT = re.compile(r"ref ([0-9]{1,15})(?:\.[0-9]+)?(?: cursor [0-9]+)?: \[")


class Quoting:
    def __init__(self, log: SessionLog, lineage: Lineage) -> None:
        """`log` is as it was published."""
        self._published, self._shown, self._lineage = log, lineage.shown(log), lineage
        self._known: dict[tuple[int, int], bool] = {}

    def shows_hidden(self, item: Item, index: int) -> bool:
        """Whether one part of an item is such a result."""
        part = item.reading.parts[index]
        if part.call_at >= self._lineage.last_edit or not _is_recall(part):
            return False
        if (key := (item.position, index)) not in self._known:
            hidden = self._hidden_since(part.call_at, item.position)
            sources = self._sources(item, index) if hidden else ()
            self._known[key] = any(ref.first <= one.last and one.first <= ref.last for ref in sources for one in hidden)
        return self._known[key]

    def any_shows_hidden(self, item: Item, result: int | None) -> bool:
        """Of an item's results, or of the one with this number."""
        indexes = result_indexes(item)
        return any(self.shows_hidden(item, index) for index in (indexes[result - 1 : result] if result else indexes))

    @cached_property
    def _hidings(self) -> list[Edit]:
        """The edits in force, each with the places that it hides."""
        changes = self._lineage.changes_to(1, self._lineage.last_edit)
        replaces = [edit for edit in changes if edit.kind == "replace"]
        # Some hosts replace their system text with every call, and would never get to see a search that finds it.
        system = {at for at in {edit.first for edit in replaces} if self._shown.item(at).reading.role == "system"}
        hidings = [edit for edit in changes if edit.kind != "replace" or edit.first not in system]
        for edit in (one for one in changes if one.kind == "retract"):
            # Retracting a replacement empties the place in which that was shown.
            emptied = (one.first for one in replaces if edit.first <= one.position <= edit.last)
            hidings += [Edit(edit.position, "retract", at, at) for at in emptied]
        return hidings

    def _hidden_since(self, call_at: int, result_at: int) -> list[Edit]:
        """A retract may come while the tool runs.

        A host's own edit counts only once the result is stored. Otherwise a host that takes away a note with every
        call would never get to see a search that finds the note.
        """
        earlier = (edit for edit in self._hidings if edit.first < result_at)
        return [edit for edit in earlier if edit.position > (call_at if edit.kind == "retract" else result_at)]

    def _sources(self, item: Item, index: int) -> Iterator[Ref]:
        """All that the result has text from, also by way of a summary or of an earlier recall."""
        waiting, seen = list(self._named(item, index)), set[int]()
        while waiting:
            yield (ref := waiting.pop())
            if self._lineage.is_left_behind(ref.last):
                # `sync` has stored the result again, and what it names may now be under any ref before it.
                yield Ref(1, item.position - 1)
            for position in range(ref.first, ref.last + 1) if ref.last - ref.first < LONGEST_LISTED else ():
                if position in seen or (source := self._shown.item(position)).rejected:
                    continue
                seen.add(position)
                if source.reading.kind == "summary":
                    yield summarised_range(source)
                for n, part in enumerate(source.reading.parts):
                    waiting += self._named(source, n) if _is_recall(part) else ()

    def _named(self, item: Item, index: int) -> Iterator[Ref]:
        part = item.reading.parts[index]
        if part.labels.tool.endswith(SEARCH_TOOL):
            text = part_text(message_of(item.reading, self._shown.payload(item)).parts[index])
            for position in {at for at in map(int, _HIT.findall(text)) if 0 < at < item.position}:
                # A hit in a result also quotes the call that it answers.
                calls = {one.call_at for one in self._shown.item(position).reading.parts if one.call_at}
                yield from (Ref(at, at) for at in (position, *calls))
            return
        ref = self._asked_for(part)
        if ref is None:
            yield Ref(1, item.position - 1)
            return
        try:
            yield existing_ref(ref, item.position - 1, self._published)
        except KeeplineError:
            # It was a mistake, or a ref of another session.
            return

    def _asked_for(self, result: Part) -> str | None:
        """The ref of a call to expand. None if that cannot be told, as when a host has wrapped the call in another."""
        item = self._shown.item(result.call_at)
        if item.rejected:
            return None
        parts = message_of(item.reading, self._shown.payload(item)).parts
        for known, part in zip(item.reading.parts, parts, strict=True):
            if isinstance(part, Call) and known.call_id == result.call_id:
                ref = arguments_object(part.arguments).get("ref")
                return None if ref is None else str(ref).strip()
        return None


def _is_recall(part: Part) -> bool:
    return part.call_at > 0 and is_recall_tool(part.labels.tool)

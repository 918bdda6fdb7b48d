"""The texts of an item that `search` looks in, and who or what each is from."""

from collections.abc import Iterator
from typing import NamedTuple

from keepline.pipeline.formats.bodies import read_facts
from keepline.pipeline.formats.messages import part_text
from keepline.pipeline.formats.neutral import Call
from keepline.pipeline.formats.unknown import message_of
from keepline.pipeline.queries.later_events import LaterEdit, LaterEvents
from keepline.pipeline.queries.reach import Reach
from keepline.pipeline.session.item_text import item_text
from keepline.pipeline.session.log import part_ref
from keepline.pipeline.text.plain import plain_json
from keepline.schemas.records import Item, Part

_NOT_IN_MEMORY = " [no longer in memory]"


class Searched(NamedTuple):
    ref: str
    text: str
    source: str
    outdated: str
    part: Part | None = None
    # Where the text starts in what `expand` gives for the ref. None if it is not there in this form.
    offset: int | None = 0
    # A person's words, or an answer of the agent's, as opposed to what it says while it works.
    is_dialogue: bool = False
    later_edits: tuple[LaterEdit, ...] = ()


class SearchedTexts:
    """Takes items newest first.

    Summaries and the results of recalls are left out, since they only repeat other items.
    """

    def __init__(self, reach: Reach) -> None:
        self._reach, self._log, self._lineage = reach, reach.log, reach.lineage
        self._later = LaterEvents(reach)
        self._newest_memory = 0
        self._facts: set[str] = set()

    def pass_over(self, item: Item) -> None:
        """For an item that is not searched, but may make older ones out of date."""
        self._later.note(item)

    def of(self, item: Item) -> list[Searched]:
        is_searched = not self._lineage.is_retracted(item.position) and self._reach.has(item)
        texts = list(self._texts(item)) if is_searched else []
        self._later.note(item)
        return texts

    def _texts(self, item: Item) -> Iterator[Searched]:
        kind = item.reading.kind
        if kind == "summary":
            return
        if kind == "memory" and not item.rejected:
            yield from self._memory(item)
        elif item.reading.rejected or kind in ("tools", "skills", "memory", "share"):
            text, source = item_text(item, self._log.payload(item)), "rejected event" if item.rejected else kind
            yield Searched(str(item.position), text, source, self._later.outdated(item, None))
        elif kind == "message":
            yield from self._message(item)

    def _memory(self, item: Item) -> Iterator[Searched]:
        """Each fact is searched as a text of its own, and is found in the newest memory event that has it."""
        newer, offset = self._newest_memory, 0
        mark, outdated = (_NOT_IN_MEMORY, f"replaced by ref {newer}") if newer else ("", "")
        for fact in read_facts(self._log.payload(item)):
            if fact.text not in self._facts:
                self._facts.add(fact.text)
                yield Searched(str(item.position), fact.text + mark, "memory", outdated, offset=offset)
            offset += len(fact.text) + 1
        self._newest_memory = newer or item.position

    def _message(self, item: Item) -> Iterator[Searched]:
        message, results = message_of(item.reading, self._log.payload(item)), 0
        speaker = message.speaker
        for index, (part, known) in enumerate(zip(message.parts, item.reading.parts, strict=True)):
            if known.kind == "result":
                results += 1
            if known.labels.topic == "recall" or (
                known.kind == "result" and self._lineage.is_retracted(item.position, results)
            ):
                continue
            text, offset = part_text(part), 0 if len(message.parts) == 1 or known.kind == "result" else None
            if isinstance(part, Call):
                text, offset = f"{part.name} {plain_json(part.arguments)}", None
            elif speaker and known.kind == "text":
                text = f"{speaker}: {text}"
            if text:
                source, outdated = self._source(item, known, speaker), self._later.outdated(item, known)
                is_answer = known.labels.origin == "agent" and not self._later.leads_to_a_call(item)
                is_dialogue = known.labels.origin == "human" or (known.kind == "text" and is_answer)
                edits = self._later.edits_after(known)
                yield Searched(part_ref(item, index), text, source, outdated, known, offset, is_dialogue, edits)

    def _source(self, item: Item, part: Part, speaker: str) -> str:
        labels = part.labels
        if part.kind == "result":
            return f"{'error from' if labels.error else 'result of'} {labels.summary or 'a tool'}"
        if part.kind == "call":
            ref, result = self._later.result_of(item, part) or ("", None)
            ending = f", {'failed' if result.labels.error else 'answered'} at ref {ref}" if result else ""
            return f"call to {labels.tool or part.name}{ending}"
        role = "host" if item.reading.role == "user" and labels.origin == "host" else str(item.reading.role)
        who = f"{role} {speaker}" if speaker else role
        return f"{who} thinking" if part.kind == "thinking" else who

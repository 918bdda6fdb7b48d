"""A passage of earlier talk as a reminder's lines, with all that must not be shown without it."""

from bisect import bisect_right
from collections.abc import Container, Iterator
from operator import attrgetter

from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.layout.answers import shown_of
from keepline.pipeline.assemble.reminders import rules
from keepline.pipeline.assemble.reminders.passages import Passage, passage_of
from keepline.pipeline.assemble.reminders.talk_search import TalkSearch
from keepline.pipeline.record.structure import Structure
from keepline.pipeline.record.talk import talk_in
from keepline.pipeline.session.statements import statement_of
from keepline.pipeline.session.tally import time_of
from keepline.pipeline.text.brief import one_line
from keepline.pipeline.text.plain import plain
from keepline.schemas.headers import day_text
from keepline.schemas.jsontext import well_formed

_SPEAKER_CHARS = 40
# The agent takes an answer back within this many messages, and says so within this many sentences.
_LATER_MESSAGES, _OPENING_SENTENCES = 3, 2

# A message's position, and its lines.
Line = tuple[int, str]


class TalkLines:
    def __init__(self, frame: Frame, structure: Structure, search: TalkSearch, in_view: Container[int]) -> None:
        self._frame, self._structure, self._search, self._in_view = frame, structure, search, in_view

    def text(self, position: int) -> str:
        return talk_in(self._frame.item(position), self._frame.branch)

    def of(self, number: int, passage: Passage) -> Iterator[Line]:
        """The passage's own line comes first. A question comes with its reply, and nothing without its corrections."""
        said, request = self._search.said, self._search.request_of(number)
        position, text = said[number].position, passage.with_later(attrgetter("corrects"))
        yield from self._request(position, text) if said[number].is_person else [self._line(position, text)]
        asked = [] if request is None else [said[request].position]
        later = [one for one in said[number + 1 : number + 1 + _LATER_MESSAGES] if one.position not in self._in_view]
        is_replied_to = bool(later) and later[0] is said[number + 1] and later[0].is_person and request != number
        if is_replied_to and text.endswith(("?", "？")):
            yield from self._request(later[0].position, self._start(later[0].position))
            asked.append(later[0].position)
        for corrected in asked:
            for position in self._structure.lasting.corrections_of(corrected):
                if position not in self._in_view and (text := self._start(position)):
                    yield from self._request(position, text, f"may correct ref {corrected}")
        for one in later:
            if not one.is_person and self._takes_back(one.position):
                yield self._line(one.position, self._start(one.position), "may correct an earlier answer")

    def _request(self, position: int, text: str, remark: str = "") -> Iterator[Line]:
        """With its outcome, or else with where to find that, so that it never reads as an open order."""
        exchanges = self._structure.exchanges.all
        exchange = exchanges[max(bisect_right(exchanges, position, key=attrgetter("first")) - 1, 0)]
        steps = f"refs {exchange.first_step}-{exchange.last}"
        if position < exchange.first or 0 < exchange.end <= position:
            outcome = "the refs after it have its outcome"
        elif exchange.answer or not exchange.steps:
            outcome = ""
        else:
            outcome = f"you worked on it at {steps}" + (", and gave no closing answer" if exchange.end else "")
        yield self._line(position, text, "; ".join(filter(None, (remark, outcome))))
        if exchange.answer and not outcome:
            answer = "\n".join(self._frame.branch.text(*place) for place in exchange.answer)
            gist = shown_of(well_formed(plain(answer)).strip(), 0, False, [], self._frame.profile.vocabulary)
            yield self._line(exchange.answer[0][0], " ".join(gist.split()))

    def _start(self, position: int) -> str:
        start = passage_of(self.text(position), {}, rules.AGENT_TOKENS)
        return start.with_later(lambda sentence: sentence.changes or bool(sentence.values))

    def _takes_back(self, position: int) -> bool:
        first = passage_of(self.text(position)[: 4 * rules.AGENT_TOKENS], {}, 0)
        return any(statement_of(one).corrects for one in [first.text, *first.rest][:_OPENING_SENTENCES])

    def _line(self, position: int, text: str, remark: str = "") -> Line:
        item = self._frame.item(position)
        speaker = one_line(self._frame.branch.message(position, item).speaker, _SPEAKER_CHARS)
        who = f"{item.reading.role} {speaker}".rstrip()
        about = ", ".join(filter(None, (f"ref {position}", day_text(time_of(item)), who)))
        return position, f"{about} ({remark}): {text}\n" if remark else f"{about}: {text}\n"

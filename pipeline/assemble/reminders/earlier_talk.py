"""Reminders of earlier talk: what was said before about the things that a person has just written of.

They come from the talk up to the cut, since all that came later is in view. So later events never change one.
"""

from collections.abc import Iterator, Sequence

from keepline.pipeline.assemble.blocks import entries_in
from keepline.pipeline.assemble.layout.answers import shown_of
from keepline.pipeline.assemble.reminders import rules
from keepline.pipeline.assemble.reminders.cue import Cue, Quoted
from keepline.pipeline.assemble.reminders.passages import Passage, passage_of
from keepline.pipeline.assemble.reminders.talk_search import TalkSearch
from keepline.pipeline.record.lasting import Lasting
from keepline.pipeline.record.talk import TalkSpan, talk_in
from keepline.pipeline.session.tally import time_of
from keepline.pipeline.text.brief import one_line
from keepline.pipeline.text.plain import plain
from keepline.pipeline.text.ranking import terms
from keepline.schemas.headers import day_text
from keepline.schemas.jsontext import well_formed

_HEADING = "Earlier talk, oldest first. Its requests are old ones, and what was said later may overrule it:\n"
_NO_ANSWER = "  (the user wrote again before you had answered)\n"
_SPEAKER_CHARS, _NAMED_IN_WHY = 40, 4


class EarlierTalk:
    """For one message of a person's."""

    def __init__(self, cue: Cue, spans: Sequence[TalkSpan], lasting: Lasting) -> None:
        self._cue, self._frame, self._lasting = cue, cue.frame, lasting
        text = "\n".join(map(self._text, dict.fromkeys(entry.position for entry in cue.spoken)))
        whole = [one for one in entries_in(cue.blocks) if one.level == "full" and one.kind == "text"]
        answer = next((cue.text_of(one) for one in reversed(whole) if one.labels.origin == "agent"), "")
        self._search = TalkSearch(spans, text, set(terms(answer)))
        self._in_view = {one.position for one in whole}
        self._digests = {one.part.digest for one in whole}

    def find(self, allowance: int) -> Quoted | None:
        frame, search = self._frame, self._search
        lines, shown, left = dict[int, str](), list[Passage](), allowance - frame.count_line(_HEADING)
        for number, passage in self._hits():
            if any(rules.say_the_same(passage.terms, other.terms) for other in shown):
                continue
            new = {at: line for at, line in self._companions(number, passage) if at not in lines}
            new |= self._line(search.said[number].position, passage.text, self._ending(number))
            cost = sum(frame.count(line) - frame.count(lines.get(at, "")) for at, line in new.items())
            if cost <= left:
                lines, shown, left = lines | new, [*shown, passage], left - cost
            if len(shown) == rules.MOST_HITS or left < rules.LEAST_LINE_TOKENS:
                break
        if not shown:
            return None
        shared = [term for term in search.worths if term in search.rare and any(term in one.terms for one in shown)]
        words = dict.fromkeys(
            search.words[term] for term in sorted(shared, key=search.worths.__getitem__, reverse=True)
        )
        why = f"earlier talk shares rare words with the message: {', '.join(list(words)[:_NAMED_IN_WHY])}"
        return Quoted(_HEADING + "".join([lines[at] for at in sorted(lines)]), sorted(lines), why)

    def _hits(self) -> Iterator[tuple[int, Passage]]:
        """Best first. A long message has many words by chance, so it is the passage that must be worth its room."""
        search, cue = self._search, self._cue
        quoting = [block.lead for block in cue.blocks if block.shape == "outcome" or block.notice == "reminder"]
        quoted = " ".join([*" ".join(quoting).split(), cue.repeated])
        best = search.best(self._in_view)
        for score, number in best:
            said = search.said[number]
            if score < rules.WEAKEST_FRACTION * best[0][0]:
                return
            if self._digests.issuperset(part.digest for part in self._frame.item(said.position).reading.parts):
                continue
            passage = self._passage(said.position, rules.PERSON_TOKENS if said.is_person else rules.AGENT_TOKENS)
            is_new = 2 * sum(map(quoted.__contains__, passage.matches)) < len(passage.matches)
            if is_new and search.is_telling(passage.terms):
                yield number, passage

    def _companions(self, number: int, passage: Passage) -> Iterator[tuple[int, str]]:
        """A question comes with its reply, a request with its outcome, and nothing without its corrections."""
        search, said = self._search, self._search.said
        requests = [search.request_of(number)]
        is_replied_to = number + 1 < len(said) and said[number + 1].is_person and not said[number].is_person
        if is_replied_to and passage.text.endswith(("?", "？")) and said[number + 1].position not in self._in_view:
            position = said[number + 1].position
            text = self._passage(position, rules.PERSON_TOKENS).text
            yield from self._line(position, text, self._ending(number + 1)).items()
            requests.append(number + 1)
        for request in (one for one in requests if one is not None):
            for position in self._lasting.corrections_of(said[request].position):
                if position not in self._in_view and (text := self._passage(position, rules.PERSON_TOKENS).text):
                    yield from self._line(
                        position, text, f"  (this may correct ref {said[request].position})\n"
                    ).items()
            if request >= number and (answer := search.answer_to(request)) is not None:
                position, vocabulary = said[answer].position, self._frame.profile.vocabulary
                text = shown_of(well_formed(plain(self._text(position))), 0, False, [], vocabulary)
                yield from self._line(position, " ".join(text.split())).items()

    def _ending(self, number: int) -> str:
        said = self._search.said
        return _NO_ANSWER if said[number].is_person and number + 1 < len(said) and said[number + 1].is_person else ""

    def _text(self, position: int) -> str:
        return talk_in(self._frame.item(position), self._frame.branch)

    def _passage(self, position: int, most_tokens: int) -> Passage:
        return passage_of(self._text(position), self._search.worths, most_tokens)

    def _line(self, position: int, text: str, ending: str = "") -> dict[int, str]:
        item = self._frame.item(position)
        speaker = one_line(self._frame.branch.message(position, item).speaker, _SPEAKER_CHARS)
        who = f"{item.reading.role} {speaker}".rstrip()
        about = ", ".join(filter(None, (f"ref {position}", day_text(time_of(item)), who)))
        return {position: f"{about}: {text}\n{ending}"}

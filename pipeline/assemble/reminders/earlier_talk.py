"""Reminders of earlier talk: what was said before about the things that a person has just written of.

They come from the talk up to the cut, since all that came later is in view. So later events never change one.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

from keepline.pipeline.assemble.blocks import entries_in
from keepline.pipeline.assemble.reminders import rules
from keepline.pipeline.assemble.reminders.cue import Cue, Quoted
from keepline.pipeline.assemble.reminders.passages import Passage, passage_of
from keepline.pipeline.assemble.reminders.talk_lines import TalkLines
from keepline.pipeline.assemble.reminders.talk_search import TalkSearch
from keepline.pipeline.record.structure import Structure
from keepline.pipeline.record.talk import TalkSpan, talk_in
from keepline.pipeline.text.ranking import terms

_HEADING = "Earlier talk, oldest first. Its requests are old ones, and what was said later may overrule it:\n"
_NAMED_IN_WHY = 4


class EarlierTalk:
    """For one message of a person's."""

    def __init__(self, cue: Cue, spans: Sequence[TalkSpan], structure: Structure) -> None:
        self._cue, self._frame = cue, cue.frame
        items = {entry.position: entry.item for entry in cue.spoken}.values()
        text = "\n".join(talk_in(item, cue.frame.branch) for item in items)
        whole = [one for one in entries_in(cue.blocks) if one.level == "full" and one.kind == "text"]
        answer = next((cue.text_of(one) for one in reversed(whole) if one.labels.origin == "agent"), "")
        self._search = TalkSearch(spans, text, set(terms(answer)))
        self._in_view = {one.position for one in whole}
        self._digests = {one.part.digest for one in whole}
        self._lines = TalkLines(cue.frame, structure, self._search, self._in_view)

    def find(self, allowance: int) -> Quoted | None:
        frame, search = self._frame, self._search
        lines, shown, left = dict[int, str](), dict[int, Passage](), allowance - frame.count_line(_HEADING)
        for number, passage in self._hits(left // 2):
            if any(rules.repeats(passage.terms, other.terms, number < at) for at, other in shown.items()):
                continue
            new: dict[int, str] = {}
            for at, line in self._lines.of(number, passage):
                # Of two lines from one message, the passage's own wins, or else the first.
                if at not in new and (not new or at not in lines):
                    new[at] = line
            cost = sum(frame.count(line) - frame.count(lines.get(at, "")) for at, line in new.items())
            if cost <= left:
                lines, shown, left = lines | new, shown | {number: passage}, left - cost
            if len(shown) == rules.MOST_HITS or left < rules.LEAST_LINE_TOKENS:
                break
        if not shown:
            return None
        shared = search.rare & frozenset().union(*(one.terms for one in shown.values()))
        words = dict.fromkeys(search.words[term] for term in sorted(shared, key=lambda one: (-search.worths[one], one)))
        why = f"earlier talk shares rare words with the message: {', '.join(list(words)[:_NAMED_IN_WHY])}"
        return Quoted(_HEADING + "".join([lines[at] for at in sorted(lines)]), sorted(lines), why)

    def _hits(self, most_tokens: int) -> Iterator[tuple[int, Passage]]:
        """Best first. A long message has many words by chance, so it is the passage that must be worth its room."""
        search = self._search
        best = search.best(self._in_view)
        for score, number in best:
            said = search.said[number]
            if score < rules.WEAKEST_FRACTION * best[0][0]:
                return
            if not search.may_be_telling(number):
                continue
            if self._digests.issuperset(part.digest for part in self._frame.item(said.position).reading.parts):
                continue
            most = rules.PERSON_TOKENS if said.is_person else rules.AGENT_TOKENS
            passage = passage_of(self._lines.text(said.position), search.worths, min(most, most_tokens))
            if search.is_telling(passage.terms) and self._is_new(passage):
                yield number, passage

    def _is_new(self, passage: Passage) -> bool:
        return 2 * sum(map(self._quoted.__contains__, passage.matches)) < len(passage.matches)

    @cached_property
    def _quoted(self) -> str:
        """The text in view that may repeat earlier talk. Most messages get no reminder, and never need it."""
        cue = self._cue
        quoting = [block.lead for block in cue.blocks if block.shape == "outcome" or block.notice == "reminder"]
        return " ".join([*" ".join(quoting).split(), cue.repeated])

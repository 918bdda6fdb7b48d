"""Exchanges. Each is a request with all the steps that served it, and an old one is shown as request and outcome."""

from bisect import bisect_right
from operator import attrgetter

import msgspec

from keepline.pipeline.record.lasting import MAX_MARKS, Lasting, Place
from keepline.schemas.records import Part

_TIDY_EVERY = 128
_MOST_ANSWER_PARTS = 32


class Exchange(msgspec.Struct, array_like=True, gc=False):
    number: int
    # Its own position, and that of the next exchange; 0 while it is the one in hand.
    first: int
    end: int = 0
    # The first thing that a person said in its request, and the request's last part, whoever wrote that.
    said: Place | None = None
    last_asked: Place | None = None
    steps: int = 0
    # The positions at which its first step and its latest step began, and at which the latest ends.
    first_step: int = 0
    last_step: int = 0
    last: int = 0
    # The text of its latest step, unless that step has a call.
    answer: tuple[Place, ...] = ()
    answer_tokens: int = 0
    has_call: bool = False
    # Hashes of its request and of its answer, and how many exchanges with those two it stands for.
    asked: int = 0
    answered: int = 0
    times: int = 1


class Exchanges(msgspec.Struct, array_like=True):
    # Oldest first. The last is the one in hand.
    all: list[Exchange] = msgspec.field(default_factory=lambda: [Exchange(0, 0)])
    # From this position on, only repeats are missing from the list.
    complete_from: int = 0
    # The position of the latest answer whose exchange the limit has pushed out.
    lost_answer: int = 0

    def note_input(self, position: int, parts: list[tuple[int, Part]], is_user: bool, lasting: Lasting) -> bool:
        """Take in a message that is neither a turn nor results. Returns whether it is part of a request."""
        people = [(index, part) for index, part in parts if part.labels.origin == "human"]
        if self.all[-1].steps and (people or (self.all[-1].answer and _may_ask(parts))):
            self._close(position, lasting)
        now = self.all[-1]
        if now.steps or not is_user:
            return False
        if people and not now.said:
            # What the host adds to a person's words, such as the time, does not make another request of them.
            now.said, now.asked = (position, people[0][0]), 0
        for _, part in people if now.said else parts:
            now.asked = _with(now.asked, part)
        now.last_asked = (position, parts[-1][0])
        return True

    def note_turn(self, position: int, parts: list[tuple[int, Part]], begins: bool) -> None:
        now = self.all[-1]
        if begins:
            now.steps, now.first_step, now.last_step = now.steps + 1, now.first_step or position, position
            now.answer, now.answer_tokens, now.answered, now.has_call = (), 0, 0, False
        now.last = position
        for index, part in parts:
            if part.kind == "call":
                now.answer, now.answer_tokens, now.has_call = (), 0, True
            elif part.kind == "text" and not now.has_call and len(now.answer) < _MOST_ANSWER_PARTS:
                now.answer += ((position, index),)
                now.answer_tokens, now.answered = now.answer_tokens + part.size.tokens, _with(now.answered, part)

    def is_a_repeat(self, position: int) -> bool:
        """Whether the position lies in an exchange for which a later, equal one stands."""
        at = bisect_right(self.all, position, key=attrgetter("first"))
        return position >= self.complete_from and (not at or 0 < self.all[at - 1].end <= position)

    def _close(self, position: int, lasting: Lasting) -> None:
        closed = self.all[-1]
        closed.end = position
        if closed.answer and closed.last_asked:
            self._merge_repeat(closed, lasting)
        self.all.append(Exchange(closed.number + 1, position))
        if len(self.all) > MAX_MARKS and closed.number % _TIDY_EVERY == 0:
            asked = {mark.exchange for mark in lasting.marks.values() if mark.is_request}
            old, new = self.all[:-MAX_MARKS], self.all[-MAX_MARKS:]
            answers = (one.last_step for one in old if one.answer and one.number not in asked)
            self.lost_answer, self.complete_from = max([self.lost_answer, *answers]), new[0].first
            self.all = [*(one for one in old if one.number in asked), *new]

    def _merge_repeat(self, closed: Exchange, lasting: Lasting) -> None:
        """Equal requests with equal answers, such as heartbeats, become the latest of them, with a count."""
        equal = [one for one in self.all if one.answered == closed.answered and one.asked == closed.asked]
        if len(equal) < 2 or not (earlier := equal[-2]).answer or earlier.first <= lasting.first_request < earlier.end:
            return
        marks = {at: mark for at, mark in lasting.marks.items() if mark.exchange in (earlier.number, closed.number)}
        is_correction = any(mark.corrects for mark in marks.values() if mark.exchange == earlier.number)
        if not is_correction and all(mark.keep in ("human", "passing", "opening") for mark in marks.values()):
            closed.times += earlier.times
            self.all.remove(earlier)
            for place, mark in marks.items():
                if mark.exchange == earlier.number and mark.keep != "opening":
                    del lasting.marks[place]


def _may_ask(parts: list[tuple[int, Part]]) -> bool:
    """A host without function calling hands results back as user messages, and a host that compacts its history goes
    on with the same work. Neither starts an exchange."""
    return any(part.labels.origin != "tool" and part.labels.slot != "compaction" for _, part in parts)


def _with(earlier: int, part: Part) -> int:
    return (earlier * 31 + part.digest) % 2**63

"""The dialogue: what lasts, with an outcome after each old request.

An outcome takes the place of all the steps that served a request. It shows the gist of the answer that closed the
exchange, or says that there was none. A request and its outcome leave together, but for the request's rule sentences.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from operator import attrgetter, itemgetter

from msgspec.structs import replace

from keepline.pipeline.assemble import budgets, wording
from keepline.pipeline.assemble import eviction_rules as rules
from keepline.pipeline.assemble.blocks import OUTCOME, Block, entries_in
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.layout import answers
from keepline.pipeline.record.exchanges import Exchange
from keepline.pipeline.record.lasting import Place
from keepline.pipeline.record.notes import MAX_DEEDS, Notes
from keepline.pipeline.record.structure import Structure
from keepline.schemas.jsontext import well_formed
from keepline.schemas.records import Reading
from keepline.schemas.vocabulary import Level

_NOTE_TOKENS = 28
_DEEDS_NAMED = 4
# A whole answer that a lost one has overtaken is cut to between these numbers of words.
_OVERTAKEN_WORDS, _FEWEST_WORDS = 30, 8
_WHY = "it closed a request, so its gist stays as that request's outcome"

_number_of = attrgetter("number")


class OutcomeSizes:
    """How long the outcomes of one layout may be."""

    def __init__(self, structure: Structure, room: int) -> None:
        self._exchanges, turns = structure.exchanges.all, structure.turns
        marks = structure.lasting.marks.values()
        asked = {mark.exchange for mark in marks if mark.is_request and not mark.has_expired(turns)}
        most = rules.OUTCOMES_SHARE * budgets.stepped(room)
        # The length falls in a few large steps, since each step writes the whole dialogue again.
        lengths = (factor * rules.OUTCOME_TOKENS for factor in rules.OUTCOME_FACTORS)
        self.usual = next((length for length in lengths if length * len(asked) <= most), rules.OUTCOME_TOKENS)
        self.last = max(int(rules.LAST_ANSWER_SHARE * budgets.stepped(room)), self.usual)

    def cost(self, number: int | None) -> int:
        """About what the outcome of the exchange with this number will cost. One that is not closed has none."""
        exchanges = self._exchanges
        at = len(exchanges) if number is None else bisect_left(exchanges, number, key=_number_of)
        is_closed = at < len(exchanges) - 1 and exchanges[at].number == number
        return _NOTE_TOKENS + min(exchanges[at].answer_tokens, self.usual) if is_closed else 0


def dialogue(
    structure: Structure,
    notes: Notes,
    frame: Frame,
    lasting: Iterable[Block],
    whole: Sequence[Block],
    sizes: OutcomeSizes,
) -> list[Block]:
    """The blocks that stand before those that stay `whole`."""
    keys, marks, exchanges = (
        {one.key for one in whole if not one.why_gone},
        structure.lasting.marks,
        structure.exchanges.all,
    )
    blocks = [block for block in lasting if block.key not in keys]
    # The exchanges whose request is shown, and those of them that show more of it than its rules.
    requests, in_full = set[int](), set[int]()
    for entry in entries_in(blocks):
        if entry.keep and (mark := marks.get(entry.place)) and mark.is_request:
            requests.add(mark.exchange)
            if not entry.quotes_rules:
                in_full.add(mark.exchange)
    whole_from = next((block.first for block in whole if not block.why_gone), structure.head + 1)
    steps = {block.first for block in blocks if block.shape == "step"}
    is_overtaken, oldest = False, min(requests, default=exchanges[-1].number)
    # Newest first, since an answer is overtaken if any later one is lost.
    for at in range(len(exchanges) - 2, bisect_left(exchanges, oldest, key=_number_of) - 1, -1):
        exchange = exchanges[at]
        if is_overtaken and exchange.number not in requests:
            continue
        if exchange.last_step >= whole_from or (exchange.answer and exchange.last_step in steps):
            continue
        following, length = exchanges[at + 1], 0
        if exchange.number in in_full:
            length = sizes.last if following is exchanges[-1] else sizes.usual
        is_overtaken = is_overtaken or exchange.last_step < structure.exchanges.lost_answer
        if exchange.number in requests:
            # After a repeat, the next exchange in the list is not the one that replied.
            reply = following.said if following.first == exchange.end else None
            has_deeds = len(notes.deeds) < MAX_DEEDS or notes.deeds[0][0] < exchange.first_step
            form = (length, reply, has_deeds, is_overtaken)
            key = ("outcome", exchange.number, exchange.times, form)
            blocks.append(frame.remembered(key, _outcome, frame, notes, exchange, *form))
        is_overtaken = is_overtaken or (bool(exchange.answer) and not length)
    return sorted(blocks, key=lambda block: (not block.is_opening, block.key))


def _outcome(
    frame: Frame,
    notes: Notes,
    exchange: Exchange,
    length: int,
    reply: Place | None,
    has_deeds: bool,
    is_overtaken: bool,
) -> Block:
    answer, shown = _text_of(frame, exchange.answer), ""
    if length and answer:
        is_short = (
            reply is not None and frame.item(reply[0]).reading.parts[reply[1]].size.tokens <= rules.SHORT_REPLY_TOKENS
        )
        choices = answers.labels_in(_text_of(frame, [reply] if reply else []))
        shown = answers.shown_of(answer, length, is_short, choices, frame.profile.vocabulary)
    # An answer that a lost one has overtaken is never whole, or it would pass for the latest word.
    is_overtaken = is_overtaken and bool(answer) and shown == answer
    if is_overtaken and len(words := answer.split()) > _FEWEST_WORDS:
        shown = " ".join(words[: max(min(len(words) * 2 // 3, _OVERTAKEN_WORDS), _FEWEST_WORDS)]) + "…"
    level: Level = "full" if shown == answer else "excerpt" if shown else "pointer"
    deeds = _deeds(notes, exchange) if has_deeds else ()
    note = wording.outcome_note(exchange, deeds, level if answer else None, is_overtaken)
    lead = " ".join(filter(None, (shown, note)))
    cost = frame.pricer.message(Reading(role="assistant")) + frame.price_own("text", frame.count(lead))
    # The outcome's own text is what costs, so its entries only say where that came from.
    own = [one for at in dict(exchange.answer) for one in frame.entries(frame.item(at)) if one.place in exchange.answer]
    entries = tuple(replace(entry, cost=0, level=level, why=_WHY) for entry in own)
    # Its `last` is where its request begins, by which the last resort knows to take the two together.
    return Block((exchange.end - 1, OUTCOME), "outcome", exchange.first or 1, entries, cost, lead=lead)


def _deeds(notes: Notes, exchange: Exchange) -> tuple[str, ...]:
    """The latest few, oldest first."""
    first, last = (bisect_left(notes.deeds, at, key=itemgetter(0)) for at in (exchange.first_step, exchange.last + 1))
    return tuple(dict.fromkeys(name for _, name in reversed(notes.deeds[first:last])))[_DEEDS_NAMED - 1 :: -1]


def _text_of(frame: Frame, places: Iterable[Place]) -> str:
    return well_formed("\n".join(frame.branch.text(*place) for place in places)).strip()

"""The dialogue: what stays of an exchange, which is a request with all the steps that served it.

When an exchange's steps leave, one `outcome` block takes their place. It shows the start of the answer that closed the
exchange, or says that there was none. A request and its outcome leave together, but for the request's rule sentences.
"""

from itertools import groupby

from keepline.pipeline.assemble import eviction_rules as rules
from keepline.pipeline.assemble.fold import answers, shorten
from keepline.pipeline.assemble.state import wording
from keepline.pipeline.assemble.state.blocks import Block, Entry, Outcome
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.formats.messages import part_text
from keepline.schemas.jsontext import well_formed
from keepline.schemas.records import Reading
from keepline.schemas.vocabulary import Level

_NOTE_TOKENS = 28
_DEEDS_NAMED = 4
# A whole answer that a lost one has overtaken is cut to between these numbers of words.
_OVERTAKEN_WORDS, _FEWEST_WORDS = 30, 8


def merge_repeats(view: View, protected_turns: int) -> None:
    """Equal requests with equal outcomes, such as heartbeats, become the latest of them, with a count."""
    exchanges = [list(group) for _, group in groupby(view.blocks, key=lambda block: block.exchange)]
    latest: dict[tuple[int, ...], Block] = {}
    kept: list[list[Block]] = []
    for exchange in reversed(exchanges):
        first, last = exchange[0], exchange[-1]
        is_answered = last.is_answer or (last.shape == "outcome" and bool(last.entries))
        lasting = [entry for block in exchange for entry in block.entries if entry.keep]
        if first.asks and is_answered and all(entry.keep in ("human", "passing") for entry in lasting):
            asked = [entry for block in exchange if block.asks for entry in block.entries]
            asked = [entry for entry in asked if entry.labels.origin == "human"] or asked
            same = latest.setdefault(tuple(e.digest for e in (*asked, *last.entries) if e.kind != "thinking"), first)
            is_spared = view.turns - last.turn < protected_turns or asked[0].position == view.first_request
            if same is not first and not is_spared:
                same.times += first.times
                for block in exchange:
                    shorten.fold_away(view, block, "a later request and its outcome say the same")
                continue
        kept.append(exchange)
    view.blocks = [block for exchange in reversed(kept) for block in exchange]


def _outcome_length(view: View, room: int) -> int:
    """It falls in a few large steps, since each step writes the whole dialogue again."""
    exchanges = len({block.exchange for block in view.blocks if block.asks})
    lengths = (factor * rules.OUTCOME_TOKENS for factor in rules.OUTCOME_FACTORS)
    return next((one for one in lengths if one * exchanges <= rules.OUTCOMES_SHARE * room), rules.OUTCOME_TOKENS)


def outcome_costs(view: View, room: int) -> dict[int, int]:
    """For each closed exchange, about what its outcome costs now, or will cost once its steps have left."""
    costs, length = dict[int, int](), _outcome_length(view, room)
    for block in view.blocks:
        if block.exchange != view.exchange and block.shape in ("step", "outcome"):
            answer = sum(entry.size.tokens for entry in block.entries) if block.is_answer else 0
            costs[block.exchange] = _NOTE_TOKENS + min(answer, length)
            if block.shape == "outcome" and block.lead:
                costs[block.exchange] = block.cost
    return costs


def fold_before(view: View, frame: Frame, cut: int, room: int) -> int:
    """Turn the blocks before the place `cut` into dialogue. Returns the place at which the others then begin."""
    old, newest = view.blocks[:cut], view.blocks[cut:]
    unfinished = {view.exchange, *(block.exchange for block in newest if block.shape == "step")}
    steps = sum(block.shape == "step" for block in newest)
    why = f"only the {steps} newest steps fitted"
    kept: list[Block] = []
    for exchange, blocks in groupby(old, key=lambda block: block.exchange):
        kept += _folded(view, frame, list(blocks), why, is_closed=exchange not in unfinished)
    view.blocks = [*kept, *newest]
    _write_outcomes(view, frame, kept, newest, room)
    return len(kept)


def _folded(view: View, frame: Frame, blocks: list[Block], why: str, is_closed: bool) -> list[Block]:
    """What stays of one exchange: its request, what lasts, and last its outcome."""
    requests = [block for block in blocks if block.asks]
    if not any(block.is_request for block in requests):
        _keep_hosts_request(view, frame, requests)
    has_request = any(block.is_request for block in requests)
    outcome = next((block for block in blocks if block.shape == "outcome"), None)
    turns = [block for block in blocks if block.shape == "step"]
    kept = []
    for block in blocks:
        if block.shape == "step" and has_request and (outcome is None or not outcome.lead):
            outcome = _with_step(view, outcome, block, is_closed and block is turns[-1])
        elif block.is_answer and is_closed and not block.lasting:
            view.lost_answer = max(view.lost_answer, block.first)
        if block.lasting:
            shorten.to_lasting_parts(view, frame, block, why)
            kept.append(block)
        elif block.shape != "outcome":
            shorten.fold_away(view, block, block.why_it_leaves or why)
    if outcome and outcome.outcome:
        outcome.outcome.is_closed = outcome.outcome.is_closed or is_closed
        outcome.times = max((block.times for block in requests), default=1)
        if has_request and not (outcome.outcome.is_closed and kept[-1].is_answer):
            return [*kept, outcome]
        shorten.fold_away(view, outcome, "its request gave way")
        view.lost_answer = max(view.lost_answer, outcome.first) if outcome.entries else view.lost_answer
    return kept


def _keep_hosts_request(view: View, frame: Frame, requests: list[Block]) -> None:
    """Where no person asked, what prompted the agent stands in, so that its answer is not lost."""
    if not requests or any(entry.labels.origin == "human" for block in requests for entry in block.entries):
        return
    block = next((block for block in reversed(requests) if block.lasting), requests[-1])
    block.stands_in, entry = True, block.entries[-1]
    if not block.lasting and entry.level == "full" and not entry.replaced_by:
        entry.keep = "passing"
        shorten.to_excerpt(view, frame, block, entry, rules.HOST_REQUEST_TOKENS, "no person wrote it")


def _with_step(view: View, block: Block | None, step: Block, is_last: bool) -> Block:
    if block is None:
        view.numbered += 1
        block = Block(view.numbered, "outcome", step.turn, step.first, step.last, [], exchange=step.exchange)
        block.outcome = Outcome(step.first)
    assert block.outcome
    if step.last > block.outcome.last:
        block.outcome.steps += 1
        block.outcome.last, block.turn = step.last, step.turn
        block.deeds = list(dict.fromkeys(reversed(block.deeds + step.deeds)))[_DEEDS_NAMED - 1 :: -1]
    if is_last and step.is_answer and not step.lasting:
        block.first, block.last = step.first, step.last
        block.entries = [shorten.copy_for_outcome(entry) for entry in step.entries if entry.kind == "text"]
    return block


def _write_outcomes(view: View, frame: Frame, dialogue: list[Block], newest: list[Block], room: int) -> None:
    """An outcome is written again only if what it depends on has changed, so that the dialogue stays cached."""
    requests: dict[int, list[Entry]] = {}
    for block in (*dialogue, *newest):
        if block.asks:
            requests.setdefault(block.exchange, []).extend(e for e in block.entries if e.labels.origin == "human")
    following = dict(zip(requests, list(requests)[1:], strict=False))
    usual_length = _outcome_length(view, room)
    for block in dialogue:
        if (outcome := block.outcome) is None or not outcome.is_closed:
            continue
        reply = requests.get(following.get(block.exchange, 0), [])
        if not block.lead:
            outcome.shows_end = bool(reply) and reply[0].size.tokens <= rules.SHORT_REPLY_TOKENS
            outcome.choices = answers.labels_in(_text_of(frame, reply[:1]))
        is_latest = following.get(block.exchange) == view.exchange
        length = max(int(rules.LAST_ANSWER_SHARE * room) * is_latest, usual_length)
        shown = [entry for entry in requests.get(block.exchange, []) if entry.level != "folded"]
        if shown and all(entry.quotes_rules for entry in shown):
            length = 0
            view.lost_answer = max(view.lost_answer, block.first) if block.entries else view.lost_answer
        outcome.length = min(length, outcome.length) if block.lead else length
    for block in dialogue:
        if (outcome := block.outcome) and outcome.is_closed:
            form = (outcome.length, block.times, block.first < view.lost_answer)
            if form != outcome.written_for:
                outcome.written_for = form
                _write(view, frame, block, outcome, is_overtaken=form[2])


def _write(view: View, frame: Frame, block: Block, outcome: Outcome, is_overtaken: bool) -> None:
    answer = _text_of(frame, block.entries)
    shown = answers.shown_of(answer, outcome, frame.profile.vocabulary) if outcome.length else ""
    # An answer that a lost one has overtaken is never whole, or it would pass for the latest word.
    is_overtaken = is_overtaken and bool(answer) and shown == answer
    if is_overtaken and len(words := answer.split()) > _FEWEST_WORDS:
        shown = " ".join(words[: max(min(len(words) * 2 // 3, _OVERTAKEN_WORDS), _FEWEST_WORDS)]) + "…"
    note = wording.outcome_note(block, has_answer=bool(answer), is_whole=shown == answer, is_overtaken=is_overtaken)
    lead = " ".join(filter(None, (shown, note)))
    if lead != block.lead:
        cost = frame.pricer.message(Reading(role="assistant")) + frame.price_own("text", frame.count(lead))
        view.cost += cost - block.cost
        block.lead, block.overhead, block.version = lead, cost, block.version + 1
        for entry in block.entries:
            level: Level = "full" if shown == answer else "excerpt" if shown else "pointer"
            shorten.mark(view, entry, level, "it closed a request, so its start stays as that request's outcome")


def _text_of(frame: Frame, entries: list[Entry]) -> str:
    return well_formed("\n".join(part_text(frame.part(entry)) for entry in entries)).strip()

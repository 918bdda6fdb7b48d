"""An eviction: from over the budget down to the low-water mark in one go, so that evictions are rare.

`eviction_rules.py` describes the five sections that it lays out, and holds every number that it uses.
"""

from keepline.pipeline.assemble import eviction_rules as rules
from keepline.pipeline.assemble.fold import dialogue, lasting, limits, noting, shorten
from keepline.pipeline.assemble.fold.contest import Contest
from keepline.pipeline.assemble.fold.supersede import mark_stale_and_replaced
from keepline.pipeline.assemble.opening import plan as startup
from keepline.pipeline.assemble.state.blocks import Block
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.log_plan import LogPlan
from keepline.pipeline.assemble.state.view import View

_CHARS_A_TOKEN = 3.2
# A list line's ref and line break; what a hidden result leaves in its step; strings remembered for each token.
_LINE_TOKENS, _POINTER_TOKENS, _STRINGS_A_TOKEN = 5, 60, 0.6
_FEWEST_STRINGS = 400
_SUMMARY_CHARS = 40


def limit(view: View, frame: Frame) -> int:
    return int(frame.budget / view.scale)


def total(view: View) -> int:
    return view.startup.cost + view.cost + view.log.allowance


def is_due(view: View, frame: Frame) -> bool:
    return total(view) > limit(view, frame) or limits.too_much_media(view, frame, 1) or _hidden_call_has_ended(view)


def _hidden_call_has_ended(view: View) -> bool:
    """A turn too large to show, such as a long write, is known only through the record, which needs its results.

    A model is not asked between a call and its result, so laying the prompt out again here costs no cache.
    """
    step = view.open_step()
    if step is None or step.shape != "quote":
        return False
    calls = [entry for entry in step.entries if entry.kind == "call"]
    return all(call.answered for call in calls) and not all(call.noted for call in calls)


def opening_cost(view: View) -> int:
    return sum(block.cost for block in view.blocks if block.opening and block.fixed)


def evict(view: View, frame: Frame) -> None:
    policy, most = frame.policy, limit(view, frame)
    view.evictions += 1
    startup.at_eviction(view, frame)
    mark_stale_and_replaced(view)
    noting.catch_up(view, frame)
    _drop_replaced(view, frame)
    dialogue.merge_repeats(view, max(policy.protected_turns, 1))
    ceiling = most - view.startup.cost
    room = max(ceiling - opening_cost(view), 0)

    # What must stay comes first: the step that is being answered, and what lasts.
    newest = _newest(view)
    limits.cut_large_unread(view, frame, room)
    limits.cut_to_fit(view, frame, newest, int(room * rules.NEWEST_SHARE), False)
    outcomes = dialogue.outcome_costs(view, room)
    movable = max(room - lasting.fit_lasting(view, frame, room, {block.number for block in newest}, outcomes), 0)
    log = int(min(policy.index_share * most, policy.index_max_tokens, rules.LOG_OF_MOVABLE * movable))
    log = log if log >= rules.SMALLEST_LOG else 0
    limits.cut_to_fit(view, frame, newest, int((movable - log) * rules.NEWEST_BESIDE_LOG), False)
    limits.collapse_large_calls(view, frame, [block for block in newest if not block.lasting], movable - log)
    left = movable - log - sum(block.cost - lasting.lasting_cost(block) for block in newest)
    limits.thin_out_after_open_step(view, int(left * rules.AFTER_OPEN_STEP_SHARE))

    # The low-water mark, raised where lasting items would leave too little below it.
    floor = most - movable
    target = max(min(max(int(policy.low_water * most), floor + movable // 2), most - policy.min_evict_tokens), floor)
    protected_room = min(policy.protected_share * room, movable - log - rules.LEAST_FREE * most)
    protected = _protect_newest_steps(view, frame, newest, int(protected_room))

    # Open files and further whole steps compete for what is left, and all before the first whole step is folded.
    contest = Contest(view, frame, room, has_log=bool(log))
    cut = contest.first_whole_step(protected, target - floor - min(log, _log_wants(view, most, all_of_it=True)))
    cut = dialogue.fold_before(view, frame, cut, room)
    whole = view.blocks[cut:]
    limits.shed_media(view, frame)
    limits.force_fit(view, frame, newest, ceiling)

    log = max(min(log, _log_wants(view, most), ceiling - view.cost), 0)
    spare = target - view.startup.cost - view.cost - log
    _settle(view, frame, contest.open_files(whole, log, spare) if log >= rules.SMALLEST_LOG else LogPlan(), whole)


def _newest(view: View) -> list[Block]:
    """What the model is about to answer: the last block, and the open step if nothing has followed it for long."""
    blocks = [block for block in view.blocks[-1:] if not block.fixed]
    step = view.open_step()
    return [step, *blocks] if step and step is not view.blocks[-1] else blocks


def _drop_replaced(view: View, frame: Frame) -> None:
    """An older snapshot, or an older copy of a read, goes at every eviction, however new it is."""
    kept = []
    for block in view.blocks:
        replaced = [entry for entry in block.entries if entry.replaced_by and shorten.can_shorten(block, entry)]
        if replaced:
            block.why_it_leaves = f"ref {replaced[0].replaced_by} replaces it"
        if replaced and block.shape == "input" and len(replaced) == len(block.entries) and replaced[0].labels.slot:
            shorten.fold_away(view, block, block.why_it_leaves)
            continue
        for entry in replaced:
            shorten.to_pointer(view, frame, block, entry, f"ref {entry.replaced_by} replaces it")
        kept.append(block)
    view.blocks = kept


def _protect_newest_steps(view: View, frame: Frame, newest: list[Block], room: int) -> int:
    """The place of the oldest protected block. Where they outgrow `room` together, their results become excerpts."""
    policy, place = frame.policy, min((view.place_of(block) for block in newest), default=len(view.blocks))
    left = room - sum(block.cost - lasting.lasting_cost(block) for block in view.blocks[place:])
    earlier, least, used = list[Block](), 0, 0
    while place and view.can_stay_whole(block := view.blocks[place - 1]):
        used += block.cost
        if not block.lasting:
            least += block.overhead + sum(
                min(entry.cost, _POINTER_TOKENS) if shorten.can_shorten(block, entry) else entry.cost
                for entry in block.entries
            )
        is_recent = view.turns - block.turn < policy.protected_turns or used <= policy.protected_tokens
        if not is_recent or least > left:
            break
        earlier += [block] * (not block.lasting)
        place -= 1
    limits.cut_to_fit(view, frame, earlier, left, False)
    return place


def _log_wants(view: View, budget: int, all_of_it: bool = False) -> int:
    """About what the work log would take with room for everything, now or once `all_of_it` has left the view."""
    record = view.record
    hidden = record.hidden_chars + (sum(len(entry.strings) for _, entry in view.entries()) if all_of_it else 0)
    strings = min(hidden / _CHARS_A_TOKEN, max(rules.STRINGS_SHARE_OF_BUDGET * budget, rules.STRINGS_TOKENS))
    deeds = [deed for deeds in record.work.lists.values() for deed in deeds]
    chars = sum(len(summary.text) + _SUMMARY_CHARS for summary in record.summaries) / rules.SUMMARIES_SHARE
    chars += sum(len(deed.text) for deed in deeds)
    chars += sum(len(deed.key) for name in ("files", "checks") for deed in record.work.lists.get(name, ()))
    return (
        rules.SMALLEST_LOG
        + int(strings + chars / _CHARS_A_TOKEN)
        + _LINE_TOKENS * (len(deeds) + 3 * len(record.work.lists))
    )


def _settle(view: View, frame: Frame, plan: LogPlan, whole: list[Block]) -> None:
    limits.count_media(view)
    view.shown_ids = {entry.shown_id for _, entry in view.entries() if entry.kind == "call"}
    view.whole_from = whole[0].number if whole else view.numbered + 1
    visible = set(" ".join([entry.strings for _, entry in view.entries() if entry.level == "full"]).split())
    remembered = int(min(plan.allowance, frame.policy.index_max_tokens) * _STRINGS_A_TOKEN)
    view.record.strings.rank(max(remembered, _FEWEST_STRINGS), visible, frame.count)
    view.log = plan
    # The log is a call and its result, so it reads best where the assistant was about to speak: before the first
    # whole step or, if a request is all that is left, before the last outcome.
    first = next(
        (
            at
            for at, block in enumerate(view.blocks)
            if block.number >= view.whole_from and not block.outcome and not block.opening
        ),
        len(view.blocks),
    )
    speaking = [at for at, block in enumerate(view.blocks) if block.shape in ("step", "quote") or block.lead]
    place = next((at for at in speaking if at >= first), speaking[-1] if speaking else len(view.blocks) - 1)
    plan.place = max(min(place, view.open_at()), sum(block.opening for block in view.blocks))

"""The layout: the prompt after an eviction, made from scratch. It changes nothing, and knows of no earlier layout.

`eviction_rules.py` describes the five sections that it lays out, and holds every number that it uses.
"""

from keepline.pipeline.assemble import eviction_rules as rules
from keepline.pipeline.assemble.blocks import Block, cost_of, entries_in
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.layout import limits
from keepline.pipeline.assemble.layout.contest import Chosen, Contest, protect
from keepline.pipeline.assemble.layout.dialogue import OutcomeSizes, dialogue
from keepline.pipeline.assemble.layout.gave_way import what_gave_way
from keepline.pipeline.assemble.layout.lasting import keep_lasting
from keepline.pipeline.assemble.layout.plan import Plan
from keepline.pipeline.assemble.layout.sources import Sources, system_text
from keepline.pipeline.assemble.layout.work_log import WorkLog
from keepline.pipeline.assemble.opening.division import Situation, divide
from keepline.pipeline.assemble.opening.state import Opening
from keepline.pipeline.record.notes import Notes
from keepline.pipeline.record.structure import Structure


def lay_out(structure: Structure, notes: Notes, frame: Frame, scale: float) -> Plan:
    limit, sources = int(frame.budget / scale), Sources(structure, frame)

    # The opening always stays. The room is what it leaves.
    system = system_text(structure, frame)
    opening = divide(Situation(frame, structure, scale, cost_of(system), structure.head))
    ceiling = limit - opening.cost
    room = max(ceiling - cost_of(system), 0)

    # Next come the step that is being answered, and what lasts.
    earlier, current = ([limits.cut_oversized(frame, one, room) for one in blocks] for blocks in sources.newest())
    current = limits.cut_ends(frame, current, int(room * rules.NEWEST_SHARE))
    outcomes = OutcomeSizes(structure, room)
    kept = keep_lasting(sources, earlier, current, room, outcomes)
    shares = rules.shares_of(frame.policy, limit, room, kept.cost)
    current = limits.fit_current(frame, kept.applied_to(current), shares.movable - shares.log)
    earlier, protected = protect(frame, kept.applied_to(earlier), current, kept, shares.protected)

    # The work log takes what it needs. Further steps and the open files compete for the rest.
    log = WorkLog(structure, notes, frame, limit)
    log_tokens = min(shares.log, log.wants)
    contest = Contest(structure, notes, frame, [*earlier, *protected], room, has_log=bool(log_tokens))
    whole = contest.whole_blocks(earlier, protected, kept, shares.to_fill - log_tokens)

    # Before the first whole step, only the dialogue is left.
    blocks = [*system, *dialogue(structure, notes, frame, kept.blocks.values(), whole, outcomes), *whole]
    blocks = limits.force_fit(frame, limits.shed_media(frame, blocks), current, ceiling)
    shown, chosen = [block for block in blocks if not block.why_gone], Chosen([], [], 0)

    log_tokens = min(log_tokens, ceiling - cost_of(shown))
    if log_tokens >= rules.SMALLEST_LOG and (left := _range_left(structure, frame, shown)):
        chosen = contest.open_files(shown, shares.target - opening.cost - cost_of(shown) - log_tokens)
        block, chosen = log.block(left, shown, chosen, log_tokens + chosen.cost)
        shown.insert(_place_of_log(structure, sources, shown, whole), block)
    return _plan(structure, notes, sources, opening, shown, [*earlier, *blocks], chosen)


def _range_left(structure: Structure, frame: Frame, shown: list[Block]) -> tuple[int, int] | None:
    """From the first message that has left to the last. If none has, the first that was shortened."""
    entries = entries_in(block for block in shown if block.shape != "outcome")
    present = {entry.position for entry in entries} | {block.first for block in shown if block.notice}

    def has_left(position: int) -> bool:
        item = frame.item(position)
        return position not in present and not item.rejected and bool(item.reading.parts)

    lineage = frame.branch.lineage
    if last := next(filter(has_left, lineage.backwards(structure.head)), 0):
        return next(filter(has_left, lineage.forwards(1, last))), last
    return next(((entry.position, entry.position) for entry in entries if entry.level != "full"), None)


def _place_of_log(structure: Structure, sources: Sources, shown: list[Block], whole: list[Block]) -> int:
    """The log is a call and its result, so it reads best where the assistant was about to speak.

    That is before the first whole step or, if a request is all that is left, before the last outcome. It must not come
    between a program's start and its calls.
    """
    keys, in_hand = {block.key for block in whole}, structure.exchanges.all[-1].first
    speaking = [at for at, block in enumerate(shown) if block.shape != "input"]
    place = next((at for at in speaking if shown[at].key in keys), speaking[-1] if speaking else len(shown) - 1)
    held = {position for position, _ in sources.held if position >= in_hand}
    holding = (at for at, block in enumerate(shown) if held and any(entry.position in held for entry in block.entries))
    return max(min(place, next(holding, place)), sum(block.is_opening for block in shown))


def _plan(
    structure: Structure,
    notes: Notes,
    sources: Sources,
    opening: Opening,
    shown: list[Block],
    considered: list[Block],
    chosen: Chosen,
) -> Plan:
    warnings, reasons = what_gave_way(structure.lasting, sources.keeps, shown)
    for block in considered:
        for entry in block.entries:
            if block.why_gone or entry.replaced_by:
                reasons[entry.place] = block.why_gone or entry.why
    return Plan(
        opening,
        structure.head,
        tuple(shown),
        next((at for at, block in enumerate(shown) if sources.is_open(block)), None),
        warnings,
        tuple(file.copy() for file in notes.open_files.files),
        tuple(chosen.runs),
        notes.talk.copy(),
        reasons,
        frozenset((finding.position, finding.index) for finding, _ in chosen.findings),
    )

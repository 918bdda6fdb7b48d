"""What is added to the end of the conversation, so that the prefix need not change: recalled facts, changed lists."""

from collections.abc import Sequence

from msgspec.structs import replace

from keepline.pipeline.assemble import quotes
from keepline.pipeline.assemble.blocks import LIST_NOTICE, RECALLED_FACTS, Block, Notice
from keepline.pipeline.assemble.opening import lists, sections
from keepline.pipeline.assemble.opening.division import Situation, allowance_of
from keepline.pipeline.assemble.opening.state import Opening
from keepline.pipeline.formats.messages import part_text
from keepline.pipeline.text.ranking import Ranking
from keepline.schemas.bodies import Fact

_RECALLED = "[keepline: from memory, as it may bear on the request]"
_CHANGED = {"memory": "[keepline: the memory has changed]", "skills": "[keepline: the skills have changed]"}
_MOST_RECALLED = 8
# A fact that scores less than this fraction of the best one has only a word in common by chance.
_RELEVANT = 0.4
# A word in more than a third of the facts ("user") says nothing, unless there are few facts.
_COMMON_FRACTION, _FEW_FACTS = 1 / 3, 5
# Of the room for the conversation. An eviction frees more, so a notice cannot bring on the next.
_ROOM_FRACTION = 0.08
_LEAST_RECALL_TOKENS = 200


# The opening after a list has changed, and the notice that tells of the change, if any is needed.
Told = tuple[Opening, Block | None]


def memory_in_view(opening: Opening, blocks: Sequence[Block]) -> str:
    """Each fact that the prompt shows is in here as a line of its own."""
    return "\n".join([opening.sections.memory, *(block.lead for block in blocks if block.notice == "memory"), ""])


def shows(in_view: str, fact: Fact) -> bool:
    return f"\n{sections.fact_line(fact)}\n" in in_view


def recalled_facts(situation: Situation, opening: Opening, blocks: Sequence[Block], free: int) -> Block | None:
    """The facts that bear on what a person last wrote and are not in view, in a block that costs at most `free`."""
    frame = situation.frame
    facts = lists.facts_at(frame.log, opening.memory)
    ranking = lists.cached(
        ("facts", lists.content_key(frame.log, opening.memory)),
        lambda: Ranking([(f"{fact.id} {fact.text}",) for fact in facts], (1.0,)),
        lambda made: made.size,
    )
    request = frame.item(situation.structure.request)
    parts = zip(frame.branch.message(request.position, request).parts, request.reading.parts, strict=True)
    query = "\n".join(part_text(part) for part, known in parts if known.kind == "text" and known.own.origin == "human")
    hits = ranking.best(query, _MOST_RECALLED, max(int(len(facts) * _COMMON_FRACTION), _FEW_FACTS))
    in_view = memory_in_view(opening, blocks)
    relevant = [facts[number] for number, score in hits if score >= _RELEVANT * hits[0][1]]
    missing = [sections.fact_line(fact) for fact in relevant if not shows(in_view, fact)]
    most = max(allowance_of(frame, frame.policy.startup.memory_share), _LEAST_RECALL_TOKENS)
    key = (situation.structure.head, RECALLED_FACTS)
    free -= quotes.found(frame, key, _RECALLED, "memory").cost
    if not (lines := sections.fitting(missing, _allowance(situation, opening, min(most, free)), frame.count)):
        return None
    return quotes.found(frame, key, "\n".join([_RECALLED, *lines]), "memory")


def tell_of_memory(situation: Situation, opening: Opening, blocks: Sequence[Block]) -> Told | None:
    """For a new list of facts. None if the always-on ones are too long for a notice."""
    frame, position = situation.frame, situation.structure.equipment.memory
    old, new = lists.facts_at(frame.log, opening.memory), lists.facts_at(frame.log, position)
    texts, known, in_view = {fact.text for fact in new}, set(old), memory_in_view(opening, blocks)
    withdrawn = [f"No longer holds: {fact.text}" for fact in old if fact.text not in texts and shows(in_view, fact)]
    added = [fact for fact in new if fact not in known]
    always = [sections.fact_line(fact) for fact in added if fact.always]
    left = _allowance(situation, opening, frame.budget)
    if sections.fitting(always, left, frame.count) != always:
        return None
    told = sections.fitting(withdrawn, left // 2, frame.count)
    if untold := len(withdrawn) - len(told):
        told.append(f"{untold} more facts no longer hold. Ref {position} has those that do.")
    required = told + always
    others = [sections.fact_line(fact) for fact in added if not fact.always]
    left = min(left - frame.count("\n".join(required)), allowance_of(frame, frame.policy.startup.memory_share))
    if sections.fitting(others, left, frame.count) != others:
        others = []
    # A notice leaves the prompt as it ages, so its facts must be open to recall.
    return replace(opening, recalls=opening.recalls or bool(added)), _notice(situation, "memory", required + others)


def tell_of_skills(situation: Situation, opening: Opening, blocks: Sequence[Block]) -> Told | None:
    """The same for skills. None if the notice is too long, or needs the load tool where the prompt has none."""
    frame = situation.frame
    old, new = (lists.skills_at(frame.log, at) for at in (opening.skills, situation.structure.equipment.skills))
    changed = [skill for name, skill in new.items() if old.get(name) != skill]
    gone = [sections.skill_name(skill) for name, skill in old.items() if name not in new]
    left = _allowance(situation, opening, frame.budget)
    withdrawn = sections.some_of("No longer available: ", gone, left // 2, frame.count)
    left -= withdrawn.tokens
    allowance = allowance_of(frame, frame.policy.startup.catalogue_share)
    section = sections.skills_section(changed, frame.recall, allowance, left, frame.count, "New or changed:")
    needs_load = not section.whole or any(skill.body and not skill.pinned for skill in changed)
    if section.gave_way or (needs_load and frame.recall and not opening.offers_load):
        return None
    return opening, _notice(situation, "skills", [each.text for each in (withdrawn, section) if each.text])


def _allowance(situation: Situation, opening: Opening, most: int) -> int:
    return min(most, int(_ROOM_FRACTION * (situation.after_system - opening.cost)))


def _notice(situation: Situation, about: Notice, lines: list[str]) -> Block | None:
    position, text = situation.structure.head, "\n".join([_CHANGED[about], *lines])
    return quotes.quote(situation.frame, (position, LIST_NOTICE), str(position), text, notice=about) if lines else None

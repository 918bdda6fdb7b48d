"""What is added to the end of the conversation, so that the prefix need not change: recalled facts, changed lists."""

from keepline.pipeline.assemble.opening import layout, lists, sections
from keepline.pipeline.assemble.state import quotes
from keepline.pipeline.assemble.state.blocks import Notice
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.formats.messages import part_text
from keepline.pipeline.text.ranking import Ranking
from keepline.schemas import jsontext
from keepline.schemas.bodies import Fact
from keepline.schemas.vocabulary import SEARCH_TOOL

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


def memory_in_view(view: View) -> str:
    """Each fact that the prompt shows is in here as a line of its own."""
    return "\n".join([view.startup.sections.memory, *(b.lead for b in view.blocks if b.notice == "memory"), ""])


def shows(in_view: str, fact: Fact) -> bool:
    return f"\n{sections.fact_line(fact)}\n" in in_view


def recall_facts(view: View, frame: Frame, position: int) -> None:
    """Add the facts that bear on what a person last wrote, unless they are in view."""
    state = view.startup
    facts = lists.facts_at(frame.log, state.memory)
    ranking = lists.cached(
        ("facts", lists.content_key(frame.log, state.memory)),
        lambda: Ranking([(f"{fact.id} {fact.text}",) for fact in facts], (1.0,)),
        lambda made: made.size,
    )
    request = frame.log.item(state.request)
    parts = zip(frame.message(request).parts, request.reading.parts, strict=True)
    query = "\n".join(part_text(part) for part, known in parts if known.kind == "text" and known.own.origin == "human")
    hits = ranking.best(query, _MOST_RECALLED, max(int(len(facts) * _COMMON_FRACTION), _FEW_FACTS))
    in_view = memory_in_view(view)
    relevant = [facts[number] for number, score in hits if score >= _RELEVANT * hits[0][1]]
    missing = [sections.fact_line(fact) for fact in relevant if not shows(in_view, fact)]
    most = max(layout.allowance_of(frame, frame.policy.startup.memory_share), _LEAST_RECALL_TOKENS)
    if lines := sections.fitting(missing, _allowance(view, frame, most), frame.count):
        arguments = jsontext.dumps({"query": "memory"}).decode()
        quotes.add_quote(
            view, frame, position, arguments, "\n".join([_RECALLED, *lines]), SEARCH_TOOL
        ).notice = "memory"


def tell_of_memory(view: View, frame: Frame, earlier: int) -> bool:
    """Add a notice of what changed since the list at `earlier`. False if the always-on facts are too long for one."""
    state = view.startup
    old, new = lists.facts_at(frame.log, earlier), lists.facts_at(frame.log, state.memory)
    texts, known, in_view = {fact.text for fact in new}, set(old), memory_in_view(view)
    withdrawn = [f"No longer holds: {fact.text}" for fact in old if fact.text not in texts and shows(in_view, fact)]
    added = [fact for fact in new if fact not in known]
    always = [sections.fact_line(fact) for fact in added if fact.always]
    left = _allowance(view, frame, frame.budget)
    if sections.fitting(always, left, frame.count) != always:
        return False
    told = sections.fitting(withdrawn, left // 2, frame.count)
    if untold := len(withdrawn) - len(told):
        told.append(f"{untold} more facts no longer hold. Ref {state.memory} has those that do.")
    required = told + always
    others = [sections.fact_line(fact) for fact in added if not fact.always]
    left = min(left - frame.count("\n".join(required)), layout.allowance_of(frame, frame.policy.startup.memory_share))
    if sections.fitting(others, left, frame.count) != others:
        others = []
    # A notice leaves the prompt as it ages, so its facts must be open to recall.
    state.recalls = state.recalls or bool(added)
    _add(view, frame, state.memory, "memory", required + others)
    return True


def tell_of_skills(view: View, frame: Frame, earlier: int) -> bool:
    """The same for skills. False if the notice is too long, or needs the load tool where the prompt has none."""
    state = view.startup
    old, new = lists.skills_at(frame.log, earlier), lists.skills_at(frame.log, state.skills)
    changed = [skill for name, skill in new.items() if old.get(name) != skill]
    gone = [sections.skill_name(skill) for name, skill in old.items() if name not in new]
    left = _allowance(view, frame, frame.budget)
    withdrawn = sections.some_of("No longer available: ", gone, left // 2, frame.count)
    left -= withdrawn.tokens
    allowance = layout.allowance_of(frame, frame.policy.startup.catalogue_share)
    section = sections.skills_section(changed, frame.recall, allowance, left, frame.count, "New or changed:")
    needs_load = not section.whole or any(skill.body and not skill.pinned for skill in changed)
    if section.gave_way or (needs_load and frame.recall and not state.offers_load):
        return False
    _add(view, frame, state.skills, "skills", [each.text for each in (withdrawn, section) if each.text])
    return True


def _allowance(view: View, frame: Frame, most: int) -> int:
    return min(most, int(_ROOM_FRACTION * layout.room(view, frame)))


def _add(view: View, frame: Frame, position: int, about: Notice, lines: list[str]) -> None:
    if lines:
        text = "\n".join([_CHANGED[about], *lines])
        quotes.add_quote(view, frame, position, quotes.expand_arguments(str(position)), text).notice = about

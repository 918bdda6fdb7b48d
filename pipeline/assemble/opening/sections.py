"""The words for the tool catalogue, the skills and the memory, each within an allowance of tokens."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from keepline.pipeline.formats.neutral import Tool
from keepline.pipeline.text.brief import one_line
from keepline.schemas.bodies import Fact, Skill
from keepline.schemas.vocabulary import LOAD_TOOL, SEARCH_TOOL

Count = Callable[[str], int]

_SENTENCE_END = re.compile(r"(?<=[.!?])\s|(?<=[。！？])|\n")
_GIST_CHARS = 100
_DESCRIPTION_CHARS = 1024
# No tokenizer packs more than this into a token of real text, so longer text is too long without being counted.
_CHARS_PER_TOKEN = 12


class Section(NamedTuple):
    text: str = ""
    tokens: int = 0
    # Nothing is shortened or left out.
    whole: bool = True
    # Pinned skills and always-on facts that did not fit.
    gave_way: int = 0


def tool_catalogue(tools: Sequence[Tool], allowance: int, count: Count) -> Section:
    """Names with a few words each; failing that names; failing that servers, or as many names as fit."""
    heading = f"# More tools\nLoad these with {LOAD_TOOL} before calling them ({len(tools)} in all)."
    by_server: dict[str, list[Tool]] = {}
    for tool in tools:
        by_server.setdefault(one_line(tool.server, 64), []).append(tool)
    groups = [(f"{server}: " if server else "", members) for server, members in by_server.items()]
    described = "\n".join(f"- {tool.name}{_gist(tool.description)}" for tool in tools)
    named = "\n".join(lead + ", ".join(tool.name for tool in members) for lead, members in groups)
    for body in (described, named):
        if section := _within(f"{heading}\n{body}", allowance, count):
            return section
    if len(by_server) > 1:
        sizes = Counter({server or "other": len(members) for server, members in by_server.items()})
        entries = [f"{server} ({size})" for server, size in sizes.most_common()]
        return some_of(f"{heading} Find them by query. They come from: ", entries, allowance, count)
    return some_of(f"{heading} Find them by query: ", [tool.name for tool in tools], allowance, count)


def skills_section(
    skills: Sequence[Skill], can_load: bool, allowance: int, most: int, count: Count, title: str = "# Skills"
) -> Section:
    """Pinned skills whole, within `most`; then a catalogue of the others, within `allowance`."""
    pinned = [skill_text(skill) for skill in skills if skill.pinned]
    kept = fitting(pinned, most - count(title), count)
    others = [skill for skill in skills if not skill.pinned]
    start = "\n".join([title, *kept])
    used = count(start)
    listing = _skill_catalogue(others, can_load, min(allowance, most - used), count) if others else Section()
    whole, gave_way = listing.whole and len(kept) == len(pinned), len(pinned) - len(kept)
    if not kept and not listing.text:
        return Section(whole=whole, gave_way=gave_way)
    # The catalogue comes first, or it would read as the end of the last pinned skill.
    text = "\n".join(filter(None, [title, listing.text, *kept]))
    return Section(text, count(text), whole, gave_way)


def memory_section(facts: Sequence[Fact], can_search: bool, allowance: int, most: int, count: Count) -> Section:
    """Every fact if that takes at most `allowance`; otherwise those that are always on, within `most`."""
    if not facts:
        return Section()
    if whole := _within("\n".join(["# Memory", *map(fact_line, facts)]), min(allowance, most), count):
        return whole
    always = [fact_line(fact) for fact in facts if fact.always]
    more = [f"More is remembered than is shown here; {SEARCH_TOOL} finds it."] if can_search else []
    kept = fitting(always, most - count("\n".join(["# Memory", *more])) - 2, count)
    is_whole = len(kept) == len(facts)
    lines = kept if is_whole else kept + more
    section = _within("\n".join(["# Memory", *lines]), most, count) if lines else None
    return (section or Section())._replace(whole=is_whole, gave_way=len(always) - (len(kept) if section else 0))


def skill_text(skill: Skill) -> str:
    return f"## Skill: {skill_name(skill)}\n{skill.body or skill.description}"


def skill_name(skill: Skill) -> str:
    return one_line(skill.name, 256)


def skill_line(skill: Skill) -> str:
    return f"- {skill_name(skill)}: {one_line(skill.description, _DESCRIPTION_CHARS)}".removesuffix(": ")


def short_skill_line(skill: Skill) -> str:
    return f"- {skill_name(skill)}{_gist(skill.description)}"


def fact_line(fact: Fact) -> str:
    return f"- {fact.text}"


def fitting(lines: Iterable[str], allowance: int, count: Count) -> list[str]:
    """In order, passing over any line that is too long for what is left."""
    kept = []
    for line in lines:
        if len(line) <= allowance * _CHARS_PER_TOKEN and (tokens := count(line) + 1) <= allowance:
            kept.append(line)
            allowance -= tokens
    return kept


def _skill_catalogue(skills: Sequence[Skill], can_load: bool, allowance: int, count: Count) -> Section:
    how = f"When a skill fits the task, load it first with {LOAD_TOOL}.\n" if can_load else ""
    has_bodies = any(skill.body for skill in skills)
    if whole := _within((how if has_bodies else "") + "\n".join(map(skill_line, skills)), allowance, count):
        return whole
    if short := _within(how + "\n".join(map(short_skill_line, skills)), allowance, count):
        return short._replace(whole=False)
    return some_of(how, [*map(skill_name, skills)], allowance, count)


def some_of(heading: str, entries: list[str], allowance: int, count: Count) -> Section:
    kept = fitting(entries, allowance - count(f"{heading}, and {len(entries)} more"), count)
    more = [f"and {len(entries) - len(kept)} more"] if len(kept) < len(entries) else []
    section = _within(heading + ", ".join(kept + more), allowance, count) if kept else None
    return (section or Section())._replace(whole=False)


def _within(text: str, allowance: int, count: Count) -> Section | None:
    if len(text) > allowance * _CHARS_PER_TOKEN:
        return None
    tokens = count(text)
    return Section(text, tokens) if tokens <= allowance else None


def _gist(description: str) -> str:
    first = one_line(_SENTENCE_END.split(description.lstrip()[: 4 * _GIST_CHARS], maxsplit=1)[0], _GIST_CHARS)
    return f": {first}" if first else ""

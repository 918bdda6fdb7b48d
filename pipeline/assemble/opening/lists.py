"""A session's tools, skills and facts, read once for all the sessions that published the same bytes."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast

from msgspec.structs import replace

from keepline.pipeline.caches import SizedCache
from keepline.pipeline.classify.rules import load_rules
from keepline.pipeline.formats.bodies import read_facts, read_skills
from keepline.pipeline.formats.neutral import Tool
from keepline.pipeline.formats.tools import provider_names, read_tools
from keepline.pipeline.session.log import SessionLog
from keepline.schemas.bodies import Fact, Skill
from keepline.schemas.recall_tools import DEFINITIONS
from keepline.schemas.vocabulary import EXPAND_TOOL, LOAD_TOOL, RECALL_TOOLS, SEARCH_TOOL

Value = TypeVar("Value")

# Parsed JSON takes about this many times its text.
_PARSED = 6
# By the action of their rule: the shell, reading, editing, and searching files.
_NEEDED_FIRST = ("shell", "show", "write", "patch", "search")

# Two caches, so that one very long list cannot push out the prices and rankings that are slow to make from it.
_lists: SizedCache[Hashable, Any] = SizedCache(64 * 1024 * 1024)
_derived: SizedCache[Hashable, Any] = SizedCache(48 * 1024 * 1024)


class Toolbox(NamedTuple):
    # By a name that every provider takes. Names are made unique over the whole list, so they hold for any subset.
    tools: dict[str, Tool]
    # The published name of each tool that goes by another.
    renamed: dict[str, str]
    # The tools that the built-in rules know as a host's own, unless the host defers them; the most needed first.
    of_the_host: list[str]


def cached(
    key: Hashable, make: Callable[[], Value], size: Callable[[Value], int], cache: SizedCache[Hashable, Any] = _derived
) -> Value:
    value = cache.get(key)
    if value is None:
        value = make()
        cache.put(key, value, 500 + size(value))
    return cast(Value, value)


def content_key(log: SessionLog, position: int) -> bytes:
    return log.item(position).sha256 if position else b""


def toolbox_at(log: SessionLog, position: int) -> Toolbox:
    return _read(log, position, _toolbox) if position else Toolbox({}, {}, [])


def skills_at(log: SessionLog, position: int) -> dict[str, Skill]:
    """Of two skills with one name, the first counts."""
    return _read(log, position, _skills) if position else {}


def facts_at(log: SessionLog, position: int) -> list[Fact]:
    """Each text once: always on if any of its copies is."""
    return _read(log, position, _facts) if position else []


def is_pinned(tool: Tool) -> bool:
    """A provider's built-in tool has no schema that could be loaded later."""
    return tool.pinned or tool.hosted


def is_lazy(tool: Tool) -> bool:
    return (tool.native or {}).get("defer_loading") is True and not is_pinned(tool)


def _read(log: SessionLog, position: int, read: Callable[[bytes], Value]) -> Value:
    item = log.item(position)
    return cached((read, item.sha256), lambda: read(log.payload(item)), lambda _: _PARSED * item.bytes, _lists)


def _toolbox(body: bytes) -> Toolbox:
    published = [tool for tool in read_tools(body) if tool.name not in RECALL_TOOLS]
    ours = [Tool(name, "", {}) for name in sorted(RECALL_TOOLS)]
    named = list(zip(provider_names(ours + published)[len(ours) :], published, strict=True))
    needs = [(name, need) for name, tool in named if (need := _need(tool)) is not None]
    return Toolbox(
        {name: replace(tool, name=name) for name, tool in named},
        {name: tool.name for name, tool in named if name != tool.name and not tool.hosted},
        [name for name, _ in sorted(needs, key=lambda pair: pair[1])],
    )


def _need(tool: Tool) -> int | None:
    """The lower, the sooner an agent needs the tool. None for one that no built-in rule names as a host's own."""
    rules = [] if tool.server or is_lazy(tool) else load_rules().for_tool(tool.name, "")[1]
    actions = [rule.action for rule in rules if rule.tools]
    return min((_NEEDED_FIRST.index(a) if a in _NEEDED_FIRST else len(_NEEDED_FIRST) for a in actions), default=None)


def _skills(body: bytes) -> dict[str, Skill]:
    skills: dict[str, Skill] = {}
    for skill in read_skills(body):
        skills.setdefault(skill.name, skill)
    return skills


def _facts(body: bytes) -> list[Fact]:
    facts: dict[str, Fact] = {}
    for fact in read_facts(body):
        if fact.always or fact.text not in facts:
            facts[fact.text] = fact
    return list(facts.values())


EXPAND, SEARCH, LOAD = (Tool(**DEFINITIONS[name]) for name in (EXPAND_TOOL, SEARCH_TOOL, LOAD_TOOL))

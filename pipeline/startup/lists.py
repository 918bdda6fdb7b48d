"""A session's tools, skills and facts, read once for all the sessions that published the same bytes."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast

from msgspec.structs import replace

from keepline.pipeline.caches import SizedCache
from keepline.pipeline.classify.lists import read_facts, read_skills
from keepline.pipeline.formats.neutral import Tool
from keepline.pipeline.formats.tools import provider_names, read_tools
from keepline.pipeline.log import SessionLog
from keepline.schemas.bodies import Fact, Skill
from keepline.schemas.vocabulary import RECALL_TOOLS

Value = TypeVar("Value")

# Parsed JSON takes about this many times its text.
_PARSED = 6

# Apart, so that one very long list cannot push out the prices and rankings that are slow to make from it.
_lists: SizedCache[Hashable, Any] = SizedCache(64 * 1024 * 1024)
_derived: SizedCache[Hashable, Any] = SizedCache(48 * 1024 * 1024)


class Toolbox(NamedTuple):
    # By the name that every provider takes, which is given over the whole list and so holds for any part of it.
    tools: dict[str, Tool]
    # The published name of each tool that goes by another.
    renamed: dict[str, str]


def remembered(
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
    return _read(log, position, _toolbox) if position else Toolbox({}, {})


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
    return remembered((read, item.sha256), lambda: read(log.payload(item)), lambda _: _PARSED * item.bytes, _lists)


def _toolbox(body: bytes) -> Toolbox:
    published = [tool for tool in read_tools(body) if tool.name not in RECALL_TOOLS]
    ours = [Tool(name, "", {}) for name in sorted(RECALL_TOOLS)]
    named = list(zip(provider_names(ours + published)[len(ours) :], published, strict=True))
    return Toolbox(
        {name: replace(tool, name=name) for name, tool in named},
        {name: tool.name for name, tool in named if name != tool.name and not tool.hosted},
    )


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

"""Divides the budget: which tools the request declares, and what the system text says of tools, skills and memory.

Pinned tools are paid for first, then memory, skills and the host's own tools. If the other tools fit their allowance,
all are declared up front; otherwise a catalogue names them, and each is declared once the model loads or calls it.

Allowances are fractions of the budget rounded to its grid, and not as corrected by reported usage. The same lists thus
give the same opening after every eviction, and it stays in the provider's cache.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from msgspec.structs import replace

from keepline.pipeline.assemble.budgets import stepped
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.opening import lists, sections
from keepline.pipeline.assemble.opening.lists import EXPAND, LOAD, SEARCH
from keepline.pipeline.assemble.opening.sections import Section
from keepline.pipeline.assemble.opening.state import Opening, Sections
from keepline.pipeline.formats.neutral import Tool
from keepline.pipeline.record.structure import Structure
from keepline.pipeline.text.brief import one_line
from keepline.schemas.records import Reading

# Of what the opening system text and the pinned tools leave, the conversation keeps this fraction and this many tokens.
_CONVERSATION_FRACTION, _CONVERSATION_TOKENS = 0.2, 500
# A tool that was just loaded outranks the tools' allowance for this many turns.
_FRESH_TURNS = 2
_HOST_TOOLS_FRACTION = 1 / 3
_ANTHROPIC_MOST_DEFERRED = 10_000
_NAMES_IN_WARNING = 8


class Situation(NamedTuple):
    """What the opening depends on."""

    frame: Frame
    structure: Structure
    scale: float
    system_cost: int
    # The position of the last cut. A query loads more tools than the model goes on to use, so those that were loaded
    # before it and never called are unloaded.
    cut: int

    @property
    def after_system(self) -> int:
        return int(stepped(self.frame.budget) / self.scale) - self.system_cost


def divide(situation: Situation, listed_before: list[str] | None = None) -> Opening:
    """The whole opening. Tools that were loaded in the conversation are declared or unloaded."""
    frame, at = situation.frame, situation.structure.equipment
    toolbox, prices = lists.toolbox_at(frame.log, at.tools), tool_prices(frame, at.tools)
    pinned = [name for name, tool in toolbox.tools.items() if lists.is_pinned(tool)]
    recall_price, load_price = _own_prices(frame)
    fixed = frame.pricer.request(frame.recall or bool(prices)) + (recall_price if frame.recall else 0)
    free = situation.after_system - fixed - _sum(prices, pinned)
    spare = max(free - max(int(free * _CONVERSATION_FRACTION), _CONVERSATION_TOKENS), 0)
    memory = _memory(at.memory, frame, spare)
    skills = _skills(at.skills, frame, spare - memory.tokens)
    spare -= memory.tokens + skills.tokens

    eager = [name for name, tool in toolbox.tools.items() if not (frame.recall and lists.is_lazy(tool))]
    core = _host_tools_that_fit(frame, prices, toolbox.of_the_host, pinned, spare)
    upfront = eager if _all_fit(frame, prices, eager, pinned, core, spare) else pinned + core
    spare -= _sum(prices, upfront) - _sum(prices, pinned)
    defers = len(upfront) < len(prices)
    catalogue = _catalogue(at.tools, frame, upfront, spare // 4) if defers and frame.recall else Section()
    has_bodies = any(skill.body and not skill.pinned for skill in lists.skills_at(frame.log, at.skills).values())
    offers_load = frame.recall and (defers or has_bodies or not skills.whole)
    load_price = load_price if offers_load else 0
    left_out = [
        f"{what} do not fit the budget, and are left out: {section.gave_way} of them"
        for section, what in ((memory, "always-on facts"), (skills, "pinned skills"))
        if section.gave_way
    ]
    opening = Opening(
        tools=at.tools,
        skills=at.skills,
        memory=at.memory,
        sections=Sections(catalogue.text, skills.text, memory.text),
        offers_load=offers_load,
        recalls=not memory.whole,
        warnings=_renaming(toolbox) + left_out,
        base_cost=fixed + load_price + _system_cost(frame, [catalogue, skills, memory]),
        spare=spare - catalogue.tokens - load_price,
        upfront=upfront if defers else None,
    )
    return with_tools_in_use(situation, opening, listed_before)


def with_tools_in_use(situation: Situation, opening: Opening, listed_before: list[str] | None) -> Opening:
    """Choose the tools that join those declared up front. The system text stays as it is."""
    frame, equipment = situation.frame, situation.structure.equipment
    prices, limit = tool_prices(frame, opening.tools), _tools_allowance(frame)
    if (upfront := opening.upfront) is None:
        return replace(opening, cost=opening.base_cost + sum(prices.values()))
    fresh = equipment.fresh if situation.structure.turns <= equipment.fresh_turn + _FRESH_TURNS else []
    usual = min(max(limit - _sum(prices, upfront), limit // 2), opening.spare // 2) if frame.recall else opening.spare
    latest = sorted(equipment.used.items(), key=itemgetter(1), reverse=True)
    in_use = [name for name, (called, loaded) in latest if called or loaded > situation.cut]
    wanted = chain(
        ((name, opening.spare) for name in fresh),
        ((name, usual) for name in chain(in_use, () if frame.recall else prices)),
    )
    chosen, used, most = dict.fromkeys(upfront), 0, _most_tools(frame, len(prices))
    for name, allowance in wanted:
        if name in prices and name not in chosen and used + prices[name] <= allowance and len(chosen) < most:
            chosen[name] = None
            used += prices[name]
    # Those that stay keep their order, so that the provider's cache holds up to the first change.
    order = chain(listed_before or (), equipment.used if frame.recall else prices)
    listed = list(dict.fromkeys([*upfront, *filter(chosen.__contains__, order), *chosen]))
    too_large = [name for name in fresh if name in prices and name not in chosen]
    return replace(opening, listed=listed, loads=(), too_large=too_large, cost=opening.base_cost + _sum(prices, listed))


def warnings(opening: Opening, frame: Frame) -> list[str]:
    found = list(opening.warnings)
    if opening.too_large:
        found.append(f"tools that were loaded do not fit and are left out: {_some(opening.too_large)}")
    if not frame.recall and opening.listed is not None:
        listed = set(opening.listed)
        if left_out := [name for name in tool_prices(frame, opening.tools) if name not in listed]:
            found.append(f"{len(left_out)} tools do not fit, and without recall none can be loaded: {_some(left_out)}")
    return found


def own_tools(opening: Opening, frame: Frame) -> list[Tool]:
    return [*((EXPAND, SEARCH) if frame.recall else ()), *((LOAD,) if opening.offers_load else ())]


def declared(opening: Opening, frame: Frame) -> tuple[list[Tool], list[Tool]]:
    """The tools that the request declares, and those that it hands over for the provider to defer."""
    tools, own = lists.toolbox_at(frame.log, opening.tools).tools, own_tools(opening, frame)
    if opening.listed is None:
        return [*tools.values(), *own], []
    listed, is_native = set(opening.listed), defers_natively(frame, len(tools))
    # keepline's own come first, so that a load only adds to the list's end.
    return [*own, *(tools[name] for name in opening.listed)], [
        tools[name] for name in tools if is_native and name not in listed
    ]


def tool_prices(frame: Frame, position: int) -> dict[str, int]:
    if not position:
        return {}
    return lists.cached(
        ("prices", lists.content_key(frame.log, position), frame.profile, frame.format),
        lambda: {name: frame.pricer.tool(tool) for name, tool in lists.toolbox_at(frame.log, position).tools.items()},
        lambda prices: 150 * len(prices),
    )


def defers_natively(frame: Frame, tools: int) -> bool:
    is_too_many = frame.format == "anthropic" and tools > _ANTHROPIC_MOST_DEFERRED
    return frame.recall and frame.profile.deferred_tools and not is_too_many


def allowance_of(frame: Frame, fraction: float) -> int:
    return int(fraction * stepped(frame.budget) / frame.profile.factor)


def _own_prices(frame: Frame) -> tuple[int, int]:
    """The price of the expand and search tools together, and that of the load tool."""
    price = frame.pricer.tool
    key = ("own", frame.profile, frame.format)
    return lists.cached(key, lambda: (price(EXPAND) + price(SEARCH), price(LOAD)), lambda _: 0)


def _section(frame: Frame, position: int, limits: tuple[int, ...], make: Callable[[], Section]) -> Section:
    if not position:
        return Section()
    kind, content = frame.log.item(position).reading.kind, lists.content_key(frame.log, position)
    key = (kind, content, limits, frame.recall, frame.profile.vocabulary)
    return lists.cached(key, make, lambda section: 2 * len(section.text))


def _memory(position: int, frame: Frame, spare: int) -> Section:
    limits = (min(allowance_of(frame, frame.policy.startup.memory_share), spare // 4), spare)
    facts = lists.facts_at(frame.log, position)
    return _section(frame, position, limits, lambda: sections.memory_section(facts, frame.recall, *limits, frame.count))


def _skills(position: int, frame: Frame, spare: int) -> Section:
    limits = (min(allowance_of(frame, frame.policy.startup.catalogue_share), spare // 4), spare)
    skills = [*lists.skills_at(frame.log, position).values()]
    return _section(
        frame, position, limits, lambda: sections.skills_section(skills, frame.recall, *limits, frame.count)
    )


def _catalogue(position: int, frame: Frame, upfront: list[str], most: int) -> Section:
    """The text that names the tools to load. It names loaded ones too, so that a load does not change it."""
    policy, sent = frame.policy.startup, set(upfront)
    allowance = min(allowance_of(frame, policy.catalogue_share), policy.tool_catalogue_max_tokens, most)
    tools = [tool for name, tool in lists.toolbox_at(frame.log, position).tools.items() if name not in sent]
    limits = (allowance, len(tools))
    return _section(frame, position, limits, lambda: sections.tool_catalogue(tools, allowance, frame.count))


def _sum(prices: dict[str, int], names: Iterable[str]) -> int:
    return sum(prices[name] for name in names)


def _tools_allowance(frame: Frame) -> int:
    policy = frame.policy.startup
    return min(allowance_of(frame, policy.tools_share), int(policy.tools_max_tokens / frame.profile.factor))


def _host_tools_that_fit(
    frame: Frame, prices: dict[str, int], names: list[str], pinned: list[str], spare: int
) -> list[str]:
    """An agent needs its shell and its file tools for its first step, so they do not wait to be loaded."""
    left, chosen = min(allowance_of(frame, _HOST_TOOLS_FRACTION), spare), list[str]()
    for name in names:
        has_place = len(pinned) + len(chosen) < _most_tools(frame, len(prices))
        if name not in pinned and prices[name] <= left and has_place:
            chosen.append(name)
            left -= prices[name]
    return chosen


def _all_fit(
    frame: Frame, prices: dict[str, int], names: list[str], pinned: list[str], core: list[str], spare: int
) -> bool:
    """`core` are the host's own tools, which have an allowance of their own."""
    total, spare = _sum(prices, names) - _sum(prices, core), spare - _sum(prices, core)
    optional = total - _sum(prices, pinned)
    if len(names) > _most_tools(frame, len(names)):
        return False
    if not frame.recall:
        # The model could not load what is left out.
        return optional <= spare
    return optional <= _own_prices(frame)[1] or (total <= _tools_allowance(frame) and optional <= spare // 2)


def _most_tools(frame: Frame, otherwise: int) -> int:
    return frame.profile.max_tools - (3 if frame.recall else 0) if frame.profile.max_tools else otherwise


def _system_cost(frame: Frame, shown: list[Section]) -> int:
    # Three for the blank line between sections, and for tokens that form differently across it.
    tokens = sum(section.tokens + 3 for section in shown if section.text)
    return frame.pricer.message(Reading(role="system")) + frame.price_own("text", tokens) if tokens else 0


def _renaming(toolbox: lists.Toolbox) -> list[str]:
    changes = [f"{one_line(published, 80)} is {name}" for name, published in toolbox.renamed.items()]
    return [f"tool names that a provider would refuse were changed: {_some(changes)}"] if changes else []


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_IN_WARNING
    return ", ".join(names[:_NAMES_IN_WARNING]) + (f" and {more} more" if more > 0 else "")

"""Divides the budget: which tools the request declares, and what the system text says of tools, skills and memory.

Pinned tools are paid for first, then memory, skills and the host's own tools. If the other tools fit their allowance,
all are declared up front; otherwise a catalogue names them, and each is declared once the model loads or calls it.

Allowances are fractions of the budget rounded to its grid, and not as corrected by reported usage. The same lists thus
give the same opening after every eviction, and it stays in the provider's cache.
"""

from collections.abc import Callable, Iterable
from itertools import chain

from keepline.pipeline.assemble.opening import lists, sections
from keepline.pipeline.assemble.opening.lists import EXPAND, LOAD, SEARCH
from keepline.pipeline.assemble.opening.sections import Section
from keepline.pipeline.assemble.state.budgets import stepped
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.opening import Sections, StartupState
from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.text.brief import one_line
from keepline.schemas.records import Reading

# Of what the opening system text and the pinned tools leave, the conversation keeps this fraction and this many tokens.
_CONVERSATION_FRACTION, _CONVERSATION_TOKENS = 0.2, 500
# A tool that was just loaded outranks the tools' allowance for this many turns.
_FRESH_TURNS = 2
_HOST_TOOLS_FRACTION = 1 / 3
_ANTHROPIC_MOST_DEFERRED = 10_000
_NAMES_IN_WARNING = 8


def lay_out(view: View, frame: Frame) -> None:
    """Decide the whole opening again. Tools that were loaded in the conversation are declared or unloaded."""
    state = view.startup
    toolbox, prices = lists.toolbox_at(frame.log, state.tools), tool_prices(frame, state.tools)
    pinned = [name for name, tool in toolbox.tools.items() if lists.is_pinned(tool)]
    own = _own_prices(frame)
    fixed = frame.pricer.request(frame.recall or bool(prices)) + (own[0] if frame.recall else 0)
    spare = _spare(view, frame, fixed + _sum(prices, pinned))

    memory = _memory(state, frame, spare)
    skills = _skills(state, frame, spare - memory.tokens)
    spare -= memory.tokens + skills.tokens
    eager = [name for name, tool in toolbox.tools.items() if not (frame.recall and lists.is_lazy(tool))]
    core = _host_tools_that_fit(frame, prices, toolbox.of_the_host, pinned, spare)
    upfront = eager if _all_fit(frame, prices, eager, pinned, core, spare) else pinned + core
    spare -= _sum(prices, upfront) - _sum(prices, pinned)
    defers = len(upfront) < len(prices)
    catalogue = _catalogue(state, frame, upfront, spare // 4) if defers and frame.recall else Section()

    has_bodies = any(skill.body and not skill.pinned for skill in lists.skills_at(frame.log, state.skills).values())
    state.offers_load = frame.recall and (defers or has_bodies or not skills.whole)
    state.sections, state.recalls = Sections(catalogue.text, skills.text, memory.text), not memory.whole
    state.warnings = _renaming(toolbox) + [
        f"{what} do not fit the budget, and are left out: {section.gave_way} of them"
        for section, what in ((memory, "always-on facts"), (skills, "pinned skills"))
        if section.gave_way
    ]
    state.base_cost = fixed + own[1] * state.offers_load + _system_cost(frame, [catalogue, skills, memory])
    state.spare = spare - catalogue.tokens - own[1] * state.offers_load
    state.upfront = upfront if defers else None
    list_tools(view, frame)


def list_tools(view: View, frame: Frame) -> None:
    """Choose the tools that join those declared up front. The system text stays as it is."""
    state, prices = view.startup, tool_prices(frame, view.startup.tools)
    _end_loads(view)
    state.listed = None if state.upfront is None else _chosen(view, frame, prices, state.upfront)
    state.cost = state.base_cost + _sum(prices, prices if state.listed is None else state.listed)
    state.version += 1


def warnings(view: View, frame: Frame) -> list[str]:
    state = view.startup
    found = list(state.warnings)
    if state.too_large:
        found.append(f"tools that were loaded do not fit and are left out: {_some(state.too_large)}")
    if not frame.recall and state.listed is not None:
        listed = set(state.listed)
        if left_out := [name for name in tool_prices(frame, state.tools) if name not in listed]:
            found.append(f"{len(left_out)} tools do not fit, and without recall none can be loaded: {_some(left_out)}")
    return found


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


def room(view: View, frame: Frame) -> int:
    """What is left for the conversation."""
    return _after_system(view, frame) - view.startup.cost


def _after_system(view: View, frame: Frame) -> int:
    return int(stepped(frame.budget) / view.scale) - sum(block.cost for block in view.blocks if block.opening)


def _spare(view: View, frame: Frame, fixed: int) -> int:
    free = _after_system(view, frame) - fixed
    return max(free - max(int(free * _CONVERSATION_FRACTION), _CONVERSATION_TOKENS), 0)


def _own_prices(frame: Frame) -> tuple[int, int]:
    """The price of the expand and search tools together, and that of the load tool."""
    price = frame.pricer.tool
    key = ("own", frame.profile, frame.format)
    return lists.cached(key, lambda: (price(EXPAND) + price(SEARCH), price(LOAD)), lambda _: 0)


def _end_loads(view: View) -> None:
    holders = {load.block for load in view.startup.loads}
    for block in view.blocks if holders else ():
        block.version += block.number in holders
    view.startup.loads, view.startup.too_large = [], []


def _section(frame: Frame, position: int, limits: tuple[int, ...], make: Callable[[], Section]) -> Section:
    if not position:
        return Section()
    kind, content = frame.log.item(position).reading.kind, lists.content_key(frame.log, position)
    key = (kind, content, limits, frame.recall, frame.profile.vocabulary)
    return lists.cached(key, make, lambda section: 2 * len(section.text))


def _memory(state: StartupState, frame: Frame, spare: int) -> Section:
    limits = (min(allowance_of(frame, frame.policy.startup.memory_share), spare // 4), spare)
    facts = lists.facts_at(frame.log, state.memory)
    return _section(
        frame, state.memory, limits, lambda: sections.memory_section(facts, frame.recall, *limits, frame.count)
    )


def _skills(state: StartupState, frame: Frame, spare: int) -> Section:
    limits = (min(allowance_of(frame, frame.policy.startup.catalogue_share), spare // 4), spare)
    skills = [*lists.skills_at(frame.log, state.skills).values()]
    return _section(
        frame, state.skills, limits, lambda: sections.skills_section(skills, frame.recall, *limits, frame.count)
    )


def _catalogue(state: StartupState, frame: Frame, upfront: list[str], most: int) -> Section:
    """The text that names the tools to load. It names loaded ones too, so that a load does not change it."""
    policy, sent = frame.policy.startup, set(upfront)
    allowance = min(allowance_of(frame, policy.catalogue_share), policy.tool_catalogue_max_tokens, most)
    tools = [tool for name, tool in lists.toolbox_at(frame.log, state.tools).tools.items() if name not in sent]
    limits = (allowance, len(tools))
    return _section(frame, state.tools, limits, lambda: sections.tool_catalogue(tools, allowance, frame.count))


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
    return frame.profile.max_tools - 3 * frame.recall if frame.profile.max_tools else otherwise


def _chosen(view: View, frame: Frame, prices: dict[str, int], upfront: list[str]) -> list[str]:
    state, limit = view.startup, _tools_allowance(frame)
    fresh = state.fresh if view.turns <= state.fresh_turn + _FRESH_TURNS else []
    usual = min(max(limit - _sum(prices, upfront), limit // 2), state.spare // 2) if frame.recall else state.spare
    rest = () if frame.recall else prices
    wanted = chain(
        ((name, state.spare) for name in fresh),
        ((name, usual) for name in chain(reversed(state.called), reversed(state.loaded), rest)),
    )
    chosen, used, most = dict.fromkeys(upfront), 0, _most_tools(frame, len(prices))
    for name, allowance in wanted:
        if name in prices and name not in chosen and used + prices[name] <= allowance and len(chosen) < most:
            chosen[name] = None
            used += prices[name]
    state.too_large = [name for name in fresh if name in prices and name not in chosen]
    # Those that stay keep their order, so that the provider's cache holds up to the first change.
    earlier = [name for name in (prices if state.listed is None else state.listed) if name in chosen]
    return list(dict.fromkeys([*upfront, *earlier, *chosen]))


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

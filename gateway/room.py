"""How many tokens one request may have, and whether its tools must give way. No I/O."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from keepline.gateway.counting import Counter
from keepline.gateway.formats.wire import Wire
from keepline.gateway.refusals import Lesson
from keepline.gateway.wishes import Wishes
from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.formats.profiles import default_budget
from keepline.schemas.limits import MAX_BUDGET
from keepline.schemas.vocabulary import SYSTEM_ROLES

# Tools are deferred past the first fraction of the budget, or if with the system text they pass the second.
_TOOLS_SHARE, _OPENING_SHARE = 0.5, 0.9
# The default budget grows for a message that would take this fraction of the room beside the opening.
_MESSAGE_SHARE = 0.75
# What a request adds to the turn before it may take it to this many budgets, and to this fraction of the window.
_BUDGETS_WITH_ADDITION, _WINDOW_WITH_ADDITION = 2, 0.9


class Room(NamedTuple):
    budget: int
    # For a side request or a prefill, which reads the provider's cache only if the turn before it stays as it was.
    with_addition: int
    may_defer: bool
    # The person's newest message has an attachment that no prompt can hold.
    loses_an_attachment: bool


def room_for(wire: Wire, history: Sequence[Json], counter: Counter, wishes: Wishes, lesson: Lesson) -> Room:
    factor, window = wire.profile.factor, wire.profile.window
    system = next((n for n, one in enumerate(history) if one.get("role") not in SYSTEM_ROLES), 0)
    opening = math.ceil(counter.request(history[:system], wire.tools) * factor)
    counts = counter.messages(history)
    newest = next((one for one in reversed(counts) if one.is_a_persons), None)
    # The model has to answer the newest message, and recall cannot give an attachment back.
    needed = math.ceil(max([newest.tokens if newest else 0] + [one.attached for one in counts]) * factor)
    wanted = wishes.budget or _default_budget(window, opening, needed)
    caps = (lesson.most_tokens, wishes.max_budget)
    budget = min(filter(None, (wanted, window, *caps, MAX_BUDGET)))
    most = filter(None, (budget * _BUDGETS_WITH_ADDITION, int(window * _WINDOW_WITH_ADDITION), *caps))
    tools = counter.hosts_tools.declared * factor
    is_heavy = tools > _TOOLS_SHARE * budget or opening > _OPENING_SHARE * budget
    is_too_many = 0 < wire.profile.max_tools < len(wire.tools) + 2 + bool(wishes.teammates)
    loses = bool(newest and newest.attached and opening + newest.attached * factor > budget)
    return Room(budget, max(budget, min(most)), wishes.defer_tools or is_heavy or is_too_many, loses)


def _default_budget(window: int, opening: int, needed: int) -> int:
    """Ordinary messages do not move it, since each change of the budget costs the provider's cache."""
    usual = default_budget(window, opening)
    return usual if needed <= _MESSAGE_SHARE * (usual - opening) else default_budget(window, opening + needed)

"""Budgets come in steps, so that one that varies a little keeps its view and its place in the provider's cache."""

from bisect import bisect_right
from itertools import accumulate

# Twelve steps to a doubling, each about 6% above the last, placed so that 4,000, 8,000, 16,000 and so on lie in the
# middle of one. Integers only: replicas must agree to the token.
_FIRST_DOUBLING = list(accumulate(range(11), lambda step, _: step * 10595 // 10000, initial=972))
_STEPS = [step << doublings for doublings in range(15) for step in _FIRST_DOUBLING]


def next_step(budget: int) -> int:
    """The least budget above this one that has a step of its own."""
    above = bisect_right(_STEPS, budget)
    return _STEPS[above] if 0 < above < len(_STEPS) else budget


def stepped(budget: int) -> int:
    """The budget that a view works to: at most 6% less."""
    above = bisect_right(_STEPS, budget)
    return _STEPS[above - 1] if above else budget

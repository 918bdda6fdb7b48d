"""Replays histories through policies and sums the scores."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from keepline.loadtest.quality.history import History
from keepline.loadtest.quality.measures import Miss, Scorer, Step, Tally, plan_steps
from keepline.loadtest.quality.policy import Policy, PolicyFactory


@dataclass
class Row:
    policy: str
    budget: int
    # One tally for each history, by name; a history that always fits has no steps.
    histories: dict[str, Tally] = field(default_factory=dict)
    misses: list[Miss] = field(default_factory=list)

    @property
    def total(self) -> Tally:
        return sum(self.histories.values(), Tally())


def score(
    histories: Iterable[History], budget: int, policies: Mapping[str, PolicyFactory], *, misses: bool = False
) -> list[Row]:
    """One row for each policy. With `misses`, a row also lists every text that a prompt lacked."""
    rows = [Row(name, budget) for name in policies]
    for history in histories:
        last_fitting, steps = plan_steps(history, budget)
        for row in rows:
            scorer = Scorer(history.name, budget, misses)
            if steps:
                _replay(history, policies[row.policy](budget), scorer, last_fitting, steps)
            row.histories[history.name] = row.histories.get(history.name, Tally()) + scorer.tally
            row.misses += scorer.misses
    return rows


def _replay(history: History, policy: Policy, scorer: Scorer, last_fitting: int | None, steps: list[Step]) -> None:
    scored = {step.at: step for step in steps}
    for at, (message, headers) in enumerate(history.messages[: steps[-1].at + 1]):
        if at in scored:
            scorer.score(scored[at], policy.prompt())
        elif at == last_fitting:
            scorer.warm(policy.prompt())
        policy.add(message, headers)

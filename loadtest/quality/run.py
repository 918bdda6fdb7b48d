"""Replays histories through policies and sums the scores."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from keepline.loadtest.quality.measures import Miss, Scorer, Tally
from keepline.loadtest.quality.policy import Policy, PolicyFactory
from keepline.loadtest.quality.prepared import Prepared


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
    histories: Iterable[Prepared], budget: int, policies: Mapping[str, PolicyFactory], *, misses: bool = False
) -> list[Row]:
    """One row for each policy. With `misses`, a row also lists every text that a prompt lacked."""
    rows = [Row(name, budget) for name in policies]
    for history in histories:
        for row in rows:
            scorer = Scorer(history, budget, misses)
            _replay(history, policies[row.policy](budget), scorer, budget)
            row.histories[history.name] = row.histories.get(history.name, Tally()) + scorer.tally
            row.misses += scorer.misses
    return rows


def _replay(history: Prepared, policy: Policy, scorer: Scorer, budget: int) -> None:
    """Scores the turns at which the history no longer fits. The prompt of the turn before them fills the cache."""
    scored = {turn.at: turn for turn in history.turns if turn.tokens_before > budget}
    last_fitting = max((turn.at for turn in history.turns if turn.at not in scored), default=None)
    for at, (message, headers) in enumerate(history.messages[: max(scored, default=-1) + 1]):
        if at in scored:
            scorer.score(scored[at], policy.prompt())
        elif at == last_fitting:
            scorer.warm(policy.prompt())
        policy.add(message, headers)

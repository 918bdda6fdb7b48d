"""Replays histories through policies and sums the scores."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from keepline.pipeline.scoring.measures import Miss, Scorer, Scores
from keepline.pipeline.scoring.policy import PolicyFactory, ScoredPolicy
from keepline.pipeline.scoring.prepared import PreparedHistory


@dataclass
class PolicyScores:
    policy: str
    budget: int
    # The scores of each history, by name; a history that always fits has no steps.
    histories: dict[str, Scores] = field(default_factory=dict)
    misses: list[Miss] = field(default_factory=list)
    project: str | None = None

    @property
    def total(self) -> Scores:
        return sum(self.histories.values(), Scores())

    def of_project(self, project: str) -> "PolicyScores":
        """For the histories that have the project's name in their path."""
        own = {name: scores for name, scores in self.histories.items() if project in name}
        return PolicyScores(self.policy, self.budget, own, project=project)


def score(
    histories: Iterable[PreparedHistory], budget: int, policies: Mapping[str, PolicyFactory], *, misses: bool = False
) -> list[PolicyScores]:
    """One row for each policy. With `misses`, a row also lists every text that a prompt lacked."""
    rows = [PolicyScores(name, budget) for name in policies]
    for history in histories:
        for row in rows:
            scorer = Scorer(history, budget, misses)
            _replay(history, policies[row.policy](budget), scorer, budget)
            row.histories[history.name] = row.histories.get(history.name, Scores()) + scorer.scores
            row.misses += scorer.misses
    return rows


def _replay(history: PreparedHistory, policy: ScoredPolicy, scorer: Scorer, budget: int) -> None:
    """Scores the turns at which the history no longer fits. The prompt of the turn before them fills the cache."""
    scored = {turn.at: turn for turn in history.turns if turn.tokens_before > budget}
    last_fitting = max((turn.at for turn in history.turns if turn.at not in scored), default=None)
    for at, (message, headers) in enumerate(history.messages[: max(scored, default=-1) + 1]):
        if at in scored:
            scorer.score(scored[at], policy.prompt())
        elif at == last_fitting:
            scorer.warm(policy.prompt())
        policy.add(message, headers)

"""Adds up the calls of many logs: as they were paid, and as they would have been at each budget."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress

from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.classify.rules import Rules
from keepline.pipeline.prices import Prices
from keepline.pipeline.savings.replay import RecordedConversation, ReplayedCall
from keepline.pipeline.scoring.keepline_policy import Contender
from keepline.pipeline.scoring.measures import Scores
from keepline.pipeline.transcripts.copies import Copies
from keepline.pipeline.transcripts.model import Thread, Transcript
from keepline.schemas.errors import KeeplineError
from keepline.schemas.limits import DEFAULT_PAGE_TOKENS
from keepline.schemas.usage import Usage

_RECALL_OUTPUT_TOKENS = 100


@dataclass(frozen=True)
class Bill:
    calls: int = 0
    usage: Usage = field(default_factory=Usage)
    largest_prompt: int = 0
    # In US dollars, for the calls whose model has a price.
    priced_calls: int = 0
    dollars: float = 0.0

    def __add__(self, other: "Bill") -> "Bill":
        return Bill(
            self.calls + other.calls,
            self.usage + other.usage,
            max(self.largest_prompt, other.largest_prompt),
            self.priced_calls + other.priced_calls,
            self.dollars + other.dollars,
        )

    @property
    def cost(self) -> float | None:
        return self.dollars if self.priced_calls else None


@dataclass(frozen=True)
class AtBudget:
    sent: Bill = field(default_factory=Bill)
    # One more call for each prompt that lacked something, to fetch it.
    recalls: Bill = field(default_factory=Bill)
    measures: Scores = field(default_factory=Scores)
    # Conversations whose opening leaves no room in the budget. `sent` has them as they were paid.
    refused: int = 0

    def __add__(self, other: "AtBudget") -> "AtBudget":
        return AtBudget(
            self.sent + other.sent,
            self.recalls + other.recalls,
            self.measures + other.measures,
            self.refused + other.refused,
        )


@dataclass(frozen=True)
class ConversationBills:
    """One conversation. Without usage in its log, `paid` is what sending the whole history at each turn comes to."""

    name: str
    is_subagent: bool
    has_usage: bool
    models: list[str]
    startup_tokens: int
    default_budget: int
    paid: Bill
    budgets: dict[int | None, AtBudget]


class Comparison:
    """A budget of None is the gateway's default, which each conversation has by its model and its opening.

    Every log is shown to `see` before any is given to `add`, since a call's fullest copy may be in the last of them.
    """

    def __init__(self, budgets: Sequence[int | None], policy: Policy, rules: Rules, prices: Prices) -> None:
        self.budgets = budgets
        self.rows: list[ConversationBills] = []
        self.notes: list[str] = []
        self.repeated_calls = 0
        self._unpriced: Counter[str] = Counter()
        self._policy, self._rules, self._prices = policy, rules, prices
        self._copies = Copies()
        self._turns_without_usage: set[str] = set()

    def see(self, file: str, transcript: Transcript) -> None:
        for thread in transcript.threads:
            self._copies.see_turns(_name(file, thread), thread.calls, thread.is_derived)
        self._copies.see_others((file,), transcript.other_calls)

    def add(self, file: str, transcript: Transcript) -> None:
        for thread in transcript.threads:
            self._add_thread(_name(file, thread), thread, transcript.digest)

    def not_replayed(self) -> Bill:
        """The calls that the logs account for, but whose prompts they do not hold."""
        bill = Bill()
        for call in self._copies.other_calls():
            cost = self._prices.cost(call.model, call.usage, call.typical_prompt)
            largest = call.usage.prompt if call.typical_prompt is None else 0
            bill += Bill(call.requests, call.usage, largest, int(cost is not None), cost or 0.0)
        return bill

    def unpriced(self) -> Counter[str]:
        """How many calls each model without a price has."""
        calls = self._unpriced.copy()
        for call in self._copies.other_calls():
            if not self._prices.find(call.model):
                calls[call.model or "unnamed"] += call.requests
        return calls

    def stray_calls(self) -> int:
        """Calls that are only mentioned, such as the last one of a subagent whose log is absent."""
        return sum(call.is_echo for call in self._copies.other_calls())

    def _add_thread(self, name: str, thread: Thread, digest: str) -> None:
        conversation = RecordedConversation(name, thread, digest)
        # A resumed or forked session's log starts with a copy of calls that were paid once.
        if conversation.has_usage:
            counted = [self._copies.pays(name, call.id) for call in conversation.calls]
        else:
            counted = [call.id not in self._turns_without_usage for call in conversation.calls]
            self._turns_without_usage.update(call.id for call in conversation.calls)
        self.repeated_calls += counted.count(False)
        calls = list(compress(conversation.calls, counted))
        if not calls:
            return
        if conversation.has_usage:
            self._unpriced.update(call.model or "unnamed" for call in calls if not self._prices.find(call.model))
        paid = self._bill((call.model, call.usage) for call in calls)
        keepline = Contender(self._policy, self._rules).variants(ablations=False)["keepline"]
        budgets = {}
        for budget in self.budgets:
            tokens = budget or conversation.default_budget
            try:
                outcomes, measures = conversation.replay(keepline, tokens, counted)
            except KeeplineError as error:
                if error.code != "budget_too_small":
                    raise
                self.notes.append(
                    f"{name}: its system text and tools (about {conversation.opening_tokens:,} tokens) leave no room "
                    f"in a budget of {tokens:,}, so keepline would refuse it; it is counted as it was paid"
                )
                budgets[budget] = AtBudget(paid, refused=1)
                continue
            pairs = list(zip((call.model for call in calls), compress(outcomes, counted), strict=True))
            sent = self._bill((model, outcome.usage) for model, outcome in pairs)
            recalls = self._bill((model, _recall(outcome, sent.usage)) for model, outcome in pairs if outcome.lacked)
            budgets[budget] = AtBudget(sent, recalls, measures)
        models = sorted({call.model for call in calls if call.model})
        startup, default = conversation.fit.startup, conversation.default_budget
        is_subagent = thread.is_subagent or thread.has_a_parent
        self.rows.append(
            ConversationBills(name, is_subagent, conversation.has_usage, models, startup, default, paid, budgets)
        )

    def _bill(self, calls: Iterable[tuple[str | None, Usage]]) -> Bill:
        bill = Bill()
        for model, usage in calls:
            cost = self._prices.cost(model, usage)
            bill += Bill(1, usage, usage.prompt, int(cost is not None), cost or 0.0)
        return bill


def _name(file: str, thread: Thread) -> str:
    return f"{file}#{thread.name}" if thread.name else file


def _recall(outcome: ReplayedCall, habit: Usage) -> Usage:
    """The same prompt once more, from the cache if the session uses one, and a page of `keepline_expand`."""
    read = outcome.usage.prompt if habit.cache_read else 0
    kind = next(
        (kind for kind in ("cache_write_12h", "cache_write_1h", "cache_write") if getattr(habit, kind)), "input"
    )
    fresh = {kind: outcome.usage.prompt - read + DEFAULT_PAGE_TOKENS}
    return Usage(cache_read=read, output=_RECALL_OUTPUT_TOKENS, **fresh)

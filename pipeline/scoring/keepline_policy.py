"""keepline as a policy of the quality measure: the real classifier, layout and writers, without the network."""

from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.classify import reasons
from keepline.pipeline.classify.event import classify
from keepline.pipeline.classify.rules import Rules
from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.in_memory import LocalSession
from keepline.pipeline.scoring.history import ChatHistory
from keepline.pipeline.scoring.policy import PolicyFactory
from keepline.schemas import jsontext
from keepline.schemas.records import Reading


class Contender:
    """Classifies each message once, however many budgets and variants are measured."""

    def __init__(self, policy: Policy, rules: Rules) -> None:
        self.policy = policy
        self._rules = rules
        self._readings: dict[tuple[bytes, str], Reading] = {}

    def variants(self, ablations: bool) -> dict[str, PolicyFactory]:
        policies = {"keepline": self.policy}
        if ablations:
            policies["keepline, no labels"] = replace(self.policy, use_labels=False)
            policies["keepline, no work log"] = replace(self.policy, index_share=0)
            policies["keepline, no reminders"] = replace(self.policy, reminders=False)
        return {name: self.with_policy(policy) for name, policy in policies.items()}

    def with_policy(self, policy: Policy) -> PolicyFactory:
        return partial(_Keepline, self, policy)

    def add(self, session: LocalSession, message: Json, headers: dict[str, str]) -> None:
        body = jsontext.dumps(message)
        key = (body, repr(headers))
        if key not in self._readings:
            self._readings[key] = classify(headers, body, self._rules)
        session.add(body, headers, self._readings[key])

    def default_share(self, histories: Iterable[ChatHistory]) -> float | None:
        """The share of results that only the default rule labelled."""
        by_default = []
        for history in histories:
            session = LocalSession(self.policy, self._rules)
            for message, headers in history.messages:
                self.add(session, message, headers)
            parts = (part for item, _ in session.memory.stored for part in item.reading.parts)
            by_default += [reasons.DEFAULT in part.labels.reasons for part in parts if part.kind == "result"]
        return sum(by_default) / len(by_default) if by_default else None


class _Keepline:
    def __init__(self, contender: Contender, policy: Policy, budget: int) -> None:
        self._contender = contender
        self._session = LocalSession(policy)
        self._budget = budget

    def add(self, message: Json, headers: dict[str, str]) -> None:
        self._contender.add(self._session, message, headers)

    def prompt(self) -> Json:
        request: Json = self._session.ask("assemble", budget=self._budget)["request"]
        return request

"""What running a call does, gathered from its rules."""

from dataclasses import dataclass, field

from keepline.schemas.vocabulary import Idempotency

_RISK: dict[Idempotency, int] = {"repeatable": 0, "volatile": 1, "effectful": 2}


@dataclass
class Effects:
    idempotency: Idempotency = "repeatable"
    reasons: list[str] = field(default_factory=list)
    reads: list[str] = field(default_factory=list)
    writes: list[str] = field(default_factory=list)
    # The files whose text the result holds, and whether it holds all of it and nothing else.
    shown: list[str] = field(default_factory=list)
    whole: bool = True
    # Nothing in it prints text that a file, a page or a script chose.
    quiet: bool = True

    def add(self, reason: str, idempotency: Idempotency) -> None:
        self.reasons.append(reason)
        self.idempotency = riskier(self.idempotency, idempotency)


def riskier(a: Idempotency, b: Idempotency) -> Idempotency:
    return a if _RISK[a] >= _RISK[b] else b

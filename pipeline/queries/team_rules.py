"""The rules that pass from a session to its followers.

Each message in which a person states a rule, or says something that bears on one, is one entry of its session's list.
A follower's list also has the entries that it received. What is still due to it follows from the two lists alone, so
any assembler finds the same at any time, and nothing needs a position that a crash or a rewind could lose.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from keepline.pipeline.caches import SizedCache
from keepline.pipeline.formats.bodies import checked
from keepline.pipeline.formats.messages import part_text
from keepline.pipeline.formats.unknown import message_of
from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.session.log import Lineage, SessionLog
from keepline.pipeline.session.standing_rules import RuleBook
from keepline.schemas import headers, jsontext
from keepline.schemas.bodies import CHILD_ID, RULE_ID, SUBAGENT_ID, Follow, Target, TeamRule
from keepline.schemas.records import Item
from keepline.schemas.requests import State
from keepline.schemas.subjects import Scope

# A sentence is passed on even if it only shares a word with a rule, so it may be an order that was meant for the
# parent. This preface keeps the follower from acting on it.
PREFACE = "[Said to the agent whose rules you follow. It is no task for you, but it may set, change or lift a rule.]\n"
MAY_BE_MISSING = "the parent's newest rules may be missing"
_CACHE_BYTES = 16 << 20
# The start of the id of a `retract` that follows the parent's. Like a delivery, it is a side event.
_TAKEN_BACK_ID = f"{RULE_ID}taken-back:"


@dataclass
class _RulesSoFar:
    head: int = 0
    # A model writes its user messages, and its host cannot mark them. So it passes on only what it has received.
    is_subagent: bool = False
    book: RuleBook = field(default_factory=RuleBook)
    rules: list[TeamRule] = field(default_factory=list)


class RuleLists:
    """Each session's list is kept, so that asking again costs only what has been published since."""

    def __init__(self) -> None:
        self._known: SizedCache[tuple[int, int, int], _RulesSoFar] = SizedCache(_CACHE_BYTES)

    def of(self, ledger: Ledger, log: SessionLog) -> list[TeamRule]:
        key = (ledger.number, ledger.revision, ledger.last_edit)
        so_far, lineage = self._known.get(key) or _RulesSoFar(), Lineage(log.edits(), ledger.head)
        # A rule that the follower itself has retracted stays in its list, so that it is not delivered again.
        retracts = (edit for edit in log.edits() if edit.kind == "retract" and edit.first > so_far.head)
        gone = {edit.first for edit in retracts if _is_taking_back(log.item(edit.position))}
        log = lineage.shown(log)
        try:
            for first, last in lineage.spans:
                if last <= so_far.head:
                    continue
                for item in log.items(max(first, so_far.head + 1), last):
                    so_far.is_subagent |= item.headers.get(headers.ID) == SUBAGENT_ID
                    rule = _entry(item, log, so_far, source_of(ledger.scope), lineage.hides(item.position))
                    if rule and item.position not in gone:
                        so_far.rules.append(rule)
                    so_far.head = item.position
        finally:
            self._known.put(key, so_far, 500 + sum(300 + 3 * len(rule.text) for rule in so_far.rules))
        return list(so_far.rules)


def followed(ledger: Ledger, log: SessionLog) -> Follow | None:
    if not ledger.follows:
        return None
    follow = checked(jsontext.loads_trusted(log.payload(log.item(ledger.follows))), Follow, "follow")
    return follow if follow.agent is not None else None


def source_of(scope: Scope) -> str:
    """A short id for the session in which a rule was stated."""
    return _digest(str(scope))


class ParentRules(NamedTuple):
    """What a parent has for its followers."""

    source: str
    # When the parent began, which tells it from an earlier session with its name. 0 if that is not known.
    first_ms: int
    rules: Sequence[TeamRule]
    # The follower is due only the rules after this ref.
    after: int

    @classmethod
    def of(cls, follower: Ledger, follow: Follow, parent: Scope, state: State) -> "ParentRules":
        first_ms = state.first_ms or 0
        # The ref in a `follow` is not one of a session that has taken the parent's name since.
        is_newer = 0 < follower.tally.followed_ms < first_ms
        return cls(source_of(parent), first_ms, state.rules, 0 if is_newer else int(follow.ref))

    @property
    def giver(self) -> str:
        return f"{self.source}@{self.first_ms}" if self.first_ms else ""

    def is_of_a_namesake(self, rule: TeamRule) -> bool:
        """Whether the rule came from an earlier session with the parent's name, which has expired or been forgotten."""
        return bool(self.giver) and rule.giver != self.giver and rule.giver.startswith(f"{self.source}@")


def taken_back(follower: Ledger, own: Sequence[TeamRule], offer: ParentRules) -> list[TeamRule]:
    """The rules that a follower has from this parent, and that the parent no longer has.

    A namesake's rule is not this parent's to take back, unless it states the same. The old copy then makes way for a
    new one, which is.
    """
    offered = {(rule.source, rule.text) for rule in offer.rules}

    def goes(rule: TeamRule) -> bool:
        is_offered = (rule.source, rule.text) in offered
        if offer.is_of_a_namesake(rule):
            return is_offered and not offer.after
        # What came before the newest `follow` may be from an earlier parent.
        return not is_offered and (rule.source == offer.source or int(rule.ref) > follower.follows)

    return [rule for rule in own if rule.received and goes(rule)]


def retraction(rule: TeamRule) -> tuple[bytes, dict[str, str]]:
    return jsontext.dumps(Target(rule.ref)), {headers.KIND: "retract", headers.ID: _TAKEN_BACK_ID + rule.ref}


def deliveries(follower: Ledger, own: Sequence[TeamRule], offer: ParentRules) -> list[tuple[bytes, dict[str, str]]]:
    """The events that bring a follower up to date with what its parent has heard.

    Usually the follower has the start of the parent's list, and gets the rest. After an edit of the parent's
    history, its list may no longer continue from what the follower heard last. The follower then gets all of it again.
    """
    heard = [rule.text for rule in own if rule.received]
    # Sessions may follow each other in a circle, so a follower is never sent a rule that came from itself.
    offered = [rule for rule in offer.rules if int(rule.ref) > offer.after and rule.source != source_of(follower.scope)]
    texts = [rule.text for rule in offered]
    known = next(n for n in range(min(len(heard), len(texts)), -1, -1) if heard[len(heard) - n :] == texts[:n])
    return [
        (
            jsontext.dumps({"role": "user", "content": PREFACE + rule.text}),
            {
                # Two assemblers that deliver at once give an entry the same id, so it is stored once.
                headers.ID: f"{RULE_ID}{rule.source}:{_digest(rule.text)}:{number}:{follower.last_edit}:{offer.giver}",
                headers.ORIGIN: "human",
                headers.HALF_LIFE: "session",
            },
        )
        for number, rule in enumerate(offered[known:], len(heard))
    ]


def _is_taking_back(item: Item) -> bool:
    return item.headers.get(headers.ID, "").startswith(_TAKEN_BACK_ID)


def _entry(item: Item, log: SessionLog, so_far: _RulesSoFar, source: str, is_retracted: bool) -> TeamRule | None:
    reading, event_id = item.reading, item.headers.get(headers.ID, "")
    # Only a person's own text can state a rule. A result is a tool's text even if it quotes a person, and a child's
    # task may have been written by the parent's model.
    said = [n for n, part in enumerate(reading.parts) if part.kind == "text" and part.labels.origin == "human"]
    is_task = event_id.startswith(CHILD_ID) and item.headers.get(headers.HALF_LIFE) == "task"
    is_received = event_id.startswith(RULE_ID)
    if not said or reading.role != "user" or item.rejected or is_task:
        return None
    if (is_retracted or so_far.is_subagent) and not is_received:
        return None
    book, parts = so_far.book, message_of(reading, log.payload(item)).parts
    texts = [part_text(parts[index]).removeprefix(PREFACE) for index in said]
    for index, text in zip(said, texts, strict=True):
        book.hear(item.position, text, reading.parts[index].labels)
    if is_received:
        fields = event_id.split(":")
        return TeamRule(str(item.position), texts[0], fields[1], received=True, giver="".join(fields[5:]))
    sentences = book.standing().get(item.position)
    return TeamRule(str(item.position), "\n".join(sentences), source) if sentences else None


def _digest(text: str) -> str:
    return hashlib.sha256(jsontext.dumps(text)).hexdigest()[:16]

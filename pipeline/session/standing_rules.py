"""A person's standing rules, as sentences, each with the later sentences that bear on it.

A message such as "Fix the exporter. Never push to main." holds an order that gets done and a rule that goes on. Only
the rule's sentence outlasts the message. keepline does not try to understand whether a later message lifts a rule. It
keeps the later sentences that correct the rule, that share a telling word with it or that speak of lifting one, and
whoever shows the rule shows those too, in order.
"""

import re
from functools import cache, lru_cache

import msgspec
from msgspec.structs import replace

from keepline.pipeline.classify import reasons
from keepline.pipeline.classify.rules import load_rules
from keepline.pipeline.session.sentences import languages_in, sentences_of, telling_words
from keepline.pipeline.session.statements import statement_of
from keepline.schemas.records import Labels

MAX_RULES = 128
MAX_LATER_SENTENCES = 12
# So many of them are kept for being corrections, the first and the latest. More could push a lifting out.
_MOST_CORRECTIONS = 6


# The event that holds a sentence, and the sentence's place among that event's.
Place = tuple[int, int]


class StandingRule(msgspec.Struct, array_like=True):
    place: Place
    # It limits itself, as in "for now", and so ends with its task.
    limited: bool
    later: list[Place] = []
    # Those of the later sentences that correct it.
    corrections: list[Place] = []


class RuleBook(msgspec.Struct, array_like=True):
    """Feed it a session's human texts in order. It is bounded, and serialises as it is."""

    rules: list[StandingRule] = []
    sentences: dict[Place, str] = {}
    # The position of the last text that was heard, and how many sentences that event has had.
    heard: int = 0
    sentences_heard: int = 0

    def hear(self, position: int, text: str, labels: Labels) -> list[int]:
        """Take in one part that a person wrote. Returns the positions of any old rules that the limit pushed out."""
        before, is_all_rule = self.heard, lasts_whole(labels)
        if position != self.heard:
            self.heard, self.sentences_heard = position, 0
        for sentence in sentences_of(text, labels):
            place = (position, self.sentences_heard)
            self.sentences[place], self.sentences_heard = sentence, self.sentences_heard + 1
            self.rules = [rule for rule in self.rules if self.sentences[rule.place] != sentence]
            if self.rules:
                self._link(sentence, place, before)
            if is_all_rule or (may_outlast_its_task(labels) and _states_a_rule(sentence)):
                self.rules.append(StandingRule(place, not is_all_rule and has_words_of("limits", sentence)))
        pushed_out = [rule.place[0] for rule in self.rules[:-MAX_RULES]]
        self._keep(self.rules[-MAX_RULES:])
        return pushed_out

    def _link(self, sentence: str, place: Place, last_heard: int) -> None:
        """Add a sentence to the rules that it may bear on. A lifting may use other words, so it fits any rule."""
        said, telling, lifts = statement_of(sentence), telling_words(sentence), has_words_of("lifts", sentence)
        takes_back, before = said.corrects or has_words_of("takes_back", sentence), (place[0], place[1] - 1)
        goes_on = before in self.sentences and statement_of(self.sentences[before]).is_bare_change
        said = replace(said, changes=True) if goes_on else said
        for rule in self.rules:
            # A correction may itself be corrected.
            latest = rule.corrections[-1] if rule.corrections else rule.place
            is_named = bool(telling & telling_words(self.sentences[rule.place]))
            corrects = (takes_back and latest[0] >= last_heard) or (goes_on and latest == before)
            if not corrects and (said.changes or said.values):
                earlier = [statement_of(self.sentences[one]) for one in (rule.place, latest)]
                corrects = (is_named and said.changes) or any(map(said.replaced_in, earlier))
            if corrects or is_named or lifts:
                self._add_later(rule, place, corrects)

    def _add_later(self, rule: StandingRule, place: Place, corrects: bool) -> None:
        """Past the limit, the sentence least likely to change the rule goes: the oldest of those that say least."""
        sentences, own = self.sentences, telling_words(self.sentences[rule.place])

        def worth(one: Place) -> tuple[bool, bool, int]:
            return one in rule.corrections, _may_lift(sentences[one]), len(own & telling_words(sentences[one]))

        rule.later = [*(one for one in rule.later if sentences[one] != sentences[place]), place]
        rule.corrections = [one for one in rule.later if one in rule.corrections or (corrects and one == place)]
        if len(rule.corrections) > _MOST_CORRECTIONS:
            del rule.corrections[_MOST_CORRECTIONS // 2]
        if len(rule.later) > MAX_LATER_SENTENCES:
            rule.later.remove(min(rule.later[:-1], key=worth))

    def _keep(self, rules: list[StandingRule]) -> None:
        places = sorted({place for rule in rules for place in (rule.place, *rule.later)})
        self.rules, self.sentences = rules, {place: self.sentences[place] for place in places}

    def end_task(self) -> None:
        self._keep([rule for rule in self.rules if not rule.limited])

    def forget(self, position: int) -> None:
        """Give up the rules that one event states."""
        self._keep([rule for rule in self.rules if rule.place[0] != position])

    def has_lasting_rule(self, position: int, name: str) -> bool:
        """Whether an event names something, given in lower case, in a rule that outlasts its task."""
        own = (rule for rule in self.rules if rule.place[0] == position and not rule.limited)
        return any(name in self.sentences[rule.place].lower() for rule in own)

    def standing(self) -> dict[int, list[str]]:
        """The sentences that must outlast their messages, by the position of their event, all in order."""
        by_position: dict[int, list[str]] = {}
        for (position, _), sentence in self.sentences.items():
            by_position.setdefault(position, []).append(sentence)
        return by_position


def is_lasting_rule(sentence: str, labels: Labels) -> bool:
    """Whether a sentence of a person's states a rule that does not end with its task."""
    if lasts_whole(labels):
        return True
    return may_outlast_its_task(labels) and _states_a_rule(sentence) and not has_words_of("limits", sentence)


def may_outlast_its_task(labels: Labels) -> bool:
    """A publisher that says how long its text lasts has the last word."""
    return {reasons.HEADER_HALF_LIFE, reasons.HEADER_KEY}.isdisjoint(labels.reasons)


def lasts_whole(labels: Labels) -> bool:
    """Whether a person's text holds for the session as a whole, and not just for its rule sentences.

    That is so when a header or an operator's rule says so, or when it shares its message with instructions.
    """
    return labels.half_life == "session" and not _built_in_reasons().issuperset(labels.reasons)


@cache
def _built_in_reasons() -> frozenset[str]:
    return frozenset(("person", *(rule.name for rule in load_rules().constraints), reasons.HEADER_ORIGIN))


def _states_a_rule(sentence: str) -> bool:
    plain = sentence.replace("’", "'")
    return any(rule.pattern.search(plain) for rule in load_rules().constraints)


@lru_cache(maxsize=4096)
def _may_lift(sentence: str) -> bool:
    return any(has_words_of(kind, sentence) for kind in ("permits", "lifts", "takes_back"))


@cache
def _patterns() -> dict[str, re.Pattern[str]]:
    languages = languages_in("rule_words.toml")
    return {
        kind: re.compile("|".join(language[kind] for language in languages), re.IGNORECASE)
        for kind in ("limits", "takes_back", "lifts", "permits")
    }


def has_words_of(kind: str, sentence: str) -> bool:
    """`rule_words.toml` has the kinds."""
    return _patterns()[kind].search(sentence.replace("’", "'")) is not None

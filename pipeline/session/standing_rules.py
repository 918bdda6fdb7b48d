"""A person's standing rules, as sentences, each with the later sentences that bear on it.

A message such as "Fix the exporter. Never push to main." holds an order that gets done and a rule that goes on. Only
the rule's sentence outlasts the message. keepline does not try to understand whether a later message lifts a rule. It
keeps the later sentences that share a telling word with the rule or that speak of lifting one, and whoever shows the
rule shows those too, in order.
"""

import re
import tomllib
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.resources import files
from itertools import pairwise
from typing import NamedTuple

import msgspec

from keepline.pipeline.classify import reasons
from keepline.pipeline.classify.rules import load_rules
from keepline.pipeline.classify.texts import own_words, prose_of
from keepline.pipeline.text.ranking import terms
from keepline.schemas.jsontext import well_formed
from keepline.schemas.records import Labels

MAX_RULES = 128
MAX_LATER_SENTENCES = 12
_MAX_SENTENCE_CHARS = 800
# A line that starts in lower case goes on from the line before, and a list belongs to the colon before it.
_SENTENCE_END = re.compile(r"(?<!e\.g\.)(?<!i\.e\.)(?<=[.!?])\s+|(?<=[。！？])\s*|\n\s*\n|\n(?![ \t]*[a-zа-я])")
_LIST = re.compile(r"[:：][ \t]*(?:\n+[ \t]*(?:[-*•]|[0-9]+[.)])[ \t][^\n]*){1,20}")
_WORD = re.compile(r"([\u30a0-\u30ff\u3400-\u9fff]+)|([\uac00-\ud7af]{2})[\uac00-\ud7af]*|([^\W_\u3040-\ud7af]{2,})")


# The event that holds a sentence, and the sentence's place among that event's.
Place = tuple[int, int]


class StandingRule(msgspec.Struct, array_like=True):
    place: Place
    # It limits itself, as in "for now", and so ends with its task.
    limited: bool
    later: list[Place] = []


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
        # A publisher that says how long its text lasts has the last word.
        may_state_rules = {reasons.HEADER_HALF_LIFE, reasons.HEADER_KEY}.isdisjoint(labels.reasons)
        if position != self.heard:
            self.heard, self.sentences_heard = position, 0
        for sentence in _sentences(_own_words(text, labels)):
            place = (position, self.sentences_heard)
            self.sentences[place], self.sentences_heard = sentence, self.sentences_heard + 1
            self.rules = [rule for rule in self.rules if self.sentences[rule.place] != sentence]
            if self.rules:
                self._link(sentence, place, before)
            if is_all_rule or (may_state_rules and _states_a_rule(sentence)):
                self.rules.append(StandingRule(place, not is_all_rule and _matches("limits", sentence)))
        pushed_out = [rule.place[0] for rule in self.rules[:-MAX_RULES]]
        self._keep(self.rules[-MAX_RULES:])
        return pushed_out

    def _link(self, sentence: str, place: Place, last_heard: int) -> None:
        """Add a sentence to the rules that it may bear on. A lifting may use other words, so it fits any rule."""
        telling, takes_back, lifts = (
            _telling_words(sentence),
            _matches("takes_back", sentence),
            _matches("lifts", sentence),
        )
        for rule in self.rules:
            is_named = bool(telling & _telling_words(self.sentences[rule.place]))
            if is_named or lifts or (takes_back and rule.place[0] >= last_heard):
                self._add_later(rule, place)

    def _add_later(self, rule: StandingRule, place: Place) -> None:
        """Past the limit, the sentence least likely to change the rule goes: the oldest of those that say least."""
        sentences = self.sentences
        rule.later = [*(one for one in rule.later if sentences[one] != sentences[place]), place]
        if len(rule.later) > MAX_LATER_SENTENCES:
            own = _telling_words(sentences[rule.place])
            rule.later.remove(
                min(
                    rule.later[:-1],
                    key=lambda one: (_may_lift(sentences[one]), len(own & _telling_words(sentences[one]))),
                )
            )

    def _keep(self, rules: list[StandingRule]) -> None:
        places = sorted({place for rule in rules for place in (rule.place, *rule.later)})
        self.rules, self.sentences = rules, {place: self.sentences[place] for place in places}

    def end_task(self) -> None:
        self._keep([rule for rule in self.rules if not rule.limited])

    def forget(self, position: int) -> None:
        """Give up the rules that one event states."""
        self._keep([rule for rule in self.rules if rule.place[0] != position])

    def standing(self) -> dict[int, list[str]]:
        """The sentences that must outlast their messages, by the position of their event, all in order."""
        by_position: dict[int, list[str]] = {}
        for (position, _), sentence in self.sentences.items():
            by_position.setdefault(position, []).append(sentence)
        return by_position


def lasts_whole(labels: Labels) -> bool:
    """Whether a person's text holds for the session as a whole, and not just for its rule sentences.

    That is so when a header or an operator's rule says so, or when it shares its message with instructions.
    """
    return labels.half_life == "session" and not _built_in_reasons().issuperset(labels.reasons)


@cache
def _built_in_reasons() -> frozenset[str]:
    return frozenset(("person", *(rule.name for rule in load_rules().constraints), reasons.HEADER_ORIGIN))


def _own_words(text: str, labels: Labels) -> str:
    """Without what the host put around them. The answer to a tool's question quotes the model, so it does not count."""
    if not labels.tool or reasons.HEADER_ORIGIN in labels.reasons:
        return own_words(text, load_rules()) or text
    text = text.lstrip()
    starts = (pattern.match(text) for pattern, rule in load_rules().result_starts if rule.means == "objection")
    # An objection's pattern ends at the first character that the person wrote.
    return next((text[start.end() - 1 :] for start in starts if start), "")


def _sentences(text: str) -> Iterator[str]:
    prose = _LIST.sub(lambda items: items[0].replace("\n", "\0").replace(". ", ".\1"), prose_of(text))
    for piece in _SENTENCE_END.split(prose):
        sentence = well_formed(" ".join(piece.replace("\0", " ").replace("\1", " ").split()))
        if any(map(str.isalpha, sentence)):
            yield sentence if len(sentence) <= _MAX_SENTENCE_CHARS else sentence[:_MAX_SENTENCE_CHARS] + "…"


def _states_a_rule(sentence: str) -> bool:
    plain = sentence.replace("’", "'")
    return any(rule.pattern.search(plain) for rule in load_rules().constraints)


@lru_cache(maxsize=4096)
def _may_lift(sentence: str) -> bool:
    return any(_matches(kind, sentence) for kind in ("permits", "lifts", "takes_back"))


class _Words(NamedTuple):
    patterns: dict[str, re.Pattern[str]]
    common: frozenset[str]


@cache
def _words() -> _Words:
    text = files("keepline.pipeline.session").joinpath("rule_words.toml").read_text(encoding="utf-8")
    languages = tomllib.loads(text).values()
    patterns = {
        kind: re.compile("|".join(language[kind] for language in languages), re.IGNORECASE)
        for kind in ("limits", "takes_back", "lifts", "permits")
    }
    return _Words(patterns, frozenset(word for language in languages for word in language["common"].split()))


def _matches(kind: str, sentence: str) -> bool:
    return _words().patterns[kind].search(sentence.replace("’", "'")) is not None


@lru_cache(maxsize=4096)
def _telling_words(sentence: str) -> frozenset[str]:
    """Words are cut to their first letters, which makes most forms of one word equal in any of the languages."""
    common, found = _words().common, set[str]()
    for unspaced, korean, word in _WORD.findall(sentence.casefold()):
        if unspaced or korean:
            found |= set(map("".join, pairwise(unspaced or korean))) - common
        elif word not in common and not (len(word) == 2 and word.isdigit()):
            found.update([stem[:5] for stem in terms(word)] if word.isascii() else [word[:4]])
    return frozenset(found)

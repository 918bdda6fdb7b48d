"""A person's text as sentences, and the words by which one sentence is told from another."""

import re
import tomllib
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.resources import files
from itertools import pairwise

from keepline.pipeline.classify import reasons
from keepline.pipeline.classify.rules import load_rules
from keepline.pipeline.classify.texts import own_words, prose_of
from keepline.pipeline.text.ranking import terms
from keepline.schemas.jsontext import well_formed
from keepline.schemas.records import Labels

_MAX_SENTENCE_CHARS = 800
# A line that starts in lower case goes on from the line before, and a list belongs to the colon before it.
_SENTENCE_END = re.compile(
    r"(?<=[.!?])(?<!e\.g\.|i\.e\.)(?<!\b(?:Mr|Ms|Dr|Nr|Av|ул)\.)\s+|(?<=[。！？])\s*|\n\s*\n|\n(?![ \t]*[a-zа-я])"
)
_LIST = re.compile(r"[:：][ \t]*(?:\n+[ \t]*(?:[-*•]|[0-9]+[.)])[ \t][^\n]*){1,20}")
_WORD = re.compile(r"([\u30a0-\u30ff\u3400-\u9fff]+)|([\uac00-\ud7af]{2})[\uac00-\ud7af]*|([^\W_\u3040-\ud7af]{2,})")


def sentences_of(text: str, labels: Labels) -> Iterator[str]:
    """Those of a part that a person wrote, outside code."""
    prose = prose_of(_own_words(text, labels))
    prose = _LIST.sub(lambda items: items[0].replace("\n", "\0").replace(". ", ".\1"), prose)
    for piece in _SENTENCE_END.split(prose):
        sentence = well_formed(" ".join(piece.replace("\0", " ").replace("\1", " ").split()))
        # A phone number is a sentence, and the number of a list's item is not.
        if any(map(str.isalpha, sentence)) or sum(map(str.isdigit, sentence)) > 3:
            yield sentence if len(sentence) <= _MAX_SENTENCE_CHARS else sentence[:_MAX_SENTENCE_CHARS] + "…"


@lru_cache(maxsize=4096)
def telling_words(sentence: str) -> frozenset[str]:
    """Words are cut to their first letters, which makes most forms of one word equal in any of the languages."""
    common, found = _common_words(), set[str]()
    for unspaced, korean, word in _WORD.findall(sentence.casefold()):
        if unspaced or korean:
            found |= set(map("".join, pairwise(unspaced or korean))) - common
        elif word not in common and not (len(word) == 2 and word.isdigit()):
            found.update([stem[:5] for stem in terms(word)] if word.isascii() else [word[:4]])
    return frozenset(found)


def languages_in(file: str) -> list[dict[str, str]]:
    """The tables of one of this folder's files of words."""
    return list(tomllib.loads(files("keepline.pipeline.session").joinpath(file).read_text(encoding="utf-8")).values())


@cache
def _common_words() -> frozenset[str]:
    return frozenset(word for language in languages_in("rule_words.toml") for word in language["common"].split())


def _own_words(text: str, labels: Labels) -> str:
    """Without what the host put around them. The answer to a tool's question quotes the model, so it does not count."""
    if not labels.tool or reasons.HEADER_ORIGIN in labels.reasons:
        return own_words(text, load_rules()) or text
    text = text.lstrip()
    starts = (pattern.match(text) for pattern, rule in load_rules().result_starts if rule.means == "objection")
    # An objection's pattern ends at the first character that the person wrote.
    return next((text[start.end() - 1 :] for start in starts if start), "")

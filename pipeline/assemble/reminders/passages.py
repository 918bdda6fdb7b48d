"""The passage of a message that says most about some terms."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import NamedTuple

from keepline.pipeline.assemble.layout.gist import SENTENCE_END
from keepline.pipeline.session.statements import Statement, statement_of
from keepline.pipeline.text.plain import plain, stretches
from keepline.pipeline.text.ranking import terms
from keepline.schemas.jsontext import well_formed

# Sizes are estimated from bytes, which is quick and about right for every script.
_BYTES_A_TOKEN = 4.5
_LONGEST_SENTENCE_CHARS = 300
_MOST_LATER = 3


class Passage(NamedTuple):
    # On one line, so that it cannot pass for the line of another message. "…" stands wherever text is left out.
    text: str
    terms: frozenset[str]
    # Those of its sentences that have any of the terms that were looked for.
    matches: list[str]
    # The sentences after it.
    rest: list[str]

    def with_later(self, is_wanted: Callable[[Statement], bool]) -> str:
        """Its text, and the last few of the later sentences that may change what it says."""
        statements = [statement_of(sentence) for sentence in self.rest]
        wanted = {at for at, one in enumerate(statements) if is_wanted(one)}
        # "Sorry, my mistake" goes on in the next sentence.
        wanted |= {at + 1 for at in wanted if statements[at].is_bare_change and at + 1 < len(statements)}
        later = [f"{self.rest[at]} …" if at + 1 < len(self.rest) else self.rest[at] for at in sorted(wanted)]
        return " ".join([self.text, *later[-_MOST_LATER:]])


def passage_of(text: str, worths: Mapping[str, float], most_tokens: int) -> Passage:
    """Whole sentences in a row. `worths` says what each term is worth, and with no term it is the text's start."""
    text, most = well_formed(plain(text)), most_tokens * _BYTES_A_TOKEN
    ends = [0, *(stop.end() for stop in SENTENCE_END.finditer(text)), len(text)]
    whole = filter(None, (" ".join(text[start:end].split()) for start, end in pairwise(ends)))
    sentences = [one[start:end].strip() for one in whole for start, end in stretches(one, _LONGEST_SENTENCE_CHARS)]
    sizes = [len(sentence.encode()) for sentence in sentences]
    found = [worths.keys() & terms(sentence) if worths else set() for sentence in sentences]
    best, first, last = -1.0, 0, 0
    for start in [at for at, own in enumerate(found) if own] or range(len(sentences[:1])):
        end, used = start + 1, sizes[start]
        while end < len(sizes) and (used := used + sizes[end]) <= most:
            end += 1
        worth = round(sum(worths[term] for term in sorted(set().union(*found[start:end]))), 6)
        if worth > best:
            best, first, last = worth, start, end
    while first and sum(sizes[first - 1 : last]) <= most:
        first -= 1
    shown = ["…"] * bool(first) + sentences[first:last] + ["…"] * (last < len(sentences))
    matches = [sentences[at] for at in range(first, last) if found[at]]
    return Passage(" ".join(shown), frozenset().union(*map(terms, sentences[first:last])), matches, sentences[last:])

"""keepline's counts against tiktoken's."""

from random import Random

import pytest

from keepline.loadtest import reference_tokens
from keepline.loadtest.speed.workload import Workload
from keepline.pipeline.text import tokens

pytestmark = pytest.mark.parametrize("vocabulary", ["o200k_base", "cl100k_base"])

# Every class of character that the vocabularies' patterns tell apart. The long s is left out: after an apostrophe,
# tiktoken takes it for the ending "'s" and toktok does not.
PIECES = [*"aAbzZ09 \n\r\t'/._-é日ǅʰЖक\u212a\u0301\u00a0\u2028\x00\x1b😀", "'s", "'LL", "  ", "the", "<|endoftext|>"]


def odd_texts(count):
    random = Random(1)
    return ["".join(random.choices(PIECES, k=random.choice([1, 3, 8, 30, 200]))) for _ in range(count)]


def test_counts_are_tiktokens(vocabulary):
    reference = reference_tokens.encoding(vocabulary)
    results = [message.get("content") or "" for message in Workload.generated(1).script("any").events(200)]
    for text in [*odd_texts(5000), *results, "\n".join(results), "", "half an emoji: \ud83d."]:
        assert tokens.count(text, vocabulary) == len(reference.encode_ordinary(text)), ascii(text[:200])


def test_an_end_is_cut_between_tiktokens_tokens_and_holds_whole_characters(vocabulary):
    reference = reference_tokens.encoding(vocabulary)
    for text in odd_texts(2000):
        ids = reference.encode_ordinary(text)
        if len(ids) > 5 and len(text) <= 36:
            assert tokens.rough_end(text, 5, vocabulary, last=False) == (reference.decode(ids[:5], "ignore"), 5)
            assert tokens.rough_end(text, 5, vocabulary, last=True) == (reference.decode(ids[-5:], "ignore"), 5)


@pytest.mark.parametrize("unit", [" ", "a", "日", "\ud83d"], ids=ascii)
def test_an_endless_run_is_counted_a_little_high(vocabulary, unit):
    exact = len(reference_tokens.encoding(vocabulary).encode_ordinary(unit * 32_768))
    assert tokens.count(unit * 32_768 * 40, vocabulary) == 40 * exact + 39 * 2

"""keepline's counts against those of tiktoken, as it would set itself up after a download."""

import gzip
from functools import cache
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import tiktoken
from tiktoken_ext import openai_public

from keepline.loadtest.speed.workload import Workload
from keepline.pipeline.text import tokens, vocabularies
from keepline.schemas.errors import KeeplineError

pytestmark = pytest.mark.parametrize("vocabulary", ["o200k_base", "cl100k_base"])

# Every class of character that the vocabularies' patterns tell apart.
PIECES = [*"aAbzZ09 \n\r\t'/._-é日ǅʰЖक\u212a\u0301\u00a0\u2028\x00\x1b😀", "'s", "'LL", "  ", "the", "<|endoftext|>"]


def odd_texts(count):
    random = Random(1)
    return ["".join(random.choices(PIECES, k=random.choice([1, 3, 8, 30, 200]))) for _ in range(count)]


@cache
def official(vocabulary):
    def download(_, expected_hash):
        assert expected_hash == vocabularies._SHA256[vocabulary]
        return vocabularies.encoding(vocabulary)._mergeable_ranks

    with patch.object(openai_public, "load_tiktoken_bpe", download):
        return tiktoken.Encoding(**getattr(openai_public, vocabulary)())


def test_counts_are_those_of_the_releases(vocabulary):
    """Tags hold counts for good, so old and new ones must agree."""
    released = {"o200k_base": 295_146, "cl100k_base": 317_408}
    assert sum(tokens.count(text, vocabulary) for text in odd_texts(5000)) == released[vocabulary]


def test_a_vocabulary_with_another_hash_is_refused(vocabulary, tmp_path, monkeypatch):
    (tmp_path / "copy").write_bytes(gzip.compress(b"YQ== 0\n"))
    monkeypatch.setattr(
        vocabularies, "distribution", lambda _: SimpleNamespace(locate_file=lambda _: tmp_path / "copy")
    )
    with pytest.raises(KeeplineError, match=f"is not the {vocabulary} vocabulary"):
        vocabularies.encoding.__wrapped__(vocabulary)


@pytest.mark.slow
def test_counts_are_tiktokens(vocabulary):
    reference = official(vocabulary)
    results = [message.get("content") or "" for message in Workload.generated(1).script("any").events(200)]
    for text in [*odd_texts(5000), *results, "\n".join(results), "", "half an emoji: \ud83d."]:
        assert tokens.count(text, vocabulary) == len(reference.encode_ordinary(text)), ascii(text[:200])


def test_an_end_is_cut_between_tiktokens_tokens_and_holds_whole_characters(vocabulary):
    reference = official(vocabulary)
    for text in odd_texts(2000):
        ids = reference.encode_ordinary(text)
        if len(ids) > 5 and len(text) <= 36:
            assert tokens.rough_end(text, 5, vocabulary, last=False) == (reference.decode(ids[:5], "ignore"), 5)
            assert tokens.rough_end(text, 5, vocabulary, last=True) == (reference.decode(ids[-5:], "ignore"), 5)


@pytest.mark.parametrize("unit", [" ", "a", "日", "\ud83d"], ids=ascii)
def test_an_endless_run_is_counted_a_little_high(vocabulary, unit):
    exact = len(official(vocabulary).encode_ordinary(unit * 32_768))
    assert tokens.count(unit * 32_768 * 40, vocabulary) == 40 * exact + 39 * 2

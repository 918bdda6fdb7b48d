"""Token counts in OpenAI's vocabularies. toktok gives tiktoken's tokens much faster, and downloads nothing."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Literal, Protocol

import toktok

from keepline.schemas.jsontext import well_formed

Vocabulary = Literal["o200k_base", "cl100k_base"]

# Long text is counted in pieces, which bounds the time and memory of one call, even on an endless word.
_PIECE_CHARS = 32_768
_ROUGH_CHARS = 4096
# No token spans a line break and the letter or digit after it, so a cut there leaves the count exact.
_CLEAN_CUT = re.compile(r"\n(?=[A-Za-z0-9])|(?<=[a-z])(?= [A-Za-z])")


class _Tokenizer(Protocol):
    def count(self, text: str, /) -> int: ...

    def encode_ordinary(self, text: str, /) -> list[int]: ...

    def decode_bytes(self, ids: list[int], /) -> bytes: ...


@cache
def _tokenizer(vocabulary: Vocabulary) -> _Tokenizer:
    # toktok's public functions give no ids, and its `batch_count` costs more than counting a short text does.
    tokenizer: _Tokenizer = toktok._encoding(vocabulary)
    return tokenizer


def load() -> None:
    """Pay for the usual vocabulary now, so that the first event does not."""
    _tokenizer("o200k_base")


def count(text: str, vocabulary: Vocabulary = "o200k_base") -> int:
    """Exact for ordinary text; errs high by two tokens for each 32,768 characters without a word or line break."""
    count_piece = _tokenizer(vocabulary).count
    try:
        if len(text) <= _PIECE_CHARS:
            return count_piece(text)
        total, previous, tokens = 0, "", 0
        for piece, cut_cleanly in _pieces(text):
            if piece != previous:
                previous, tokens = piece, count_piece(piece)
            total += tokens if cut_cleanly else tokens + 2
        return total
    except UnicodeEncodeError:
        return count(well_formed(text), vocabulary)


def head(text: str, tokens: int, vocabulary: Vocabulary = "o200k_base") -> str:
    """A start of `text` that is at most `tokens` long, and close to it."""
    return text[: _fitting_length(text, tokens, vocabulary)]


def rough_end(text: str, tokens: int, vocabulary: Vocabulary, *, last: bool) -> tuple[str, int]:
    """The first or the last `tokens` tokens, and how many there were, in one pass. Alone they may count a few more."""
    codec, length, left = _tokenizer(vocabulary), 0, tokens
    while left > 0 and length < len(text):
        size = min(4 * left + 16, _ROUGH_CHARS)
        piece = text[max(len(text) - length - size, 0) : len(text) - length] if last else text[length : length + size]
        ids = codec.encode_ordinary(well_formed(piece))
        if len(ids) > left:
            length += len(codec.decode_bytes(ids[-left:] if last else ids[:left]).decode(errors="ignore"))
            left = 0
        else:
            length, left = length + len(piece), left - len(ids)
    return text[len(text) - length :] if last else text[:length], tokens - left


def _fitting_length(text: str, tokens: int, vocabulary: Vocabulary) -> int:
    if tokens <= 0:
        return 0

    def weight(length: int) -> int:
        return count(well_formed(text[:length]), vocabulary)

    length = min(len(text), tokens * 4)
    used = weight(length)
    for _ in range(3):
        if length == len(text) or used > tokens * 0.95:
            break
        length = min(len(text), length * tokens // max(used, 1))
        used = weight(length)
    while used > tokens:
        length = min(length - 1, int(length * 0.99 * tokens / used))
        used = weight(length)
    return length


def _pieces(text: str) -> Iterator[tuple[str, bool]]:
    start = 0
    while len(text) - start > _PIECE_CHARS:
        limit = start + _PIECE_CHARS
        cut = _CLEAN_CUT.search(text, limit - 4096, limit)
        end = cut.end() if cut else limit
        yield text[start:end], cut is not None
        start = end
    yield text[start:], True

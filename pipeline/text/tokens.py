"""Token counts in OpenAI's vocabularies."""

import re
from collections.abc import Iterator

from keepline.pipeline.text.vocabularies import Vocabulary, encoding
from keepline.schemas.jsontext import well_formed

# Long text is counted in pieces, which bounds the time and memory of one call, even on an endless word.
_PIECE_CHARS = 32_768
_ROUGH_CHARS = 4096
# No token spans a line break and the letter or digit after it, so a cut there leaves the count exact.
_CLEAN_CUT = re.compile(r"\n(?=[A-Za-z0-9])|(?<=[a-z])(?= [A-Za-z])")


def load() -> None:
    """Load the usual vocabulary now, so that the first event does not have to wait for it."""
    encoding("o200k_base")


def count(text: str, vocabulary: Vocabulary = "o200k_base") -> int:
    """Exact for ordinary text; errs high by two tokens for each 32,768 characters without a word or line break."""
    encode = encoding(vocabulary).encode_ordinary
    if len(text) <= _PIECE_CHARS:
        return len(encode(text))
    total, previous, tokens = 0, "", 0
    for piece, cut_cleanly in _pieces(text):
        if piece != previous:
            previous, tokens = piece, len(encode(piece))
        total += tokens if cut_cleanly else tokens + 2
    return total


def rank(word: str) -> int:
    """About how many words are more common. The vocabulary is in order of frequency, and splits only rare words."""
    codec = encoding("o200k_base")
    spellings = (codec.encode_ordinary(well_formed(spelling)) for spelling in (f" {word.lower()}", word.lower()))
    return min(ids[0] + 1 if len(ids) == 1 else codec.n_vocab for ids in spellings)


def head(text: str, tokens: int, vocabulary: Vocabulary = "o200k_base") -> str:
    """A start of `text` that is at most `tokens` long, and close to it."""
    return text[: _fitting_length(text, tokens, vocabulary)]


def rough_end(text: str, tokens: int, vocabulary: Vocabulary, *, last: bool) -> tuple[str, int]:
    """The text of the first or the last `tokens` tokens, and how many tokens that was.

    It encodes the text only once, so it is rough: counted by itself, the result may come to a few tokens more.
    """
    codec, length, left = encoding(vocabulary), 0, tokens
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

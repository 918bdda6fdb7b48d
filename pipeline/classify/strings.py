"""Exact strings: the paths, identifiers, ids and URLs that a model cannot guess once they leave the prompt."""

import re
import string
from collections import Counter

from keepline.pipeline.text.plain import plain, plain_json

MAX_STRINGS = 600
MAX_STRING_CHARS = 200

_EDGE_CHARS = 65_536
_SAMPLES, _SAMPLE_CHARS = 16, 8192

_RUN_BYTES = (string.ascii_letters + string.digits + "_./-").encode()
_ONLY_RUNS = bytes(byte if byte in _RUN_BYTES else 0x20 for byte in range(256))
# Beside digits, separators and humps: six-letter codes, and names of three or more hyphenated words.
is_exact = re.compile(r"[0-9_./]|[a-z][A-Z]|^[A-Z]{6}$|-[a-z]+-[a-z]").search
# What holds characters that would split a run, each behind a cheap test for whether to look at all.
_URL = re.compile(r"https?://[!#-&*-;=?-Z_a-z~]{3,400}")
_ADDRESS = re.compile(r"(?<![\w.+-])[\w.+-]{1,64}+@[\w-]{1,63}+\.[\w.-]{2,100}", re.ASCII)
_WIDE_PATH = re.compile(r"(?<![\w./-])[\w.-]{0,100}+/[\w./-]{1,200}\.[A-Za-z0-9]{1,5}\b")


def exact_strings(text: str, limit: int = MAX_STRINGS) -> list[str]:
    """At most `limit` strings, in order of first occurrence. Of a huge text, both ends and even samples are read."""
    text = (plain_json if text.startswith(("{", "[")) else plain)(_sampled(text))
    runs = text.encode("ascii", "replace").translate(_ONLY_RUNS).decode().split()
    found = [
        run
        for run in dict.fromkeys(runs)
        if 5 < len(run) <= MAX_STRING_CHARS
        # The cheap tests settle most runs.
        and ("." in run or "_" in run or (not (run.isalpha() and run.islower()) and is_exact(run)))
    ]
    if compounds := _compounds(text, limit):
        found = list(dict.fromkeys(found + compounds))
    if len(found) > limit:
        found = _most_telling(found, Counter(runs + compounds), limit)
    return sorted(found, key=text.find) if compounds else found


def _sampled(text: str) -> str:
    middle = len(text) - 2 * _EDGE_CHARS
    if middle <= _SAMPLES * _SAMPLE_CHARS:
        return text
    starts = range(_EDGE_CHARS, len(text) - _EDGE_CHARS - _SAMPLE_CHARS + 1, middle // _SAMPLES)
    # A window's first and last word may be cut in half, and half a string is a wrong string.
    windows = [
        text[:_EDGE_CHARS].rstrip(_RUN_BYTES.decode()),
        *(text[start : start + _SAMPLE_CHARS].strip(_RUN_BYTES.decode()) for start in starts),
        text[-_EDGE_CHARS:].lstrip(_RUN_BYTES.decode()),
    ]
    return " ".join(windows)


def _compounds(text: str, limit: int) -> list[str]:
    found: list[str] = []
    if "://" in text:
        found += (url.rstrip(".,;:!?*") for url in _URL.findall(text))
    if "@" in text:
        found += (address.rstrip(".") for address in _matches_in_words(_ADDRESS, text, "@"))
    if not text.isascii() and "/" in text:
        found += (path for path in _matches_in_words(_WIDE_PATH, text, "/") if not path.isascii())
    return [item for item in dict.fromkeys(found) if len(item) <= MAX_STRING_CHARS][:limit]


def _matches_in_words(pattern: re.Pattern[str], text: str, mark: str) -> list[str]:
    return pattern.findall(" ".join([word for word in text.split() if mark in word]))


def _most_telling(found: list[str], counts: Counter[str], limit: int) -> list[str]:
    """Paths and what recurs come before the rest, and bare numbers last."""

    def worth(item: str) -> int:
        points = min(counts[item], 3)
        if "/" in item:
            points += 3
        has_a_letter = item.lower() != item.upper()
        return points + 2 if has_a_letter else points

    kept = set(sorted(found, key=worth, reverse=True)[:limit])
    return [item for item in found if item in kept]

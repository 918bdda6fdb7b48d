"""Text in a legacy code page, read only where one reading alone makes sense.

A statistical detector always has a best guess, and on JSON with a few accented words it is often wrong. Here a code
page is a candidate only if what it yields could be one language's writing, and two different candidates are a refusal.
"""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial

_PUNCTUATION = set("\xa0–—‘’‚“”„…•·«»‹›€£¥¢©®™°±×÷§¿¡µ½²№")
_NON_ASCII = re.compile("[^\x00-\x7f]+")
_MIXED_SCRIPTS = re.compile("[A-Za-z]{2}[а-яА-Я]|[а-яА-Я][A-Za-z]")
_SYMBOL_IN_WORD = re.compile(r"[^\W\d_][£¥¢©®±×÷§¿¡½”][^\W\d_]|[^\W\d_][‚„]")
_CASE_FLIP = re.compile("[а-я][А-Я]")
# Hebrew in its own code page reads as lower-case Cyrillic without these.
_SURELY_CYRILLIC = re.compile("[А-Яыьэюя]")
_MIN_COMMON_SHARE = 0.9


def legacy_code_page(data: bytes) -> str | None:
    """None if no code page fits, or if two fit and disagree."""
    if _is_damaged_utf8(data):
        return None
    readings: dict[str, str] = {}
    for code_page, is_plausible in _CODE_PAGES.items():
        try:
            text = data.decode(code_page)
        except UnicodeDecodeError:
            continue
        if is_plausible(text, _NON_ASCII.findall(text)):
            readings.setdefault(text, code_page)
    return readings.popitem()[1] if len(readings) == 1 else None


def _is_damaged_utf8(data: bytes) -> bool:
    characters = "".join(_NON_ASCII.findall(data.decode("utf-8", "replace")))
    return characters.count("\ufffd") <= len(characters) / 2


def _letters(runs: list[str]) -> set[str]:
    return set("".join(set("".join(runs)) - _PUNCTUATION).lower())


def _is_latin(alphabets: str, text: str, runs: list[str]) -> bool:
    letters = _letters(runs)
    in_one_alphabet = any(letters <= set(alphabet) for alphabet in alphabets.split())
    return in_one_alphabet and not _SYMBOL_IN_WORD.search(text) and all(len(_letters([run])) <= 4 for run in set(runs))


def _is_cyrillic(text: str, runs: list[str]) -> bool:
    in_alphabet = _letters(runs) <= set("абвгдеёжзийклмнопрстуфхцчшщъыьэюяіїєґ")
    has_words = any(len(run) > 2 for run in runs) and bool(_SURELY_CYRILLIC.search(text))
    return in_alphabet and has_words and not _MIXED_SCRIPTS.search(text) and not _CASE_FLIP.search(text)


def _is_east_asian(code_page: str, common: tuple[tuple[int, int], ...], text: str, runs: list[str]) -> bool:
    """Each standard puts punctuation and the characters of everyday use in ranges of their own."""
    counts = Counter("".join(runs))
    codes = {character: int.from_bytes(character.encode(code_page, "replace")) for character in counts}
    usual = sum(n for character, n in counts.items() if any(low <= codes[character] <= high for low, high in common))
    return usual >= _MIN_COMMON_SHARE * counts.total() and counts.total() >= 1.5 * len(runs)


_CODE_PAGES: dict[str, Callable[[str, list[str]], bool]] = {
    "cp1252": partial(_is_latin, "àâçéèêëîïôùûüœäöß áéíóúñüºª àáâãçéêíóôõúºª àèéìòù åäöæøé"),
    "cp1250": partial(_is_latin, "ąćęłńóśźż áčďéěíňóřšťúůýžäľô áéíóöőúüű čćđšž ăâîşţ"),
    "cp1251": _is_cyrillic,
    "gbk": partial(_is_east_asian, "gb2312", ((0xA1A1, 0xA3FE), (0xB0A1, 0xD7F9))),
    "big5": partial(_is_east_asian, "big5", ((0xA140, 0xC67E),)),
    "cp932": partial(_is_east_asian, "cp932", ((0x8140, 0x8396), (0x889F, 0x9872))),
    "cp949": partial(_is_east_asian, "euc_kr", ((0xA1A1, 0xA3FE), (0xB0A1, 0xC8FE))),
}

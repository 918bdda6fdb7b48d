"""Names: the paths, identifiers and addresses of a session, scored by how likely the agent is to need each again."""

import re
from collections import Counter
from collections.abc import Container
from itertools import filterfalse

import msgspec

from keepline.pipeline.classify.strings import is_exact
from keepline.pipeline.text import tokens
from keepline.schemas.records import Part

# Past the limit, the weakest quarter is forgotten.
MAX_NAMES = 4000
_SPAN_EVENTS = 32
# How much a mention says of a string's next use, by where it stands.
_IN_CALL, _IN_TEXT_OR_FILE, _IN_OTHER_RESULT = 3.0, 1.0, 0.5
_HALF_LIFE_TURNS = 60
# Scores are scaled down after this many, long before a float would overflow.
_MOST_HALF_LIVES = 100
# One string among hundreds is a little less likely to be needed than one among a few.
_FEW_STRINGS, _CROWDING = 30, 0.2
# A path leads to everything in its file, and cannot be guessed.
_PATH_BONUS = 2.0
# What a string's line adds to its tokens, on average.
_SHARE_OF_A_REF = 0.5
# Words with hyphens or slashes between them, as in "before/after", are more often prose than a branch or a folder.
_PROSE_DISCOUNT = 0.3
_MAY_BE_PROSE = re.compile(r"[A-Za-z]+(?:[-/][A-Za-z]+)+").fullmatch
_AFTER_A_BACKSLASH = re.compile(r"\\([nrt][^\\]{3})").findall
_IS_A_MEASUREMENT = re.compile(r"[0-9]{1,4}\.[0-9]+[a-zA-Z]{1,3}|[0-9]\.[0-9]+|[0-9]+(?:ms|ns|us)").fullmatch
# What a model would never look up, because it means nothing later or is plain from any code around it.
_IS_NOISE = re.compile(
    r"""(?x) [0-9]*[_./-]+                    # a ruled line, or a line's number before a comment
    | [0-9]{2,3}-[0-9]{3}                     # a range of lines
    | 0x[0-9a-f]{9,16}                        # an address in memory
    | [-dl][-r][-w][-x][-r][-rwx]*            # a file's permissions
    | [0-9]{1,3}k?-[a-z]{3,} | [A-Z][a-z]+    # prose
    | [a-z]?\.[A-Z][a-z]+                     # a plain method of a variable with no name to speak of
    | \.\.\.\w+ | [0-9-]{10}T[0-9]{2}         # a piece of a signature, or of a time
    """
).fullmatch
# A closing tag and the seconds of a time are told by what stands before them.
_TAGS_AND_SECONDS = re.compile(r"(?:<(?=/)|:[0-9]{2}:)([/0-9][\w.-]{5,40})").findall
# In the lines around a hit, grep joins the line's number to the path with hyphens.
_GREP_HIT = re.compile(r"(.+?\.[a-z]{1,4})-[0-9]{1,6}-").match


class Names(msgspec.Struct, array_like=True):
    # Each name's worth for each of its tokens. Old mentions do not fade: new ones count for more, which gives the same
    # order and touches only the names that an item has.
    worth: dict[str, float] = {}
    # The tokens that each takes in a list, and the position of the latest event that holds it.
    tokens: dict[str, int] = {}
    holders: dict[str, int] = {}
    # The turn in which a mention counted for exactly its weight.
    turn: int = 0

    def note(self, part: Part, text: str, position: int, turn: int) -> None:
        """`text` is given for a result."""
        if not (names := _cleaned(part.strings, text)):
            return
        if len(self.worth) > MAX_NAMES or turn - self.turn > _MOST_HALF_LIVES * _HALF_LIFE_TURNS:
            self._forget_the_weakest(position, turn)
        weight = _weight(part) * _growth(turn - self.turn) * min(1.0, _FEW_STRINGS / len(names)) ** _CROWDING
        worth, costs = self.worth, self.tokens
        for name in names:
            if name not in costs:
                worth[name], costs[name] = 0.0, tokens.count(" " + name)
            is_path = "/" in name and "." in name[-6:-1]
            factor = _PATH_BONUS if is_path else _PROSE_DISCOUNT if _MAY_BE_PROSE(name) else 1
            worth[name] += weight * factor / (costs[name] + _SHARE_OF_A_REF)
        self.holders.update(dict.fromkeys(names, position))

    def best_first(self, but: Container[str] = ()) -> list[str]:
        return sorted(filterfalse(but.__contains__, self.worth), key=self.worth.__getitem__, reverse=True)

    def _forget_the_weakest(self, position: int, turn: int) -> None:
        """Each span of events keeps its best, and an older span keeps fewer.

        The newest names score highest, but a large prompt shows those anyway, and needs the older ones.
        """
        ranks, order = Counter[int](), dict[str, int]()
        for name in self.best_first():
            span = self.holders[name] // _SPAN_EVENTS
            ranks[span] += 1
            order[name] = ranks[span] * (1 + position // _SPAN_EVENTS - span)
        # They stay in the order of their worth, which makes the next sort quick.
        kept = list(filter(set(sorted(order, key=order.__getitem__)[: MAX_NAMES * 3 // 4]).__contains__, order))
        fade = _growth(self.turn - turn)
        self.worth, self.turn = {name: self.worth[name] * fade for name in kept}, turn
        self.tokens = {name: self.tokens[name] for name in kept}
        self.holders = {name: self.holders[name] for name in kept}


def _cleaned(strings: str, text: str) -> list[str]:
    """A tag's strings without noise, a sentence's last word, pieces of addresses, and the `n` of an escaped line break.

    `text` is given for a result, and of that the timings and sizes go too.
    """
    found, escaped_starts, pieces = [], set(_AFTER_A_BACKSLASH(text)), set(_TAGS_AND_SECONDS(text))
    addresses = " ".join([string for string in strings.split() if "://" in string]) if "://" in strings else ""
    is_diff = "+++ b/" in text
    for string in strings.split():
        if string in pieces or ("/" in string and "://" not in string and string.rstrip(".") in addresses):
            continue
        # Looking up its start first spares most strings a search of the whole text.
        if string[:4] in escaped_starts and f"\\{string}" in text:
            string = string[1:]
        if is_diff and string.startswith(("a/", "b/")):
            string = string[2:]
        elif "-" in string and (hit := _GREP_HIT(string)) and f"{hit[1]}:" in text:
            string = hit[1]
        if string[-1] in ".-" or string[0] == "-":
            string = string.rstrip(".-")
            if len(string) < 6 or not is_exact(string):
                continue
        if not _IS_NOISE(string) and not (text and string[0].isdigit() and _IS_A_MEASUREMENT(string)):
            found.append(string)
    return list(dict.fromkeys(found))


def _growth(turns: int) -> float:
    return float(2 ** (turns / _HALF_LIFE_TURNS))


def _weight(part: Part) -> float:
    if part.kind == "call":
        return _IN_CALL
    return _IN_TEXT_OR_FILE if part.kind != "result" or part.labels.shows_file else _IN_OTHER_RESULT

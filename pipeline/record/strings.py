"""The exact strings that the record remembers, scored by how likely the agent is to need each again."""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import msgspec

from keepline.schemas.records import Labels, PartKind

# How much a mention says of a string's next use, by where it stands.
_IN_CALL, _IN_TEXT_OR_FILE, _IN_OTHER_RESULT = 3.0, 1.0, 0.5
_HALF_LIFE_TURNS = 60
# One string among hundreds is a little less likely to be needed than one among a few.
_FEW_STRINGS, _CROWDING = 30, 0.2
# A path leads to everything in its file, and cannot be guessed.
_PATH_BONUS = 3.0
# What a string's line adds to its tokens, on average.
_SHARE_OF_A_REF = 0.5
_IS_EXACT = re.compile(r"[0-9_./]|[a-z][A-Z]|^[A-Z]{6}$|-[a-z]+-[a-z]").search
_IS_A_MEASUREMENT = re.compile(r"[0-9]{1,4}\.[0-9]+[a-zA-Z]{1,3}|[0-9]\.[0-9]+|[0-9]+(?:ms|ns|us)").fullmatch


class Mention(NamedTuple):
    """The strings of one part."""

    strings: list[str]
    position: int
    turn: int
    kind: PartKind
    labels: Labels


class StringScores(msgspec.Struct, array_like=True):
    """Columns, packed because a thousand views may be in memory. The hidden strings come first, best first."""

    strings: str = ""
    scores: bytes = b""
    # The latest event that holds each.
    holders: bytes = b""
    # The tokens that each takes in a list; 0 until it is first hidden.
    costs: bytes = b""
    hidden: int = 0
    turn: int = 0

    def note(self, mentions: Iterable[Mention], turn: int) -> None:
        """A mention counts for less with every turn since."""
        strings, fade = self.strings.split(), _fading(turn - self.turn)
        places = dict(zip(strings, range(len(strings)), strict=True))
        scores, holders = [score * fade for score in array("d", self.scores)], array("Q", self.holders)
        for mention in mentions:
            if mentioned := mention.strings:
                weight = _weight(mention) * _fading(turn - mention.turn)
                weight *= min(1.0, _FEW_STRINGS / len(mentioned)) ** _CROWDING
                for string in mentioned:
                    at = places.setdefault(string, len(scores))
                    if at == len(scores):
                        scores.append(weight)
                        holders.append(mention.position)
                    else:
                        scores[at] += weight
                        holders[at] = mention.position
        self.strings, self.scores, self.holders = " ".join(places), array("d", scores).tobytes(), holders.tobytes()
        self.costs, self.turn = self.costs.ljust(2 * len(scores), b"\0"), turn

    def rank(self, most_hidden: int, visible: set[str], count: Callable[[str], int]) -> None:
        """Order the hidden strings by their worth for their tokens, and forget the weakest.

        Visible ones are all kept, for when they leave. The budget bounds them.
        """
        strings, scores = self.strings.split(), array("d", self.scores).tolist()
        holders, costs = array("Q", self.holders).tolist(), array("H", self.costs).tolist()
        worth, shown, hidden = scores.copy(), [], []
        for at, string in enumerate(strings):
            if string in visible:
                shown.append(at)
            else:
                hidden.append(at)
                if "/" in string and "." in string[-6:-1]:
                    worth[at] *= _PATH_BONUS
        hidden = sorted(hidden, key=worth.__getitem__, reverse=True)[:most_hidden]
        for at in hidden:
            cost = costs[at] = costs[at] or count(" " + strings[at])
            worth[at] /= cost + _SHARE_OF_A_REF
        hidden.sort(key=worth.__getitem__, reverse=True)
        kept, self.hidden = hidden + shown, len(hidden)
        self.strings = " ".join([strings[at] for at in kept])
        self.scores = array("d", [scores[at] for at in kept]).tobytes()
        self.holders = array("Q", [holders[at] for at in kept]).tobytes()
        self.costs = array("H", [costs[at] for at in kept]).tobytes()

    def best_hidden(self) -> Iterator[tuple[str, int, int]]:
        """Each with its holder and its tokens."""
        strings = self.strings.split(maxsplit=self.hidden)[: self.hidden]
        return zip(strings, array("Q", self.holders), array("H", self.costs), strict=False)


def cleaned(strings: str, text: str) -> list[str]:
    """A tag's strings without a sentence's last word, pieces of addresses, and the `n` of an escaped line break.

    `text` is given for a result, and of that the timings and sizes go too.
    """
    found, has_escapes = [], "\\" in text
    addresses = " ".join([string for string in strings.split() if "://" in string]) if "://" in strings else ""
    for string in strings.split():
        if "/" in string and "://" not in string and string.rstrip(".") in addresses:
            continue
        if has_escapes and string[0] in "nrt" and f"\\{string}" in text:
            string = string[1:]
        if string[-1] in ".-" or string[0] == "-":
            string = string.rstrip(".-")
            if len(string) < 6 or not _IS_EXACT(string):
                continue
        if not (text and string[0].isdigit() and _IS_A_MEASUREMENT(string)):
            found.append(string)
    return found


def _fading(turns: int) -> float:
    return float(0.5 ** (turns / _HALF_LIFE_TURNS))


def _weight(mention: Mention) -> float:
    if mention.kind == "call":
        return _IN_CALL
    return _IN_TEXT_OR_FILE if mention.kind != "result" or mention.labels.shows_file else _IN_OTHER_RESULT

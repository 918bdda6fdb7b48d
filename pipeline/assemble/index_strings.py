"""The exact strings that the index remembers, scored by how likely the agent is to need each again."""

from array import array
from collections.abc import Iterable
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


class Mention(NamedTuple):
    """The strings of one part."""

    strings: str
    position: int
    turn: int
    kind: PartKind
    labels: Labels


class Candidate(NamedTuple):
    string: str
    worth: float
    holder: int


class StringScores(msgspec.Struct, array_like=True):
    """Three columns, packed because a thousand views may be in memory."""

    strings: str = ""
    scores: bytes = b""
    # The latest event that holds each.
    holders: bytes = b""
    turn: int = 0

    def note(self, mentions: Iterable[Mention], turn: int) -> None:
        """A mention counts for less with every turn since."""
        known, fade = self.strings.split(), _fading(turn - self.turn)
        scores = dict(zip(known, [score * fade for score in array("d", self.scores)], strict=True))
        holders = dict(zip(known, array("Q", self.holders), strict=True))
        score_of = scores.get
        for mention in mentions:
            if strings := mention.strings.split():
                weight = _weight(mention) * _fading(turn - mention.turn)
                weight *= min(1.0, _FEW_STRINGS / len(strings)) ** _CROWDING
                for string in strings:
                    scores[string] = score_of(string, 0.0) + weight
                holders.update(dict.fromkeys(strings, mention.position))
        self.turn = turn
        self._pack(scores, scores.values(), holders.values())

    def forget_weakest(self, most_hidden: int, visible: set[str]) -> None:
        """Visible strings are all kept, for when they leave. The budget bounds them."""
        strings, scores, holders = self.strings.split(), array("d", self.scores), array("Q", self.holders)
        hidden = [at for at, string in enumerate(strings) if string not in visible]
        if len(hidden) > most_hidden:
            hidden.sort(key=lambda at: _worth(strings[at], scores[at]), reverse=True)
            kept = sorted(set(range(len(strings))).difference(hidden[most_hidden:]))
            self._pack([strings[at] for at in kept], [scores[at] for at in kept], [holders[at] for at in kept])

    def hidden(self, visible: set[str]) -> list[Candidate]:
        columns = zip(self.strings.split(), array("d", self.scores), array("Q", self.holders), strict=True)
        return [Candidate(one, _worth(one, score), holder) for one, score, holder in columns if one not in visible]

    def _pack(self, strings: Iterable[str], scores: Iterable[float], holders: Iterable[int]) -> None:
        self.strings = " ".join(strings)
        self.scores, self.holders = array("d", scores).tobytes(), array("Q", holders).tobytes()


def _fading(turns: int) -> float:
    return float(0.5 ** (turns / _HALF_LIFE_TURNS))


def _weight(mention: Mention) -> float:
    if mention.kind == "call":
        return _IN_CALL
    return _IN_TEXT_OR_FILE if mention.kind != "result" or mention.labels.shows_file else _IN_OTHER_RESULT


def _worth(string: str, score: float) -> float:
    return score * _PATH_BONUS if "/" in string and "." in string[-6:-1] else score

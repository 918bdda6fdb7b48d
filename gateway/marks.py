"""Recognising the session that an edited history has left behind. No I/O.

A history that names no session, and has been edited, has no proof for its old session and begins a new one. In a space
the old one would go on offering what the host has removed. So each reply leaves a few *marks* in its session's path:
short hashes of the reply and of the message before it, of which an edit seldom changes all.

Marks are no proof, so they never open a session to a request. They only take one out of its space's reach, and its own
next request brings it back.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from keepline.client.sync.echoes import strings_in
from keepline.client.sync.matching import HandedPiece
from keepline.schemas import jsontext

_PREFIX, _HASH_CHARS = "~", 12
_MARKS_A_REPLY = 4
# A session keeps the marks of its first reply and of its newest, and so many of a history's replies are looked up.
_REPLIES_KEPT, _FIRST_ASKED, _NEWEST_ASKED = 5, 2, 12
# Two conversations hardly get the same reply of this length.
_LONG_REPLY_CHARS = 80
_EDGE_CHARS, _STRETCH_CHARS, _MOST_STRETCHES = 12, 8, 256


class MarkedReply(NamedTuple):
    """A reply of the model, with the message that it answered."""

    # The first two need the reply unchanged, and the others one end of the message.
    marks: tuple[str, ...]
    texts: tuple[str, str]

    @classmethod
    def of(cls, circle: str, before: Sequence[HandedPiece], reply: HandedPiece) -> "MarkedReply":
        before = [piece for piece in before if not piece.gist.is_system]
        asked, name = "".join(map(_text, before[-1:])), reply.names[0]
        is_long = sum(len(gist.said) for gist in reply.gists) >= _LONG_REPLY_CHARS
        facts = (
            ["after", name, [piece.names[0] for piece in before[-1:]]],
            ["reply", name, None if is_long else len(before)],
            ["start", asked[:_EDGE_CHARS], len(before)],
            ["end", asked[-_EDGE_CHARS:], len(before)],
        )
        hashes = (hashlib.sha256(jsontext.dumps([circle, fact])).hexdigest() for fact in facts)
        return cls(tuple(_PREFIX + one[:_HASH_CHARS] for one in hashes), (asked, _text(reply)))


class Suspect(NamedTuple):
    """A session that has some of a history's marks."""

    name: str
    marks: list[str]
    replies: list[MarkedReply]

    def likeness(self, messages: Iterable[Any]) -> float:
        """From 0 to 1, given some of the session's messages. It is 0 if the marks look like chance."""
        held = "\n".join(text for message in messages for text in strings_in(message))
        texts = [text for reply in self.replies for text in reply.texts]
        stretches = [
            text[at : at + _STRETCH_CHARS]
            for text in texts
            for at in range(0, len(text), max(_STRETCH_CHARS, len(text) * len(texts) // _MOST_STRETCHES))
        ]
        share = sum(stretch in held for stretch in stretches) / max(len(stretches), 1)
        has_a_reply = any(mark in self.marks for reply in self.replies for mark in reply.marks[:2])
        return share if has_a_reply or share >= 0.5 else 0.0


def replies_in(circle: str, pieces: Sequence[HandedPiece]) -> list[MarkedReply]:
    turns = [n for n, piece in enumerate(pieces) if piece.gist.is_turn]
    asked = sorted({*turns[:_FIRST_ASKED], *turns[-_NEWEST_ASKED:]})
    return [MarkedReply.of(circle, pieces[:n], pieces[n]) for n in asked]


def suspects(replies: Sequence[MarkedReply], found: Mapping[str, Sequence[str]]) -> list[Suspect]:
    """Given the sessions that have each mark: those that have the most."""
    by_name: dict[str, Suspect] = {}
    for reply in replies:
        for name in {name for mark in reply.marks for name in found.get(mark, ())}:
            suspect = by_name.setdefault(name, Suspect(name, [], []))
            suspect.marks.extend(mark for mark in reply.marks if name in found.get(mark, ()))
            suspect.replies.append(reply)
    most = max((len(one.marks) for one in by_name.values()), default=0)
    return [one for one in by_name.values() if len(one.marks) == most]


def is_mark(key: str) -> bool:
    return key.startswith(_PREFIX)


def kept(marks: Sequence[str], room: int) -> list[str]:
    """Those of the first reply and of the newest that fit in so many characters of a path."""
    distinct = list(dict.fromkeys(marks))
    most = min(_MARKS_A_REPLY * _REPLIES_KEPT, max(room, 0) // (len(_PREFIX) + _HASH_CHARS + 1))
    first = min(_MARKS_A_REPLY, most // 2)
    return distinct if len(distinct) <= most else [*distinct[:first], *distinct[len(distinct) - most + first :]]


def _text(piece: HandedPiece) -> str:
    return "\n".join(text for one in piece.messages for text in strings_in(jsontext.loads_trusted(one.body)))

"""The proof that a request which names no session goes on in one. No I/O.

A session's *path* is a few keys. Each is a hash of a whole history from which the session may go on: that of its last
request, and that with the reply as the host was shown it. A request may join the session if the start of its own
history has one of those hashes. It then gives the session a new path, so a second conversation that shared that start
no longer finds it, and the two part.

An id that nobody could guess, in a reply that came through this session, proves more: that the history is this very
conversation. So some keys cover the history from such a reply on, and what comes before it may then lack things or
have other system text.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

from keepline.client.sync.echoes import keys_of_reply, texts_of
from keepline.client.sync.fingerprints import fingerprint_of
from keepline.client.sync.matching import Handed, HandedPiece
from keepline.client.sync.synchronizer import Parted, Terms
from keepline.gateway import marks
from keepline.schemas import jsontext
from keepline.schemas.limits import MAX_HEADER_BYTES

# A session's last request is looked for among so many of a history's last turns, and of its last pieces.
_TURNS_SEARCHED, _PIECES_SEARCHED = 8, 4
_IDS_SEARCHED = 3
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*$\n?", re.MULTILINE)
# A path may also get the key by which a follow-up finds its reply.
_LONGEST_PATH = MAX_HEADER_BYTES - 64
_SHORTEST_RANDOM_ID, _FEWEST_DISTINCT_CHARACTERS = 12, 6


class Clue(NamedTuple):
    """A key under which a history may find its session."""

    key: str
    # The more of the history it covers, the better.
    rank: tuple[float, int]
    # For a key that begins at an id: the index of that piece, and the number of messages up to the key's end.
    since: int | None = None
    known: int = 0


class Path:
    """Of one request. Several conversations may share a `circle`, which keeps them apart from all others."""

    def __init__(self, pieces: Sequence[HandedPiece], circle: str, leaves_marks: bool = False) -> None:
        self._pieces, self._circle, self._leaves_marks = pieces, circle, leaves_marks
        # The session's marks so far, and those with which a new session begins.
        self._marks: list[str] = []
        self._inherited: list[str] = []
        self._names = [_name(piece) for piece in pieces]
        self._hashes = list(accumulate(self._names, _extended, initial=circle))
        self._turns = [n for n, piece in enumerate(pieces) if piece.gist.is_turn]
        # The newest piece whose id the session has vouched for.
        self._proven_at: int | None = None
        self.clues = sorted(self._clues(), key=lambda clue: clue.rank, reverse=True)

    @property
    def reservation(self) -> str:
        """The path of a session that has no message yet, and may take only a history of this circle."""
        return _key("reserved", self._circle)

    def marked_replies(self) -> list[marks.MarkedReply]:
        return marks.replies_in(self._circle, self._pieces) if self._leaves_marks else []

    def inherit(self, given: list[str]) -> None:
        self._inherited = given

    def sessions_among(self, found: Mapping[str, Sequence[str]]) -> list[str]:
        """Given the sessions that have each of its keys: those that the history may go on in, the likeliest first."""
        holders: dict[int | None, set[str]] = {}
        for clue in self.clues:
            holders.setdefault(clue.since, set()).update(found.get(clue.key, ()))
        # An id that two sessions know was not drawn by chance.
        usable = (clue for clue in self.clues if clue.since is None or len(holders[clue.since]) == 1)
        return list(dict.fromkeys(name for clue in usable for name in found.get(clue.key, ())))

    def terms(self, path: str, is_empty: bool) -> Terms:
        """The terms on which the history goes on in a session with this path. Raises `Parted` if it does not."""
        keys = set(path.split())
        found = [clue for clue in self.clues if clue.key in keys]
        if not found and not (is_empty and path in ("", self.reservation)):
            raise Parted
        by_id = [clue for clue in found if clue.since is not None]
        self._proven_at = max((clue.since or 0 for clue in by_id), default=None)
        own = [_key("open", self._hashes[-1]), *self._id_keys(self._pieces, self._names, self._proven_at)]
        is_exact = len(by_id) < len(found) or not found
        self._marks = [*filter(marks.is_mark, path.split())] or self._inherited
        return Terms(self._joined(own), bool(by_id), 0 if is_exact else max(clue.known for clue in by_id))

    def after(self, reply: Sequence[Handed]) -> str:
        """The session's path once it has the reply, which is given as the host was shown it."""
        # A host that never got the reply asks again. A first request that comes again is more likely a stranger's.
        keys = [_key("answered", self._hashes[-1])] if self._turns else []
        keys += self._id_keys(self._pieces, self._names, self._proven_at)
        if not reply:
            return self._joined(keys)
        for kind, length, left_out in self._ways_to_go_on():
            before = [n for n in range(length) if n not in left_out]
            # If the history ended with a turn, the host sees the reply as more of that.
            joined = self._pieces[length].messages if length < len(self._pieces) else ()
            last = HandedPiece.of(0, [*joined, *reply])
            start = min(left_out, default=length)
            for name in keys_of_reply(last.gists) or last.names[:1]:
                names = [*(self._names[n] for n in before), name]
                keys.append(_key(kind, _hash(names[start:], self._hashes[start])))
                # Some hosts drop the reply's own id, so the older proof goes on beside it.
                keys += self._id_keys([*(self._pieces[n] for n in before), last], names, self._proven_at)
                keys += self._id_keys([last], [name], 0 if _random_id(last) else None)
        if not self._leaves_marks:
            return self._joined(keys)
        return self._joined(keys, marks.MarkedReply.of(self._circle, self._pieces, HandedPiece.of(0, reply)).marks)

    def _joined(self, keys: Sequence[str], new_marks: Sequence[str] = ()) -> str:
        path = " ".join(dict.fromkeys(keys))
        return " ".join([path, *marks.kept([*self._marks, *new_marks], _LONGEST_PATH - len(path))]).strip()

    def _ways_to_go_on(self) -> Iterator[tuple[str, int, Sequence[int]]]:
        """The next history has this one whole, or lacks a note that the host added to this request alone."""
        pieces, length = self._pieces, len(self._pieces)
        if pieces[-1].gist.is_turn:
            yield "open", length - 1, ()
            return
        yield "open", length, ()
        since_turn = range(self._turns[-1] + 1 if self._turns else 0, length)
        for notes in ([length - 1], [length - 2], [length - 2, length - 1]):
            are_notes = all(n in since_turn and n and not pieces[n].gist.answers for n in notes)
            if are_notes and any(n not in notes and not pieces[n].gist.is_system for n in since_turn):
                yield "noted", length, notes

    def _clues(self) -> Iterator[Clue]:
        pieces, turns = self._pieces, self._turns[-_TURNS_SEARCHED:]
        ends = {*range(len(pieces), len(pieces) - _PIECES_SEARCHED, -1), *turns, *(n + 1 for n in turns)}
        with_ids = list(islice((n for n in reversed(self._turns) if _random_id(pieces[n])), _IDS_SEARCHED))
        by_id = {since: self._id_hashes(pieces, self._names, since) for since in with_ids}
        for end in (end for end in ends if end > 0):
            yield Clue(_key("open", self._hashes[end]), (end, 2))
            yield Clue(_key("noted", self._hashes[end]), (end, 0))
            # A session that waits for this request is a better match than one that has answered it.
            before = max((n for n in turns if n < end), default=0)
            yield Clue(_key("answered", self._hashes[end]), (before + 0.5, 0))
            known = pieces[end - 1].start + len(pieces[end - 1].messages)
            for since in (since for since in with_ids if since < end):
                # A session that has the whole history up to its last turn is a better match.
                yield Clue(_key("id", by_id[since][end - since]), (min(end, turns[-1] + 1), 1), since, known)

    def _id_keys(self, pieces: Sequence[HandedPiece], names: Sequence[str], since: int | None) -> list[str]:
        return [] if since is None else [_key("id", self._id_hashes(pieces, names, since)[-1])]

    def _id_hashes(self, pieces: Sequence[HandedPiece], names: Sequence[str], since: int) -> list[str]:
        """A turn's name leaves out the ids of its Responses items, so the proof itself comes first."""
        hashes = [_hash([self._circle, _random_id(pieces[since])], "id")]
        for piece, name in zip(pieces[since:], names[since:], strict=True):
            hashes.append(hashes[-1] if piece.gist.is_system else _extended(hashes[-1], name))
        return hashes


def is_random(identifier: str) -> bool:
    """Whether its last part looks drawn by chance, unlike a counter, a time or a word. In doubt it is not."""
    tail = re.split(r"[_.:]", identifier)[-1].replace("-", "")
    kinds = [(character.isdigit(), character.isupper()) for character in tail]
    changes = sum(one != other for one, other in pairwise(kinds))
    # Words change case twice for each capital, and a counter is padded with one character.
    is_mixed = changes >= (2 if re.search("[0-9]", tail) else len(tail) // 3)
    is_varied = len(set(tail)) >= _FEWEST_DISTINCT_CHARACTERS and not re.search(r"(.)\1{4}", tail)
    return len(tail) >= _SHORTEST_RANDOM_ID and is_mixed and is_varied


def _random_id(piece: HandedPiece) -> str:
    """A call's id before an item's, since hosts must keep the first and may drop the second."""
    gists = piece.gists[::-1]
    ids = [*(call.id for gist in gists for call in gist.calls), *(gist.item for gist in gists)]
    return next(filter(is_random, ids), "")


def _name(piece: HandedPiece) -> str:
    """System text is taken without its dates and its billing line."""
    if not piece.gist.is_system:
        return piece.names[0]
    message = piece.messages[0]
    if b"x-anthropic-billing-header:" not in message.body:
        return message.fingerprint.digest
    text = "\n".join(texts_of(jsontext.loads_trusted(message.body).get("content")))
    return fingerprint_of({"role": "system", "content": _BILLING_LINE.sub("", text)}).digest


def _extended(start: str, name: str) -> str:
    return hashlib.sha256(f"{start} {name}".encode(errors="surrogatepass")).hexdigest()


def _hash(names: Sequence[str], start: str) -> str:
    for name in names:
        start = _extended(start, name)
    return start


def _key(kind: str, history: str) -> str:
    return _extended(kind, history)[:24]

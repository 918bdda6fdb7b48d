"""Which of a branch's messages a host's history still holds. No I/O.

Both are cut into pieces: a turn of the model, which may be several messages, or any other message. A wrong pairing of
two equal pieces costs only room in the log.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from msgspec import Struct

from keepline.client.sync.echoes import Gist, Label, groups_of, key_of, rest_of
from keepline.client.sync.fingerprints import Fingerprint
from keepline.client.sync.tree import Slot, StoredMessage

# Past a difference, so many of the history's pieces are looked for, each in so many places at either end of the branch.
_LOOK_AHEAD, _PLACES_TRIED = 8, 16
# A run of equal pieces this long is no chance.
_LONG_RUN = 16
_LONGEST_SPLIT = 256


class Handed(Struct, frozen=True, gc=False):
    """A message as the host handed it over. Each request makes thousands, which the collector need not look at."""

    body: bytes
    fingerprint: Fingerprint
    gist: Gist


class HandedPiece(Struct, frozen=True, gc=False):
    # Its index in the history.
    start: int
    messages: Sequence[Handed]
    # Its key, or its digest if it says nothing. Then the digest of a single message.
    names: tuple[str, ...]

    @classmethod
    def of(cls, start: int, messages: Sequence[Handed]) -> "HandedPiece":
        digest = messages[-1].fingerprint.digest
        if len(messages) == 1 and (key := messages[0].gist.key):
            return cls(start, messages, (key, digest))
        return cls(start, messages, (key_of([message.gist for message in messages]) or digest,))

    @property
    def gist(self) -> Gist:
        return self.messages[0].gist

    @property
    def has_reference(self) -> bool:
        """Some of it only names an item that the provider keeps."""
        return any(message.gist.is_reference for message in self.messages)

    @property
    def is_own_turn(self) -> bool:
        """It is a turn of the model's, of which the host has the content."""
        return self.gist.is_turn and not self.has_reference

    @property
    def span(self) -> range:
        return range(self.start, self.start + len(self.messages))

    @property
    def gists(self) -> list[Gist]:
        return [message.gist for message in self.messages]


class StoredPiece(Struct, gc=False):
    # Indexes in the branch: of what the host was shown, and of the recall rounds that went with it.
    shown: list[int]
    hidden: list[int]
    # The last message that was shown.
    last: StoredMessage

    @property
    def label(self) -> Label:
        return self.last.label

    @property
    def start(self) -> int:
        return min(self.shown[:1] + self.hidden[:1])

    @property
    def end(self) -> int:
        return max(self.shown[-1:] + self.hidden[-1:]) + 1

    @property
    def names(self) -> tuple[str, ...]:
        keys = self.label.keys
        return keys if keys and len(self.shown) > 1 else (*keys, self.last.fingerprint.digest)


class Pair(Struct, frozen=True, order=True, gc=False):
    stored: int
    # For a stored piece that is only kept: the first handed piece that comes after it.
    handed: int
    is_kept: bool = False


@dataclass
class History:
    messages: Sequence[Handed]
    # The indexes of the messages that a summary takes.
    summary: range | None = None
    keep_trimmed: bool = False
    # False where the session may be a stranger's whose words happen to be the same so far.
    is_certain: bool = True
    # Whether system text with other dates is other text.
    dates_count: bool = False
    # Turns that were paired although their thinking differs. Only their stored text shows whether that was right.
    doubts: dict[tuple[StoredMessage, str], str] = field(default_factory=dict)
    # The messages before this index are settled, and are in no piece.
    start: int = 0

    @property
    def dates_matter(self) -> bool:
        return self.dates_count or not self.is_certain

    @property
    def may_lack_messages(self) -> bool:
        """Whether the session may keep messages that the history lacks."""
        return self.summary is not None or self.keep_trimmed

    @cached_property
    def pieces(self) -> list[HandedPiece]:
        messages = self.messages[self.start :]
        groups = groups_of([message.gist.is_turn for message in messages])
        return [HandedPiece.of(self.start + group.start, messages[group]) for group in groups]


class Matching:
    """`pairs` go up in both `stored` and `handed`. They are left to `kept.match`."""

    def __init__(self, branch: Sequence[Slot], history: History) -> None:
        self._dates_count, self._doubts = history.dates_matter, history.doubts
        self.handed = history.pieces
        if len(history.pieces) < len(history.messages) - history.start:
            known = {key for slot in branch if slot.shown for key in slot.shown.label.keys}
            self.handed = [piece for whole in history.pieces for piece in _split(whole, known)]
        # The last are recall rounds that no reply has followed.
        self.stored, self.last_hidden = _stored_pieces(branch, {name for one in self.handed for name in one.names})
        self.pairs: list[Pair] = []
        # For `Label.summary` of a message that is added.
        self.summary: tuple[str, int] | None = None

    def is_same(self, at: int, to: int) -> bool:
        if not (0 <= at < len(self.stored) and 0 <= to < len(self.handed)):
            return False
        stored, handed = self.stored[at], self.handed[to]
        label = stored.last.label
        if handed.names[0] not in label.keys and set(handed.names).isdisjoint(stored.names):
            return False
        if label.role == "t":
            if len(handed.messages) == 1 and not (label.extras or handed.gist.extras or handed.gist.rest):
                # As most turns do, both copies have nothing but text and calls.
                return True
            return _has_its_extras(stored, handed) and self._has_no_other_thinking(stored.last, handed)
        return not self._dates_count or stored.last.fingerprint.dates == handed.messages[0].fingerprint.dates

    def _has_no_other_thinking(self, stored: StoredMessage, handed: HandedPiece) -> bool:
        """A host may drop a turn's thinking, or keep only its last streamed piece. Other words are an edit."""
        text = "".join([message.gist.rest for message in handed.messages if message.gist.rest])
        if not text or (rest := rest_of(handed.gists)) in stored.label.rests:
            return True
        if (verdict := (stored.fragments or {}).get(rest)) is None:
            self._doubts[stored, rest] = text
        return verdict is not False

    def run(self, at: int, to: int) -> int:
        return next((n for n in range(_LONG_RUN) if not self.is_same(at + n, to + n)), _LONG_RUN)

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for at, piece in enumerate(self.stored):
            for name in set(piece.names):
                found.setdefault(name, []).append(at)
        return found

    def copies(self, to: int, start: int) -> set[int]:
        """Some of the places, from `start` on, where a handed piece may be stored."""
        found: set[int] = set()
        for known in (self._by_name.get(name, []) for name in self.handed[to].names):
            first = bisect_left(known, start)
            found.update(known[first : first + _PLACES_TRIED], known[max(first, len(known) - _PLACES_TRIED) :])
        return found

    def paired(self, at: int, to: int) -> list[Pair]:
        """In time that grows with the history's length alone, which difflib does not promise."""
        pairs: list[Pair] = []
        while at < len(self.stored) and to < len(self.handed):
            if not self.is_same(at, to):
                ahead = range(to, min(to + _LOOK_AHEAD, len(self.handed)))
                runs = [(-run, n, m) for n in ahead for m in self.copies(n, at) if (run := self.run(m, n))]
                if not runs:
                    to = ahead.stop
                    continue
                _, n, m = min(runs)
                while m > at and n > to and self.is_same(m - 1, n - 1):
                    m, n = m - 1, n - 1
                at, to = m, n
            pairs.append(Pair(at, to))
            at, to = at + 1, to + 1
        return pairs


def _has_its_extras(stored: StoredPiece, handed: HandedPiece) -> bool:
    """The host's copy may have more only from recall rounds. Any other would be in a prompt without being counted."""
    more = sum([message.gist.extras for message in handed.messages]) - stored.label.extras
    return not more or (more > 0 and bool(stored.hidden)) or handed.has_reference


def _split(piece: HandedPiece, known: set[str]) -> Iterator[HandedPiece]:
    """Turns with nothing between them look like one in a history, but may have been stored one by one."""
    while len(piece.messages) > 1 and piece.names[0] not in known:
        sizes = range(1, min(len(piece.messages), _LONGEST_SPLIT))
        starts = (HandedPiece.of(piece.start, piece.messages[:size]) for size in sizes)
        if (first := next((one for one in starts if one.names[0] in known), None)) is None:
            break
        yield first
        piece = HandedPiece.of(piece.start + len(first.messages), piece.messages[len(first.messages) :])
    yield piece


def _stored_pieces(branch: Sequence[Slot], handed: set[str]) -> tuple[list[StoredPiece], list[int]]:
    groups: list[StoredPiece] = []
    for at, slot in enumerate(branch):
        if (shown := slot.shown) and (not shown.aside or shown.fingerprint.digest in handed):
            indexes = [at]
            # Only the last message of a turn has its keys, and says how many they stand for.
            while len(indexes) < shown.label.span and groups and not groups[-1].label.keys:
                indexes[:0] = groups.pop().shown
            groups.append(StoredPiece(indexes, [], shown))
    pieces: list[StoredPiece] = []
    hidden: list[int] = []
    for group in groups:
        if not group.last.label.hidden or not handed.isdisjoint(group.names[:1]):
            group.hidden, hidden = hidden, []
            pieces.append(group)
        elif not hidden and pieces and group.label.role != "t" and pieces[-1].label.role in ("t", ""):
            # The result of a recall call that a turn made beside its calls to the host.
            pieces[-1].hidden += group.shown
        else:
            hidden += group.shown
    return pieces, hidden

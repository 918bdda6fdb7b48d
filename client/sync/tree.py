"""A session's messages as a tree, with a branch for each rewind. No I/O."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from keepline.client.sync.echoes import Label
from keepline.client.sync.fingerprints import Fingerprint

# In place of a digest, for the note that tells the model of a new date in its system text.
DATES = "dates"


@dataclass(slots=True, eq=False)
class StoredMessage:
    position: int
    fingerprint: Fingerprint
    label: Label
    # Published beside the host's history, which need not hold it.
    aside: bool = False
    # It is a turn that answered a prompt of keepline's.
    prompted: bool = False
    # For the hash of each other thinking that a host has sent with it: whether that is merely a part of its own.
    fragments: dict[str, bool] | None = None


@dataclass(slots=True, eq=False)
class Place:
    """Where a message was added. A later event may empty it, or show another message in it."""

    first: StoredMessage
    parent: "Place | None"
    # The newest event up to which this was the last place: the ref to rewind to.
    until: int = 0


class Revision(NamedTuple):
    """A drop or a replacement, after those that its branch had before it."""

    earlier: "Revision | None"
    first: int
    last: int
    shown: StoredMessage | None


class InForce(NamedTuple):
    """What is in force just after an event."""

    place: Place
    revision: Revision | None
    # The position of the newest list of each kind.
    lists: Mapping[str, int]
    # Each `pin` and `unpin` in its order, as its kind and the ref that it names.
    pins: tuple[tuple[str, str], ...] = ()

    def goes_on_from(self, earlier: "InForce") -> bool:
        """Whether it is `earlier` with nothing added that a host's history would hold."""
        place = self.place
        while place is not earlier.place and place.parent and place.first.aside:
            place = place.parent
        return place is earlier.place and self.revision is earlier.revision


class Slot(Struct, frozen=True, gc=False):
    """A place as one branch has it. Each request makes thousands, and a Struct costs a fifth of a NamedTuple."""

    place: Place
    shown: StoredMessage | None

    @property
    def ref(self) -> int:
        return self.place.first.position


def _start() -> list[InForce]:
    return [InForce(Place(StoredMessage(0, Fingerprint(""), Label()), None), None, {})]


@dataclass
class MessageTree:
    after_event: list[InForce] = field(default_factory=_start)
    # By the digest and the keys of the message that was first there, in the order of the log.
    _places: dict[str, list[Place]] = field(default_factory=dict)

    @property
    def head(self) -> int:
        return len(self.after_event) - 1

    @property
    def now(self) -> InForce:
        return self.after_event[-1]

    def add(self, now: InForce) -> None:
        self.after_event.append(now)
        now.place.until = self.head

    def append(self, fingerprint: Fingerprint, label: Label, aside: bool = False, prompted: bool = False) -> Place:
        place = Place(StoredMessage(self.head + 1, fingerprint, label, aside, prompted), self.now.place)
        self.add(self.now._replace(place=place))
        self.set_label(place, label)
        return place

    def set_label(self, place: Place, label: Label) -> None:
        place.first.label = label
        for name in {place.first.fingerprint.digest, *label.keys}:
            if place not in (known := self._places.setdefault(name, []))[-1:]:
                known.append(place)

    def revise(self, first: int, last: int, shown: StoredMessage | None) -> None:
        self.add(self.now._replace(revision=Revision(self.now.revision, first, last, shown)))

    def newest_places(self, name: str) -> Iterator[Place]:
        """On any branch."""
        return reversed(self._places.get(name, ()))

    def branch(self, position: int, after: Place | None = None) -> list[Slot]:
        """The conversation just after an event. If it goes through the place `after`, only what follows that."""
        place, revision, _, _ = self.after_event[position]
        revised: dict[int, StoredMessage | None] = {}
        while revision:
            for at in range(revision.first, revision.last + 1):
                revised.setdefault(at, revision.shown)
            revision = revision.earlier
        slots = []
        while place.parent and place is not after:
            slots.append(Slot(place, revised.get(place.first.position, place.first)))
            place = place.parent
        return slots[::-1]

"""A session's messages as a tree, and where in it a host's history belongs. No I/O."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from keepline.client.message_marks import Mark


@dataclass(slots=True, eq=False)
class Node:
    position: int
    mark: Mark
    parent: "Node | None"
    # Published beside the host's history, which need not hold it.
    aside: bool = False
    # The newest event up to which this was the last message: the place to rewind to.
    until: int = 0


class Place(NamedTuple):
    """What is in force just after an event."""

    message: Node
    # The position of the newest list of each kind.
    lists: Mapping[str, int]
    # The dates of which the model was last told.
    dates: str


class Plan(NamedTuple):
    # The stored copies of the history's first messages. The rest are new.
    stored: list[Node]
    rewind_to: int | None


@dataclass
class Branches:
    places: list[Place] = field(default_factory=lambda: [Place(Node(0, Mark(""), None), {}, "")])
    _children: dict[tuple[int, str], Node] = field(default_factory=dict)

    @property
    def head(self) -> int:
        return len(self.places) - 1

    def add_message(self, mark: Mark, aside: bool) -> None:
        before = self.places[-1]
        node = self._children[before.message.position, mark.digest] = Node(self.head + 1, mark, before.message, aside)
        self.add(before._replace(message=node))

    def add(self, place: Place) -> None:
        self.places.append(place)
        place.message.until = self.head

    def plan(self, digests: Sequence[str], opening: int) -> Plan:
        """`opening` counts the history's messages before the model's first turn."""
        line = self._line(set(digests))
        known = [node.mark.digest for node in line]
        shared = next((n for n, pair in enumerate(zip(known, digests, strict=False)) if pair[0] != pair[1]), None)
        if shared is None:
            shared = min(len(known), len(digests))
        stored, end = line[:shared], shared
        if shared < min(len(known), len(digests)) and (window := _window(known, digests, min(shared, opening), shared)):
            kept, start, end = window
            stored = line[:kept] + line[start:end]
        fork = line[end].parent if end < len(line) else self.places[-1].message
        assert fork is not None
        while len(stored) < len(digests) and (seen := self._children.get((fork.position, digests[len(stored)]))):
            stored.append(fork := seen)
        return Plan(stored, None if fork is self.places[-1].message else fork.until)

    def _line(self, handed: set[str]) -> list[Node]:
        line, node = [], self.places[-1].message
        while node.parent is not None:
            if not node.aside or node.mark.digest in handed:
                line.append(node)
            node = node.parent
        return line[::-1]


def _window(known: list[str], digests: Sequence[str], kept: int, shared: int) -> tuple[int, int, int] | None:
    """For a host that dropped its oldest turns: its opening's length, and the run of `known` that follows that."""
    text = " ".join(known[kept + 1 :]) + " "

    def find(length: int) -> int:
        return text.rfind(" ".join(digests[kept : kept + length]) + " ")

    length = bisect_left(range(1, len(digests) - kept + 1), True, key=lambda length: find(length) < 0)
    if not length:
        return None
    start = kept + 1 + text.count(" ", 0, find(length))
    reaches_the_end = start + length == len(known)
    if kept + length < shared or (kept + length == shared and not reaches_the_end):
        return None
    # One equal message is often chance: people and models repeat themselves.
    if length == 1 and not (reaches_the_end and kept + 1 < len(digests) and known.count(known[start]) == 1):
        return None
    return kept, start, start + length

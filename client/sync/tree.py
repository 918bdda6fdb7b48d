"""A session's messages as a tree, and where in it a host's history belongs. No I/O."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from keepline.client.sync.echoes import Label
from keepline.client.sync.fingerprints import Fingerprint

_NO_MESSAGE = Fingerprint("")
_NO_LABEL = Label()


@dataclass(slots=True, eq=False)
class StoredMessage:
    position: int
    fingerprint: Fingerprint = _NO_MESSAGE
    parent: "StoredMessage | None" = None
    # Published beside the host's history, which need not hold it.
    aside: bool = False
    # The newest event up to which this was the last message: the place to rewind to.
    until: int = 0
    label: Label = _NO_LABEL
    # The newest hidden message that directly followed this one.
    next_hidden: "StoredMessage | None" = None

    def group(self) -> list["StoredMessage"]:
        """The messages for which this one's keys stand."""
        group = [self]
        while len(group) < self.label.span and (parent := group[-1].parent) and parent.parent:
            group.append(parent)
        return group[::-1]

    def hidden_before(self) -> list["StoredMessage"]:
        found, node = [], self.parent
        while node and node.label.hidden:
            found.append(node)
            node = node.parent
        return found[::-1]

    def hidden_after(self) -> list["StoredMessage"]:
        """The results of recall calls that a turn made beside its calls to the host."""
        found, node = [], None if self.label.hidden else self.next_hidden
        while node:
            found.append(node)
            node = node.next_hidden
        return found

    def last_seen_by_host(self) -> "StoredMessage":
        node = self
        while node.parent and (node.aside or node.label.hidden):
            node = node.parent
        return node


class InForce(NamedTuple):
    """What is in force just after an event."""

    message: StoredMessage
    # The position of the newest list of each kind.
    lists: Mapping[str, int]
    # The dates of which the model was last told.
    dates: str


class Match(NamedTuple):
    # The stored copies of the history's first messages. The rest are new.
    stored: list[StoredMessage]
    rewind_to: int | None


@dataclass
class MessageTree:
    after_event: list[InForce] = field(default_factory=lambda: [InForce(StoredMessage(0), {}, "")])
    _children: dict[tuple[int, str], StoredMessage] = field(default_factory=dict)
    # By digest and by key: under the last message that the host saw before them, and in the order of the log.
    _next: dict[tuple[int, str], StoredMessage] = field(default_factory=dict)
    _all: dict[str, list[StoredMessage]] = field(default_factory=dict)

    @property
    def root(self) -> StoredMessage:
        return self.after_event[0].message

    @property
    def head(self) -> int:
        return len(self.after_event) - 1

    def add_message(self, fingerprint: Fingerprint, aside: bool, label: Label = _NO_LABEL) -> StoredMessage:
        before = self.after_event[-1]
        node = StoredMessage(self.head + 1, fingerprint, before.message, aside)
        self._children[before.message.position, fingerprint.digest] = node
        self.add(before._replace(message=node))
        self.set_label(node, label)
        return node

    def set_label(self, node: StoredMessage, label: Label) -> None:
        assert node.parent is not None
        node.label = label
        if label.hidden:
            node.parent.next_hidden = node
        for first, keys in ((node, [node.fingerprint.digest]), (node.group()[0], label.keys)):
            for key in keys:
                self._next[(first.parent or first).last_seen_by_host().position, key] = node
                if node not in (known := self._all.setdefault(key, []))[-1:]:
                    known.append(node)

    def next_with(self, previous: StoredMessage, key: str) -> StoredMessage | None:
        """The message with this digest or key that a host would send directly after `previous`."""
        return self._next.get((previous.last_seen_by_host().position, key))

    def later_with(self, previous: StoredMessage, key: str) -> StoredMessage | None:
        """The first message with this digest or key that was stored after `previous`, on any branch."""
        known = self._all.get(key, ())
        at = bisect_right(known, previous.position, key=lambda node: node.position)
        return known[at] if at < len(known) else None

    def add(self, now: InForce) -> None:
        self.after_event.append(now)
        now.message.until = self.head

    def match(self, digests: Sequence[str], opening: int) -> Match:
        """`opening` counts the history's messages before the model's first turn."""
        line = self.current_branch(set(digests))
        known = [node.fingerprint.digest for node in line]
        shorter = min(len(known), len(digests))
        shared = next((n for n in range(shorter) if known[n] != digests[n]), shorter)
        stored, end = line[:shared], shared
        if shared < shorter and (window := _sliding_window(known, digests, min(shared, opening), shared)):
            kept, start, end = window
            stored = line[:kept] + line[start:end]
        fork = line[end].parent if end < len(line) else self.after_event[-1].message
        assert fork is not None
        while len(stored) < len(digests) and (seen := self._children.get((fork.position, digests[len(stored)]))):
            stored.append(fork := seen)
        return Match(stored, None if fork is self.after_event[-1].message else fork.until)

    def current_branch(self, handed: set[str], with_hidden: bool = False) -> list[StoredMessage]:
        """Its messages, but for those that a history need not hold, unless their digests were `handed` over."""
        line, node = [], self.after_event[-1].message
        while node.parent is not None:
            if not (node.aside or (node.label.hidden and not with_hidden)) or node.fingerprint.digest in handed:
                line.append(node)
            node = node.parent
        return line[::-1]


def _sliding_window(known: list[str], digests: Sequence[str], kept: int, shared: int) -> tuple[int, int, int] | None:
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

"""Putting the stored copies in place of a host's own, before its history is matched against the tree. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from keepline.client.sync.echoes import Gist, Label, groups_of, key_of, labels_of
from keepline.client.sync.fingerprints import Fingerprint
from keepline.client.sync.tree import MessageTree, StoredMessage


class Handed(NamedTuple):
    """A message as the host handed it over."""

    body: bytes
    fingerprint: Fingerprint
    gist: Gist


class Entry(NamedTuple):
    """A message that the session should hold."""

    # Its bytes, or the position of a stored copy.
    source: bytes | int
    fingerprint: Fingerprint
    label: Label
    is_turn: bool = False


def as_handed(messages: Sequence[Handed], labels: Sequence[Label]) -> list[Entry]:
    pairs = zip(messages, labels, strict=True)
    return [Entry(one.body, one.fingerprint, label, one.gist.is_turn) for one, label in pairs]


def recognise(tree: MessageTree, history: Sequence[Handed], summary_at: int | None = None) -> list[Entry]:
    """The history with each echo replaced by what it echoes, and with the recall rounds that it lacks."""
    gists = [message.gist for message in history]
    present = {message.fingerprint.digest for message in history}
    entries: list[Entry] = []
    previous, summary = tree.root, None
    for group in groups_of([gist.is_turn for gist in gists]):
        body, fingerprint, gist = history[group.start]
        if group.start == summary_at:
            summary = len(entries)
        # Most of a long history is single messages that follow each other as they were stored.
        node = tree.next_with(previous, fingerprint.digest) if group.stop == group.start + 1 else None
        if node and node.parent is previous and node.fingerprint == fingerprint and not _is_near_recall(node):
            entries.append(Entry(body, fingerprint, node.label, gist.is_turn))
            previous = node
            continue
        messages, is_turn = history[group], gist.is_turn
        stored, is_exact = _find(tree, previous, messages)
        if not stored:
            entries += as_handed(messages, labels_of(gists[group], from_history=True))
            continue
        before, after = (stored[0].hidden_before(), stored[-1].hidden_after()) if is_turn else ([], [])
        entries += [_copy(node) for node in before if node.fingerprint.digest not in present]
        if is_exact:
            entries += as_handed(messages, [node.label for node in stored])
        else:
            entries += [_copy(node, is_turn) for node in stored]
            present.update(node.fingerprint.digest for node in stored)
        entries += [_copy(node) for node in after if node.fingerprint.digest not in present]
        previous = stored[-1]
    return entries if summary is None else _with_originals(tree, entries, summary, history[0].gist)


def _is_near_recall(node: StoredMessage) -> bool:
    return bool(node.next_hidden or (node.parent and node.parent.label.hidden))


def _find(tree: MessageTree, previous: StoredMessage, group: Sequence[Handed]) -> tuple[list[StoredMessage], bool]:
    """What follows `previous` in the tree comes first. Past an edit or a gap, any later copy will do."""
    for look_up in (tree.next_with, tree.later_with):
        exact: list[StoredMessage] = []
        node = look_up(previous, group[0].fingerprint.digest)
        while node is not None and node.fingerprint.digest == group[len(exact)].fingerprint.digest:
            exact.append(node)
            if len(exact) == len(group):
                return exact, True
            node = tree.next_with(node, group[len(exact)].fingerprint.digest)
        if node := look_up(previous, key_of([message.gist for message in group])):
            return node.group(), False
    return [], False


def _with_originals(tree: MessageTree, entries: list[Entry], summary: int, first: Gist) -> list[Entry]:
    """A history that the host has compacted goes on from the session's own, at the last point that the two share."""
    branch = tree.current_branch({entry.fingerprint.digest for entry in entries}, with_hidden=True)
    if not branch:
        return entries
    places = {node.fingerprint.digest: place for place, node in enumerate(branch)}
    shared = (
        (places[entry.fingerprint.digest], n)
        for n, entry in reversed(list(enumerate(entries[summary:], summary)))
        if (entry.is_turn or n == summary) and entry.fingerprint.digest in places
    )
    place, n = next(shared, (len(branch) - 1, summary - 1))
    # The system prompt is still the host's to change.
    system = entries[:1] if first.is_system else []
    return [*system, *map(_copy, branch[len(system) : place + 1]), *entries[n + 1 :]]


def _copy(node: StoredMessage, is_turn: bool = False) -> Entry:
    return Entry(node.position, node.fingerprint, node.label, is_turn)

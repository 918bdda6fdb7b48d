"""Finds the model calls that several logs hold, so that each is paid for once.

Hosts copy calls whenever they fork or resume a session, and people keep backups. So each call has an id, which a reader
makes of the facts that stay the same in a copy. Most ids are only a key, and equal keys are one call. Where a host logs
nothing that is both unique and always copied, the id also has the call's line of sessions and some marks.
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from keepline.pipeline.transcripts.usage import ModelCall
from keepline.schemas.usage import Usage

_LONGEST_LINE = 8
# An id of this length was drawn at random. Shorter ones come from counters, which every session starts anew.
_RANDOM_ID_CHARS = 16


def is_random(id: object) -> bool:
    return isinstance(id, str) and len(id) >= _RANDOM_ID_CHARS


def call_id(*facts: object, line: Sequence[object] = (), proof: object = None, marks: Sequence[object] = ()) -> str:
    """Calls with different `facts` are different calls. The id holds only hashes, so it may be stored.

    `line` is the call's session and then those that it descends from: a copy is in a session of the same family, or has
    the same `proof`. Two calls that both have a mark, and differ in it, are different. A copy may lack any of them.
    """
    key = _hash(facts, 20)
    if not line:
        return key
    parts = (line[:_LONGEST_LINE], [proof], marks)
    return ":".join([key, *(",".join(_hash(each, 10) if each else "" for each in part) for part in parts)])


def _hash(value: object, digits: int) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:digits]


class _LoggedCopy(NamedTuple):
    """A call in one place. Of those that are the same call, the one with the lowest rank pays."""

    rank: tuple[int, ...]
    place: Hashable
    id: str
    session: str
    proof: str
    marks: list[str]


class Copies:
    """Every log is shown to it first. It then says which of a call's places pays."""

    def __init__(self) -> None:
        self._sightings: dict[str, list[_LoggedCopy]] = defaultdict(list)
        self._parents: dict[str, str] = {}
        self._sessions: set[str] = set()
        self._prompts: set[tuple[int, ...]] = set()
        self._copies: dict[str, set[tuple[Hashable, str]]] = {}
        self._others: dict[tuple[Hashable, str], ModelCall] = {}

    def see_billed(self, place: Hashable, id: str) -> None:
        """A call that is on a bill already, and so pays there."""
        self._see(place, id, (0,))

    def see_turns(self, place: Hashable, calls: Sequence[ModelCall], is_derived: bool) -> None:
        """The calls of a conversation. `is_derived` says that it is a fork or a subagent's, which yields to its parent.

        A backup may have been made in the middle of a reply, so the fullest count comes before that.
        """
        for call in {call.id: call for call in calls}.values():
            self._prompts.add(_prompt(call.usage))
            self._see(place, call.id, (1, -_size(call), is_derived))

    def see_others(self, place: Hashable, calls: Sequence[ModelCall]) -> None:
        """Calls whose messages the log does not hold."""
        for call in {call.id: call for call in sorted(calls, key=_size)}.values():
            if not call.is_echo:
                self._prompts.add(_prompt(call.usage))
            self._others[place, call.id] = call
            self._see(place, call.id, (2, -_size(call)))

    def pays(self, place: Hashable, id: str) -> bool:
        key = id.partition(":")[0]
        if key not in self._copies:
            self._copies[key] = set(self._copies_among(self._sightings.get(key, [])))
        return (place, id) not in self._copies[key]

    def other_calls(self) -> list[ModelCall]:
        """Once each, the calls whose messages are in none of the logs."""
        return [
            call
            for (place, id), call in self._others.items()
            if self.pays(place, id) and not (call.is_echo and _prompt(call.usage) in self._prompts)
        ]

    def _see(self, place: Hashable, id: str, rank: tuple[int, ...]) -> None:
        key, line, proof, marks, *_ = *id.split(":"), "", "", ""
        sessions = line.split(",")
        self._sessions.add(sessions[0])
        self._parents.update(pairwise(sessions))
        self._sightings[key].append(_LoggedCopy(rank, place, id, sessions[0], proof, marks.split(",")))
        self._copies.clear()

    def _copies_among(self, alike: list[_LoggedCopy]) -> Iterator[tuple[Hashable, str]]:
        paying: list[_LoggedCopy] = []
        for one in sorted(alike, key=lambda one: (one.rank, len(self._line(one.session)))):
            payer = next((other for other in paying if self._are_one(one, other, alike)), None)
            if payer is None:
                paying.append(one)
            elif (payer.place, payer.id) != (one.place, one.id):
                yield one.place, one.id

    def _are_one(self, one: _LoggedCopy, other: _LoggedCopy, alike: list[_LoggedCopy]) -> bool:
        if not _agree(one, other):
            return False
        if one.proof and one.proof == other.proof:
            return True
        theirs = self._line(other.session)
        source = next((session for session in self._line(one.session) if session in theirs), None)
        if source is None:
            return False
        # Both can only have copied it from their common ancestor. If its log is here and lacks the call, they did not.
        return source not in self._sessions or any(each.session == source and _agree(each, one) for each in alike)

    def _line(self, session: str) -> list[str]:
        line = [session]
        while (parent := self._parents.get(line[-1])) and parent not in line:
            line.append(parent)
        return line


def _agree(one: _LoggedCopy, other: _LoggedCopy) -> bool:
    return all(ours == theirs for ours, theirs in zip(one.marks, other.marks, strict=False) if ours and theirs)


def _size(call: ModelCall) -> int:
    return call.usage.prompt + call.usage.output


def _prompt(usage: Usage) -> tuple[int, ...]:
    return usage.input, usage.cache_read, usage.written

"""Which sessions a space has on one store."""

import sqlite3
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, Protocol

from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.session.log import SessionLog


class Space(NamedTuple):
    """A space as one agent sees it."""

    name: str
    # As a subject token.
    agent: str
    # The names and patterns of the agents that share it. Empty if it is the agent's own.
    sharers: tuple[str, ...] = ()


class Member(NamedTuple):
    """Enough of a session to tell whether what is cached of it still holds."""

    handle: str
    key: bytes
    number: int
    head: int
    revision: int
    last_edit: int


class SpaceStore(Protocol):
    def members(self, space: Space, handle: str = "") -> list[Member]:
        """All of them, or those with a handle."""

    def ledger_of(self, member: Member) -> Ledger:
        """Raises `behind` if the session has been removed since it was listed, or is being written anew."""

    def log(self, ledger: Ledger) -> SessionLog: ...

    def database(self, space: Space) -> tuple[sqlite3.Connection, object]:
        """For the space's index, with what `database_id` gives for as long as it is that database."""

    def database_id(self, space: Space) -> object: ...

    def discard_database(self, space: Space) -> None: ...


def is_among(agent: str, patterns: Sequence[str]) -> bool:
    return any(agent == pattern or fnmatchcase(agent, pattern) for pattern in patterns)


def sharers_of(name: str, agent: str, spaces: Mapping[str, str], teams: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """Only the first entry of `spaces` that fits counts, so that all who share a space see the same sessions."""
    team = next((team for pattern, team in spaces.items() if is_among(name, [pattern])), None)
    return tuple(teams[team]) if team is not None and is_among(agent, teams[team]) else ()

"""Bringing a store of an earlier version to the present one, a few sessions in each commit.

Earlier versions stored less with each item, and read some messages differently. So each session is admitted again from
its own items. The store keeps its old version until the last is done, so the work can be cut short anywhere.
"""

import shutil
from collections.abc import Iterator, Mapping
from itertools import islice

from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.store.files import StoreFiles, shelf_folder
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.tables import NUMBER, STORE_VERSION, VERSION_KEY
from keepline.pipeline.store.writer import commit, writing
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope

_SESSIONS_A_COMMIT = 32


def in_groups(files: StoreFiles) -> Iterator[list[Ledger]]:
    ledgers = Store(files).ledgers()
    return iter(lambda: list(islice(ledgers, _SESSIONS_A_COMMIT)), [])


def outdated(files: StoreFiles, ledgers: list[Ledger]) -> list[Scope]:
    def is_outdated(ledger: Ledger) -> bool:
        log = Store(files).log(ledger)
        try:
            # Every item is read, so that damage shows here and not in the commit.
            items = log.items(1, ledger.head)
            return sum(item.turn is None for item in items) > 0
        except KeeplineError:
            # One damaged session must not keep the others from being served. Replaying it also brings it up to date.
            return False

    return [ledger.scope for ledger in ledgers if is_outdated(ledger)]


def upgrade_sessions(files: StoreFiles, times: Mapping[Scope, Mapping[int, int]]) -> None:
    """`times` says when the log stored each session's events: in Unix milliseconds, by sequence."""
    with commit(files) as batch:
        for scope, stored_at in times.items():
            batch.admit_again(scope, stored_at)


def finish_upgrade(files: StoreFiles) -> None:
    shutil.rmtree(shelf_folder(files.path), ignore_errors=True)
    with writing(files) as txn:
        txn.put(VERSION_KEY, NUMBER.pack(STORE_VERSION), db=files.tables.meta)
    files.version = STORE_VERSION

import hashlib
import random
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keepline.pipeline.store.audit import Audit
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.tables import NUMBER, PAIR, VERSION_KEY
from keepline.schemas.errors import KeeplineError
from keepline.schemas.records import Reading
from support.stream_logs import STEPS, A, B, Log, apply, assert_holds, entries, log_of, said


@pytest.fixture
def files(tmp_path):
    with StoreFiles(tmp_path / "store", write=True) as opened:
        yield opened


@settings(max_examples=60)
@given(st.lists(STEPS, max_size=20), st.integers(0, 1000))
def test_any_batching_and_any_redelivery_give_the_same_sessions(tmp_path_factory, steps, seed):
    log, source = log_of(steps), random.Random(seed)
    with StoreFiles(tmp_path_factory.mktemp("store"), write=True) as files:
        events = tags = 0
        while events < len(log.events) or tags < len(log.tags):
            events, tags = events + source.randrange(5), tags + source.randrange(5)
            apply(files, log.events[:events], log.tags[:tags])
        assert_holds(files, log)


def test_a_missing_tag_holds_up_its_own_session_only(files):
    log, store = Log(), Store(files)
    for scope in (A, A, B):
        log.say(scope, "x")
    apply(files, log.events, log.tags[1:])
    assert (store.settled(A, 2)[0], store.settled(B, 3)[0]) == (False, True)
    assert list(store.untagged(3, 10)) == [[1]]
    apply(files, tags=[log.tags[0]._replace(seq=4)])
    assert store.ledger(A).head == 2


def test_a_tag_counts_only_for_its_own_bytes_and_the_first_of_a_generation_wins(files):
    log, store = Log(), Store(files)
    log.say(A, "x")
    sha256 = log.intakes[A][1][0].sha256
    log.tags.clear()
    log.tag(A, 1, bytes(32), Reading(rejected="other bytes"))
    log.tag(B, 1, sha256, Reading(rejected="another session"))
    log.tag(A, 1, sha256, Reading(rejected="first"))
    log.tag(A, 1, sha256, Reading(rejected="second"))
    apply(files, tags=log.tags)
    apply(files, log.events)
    assert store.log(store.ledger(A)).item(1).rejected == "first"
    log.tag(A, 1, sha256, Reading(rejected="relabelled"), generation=1)
    apply(files, tags=log.tags)
    assert store.log(store.ledger(A)).item(1).rejected == "relabelled"


def test_a_shared_payload_goes_with_its_last_session_and_nothing_is_left(files):
    log, empty = Log(), entries(files)
    for scope in (A, B):
        log.say(scope, "the same", id="1")
        log.message(scope, b'{"ref": "1"}', kind="retract")
        log.message(scope, b"never closed", part="u/1")
    apply(files, log.events, log.tags)
    assert entries(files)["payloads"] == 2
    log.forget(A)
    apply(files, log.events)
    assert next(Store(files).events(B)).body == said("the same")
    log.forget(B)
    apply(files, log.events)
    # Only the record of each deletion stays.
    assert entries(files) == empty | {"meta": empty["meta"] + 2}


def test_a_message_without_the_header_is_no_tombstone(files):
    log = Log()
    log.say(A, "x")
    log.forget(A, headers=())
    apply(files, log.events, log.tags)
    assert Store(files).ledger(A).head == 1


@pytest.mark.parametrize("newer", ["tag", "tombstone"])
def test_a_newer_message_is_refused_and_its_batch_undone(files, newer):
    log = Log()
    log.say(A, "x")
    if newer == "tag":
        log.tag(A, 1, bytes(32), Reading(), version="2")
    else:
        log.forget(A, {"Keepline-Forget": "2"})
    with pytest.raises(KeeplineError, match=r"unsupported_version: .* format '2'.* Upgrade"):
        apply(files, log.events, log.tags)
    assert Store(files).progress().events.seq == 0


@pytest.mark.parametrize("write", [True, False])
def test_a_newer_store_is_refused(tmp_path, write):
    with StoreFiles(tmp_path, write=True) as files, files.env.begin(write=True) as txn:
        txn.put(VERSION_KEY, NUMBER.pack(4), db=files.tables.meta)
    with pytest.raises(KeeplineError, match=r"unsupported_version: .* has format 4; this keepline reads up to 3"):
        StoreFiles(tmp_path, write=write)


def test_a_wrong_count_of_uses_is_found(files):
    log = Log()
    log.say(A, "x")
    apply(files, log.events, log.tags)
    with files.env.begin(write=True) as txn:
        txn.put(hashlib.sha256(said("x")).digest(), PAIR.pack(1, 2), db=files.tables.hashes)
    assert "counts of use" in next(Audit(Store(files)).problems(lambda *_: None))


def test_the_files_are_private_and_have_one_writer(files):
    assert all(path.stat().st_mode & 0o077 == 0 for path in (files.path, *files.path.iterdir()))
    with pytest.raises(KeeplineError, match="another process is writing"):
        StoreFiles(files.path, write=True)


PROBE = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+b'), fcntl.LOCK_EX | fcntl.LOCK_NB, 1)"


def test_nothing_that_a_process_does_with_its_store_drops_lmdbs_lock(files):
    """Closing any descriptor of a file ends all of a process's POSIX locks on it."""

    def is_locked():
        probe = subprocess.run([sys.executable, "-c", PROBE, files.path / "lock.mdb"], capture_output=True)
        return b"BlockingIOError" in probe.stderr

    log = Log()
    log.say(A, "x")
    apply(files, log.events, log.tags)
    assert not files.was_replaced()
    assert list(Audit(Store(files)).problems(lambda *_: None)) == []
    for options in ({"write": False}, {"write": True}, {"write": True, "alone": False}):
        with pytest.raises(KeeplineError):
            StoreFiles(files.path, **options)
    assert is_locked()
    (files.path / "lock.mdb").open().close()
    assert not is_locked()

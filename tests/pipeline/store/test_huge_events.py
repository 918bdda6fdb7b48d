"""A huge event is packed as its pieces arrive, and other sessions' events overtake it. The store ends up the same."""

import hashlib
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keepline.pipeline.session.intake import Upload
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.overtaking import overtakers
from keepline.pipeline.store.packing import Packer
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.tables import decompress
from keepline.pipeline.store.writer import commit
from keepline.schemas.limits import MAX_EVENT_BYTES
from keepline.schemas.pieces import Closing, split
from keepline.schemas.stream_messages import StreamMessage
from support.stream_logs import STEPS, A, B, Log, apply, assert_holds, log_of

BODY = random.Random(1).randbytes(2_500_000).hex().encode()
PIECES = list(enumerate(split(BODY, 1 << 20), 1))


def stored_from(tmp_path, pieces, restart_at=None):
    """The event, after a commit for each message."""
    closing = json.dumps({"count": len(PIECES), "sha256": hashlib.sha256(BODY).hexdigest()}).encode()
    packer = Packer()
    with StoreFiles(tmp_path, write=True) as files:
        for seq, (number, body) in enumerate([*pieces, ("end", closing)], 1):
            packer = Packer() if seq == restart_at else packer
            with commit(files, packer) as batch:
                batch.add_events([StreamMessage(seq, seq, A.subject("events"), {"Keepline-Part": f"u/{number}"}, body)])
        (event,) = Store(files).events(A)
        return event, Store(files).ledger(A)


def test_pieces_that_come_in_order_are_never_joined(tmp_path, monkeypatch):
    monkeypatch.delattr(Upload, "joined")
    assert stored_from(tmp_path, PIECES)[0].body == BODY


def test_the_largest_event_unpacks_though_its_size_was_not_known():
    packer, piece = Packer(), bytes(1 << 20)
    count = MAX_EVENT_BYTES // len(piece)
    packer.begin(b"key")
    for number in range(1, count + 1):
        packer.add(b"key", number, piece)
    packed = packer.finish(b"key", Closing(count, hashlib.sha256(piece * count).hexdigest()))
    assert decompress(packed.compressed, "it") == bytes(MAX_EVENT_BYTES)


@pytest.mark.parametrize(
    ("pieces", "restart_at"),
    [
        (PIECES, 5),
        (PIECES[::-1], None),
        (PIECES[:3] + PIECES[2:], None),
        (PIECES[:3] + PIECES, None),
        ([(1, b"wrong"), *PIECES[1:], PIECES[0]], None),
        ([*PIECES, (len(PIECES) + 1, b"more")], None),
    ],
    ids=["a restart", "reversed", "one twice", "begun again", "one mended", "one too many"],
)
def test_other_pieces_are_joined_from_the_store(tmp_path, pieces, restart_at):
    assert stored_from(tmp_path, pieces, restart_at)[0].body == BODY


@pytest.mark.parametrize(
    "pieces",
    [PIECES[:-1], [*PIECES[:-1], (len(PIECES), b"wrong")], [*PIECES, (2, b"wrong")]],
    ids=["one missing", "one wrong", "one replaced"],
)
def test_pieces_that_do_not_make_the_event_are_rejected(tmp_path, pieces):
    event, ledger = stored_from(tmp_path, pieces)
    assert (ledger.rejected, event.body[:9]) == ([1], b'{"count":')


def test_only_other_sessions_overtake_and_none_passes_a_tombstone():
    log = Log()
    log.say(A, "before")
    log.upload(A, "huge", "id")
    log.say(A, "after")
    log.say(B, "meanwhile")
    log.forget(B)
    log.say(B, "anew")
    assert [json.loads(one.body)["content"] for one in overtakers(log.events)] == ["before", "meanwhile"]


def test_an_event_that_is_stored_ahead_does_not_make_earlier_ones_count_as_stored(tmp_path):
    log = Log()
    log.upload(A, "huge", "id")
    log.say(B, "meanwhile")
    with StoreFiles(tmp_path, write=True) as files:
        with commit(files) as batch:
            batch.add_events(log.events[:1])
            batch.add_ahead(log.events[-1:])
        assert Store(files).complete_through() == (1, 0)


def test_a_tag_outlives_a_tombstone_that_its_event_was_stored_ahead_of(tmp_path):
    log = Log()
    log.forget(A)
    log.say(A, "anew")
    with StoreFiles(tmp_path, write=True) as files:
        with commit(files) as batch:
            batch.add_ahead(log.events[1:])
            batch.add_tags(log.tags)
        apply(files, log.events)
        assert Store(files).ledger(A).head == 1


@settings(max_examples=80)
@given(st.lists(STEPS, max_size=20), st.integers(0, 1000))
@pytest.mark.slow
def test_any_overtaking_gives_the_same_sessions(tmp_path_factory, steps, seed):
    log, source = log_of(steps), random.Random(seed)
    with StoreFiles(tmp_path_factory.mktemp("store"), write=True) as files:
        events = tags = 0
        while events < len(log.events) or tags < len(log.tags):
            events, tags = events + source.randrange(3), tags + source.randrange(5)
            with commit(files) as batch:
                batch.add_events(log.events[:events])
                batch.add_ahead(list(overtakers(log.events[events:]))[: source.randrange(6)])
                batch.add_tags(log.tags[:tags])
        assert_holds(files, log)

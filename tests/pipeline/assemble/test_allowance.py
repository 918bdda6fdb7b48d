"""A request that is stopped at its allowance and asked again gets the bytes that it would have got at once."""

import pytest

from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.in_memory import LocalSession
from keepline.pipeline.record import snapshots
from keepline.pipeline.service import Service
from keepline.pipeline.session.allowance import Allowance, LongWork
from keepline.schemas.errors import KeeplineError
from keepline.schemas.requests import AssembleRequest, ExpandRequest, SearchRequest
from support import histories
from support.messages import busy_steps, session_of, user
from support.shelf import Shelf


def answer(service, session, request, **allowance):
    try:
        return service.answer(session.record.scope, session.record, request, Allowance(**allowance))
    except KeeplineError as error:
        return error.message


@pytest.fixture(autouse=True)
def many_snapshots(monkeypatch):
    monkeypatch.setattr(snapshots, "EVERY", dict.fromkeys(snapshots.EVERY, 4))


@pytest.mark.parametrize("seed", range(4))
def test_a_record_made_in_slices_gives_the_same_prompt(seed):
    session, request, shelf, slices = LocalSession(), AssembleRequest(budget=4000), Shelf(), 0
    for number, (body, headers) in enumerate(histories.hostile(seed)):
        session.add(body, headers)
        if number % 25 != 24:
            continue
        while True:
            try:
                # Each slice is a new process's, as after a crash.
                reply = answer(Service(session, Policy(), 1 << 28, shelf), session, request, seconds=0)
                break
            except LongWork:
                slices += 1
        assert reply == answer(Service(session, Policy(), 1 << 28), session, request)
        assert reply == answer(Service(session, Policy(), 1 << 28, shelf), session, request, events_behind=8)
    assert slices > 10


def test_snapshots_that_another_process_has_made_spare_the_long_work():
    session, request, shelf = (
        session_of(user("Begin."), busy_steps(70, tokens=20)),
        AssembleRequest(budget=4000),
        Shelf(),
    )
    ours, theirs = (Service(session, Policy(), 1 << 28, shelf) for _ in range(2))
    with pytest.raises(LongWork):
        answer(ours, session, request, events_behind=10)
    answer(theirs, session, AssembleRequest(budget=9000, format="anthropic"))
    assert answer(ours, session, request, events_behind=10) == answer(theirs, session, request)


@pytest.mark.parametrize(
    ("request_", "allowance"),
    [
        (ExpandRequest(ref="1"), {"largest_payload": 1000}),
        (ExpandRequest(ref="1-40"), {"items": 10}),
        (SearchRequest(query="nowhere"), {"payload_bytes": 5000}),
        (AssembleRequest(budget=4000), {"largest_payload": 1000}),
        (AssembleRequest(budget=4000), {"events_behind": 30}),
    ],
)
def test_any_verb_stops_at_its_allowance_and_leaves_nothing_half_done(request_, allowance):
    session = session_of(user("A long request. " * 500), busy_steps(20, tokens=50))
    with pytest.raises(LongWork):
        answer(session.service, session, request_, **allowance)
    assert answer(session.service, session, request_) == answer(Service(session, Policy(), 1 << 28), session, request_)

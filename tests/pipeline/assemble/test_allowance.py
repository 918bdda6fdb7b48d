"""A request that is stopped at its allowance and asked again gets the bytes that it would have got at once."""

import pytest

from keepline.pipeline.assemble.state.policy import Policy
from keepline.pipeline.in_memory import LocalSession
from keepline.pipeline.service import Service
from keepline.pipeline.session.allowance import Allowance, LongWork
from keepline.schemas.errors import KeeplineError
from keepline.schemas.requests import AssembleRequest, ExpandRequest, SearchRequest
from support import histories
from support.messages import busy_steps, session_of, system, user


class Saved:
    def __init__(self):
        self.views = {}

    def load(self, scope, name):
        return self.views.get(name)

    def save(self, scope, number, name, view):
        self.views[name] = view


def answer(service, session, request, **allowance):
    try:
        return service.answer(session.record.scope, session.record, request, Allowance(**allowance))
    except KeeplineError as error:
        return error.message


@pytest.mark.parametrize("seed", range(4))
def test_a_fold_in_slices_and_its_checkpoints_give_the_same_prompt(seed):
    session, request, saved, slices = LocalSession(), AssembleRequest(budget=4000), Saved(), 0
    for number, (body, headers) in enumerate(histories.hostile(seed)):
        session.add(body, headers)
        if number % 25 != 24:
            continue
        sliced = Service(session, Policy(), 1 << 28, saved)
        while True:
            try:
                reply = answer(sliced, session, request, fold_seconds=0)
                break
            except LongWork:
                slices += 1
            finally:
                sliced.views.checkpoint(session.record.scope)
        assert reply == answer(Service(session, Policy(), 1 << 28), session, request)
        assert reply == answer(Service(session, Policy(), 1 << 28, saved), session, request, events_behind=25)
    assert slices > 20


def test_a_view_that_another_process_has_folded_further_is_taken_from_its_checkpoint():
    session, request, saved = session_of(user("Begin.")), AssembleRequest(budget=4000), Saved()
    ours, theirs = (Service(session, Policy(), 1 << 28, saved) for _ in range(2))
    answer(ours, session, request)
    for body, headers in busy_steps(70, tokens=20):
        session.add(body, headers)
    with pytest.raises(LongWork):
        answer(ours, session, request, events_behind=10)
    assert answer(theirs, session, request) == answer(ours, session, request, events_behind=10)


def test_the_exact_budget_after_budget_too_small_is_long_work():
    session = session_of(system("Be careful. " * 700), user("Begin."), busy_steps(20, tokens=20))
    request = AssembleRequest(budget=1500)
    assert isinstance(answer(session.service, session, request), str)
    with pytest.raises(LongWork):
        answer(session.service, session, AssembleRequest(budget=1501), events_behind=10)


@pytest.mark.parametrize(
    ("request_", "allowance"),
    [
        (ExpandRequest(ref="1"), {"largest_payload": 1000}),
        (ExpandRequest(ref="1-40"), {"items": 10}),
        (SearchRequest(query="nowhere"), {"payload_bytes": 5000}),
        (AssembleRequest(budget=4000), {"largest_payload": 1000}),
        (AssembleRequest(budget=4000), {"items": 30}),
    ],
)
def test_any_verb_stops_at_its_allowance_and_leaves_nothing_half_done(request_, allowance):
    session = session_of(user("A long request. " * 500), busy_steps(20, tokens=50))
    with pytest.raises(LongWork):
        answer(session.service, session, request_, **allowance)
    assert answer(session.service, session, request_) == answer(Service(session, Policy(), 1 << 28), session, request_)

"""`retract`, `forget`, `erase` and retention reach the briefs that quote a session."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from keepline.workers.jetstream.expiry import Expiry
from support.messages import user
from support.operating import code_of, connected, history, keepline, on_streams, operate
from support.remains import holders
from support.spaces import begun, brief_of, first_day, prompt_of, publish, refs_found

pytestmark = pytest.mark.slow

SECRET_RULE = "Never mention plumtree-4000 to anyone."


@pytest.mark.parametrize("take_back", [lambda one: one.retract("3"), lambda one: one.rewind("2")])
def test_what_is_taken_back_leaves_a_brief_at_the_next_prompt(member, take_back):
    monday = first_day(member("monday"), SECRET_RULE)
    first_day(member("sunday"), "Never deploy on a Friday.")
    today = begun(member("tuesday"))
    assert "plumtree" in prompt_of(today)
    ref = refs_found(today, "plumtree")[0]

    take_back(monday)
    assert "plumtree" not in prompt_of(today) and "Friday" in prompt_of(today)
    assert refs_found(today, "plumtree") == []
    assert code_of(lambda: today.read(ref)) == "not_found"
    assert code_of(lambda: today.expand("4", all_branches=False)) == "not_found"
    assert "plumtree" not in today.expand("1-5", all_branches=False).text


def test_a_session_can_do_without_its_brief(member):
    first_day(member("monday"))
    today = begun(member("tuesday"))
    assert brief_of(today)
    today.retract("4")
    assert brief_of(today) == brief_of(today) == ""


def test_a_session_that_rewinds_past_its_brief_gets_another(member):
    first_day(member("monday"))
    today = begun(member("tuesday"))
    before = brief_of(today)
    today.rewind("2")
    assert brief_of(publish(today, user("Rename the shop."))) == before


@pytest.mark.parametrize("command", ["forget", "erase"])
def test_what_is_removed_leaves_the_briefs_and_every_file(own_stack, command):
    with connected(own_stack) as client:
        first_day(client.session("coder", "sunday", space="shop"), "Never deploy on a Friday.")
        first_day(client.session("coder", "monday", space="shop"), SECRET_RULE)
        idle, busy = (begun(client.session("coder", name, space="shop")) for name in ("idle", "busy"))
        assert "plumtree" in prompt_of(idle) and "plumtree" in prompt_of(busy)
        assert refs_found(busy, "plumtree")
        # The index stores words without their first letters, where `holders` would not see them.
        (index,) = own_stack.store.glob("views/*/words.*")

        done = keepline(command, "coder", "monday", "--yes", "--url", own_stack.url, input="plumtree-4000")
        assert done.status == 0, done.error
        assert holders(own_stack.data, "plumtree") == [] and not index.exists()
        assert idle.read("3") == "Add a gift note to the order page."
        assert b"plumtree" not in b"".join(history(idle))
        assert "plumtree" not in prompt_of(busy) and "Friday" in prompt_of(busy)
        assert refs_found(busy, "plumtree") == [] and refs_found(busy, "Friday")
    assert operate(own_stack, "verify").json["problems"] == []


@pytest.mark.parametrize("command", ["forget", "erase"])
def test_a_removal_ends_while_others_keep_asking_for_prompts(stack, member, name, command):
    first_day(member("monday"), SECRET_RULE)
    others, prompts = [begun(member(f"busy-{number}")) for number in range(2)], 0
    with ThreadPoolExecutor(1) as pool:
        assert "plumtree" in prompt_of(others[0])
        removal = pool.submit(keepline, command, name, "monday", "--yes", "--url", stack.url, input="plumtree-4000")
        while not removal.done():
            prompt_of(others[(prompts := prompts + 1) % 2])
            # The first brief, and a withdrawal and a new one before and after the session goes.
            assert [event.kind for event in others[0].state(1).events].count("brief") <= 6
    assert removal.result().status == 0
    assert b"plumtree" not in b"".join(body for other in others for body in history(other))


def test_a_session_that_lost_its_brief_is_no_younger_for_that(stack, member, name):
    first_day(member("monday"))
    begun(member("tuesday")).assemble(8000)
    time.sleep(1)
    asked_at = time.time()
    assert keepline("forget", name, "monday", "--yes", "--url", stack.url).status == 0
    (quiet,) = on_streams(stack, lambda streams: Expiry(streams, time.time() - asked_at + 0.5, [name]).due())
    assert quiet.scope.session == "tuesday"

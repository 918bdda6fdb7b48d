"""Restoring a snapshot that is older than a removal of text from one of its sessions."""

import json

import pytest

from keepline.ops.stack import Stack
from keepline.pipeline.session.copies import REMOVED_RECALL, REMOVED_SHARE
from support.messages import assistant
from support.operating import api, connected, history, keepline, messages, on_streams, said
from support.spaces import SETTINGS, ask_as_the_model, begun, brief_of, publish
from support.teams import settings_in

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("removals")
    with Stack(folder / "data", environment=settings_in(folder, SETTINGS)) as running:
        yield running


@pytest.fixture
def secret(name):
    return f"plumtree-{name}-x"


@pytest.fixture
def run(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, **options: keepline(*arguments, "--url", shared.url, **options)


def snapshot_of(run, name):
    """Of the sessions with this name alone."""
    assert run("replay", "--store", "own", "--session", name).status == 0
    return keepline("backup", "saved", "--store", "own", "--json").json["path"]


def lose(stack, session, keep=0):
    # Without a later message, the store would find that the log is no longer its own.
    with connected(stack) as client:
        client.session("coder", "bystander").publish(said("Hello."))
        client.session("coder", "bystander").state()
    api(stack, "STREAM.PURGE.EVENTS", {"filter": f"keepline.events.{session.agent}.{session.name}", "keep": keep})


def holds(stack, text):
    return any(text.encode() in one.body for stream in ("EVENTS", "TAGS") for one in messages(stack, stream))


def test_a_session_that_has_lost_a_copy_comes_back_without_it(shared, agents, run, name, secret):
    source, other, holder = (
        begun(agents.session(agent, name, space=f"shared-{name}"), request)
        for agent, request in (("planner", f"The vault opens with {secret}."), ("worker-2", "Hi."), ("worker-1", "Go."))
    )
    publish(source, assistant("Noted."))
    assert secret in brief_of(holder)
    publish(other, assistant("Walnuts are in aisle four.")).share(to=holder)
    assert secret in ask_as_the_model(holder, "keepline_search", query="vault")
    source.share("2", to=holder)
    holder.publish(said("My own words."))
    before, snapshot = history(holder), snapshot_of(run, name)
    assert run("forget", "planner", name, "--yes").status == 0
    whole = history(holder)
    assert run("restore", snapshot, "--json").json == {"sessions": 0, "events": 0, "passed_over": 1, "problems": []}
    assert history(holder) == whole

    lose(shared, holder)
    holder.publish(said("Since the loss."))
    restored = {"sessions": 1, "events": len(before) + 1, "passed_over": 1, "problems": []}
    assert run("restore", snapshot, "--json").json == restored
    assert history(holder)[:-1] == whole[: len(before)]
    for text in ("aisle four", REMOVED_RECALL, REMOVED_SHARE, "My own words.", "Since the loss."):
        assert text.encode() in b"".join(history(holder))
    assert not holds(shared, secret) and holder.state().rejected == [] and not holder.assemble(8000).warnings
    assert run("restore", snapshot, "--json").json["events"] == 0


def test_a_value_that_was_erased_after_the_loss_stays_out_of_the_restored_events(shared, agents, run, name, secret):
    session = agents.session("coder", name)
    session.publish(said(f"It is {secret}."))
    session.state()
    snapshot = snapshot_of(run, name)
    lose(shared, session)
    session.publish(said(f"Again {secret}."))
    assert run("erase", "coder", name, "--yes", input=secret).status == 0
    assert run("restore", snapshot, "--json").json == {"sessions": 1, "events": 3, "passed_over": 0, "problems": []}
    assert [session.read(ref) for ref in "12"] == ["It is [erased].", "Again [erased]."]
    assert not holds(shared, secret)
    assert run("restore", snapshot, "--json").json == {"sessions": 0, "events": 0, "passed_over": 1, "problems": []}


@pytest.mark.parametrize("keep", [0, 2])
def test_a_session_that_cannot_be_restored_safely_is_named(shared, agents, run, name, secret, keep):
    session = agents.session("coder", name)
    session.publish(said("First."))
    # With no id, as another NATS client may send it.
    event = (f"keepline.events.coder.{name}", json.dumps(said(f"It is {secret}.")).encode())
    on_streams(shared, lambda streams: streams.publish(*event))
    session.state()
    snapshot = snapshot_of(run, name)
    assert run("erase", "coder", name, "--yes", input=secret).status == 0
    lose(shared, session, keep)
    left = [one for one in messages(shared, "EVENTS") if one.subject.endswith(name)]
    done = run("restore", snapshot, "--json")
    (problem,) = done.json["problems"]
    assert done.status == 1 and problem.startswith(f"coder.{name}: ") and "keepline export" in problem
    assert [one for one in messages(shared, "EVENTS") if one.subject.endswith(name)] == left
    assert not holds(shared, secret)

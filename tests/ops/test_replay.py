import json
import shutil

import pytest

from keepline.pipeline.store.tables import compress
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope, read_pattern
from keepline.workers.jetstream.marks import read_mark
from support.operating import (
    code_of,
    contents,
    converse,
    error_of,
    eventually,
    history,
    keepline,
    messages,
    on_streams,
    opened,
    operate,
    overwrite,
    said,
    totals,
)

pytestmark = pytest.mark.slow


def pointers(stack, name):
    return [json.loads(one.body) for one in messages(stack, "POINTERS") if one.subject.endswith(f".{name}")]


def test_a_store_deleted_under_running_workers_comes_back_the_same(shared, agents, name):
    session = agents.session("coder", name)
    converse(session, 30)
    session.publish(said("large " * 400_000))
    before, prompt = history(session), session.assemble(4000)
    eventually(lambda: len(pointers(shared, name)) == 62)
    eventually(lambda: on_streams(shared, read_mark) == session.state().seq)

    shutil.rmtree(shared.store)
    assert operate(shared, "replay").json["events"] >= 62

    assert history(session) == before
    assert session.assemble(4000).request == prompt.request
    assert operate(shared, "verify").json["ok"]
    assert len(pointers(shared, name)) == 62


def test_an_event_sent_again_changes_nothing_however_late(shared, agents, name):
    session = agents.session("coder", name)
    for text in "ABC":
        session.publish(said(text), id=text)
    session.publish(said("B"), id="B")
    assert contents(session) == list("ABC")
    deaths = {worker: shared.supervisor.deaths(worker) for worker in ("externalizer", "assembler")}
    assert operate(shared, "replay", "--rebuild").status == 0
    eventually(lambda: all(shared.supervisor.deaths(worker) > before for worker, before in deaths.items()))
    session.publish(said("B"), id="B")
    assert contents(session) == list("ABC")


def test_a_pointer_resolves_after_every_process_was_restarted(shared, agents, name):
    session = agents.session("coder", name)
    session.publish(said("keep me"))
    [pointer] = eventually(lambda: pointers(shared, name))
    with opened(shared.store) as store:
        assert store.ledger(Scope("coder", name)).head == 1

    shared.stop(*shared.workers)
    shared.stop("nats-server")
    shared.start("nats-server", *shared.workers)

    assert session.read(pointer["ref"]) == "keep me"
    assert code_of(lambda: session.read("2")) == "not_found"


def test_replay_with_no_worker_goes_on_where_it_stopped(shared, agents, name, tmp_path):
    session, store = agents.session("coder", name), tmp_path / "store"
    converse(session, 2)
    session.state()
    first = operate(shared, "replay", store=store).json
    session.publish(said("more"))
    session.state()
    assert operate(shared, "verify", store=store).json["problems"] == [
        "the store is behind the log. Start its externalizer, or run `keepline replay`"
    ]
    assert operate(shared, "replay", store=store).json["events"] == first["events"] + 1
    assert operate(shared, "verify", store=store).json["ok"]


def test_a_pattern_builds_its_sessions_first_and_the_rest_may_follow(shared, agents, name, tmp_path):
    for agent, session in ((name, "one"), (name, "two"), ("other", name)):
        converse(agents.session(agent, session), 2)
        agents.session(agent, session).state()
    store = tmp_path / "store"

    done = operate(shared, "replay", "--subject", f"keepline.events.{name}.*", store=store).json
    assert (done["sessions"], done["events"]) == (2, 10)
    with opened(store) as partial:
        assert not partial.settled(Scope("other", name), agents.session("other", name).state().seq)[0]

    assert operate(shared, "replay", store=store).json["events"] == totals(shared.store)["events"]
    assert operate(shared, "verify", store=store).json["ok"]
    assert operate(shared, "replay", "--agent", "nobody", store=store).error.code == "not_found"


@pytest.mark.parametrize("damage", [{"payload": compress(b'"other bytes"')}, {"payload": b"junk"}, {"item": b"junk"}])
def test_damage_is_found_never_served_and_mended_in_place(shared, agents, name, damage):
    session = agents.session("coder", name)
    converse(session, 2, name)
    before = history(session)
    eventually(lambda: len(pointers(shared, name)) == 5)
    overwrite(shared.store, "coder", name, 3, **damage)

    verified = operate(shared, "verify")
    assert verified.status == 1
    assert verified.json["problems"][0].startswith(f"coder.{name}: ref 3")
    assert keepline("verify", "--offline", "--store", shared.store).status == 1
    assert "keepline replay" in error_of(lambda: session.read_raw("3")).message
    assert code_of(lambda: session.assemble(8000)) == "corrupt"

    assert operate(shared, "replay", "--agent", "coder", "--session", name).json["renewed"] == 1
    assert history(session) == before
    assert operate(shared, "verify").json["problems"] == []
    assert len(pointers(shared, name)) == 5


def test_pointers_are_emitted_again_when_asked_for(shared, agents, name):
    converse(agents.session("coder", name), 1)
    first = eventually(lambda: len(found := pointers(shared, name)) == 3 and found)
    assert operate(shared, "replay", "--session", name, "--pointers").json["pointers"] == 3
    assert pointers(shared, name) == first * 2


def test_new_rules_change_past_labels_only_by_relabel(shared, agents, name, tmp_path):
    session = agents.session("coder", name)
    converse(session, 2)
    session.state()
    (tmp_path / "rules.toml").write_text(RULES)
    config = tmp_path / "keepline.toml"
    config.write_text(f'[classifier]\nrules = "{tmp_path / "rules.toml"}"\n')

    def label_of_result(path):
        with opened(path) as store:
            return store.log(store.ledger(Scope("coder", name))).item(3).reading.parts[0].labels.idempotency

    operate(shared, "replay", "--session", name, "--config", config)
    assert label_of_result(shared.store) == "repeatable"
    relabel = ("replay", "--session", name, "--config", config, "--relabel")
    assert operate(shared, *relabel).json["relabelled"] == 2
    assert label_of_result(shared.store) == "effectful"
    assert operate(shared, *relabel).json["relabelled"] == 0
    operate(shared, "replay", store=tmp_path / "replica")
    assert label_of_result(tmp_path / "replica") == "effectful"


RULES = '[[tool]]\nname = "metered"\ntools = ["read_file"]\nidempotency = "effectful"\n'


@pytest.mark.parametrize(
    ("text", "scope"),
    [
        ("keepline.events.>", ("*", "*")),
        (">", ("*", "*")),
        ("keepline.events.a.>", ("a", "*")),
        ("keepline.events.*.s", ("*", "s")),
        ("a.s", ("a", "s")),
        ("a", ("a", "*")),
    ],
)
def test_patterns(text, scope):
    assert read_pattern(text) == scope


@pytest.mark.parametrize("text", ["", "a..", "a.b.c", "a*.s", ">.s", "a b", "a\r\nPUB"])
def test_bad_patterns_are_refused(text):
    with pytest.raises(KeeplineError, match="must be keepline"):
        read_pattern(text)

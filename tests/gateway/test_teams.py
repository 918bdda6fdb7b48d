"""Following and sharing, for hosts that only set headers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from keepline.client import BlockingClient
from keepline.gateway.hosts import Caller
from keepline.gateway.ties import ties_of
from keepline.ops.stack import Stack
from keepline.schemas.erasure import describe
from keepline.schemas.errors import KeeplineError
from support.checker import count_tokens
from support.gateway import BUDGET, ChatHost, events_of
from support.operating import keepline
from support.provider_stand_in import Reply
from support.teams import TEAMS, settings_in

pytestmark = pytest.mark.slow

FRIDAY, LIFTED = "Never deploy on a Friday.", "You may deploy on a Friday after all."
READ = ("read", {"path": "report"})
SHARE = ("keepline_share", {"to": "planner", "note": "the report"})
KEYS = {agent: f"{agent}-0123456789abcdef" for agent in ("planner", "worker-1")}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams")
    with Stack(folder / "data", environment=settings_in(folder)) as running:
        yield running


@pytest.fixture
def start(start):
    return partial(start, teams=TEAMS)


@pytest.fixture
def agents(stack):
    with BlockingClient.connect(stack.url) as client:
        yield client


def member(at, agent, session, said, kind=ChatHost, stream=False, **options):
    named = {"Keepline_Session": session} if session else {}
    host = kind(at.url, stream=stream, Keepline_Agent=agent, **named, **options)
    host.history[0] = {"role": "user", "content": said}
    return host


def under(session, agent="planner"):
    return {"Keepline_Parent": session, "Keepline_Parent_Agent": agent}


def last(at):
    return json.dumps(at.sent[-1])


def kinds_in(stack, agent, session):
    return [event.kind for event in events_of(stack.url, agent, session)]


def expand_what_was_shared(request):
    text = json.dumps(request)
    if (line := re.search(r"keepline ref (\d+): shared by", text)) and "the text of report" not in text:
        return Reply(calls=[("keepline_expand", {"ref": line[1]})])
    return Reply("Done.")


@pytest.mark.parametrize("is_named", [True, False], ids=["named", "unnamed"])
def test_a_worker_gets_a_rule_and_its_lifting_once_and_nothing_else(start, stack, name, kind, over, is_named):
    at = start(lambda request: Reply(calls=[READ], thinking="Hm.") if "Check" in str(request) else Reply("Done."))
    planner = member(at, "planner", name, f"The cellar is damp. {FRIDAY}")
    worker = member(at, "worker-1", name * is_named, "Check the mail.", kind, over=over, **under(name))
    planner.step(), worker.step()
    assert last(at).count(FRIDAY) == 1
    planner.say(LIFTED)
    planner.step(), worker.step(), worker.step()
    assert re.findall(f"{FRIDAY}|{LIFTED}|cellar", last(at)) == [FRIDAY, LIFTED]
    assert not over or count_tokens(kind.format, at.sent[-1]) <= BUDGET
    headers = worker.post().headers
    assert headers["keepline-rules"] == "followed"
    kinds = kinds_in(stack, "worker-1", headers["keepline-session"])
    assert (kinds.count("task"), kinds.count("follow"), kinds.count("rewind")) == (1, 1, 0)
    assert at.provider.refusals == []


def test_a_worker_that_starts_afresh_in_its_session_has_the_rule_again(start, name):
    at = start()
    member(at, "planner", name, FRIDAY).step()
    for task in ("Check the mail.", "Check the logs.", "Check the mail."):
        member(at, "worker-1", name, task, **under(name)).step()
        assert last(at).count(FRIDAY) == 1


def test_a_parent_in_another_agent_is_linked_even_if_a_share_came_first(start, agents, name):
    at, planner = start(), agents.session("planner", name)
    planner.publish({"role": "user", "content": "Here is the map."})
    planner.share(to=("worker-1", f"{name}-w"), note="the map")
    member(at, "worker-1", f"{name}-w", "Check the mail.", **under(name)).step()
    link = json.loads(agents.session("worker-1", f"{name}-w").read_raw("2"))["parent"]
    assert link == {"agent": "planner", "session": name, "ref": "3"}
    assert "note: the map" in last(at)


def test_a_value_that_was_erased_from_the_parent_stays_out_of_a_teammates_requests(start, agents, name):
    at = start()
    agents.session("planner", name).publish(describe("hunter2-secret"), kind="erase")
    member(at, "worker-1", name, "Sign in with hunter2-secret.", **under(name)).step()
    assert "Sign in with [erased]." in last(at)


def test_a_worker_that_was_forgotten_follows_again(start, stack, name):
    at = start()
    member(at, "planner", name, FRIDAY).step()
    worker = member(at, "worker-1", name, "Check the mail.", **under(name))
    worker.step()
    assert keepline("forget", "worker-1", name, "--yes", "--url", stack.url)[0] == 0
    assert kinds_in(stack, "worker-1", name) == []
    worker.say("Go on.")
    worker.step()
    assert last(at).count(FRIDAY) == 1


def test_a_subagent_that_its_host_names_follows_only_where_a_team_holds_its_agent(start, name, caplog):
    at = start()
    for agent, rules in (("planner", "followed"), ("loner", "not-followed")):
        member(at, agent, "", FRIDAY, thread_id=name).step()
        child = member(at, agent, "", "Check the mail.", thread_id=f"{name}-c", x_codex_parent_thread_id=name)
        child.step()
        child.say("Go on.")
        assert child.post().headers["keepline-rules"] == rules
        assert (FRIDAY in last(at)) == (rules == "followed")
    assert at.provider.seen[-1].body == child.body
    assert caplog.text.count("does not get the rules of its parent") == 1


def test_what_a_model_told_a_worker_is_no_rule_for_its_own_subagents(start, name):
    at = start()
    member(at, "planner", name, FRIDAY).step()
    member(at, "worker-1", name, "Never write tests.", **under(name)).step()
    helper = {"thread_id": "helper", "x_codex_parent_thread_id": "main"}
    member(at, "worker-1", name, "Check the mail.", **under(name), **helper).step()
    assert FRIDAY in last(at) and "Never write tests" not in last(at)


def test_what_a_model_told_a_worker_is_no_rule_in_a_brief(start, name):
    at = start(agent="", keys=tuple(f"{agent}:{key}" for agent, key in KEYS.items()))
    inside = {"Keepline_Key": KEYS["worker-1"], "Keepline_Space": name}
    member(at, "worker-1", f"{name}-a", "Never write tests.", **under(name), **inside).step()
    member(at, "worker-1", f"{name}-b", FRIDAY, **inside).step()
    member(at, "worker-1", f"{name}-c", "Hello.", **inside).step()
    assert FRIDAY in last(at) and "Never write tests" not in last(at)


def test_alike_conversations_of_one_run_with_other_parents_share_no_session(start, agents, name):
    at = start()
    gateways = [at, start(upstream=at.provider.base_url)]
    for number in range(5):
        agents.session("planner", f"{name}-{number}").publish(
            {"role": "user", "content": f"Never use port 90{number}."}
        )

    def work(run, number):
        parent = under(f"{name}-{number}") if number < 5 else {}
        host = member(gateways[number % 2], "worker-1", "", "Check.", x_session_id=f"{name}-{run}", **parent)
        host.step(user=str(number))
        host.say("Go on.")
        return host.post(user=str(number)).headers["keepline-session"]

    with ThreadPoolExecutor(6) as pool:
        for run in range(4):
            sessions = [agents.session("worker-1", one) for one in pool.map(partial(work, run), range(6))]
            firsts = [json.loads(one.read_raw("1")) for one in sessions]
            linked = [first["parent"]["session"] if isinstance(first, dict) else None for first in firsts]
            assert linked == [*(f"{name}-{number}" for number in range(5)), None]
    for request in at.sent:
        assert re.findall(r"port 90(\d)", json.dumps(request)) == [request["user"]] * (request["user"] != "5")


def test_a_worker_that_comes_first_leaves_the_runs_name_to_its_parent(start, name):
    at = start()
    worker = member(at, "planner", "", "Check the mail.", x_session_id=name, Keepline_Parent=name)
    worker.step()
    member(at, "planner", "", FRIDAY, x_session_id=name).step()
    worker.say("Go on.")
    worker.step()
    assert FRIDAY in last(at)


def test_a_request_that_may_be_its_own_parent_is_asked_to_name_its_session(start, name):
    refused = member(start(), "planner", "", FRIDAY, x_session_id=name, **under(name)).post()
    assert refused.status_code == 400 and "send Keepline-Session" in refused.text


def test_what_a_host_adds_after_a_result_is_not_shared_in_its_place(start, agents, name, kind):
    at = start([Reply(calls=[READ]), Reply(calls=[SHARE])])
    worker = member(at, "worker-1", name, "Check.", kind, Keepline_Share_With="planner")
    worker.step()
    if kind.format == "anthropic":
        worker.history[-1]["content"].append({"type": "text", "text": "<system-reminder>Private.</system-reminder>"})
    else:
        worker.history.append({"role": "developer", "content": "Private."})
    worker.step()
    assert agents.session("planner", name).read("1") == "the text of report"


def test_a_parent_or_a_teammate_outside_the_team_is_refused_before_anything_is_stored(start, stack, name):
    at = start()
    for headers in (under(name), {"Keepline_Share_With": "planner"}):
        answer = member(at, "loner", name, "Hello.", **headers).post()
        assert answer.status_code == 403 and "holds both 'loner' and 'planner'" in answer.json()["error"]["message"]
    assert at.sent == kinds_in(stack, "loner", name) == []


def test_a_session_keeps_the_parent_with_which_it_began(start, stack, name):
    at = start()
    for agent, first in (("worker-1", under(name)), ("worker-2", {})):
        member(at, agent, name, "Hello.", **first).step()
        before = kinds_in(stack, agent, name)
        answer = member(at, agent, name, "Check the mail.", **under("another")).post()
        assert answer.status_code == 409 and "the session began with" in answer.text
        assert kinds_in(stack, agent, name) == before


def test_a_response_says_so_if_the_parents_rules_could_not_be_fetched(start, agents, name):
    at = start(teams={"unknown to the assemblers": ["planner", "loner"]})
    agents.session("planner", name).publish({"role": "user", "content": FRIDAY})
    assert member(at, "loner", name, "Hello.", **under(name)).post().headers["keepline-rules"] == "incomplete"
    assert FRIDAY not in last(at)


@pytest.mark.parametrize("beside", [[], [READ]], ids=["alone", "beside-the-hosts-call"])
def test_a_model_shares_a_result_unseen_by_its_host_and_the_receiver_reads_it(
    start, stack, name, kind, stream, over, beside
):
    at, other = start([Reply(calls=[READ]), Reply(calls=[SHARE, *beside])]), start(expand_what_was_shared)
    planner = member(other, "planner", name, "Plan it.", kind, stream, over=over)
    planner.step()
    worker = member(at, "worker-1", name, "Check.", kind, stream, over=over, Keepline_Share_With="planner")
    assert [worker.step()[1], worker.step()[1]] == [["read"], ["read"] * len(beside)]
    worker.say("Go on.")
    worker.step()
    assert "with planner." in last(at) and "keepline_share" not in json.dumps(worker.history)
    assert {"rewind", "drop"}.isdisjoint(kinds_in(stack, "worker-1", name))
    planner.say("Any news?")
    assert planner.step() == ("Done.", [])
    assert "note: the report" in json.dumps(other.sent[1]) and "the text of report" not in json.dumps(other.sent[1])
    assert "the text of report" in last(other)
    assert not over or max(count_tokens(kind.format, one) for one in [*at.sent, *other.sent]) <= BUDGET
    assert at.provider.refusals == other.provider.refusals == []


def test_the_tool_stays_declared_and_within_the_budget_when_the_hosts_are_deferred(start, name):
    at, words = start(), " ".join(f"word{n}" for n in range(60))
    tools = [{"type": "function", "function": {"name": f"tool_{n}", "description": words}} for n in range(40)]
    team = ",".join(f"worker-2/{name}-{n}" for n in range(32))
    member(at, "worker-1", name, "Check.", over=True, Keepline_Share_With=team).step(tools=tools)
    names = [tool["function"]["name"] for tool in at.sent[-1]["tools"]]
    assert names.count("keepline_share") == 1 and "keepline_load_tools" in names and "pinned" not in last(at)
    assert count_tokens("openai-chat", at.sent[-1]) <= BUDGET


@pytest.mark.parametrize("asked", ["[SUGGESTION MODE: go]", "You are performing a CONTEXT CHECKPOINT COMPACTION"])
def test_a_side_request_has_the_turns_tools_and_shares_nothing(start, stack, name, asked):
    at = start([Reply("Hello."), Reply(calls=[SHARE])])
    worker = member(at, "worker-1", name, "Check.", Keepline_Share_With="planner")
    worker.step(), worker.say(asked)
    assert worker.step() == ("Done.", [])
    assert "can share nothing" in last(at) and at.sent[0]["tools"] == at.sent[-1]["tools"]
    assert "share" not in kinds_in(stack, "worker-1", name)


@pytest.mark.parametrize("settings", [{"shadow": True}, {"recall": False}], ids=str)
def test_without_keeplines_tools_nothing_is_offered_or_shared(start, stack, name, settings, over):
    at = start([Reply(calls=[("keepline_share", SHARE[1] | {"path": "a"})])], **settings)
    member(at, "worker-1", name, "Check.", over=over, Keepline_Share_With="planner").step()
    assert "keepline_share" not in last(at) and "share" not in kinds_in(stack, "worker-1", name)


def test_a_host_that_declares_the_tool_answers_it(start, stack, name):
    at = start([Reply(calls=[SHARE])])
    worker = member(at, "worker-1", name, "Check.", tool=lambda _: "Sent by post.", Keepline_Share_With="planner")
    tools = [{"type": "function", "function": {"name": "keepline_share"}}]
    assert [worker.step(tools=tools)[1], worker.step(tools=tools)[1]] == [["keepline_share"], []]
    assert kinds_in(stack, "worker-1", name) == ["tools", *["message"] * 5]


def test_a_model_can_share_only_with_those_offered_and_only_what_its_history_has(start, stack, name):
    wrong = [SHARE[1] | {"to": "worker-2"}, SHARE[1] | {"ref": "3"}, SHARE[1] | {"ref": "999"}]
    at = start([Reply("Hello."), Reply(calls=[("keepline_share", one) for one in wrong])])
    for said in ("The door's code is 4711.", "Check."):
        member(at, "worker-1", name, said, Keepline_Share_With="planner").step()
    assert last(at).count("Error: ") == 3 and kinds_in(stack, "planner", name) == []


def test_nothing_is_shared_once_another_request_has_changed_the_conversation(start, stack, name):
    def model(request):
        if len(at.sent) > 1:
            return Reply("Done.")
        member(other, "worker-1", name, "The door's code is 4711.", Keepline_Share_With="planner").step()
        return Reply(calls=[SHARE])

    at, other = start(model), start()
    member(at, "worker-1", name, "Check.", Keepline_Share_With="planner").step()
    assert "nothing was shared" in last(at) and kinds_in(stack, "planner", name) == []


def ties(**headers):
    given = {f"keepline-{name.replace('_', '-')}": value for name, value in headers.items()}
    return ties_of("worker-1", Caller("", given.get("keepline-session", ""), ""), given, TEAMS)


def test_a_teammate_is_an_agent_or_one_of_its_sessions_and_never_the_session_itself():
    team = "planner, worker-1, worker-2, worker-1/a/caf%C3%A9%2C"
    assert ties(session="s", parent="p", parent_agent="planner", share_with=team).teammates == {
        "planner": ("planner", "p"),
        "worker-2": ("worker-2", "s"),
        "worker-1/a/café,": ("worker-1", "a/café,"),
    }
    assert ties(session="s", parent="s").parent is None


@pytest.mark.parametrize(
    ("headers", "told"),
    [
        ({"parent": ""}, "Keepline-Parent has an empty name"),
        ({"parent": "%ff"}, "not UTF-8"),
        ({"parent": "p" * 999}, "Keepline-Parent: the name .* is longer than the limit"),
        ({"parent_agent": "planner"}, "needs Keepline-Parent"),
        ({"share_with": "planner"}, "write AGENT/SESSION"),
        ({"share_with": "planner/p,"}, "Keepline-Share-With has an empty name"),
        ({"share_with": ",".join(["planner/p"] * 33)}, "the limit is 32"),
        ({"share_with": "worker-2/a,worker-2%2Fa", "session": "s"}, "could not tell them apart"),
    ],
)
def test_a_bad_header_is_named(headers, told):
    with pytest.raises(KeeplineError, match=told):
        ties(**headers)

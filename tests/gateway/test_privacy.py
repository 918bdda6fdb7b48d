"""What a provider gets for a request comes from that request's own history."""

import json
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from keepline.client import BlockingClient
from keepline.gateway.paths import is_random
from support.gateway import ChatHost
from support.operating import eventually, keepline, opened
from support.provider_stand_in import Reply
from support.streaming_stand_in import Failure

TOOLS = ChatHost("", stream=False).request()["tools"]
CARD = "4000-1234-5678-9010"
SUMMARY = "This session is being continued from a previous conversation. Files were read."


def user(text):
    return {"role": "user", "content": text}


def said(text, **more):
    return {"role": "assistant", "content": text, **more}


def old_work():
    return [one for n in range(6) for one in (user(f"Read part {n}."), said(" ".join(f"w{n}x{k}" for k in range(300))))]


class Shop:
    """A gateway whose model searches when it is asked a question, reads a file when it is told to, and else agrees."""

    def __init__(self, start, stack, agent, call_id=None, failures=0, **settings):
        self.stack, self.agent, self.call_id, self.failures = stack, agent, call_id, failures
        self.at = start(self.model, reshape=self.with_id, budget=3000, **settings)
        # A provider that counts its ids takes the same one twice.
        self.at.provider.overlooks = "duplicate call id|invalid call id"

    def model(self, request):
        if self.failures:
            self.failures -= 1
            raise Failure(429)
        last = request["messages"][-1]
        if last["role"] == "user" and last["content"].endswith("?"):
            query = last["content"].removesuffix("?")
            return Reply(calls=[("keepline_search", {"query": query}), ("keepline_expand", {"ref": "1-4"})])
        return Reply(calls=[("read", {"path": "a"})]) if last["content"].startswith("start") else Reply("Done.")

    def with_id(self, reply):
        for call in reply["choices"][0]["message"].get("tool_calls", ()):
            if call["function"]["name"] == "read":
                call["id"] = self.call_id or f"call_{secrets.token_hex(6)}aB3dE5"
        return reply

    def post(self, history, tools=TOOLS, **headers):
        self.at.sent.clear()
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        body = {"model": "gpt-4o", "messages": history} | ({"tools": tools} if tools else {})
        return self.at.http.post(ChatHost.path, json=body, headers=headers)

    def say(self, history, text, note=None, **options):
        """Adds the message and what follows it to `history`, and returns the session's name."""
        history.append(user(text))
        answer = self.post([*history, *filter(None, [note and user(note)])], **options)
        history.append(reply := answer.json()["choices"][0]["message"])
        history += [
            {"role": "tool", "tool_call_id": call["id"], "content": "Open."} for call in reply.get("tool_calls", ())
        ]
        return answer.headers["keepline-session"]

    @property
    def sent(self):
        return json.dumps(self.at.sent)

    def messages(self, session):
        return self.at.kinds(session).count("message")

    def sessions(self):
        return [row["session"] for row in keepline("sessions", self.agent, "--json", "--url", self.stack.url).json]


@pytest.fixture
def shop(start, stack, name):
    return lambda **options: Shop(start, stack, name, **options)


def opening(system="You help at a gym.", *first):
    return [{"role": "system", "content": system}, *first, *old_work()]


@pytest.mark.parametrize("shared", [["hi"], ["start"], ["menu", "1", "track"]])
@pytest.mark.parametrize("where", ["system", "message"])
@pytest.mark.parametrize("call_id", ["functions.read:0", "call_9fA3kLmQ27xZp1Tb"])
def test_strangers_who_share_words_or_an_id_do_not_share_a_session(shop, shared, where, call_id):
    at, talks, names = shop(call_id=call_id), {}, {}
    for code in ("ANN-1100", "BEN-2200"):
        own = f"The locker code is {code}."
        talks[code] = opening(own) if where == "system" else opening("You help.", user(own), said("Noted."))
    for text in (*shared, "locker code?"):
        for code, history in talks.items():
            names.setdefault(code, set()).add(at.say(history, text))
            assert all(other not in at.sent for other in talks.keys() - {code})
    assert "BEN-2200" in at.sent
    assert sorted(at.sessions()) == sorted(name for (name,) in names.values())


@pytest.mark.parametrize("at_once", [False, True])
def test_ten_conversations_with_one_greeting_become_ten_sessions(shop, at_once):
    at, talks = shop(), [[] for _ in range(10)]
    with ThreadPoolExecutor(10 if at_once else 1) as pool:
        list(pool.map(lambda history: at.say(history, "hi"), talks))
        names = list(pool.map(lambda n: at.say(talks[n], f"I am number {n}."), range(10)))
        assert list(pool.map(lambda history: at.say(history, "Go on."), talks)) == names
    assert sorted(at.sessions()) == sorted(set(names)) == sorted(names)
    assert at_once or not any("rewind" in at.at.kinds(name) for name in names)


def test_a_fork_parts_from_its_origin_and_neither_is_rewound(shop):
    at, origin = shop(), opening()
    first = at.say(origin, "start")
    fork = list(origin)
    assert at.say(origin, "The origin likes plums.") == first != (second := at.say(fork, "The fork likes figs."))
    assert (at.say(fork, "likes?"), "plums" in at.sent) == (second, False)
    assert (at.say(origin, "likes?"), "figs" in at.sent) == (first, False)
    assert "rewind" not in at.at.kinds(first) + at.at.kinds(second)


@pytest.mark.parametrize(
    ("call_id", "system", "is_the_same"),
    [
        (None, "You help at a pool.", True),
        ("functions.read:0", "You help at a pool.", False),
        ("functions.read:0", "x-anthropic-billing-header: cch=2;\nBorn 1975-01-02.", True),
    ],
)
def test_other_system_text_needs_an_unguessable_id_and_replaces_the_last(shop, call_id, system, is_the_same):
    at, history = shop(call_id=call_id), opening("x-anthropic-billing-header: cch=1;\nBorn 1980-03-04.")
    first = at.say(history, "start")
    history[0] = {"role": "system", "content": system}
    assert (at.say(history, "Born?") == first) == is_the_same
    assert (at.at.sent[0]["messages"][0], "1980" in at.sent) == (history[0], False)


def test_an_id_that_was_only_uploaded_proves_nothing(shop):
    call = {"id": "call_9fA3kLmQ27xZp1Tb", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    example = [
        user("Show me."),
        said(None, tool_calls=[call]),
        {"role": "tool", "tool_call_id": call["id"], "content": "a"},
    ]
    at = shop()
    assert at.say(opening("For Ann.", *example), "hi") != at.say(opening("For Ben.", *example), "hi")


def test_an_id_does_not_excuse_another_first_message(shop):
    at, history = shop(), opening("You help.", user("I am Ann."), said("Noted."))
    first = at.say(history, "start")
    history[1] = user("I am Ben.")
    assert (at.say(history, "I am?") != first, "Ann" in at.sent) == (True, False)


def test_a_stranger_with_the_same_history_learns_nothing_of_the_last_ones_tools(shop):
    at, history = shop(), opening()
    anns = [{"type": "function", "function": {"name": "read", "description": "Reads account ANN-1100."}}]
    at.say(history, "account?", tools=anns)
    assert "ANN-1100" in at.at.sent[-1]["messages"][-2]["content"]
    at.say(history, "account?")
    assert "ANN-1100" not in at.sent


@pytest.mark.parametrize(
    ("identifier", "verdict"),
    [
        *((one, True) for one in ("call_Ab3dE9fGh1jK2LmN0pQrStUv", "toolu_01A09q90qw90lq917835lq9")),
        *((one, True) for one in ("0b9c1f6e-3a2d-4c7b-9e51-7f08d2a4c6b3", "chatcmpl-tool-5f2a9c0e71b34d68")),
        *(
            (one, False)
            for one in ("call_1", "functions.get_s3_object_v2:12", "call_000000000000003", "toolu_01ABCDEF000003")
        ),
        *((one, False) for one in ("call_1767000000123", "tool-call-number-12", "call_readConfiguration", "")),
    ],
)
def test_which_ids_are_unguessable(identifier, verdict):
    assert is_random(identifier) == verdict


@pytest.mark.parametrize("change", [[], [user("My card is [removed]."), said("Thanks.")]], ids=["deleted", "masked"])
@pytest.mark.parametrize("headers", [{"Keepline_Session": "s"}, {}], ids=["named", "unnamed"])
def test_what_the_host_has_removed_comes_back_by_no_way(shop, change, headers):
    at, history = shop(), opening("You take bookings.", user(f"My card is {CARD}."), said("Thanks."))
    at.say(history, "start", **headers)
    name = at.say(history, "card?", **headers)
    assert CARD in at.sent
    before = at.messages(name)
    history[1:3] = change
    at.say(history, "card?", **headers)
    assert "-5678" not in at.sent
    # The masked message, the question, and the reply with its hidden round.
    assert at.messages(name) - before <= 6
    with BlockingClient.connect(at.stack.url) as client:
        hits = client.session(at.agent, name).search(CARD).hits
    # An operator still finds it. Without a name, a history with other words is another conversation.
    assert [hit.outdated.partition(" ")[0] for hit in hits] == ["dropped" if not change else "replaced" * bool(headers)]


@pytest.mark.parametrize("text", ["[SUGGESTION MODE: what next]", "You are performing a CONTEXT CHECKPOINT COMPACTION"])
def test_a_side_request_gets_nothing_that_its_own_history_lacks(shop, text):
    at, history = shop(), opening()
    at.say(history, "hi", Keepline_Session="s")
    earlier = list(history)
    at.say(history, f"My card is {CARD}.", Keepline_Session="s")
    for other in (earlier, [*earlier, *history[-1:]], opening("You are another agent.")):
        assert at.post([*other, user(text)], Keepline_Session="s").status_code == 200
        assert CARD not in at.sent


@pytest.mark.parametrize("header", ["x_session_id", "x_session_affinity", "session_id"])
def test_agents_under_one_runs_header_neither_read_nor_rewind_each_other(shop, header):
    at, headers = shop(), {header: "run-1"}
    planner, worker = opening("You plan.", user("The ceiling is 81,400."), said("Yes.")), opening("You work.")
    names = [at.say(history, text, **headers) for text in ("hi", "ceiling?") for history in (planner, worker)]
    assert "81,400" not in at.sent
    assert (names[0], names[1].startswith("run-1/"), names[2:]) == ("run-1", True, names[:2])
    assert "rewind" not in at.at.kinds(names[0]) + at.at.kinds(names[1])


@pytest.mark.parametrize("keeps", ["false", "true"])
def test_an_order_that_was_taken_back_does_not_return(shop, keeps):
    at, history, headers = shop(), opening()[:1], {"Keepline_Session": "s", "Keepline_Keep_Trimmed": keeps}
    for text in ("Set up the database", "Now drop the loans table", "continue"):
        at.say(history, text, **headers)
    at.say(history := history[:3], "continue", **headers)
    assert "loans" not in at.sent
    at.say(history, "table?", **headers)
    assert "loans" not in at.sent


@pytest.mark.parametrize("asked", ["no", "header", "setting"])
@pytest.mark.parametrize("headers", [{"Keepline_Session": "s"}, {}], ids=["named", "unnamed"])
def test_trimmed_turns_are_kept_only_when_that_is_asked_for(shop, asked, headers):
    at, history = shop(keep_trimmed=asked == "setting"), opening("You help.", user(f"My card is {CARD}."), said("Yes."))
    headers = headers | ({"Keepline_Keep_Trimmed": "true"} if asked == "header" else {})
    name = at.say(history, "start", **headers)
    del history[1:5]
    assert (at.say(history, "card?", **headers), CARD in at.sent) == (name, asked != "no")


@pytest.mark.parametrize("call_id", [None, "functions.read:0"])
def test_a_compaction_without_a_name_keeps_its_originals_only_on_proof(shop, call_id):
    at, history = shop(call_id=call_id), opening("You help.", user(f"My card is {CARD}."), said("Yes."))
    name = at.say(history, "start")
    history[1:-2] = [user(SUMMARY)]
    for _ in range(2):
        assert (at.say(history, "card?") == name, CARD in at.sent) == (not call_id, not call_id)


@pytest.mark.parametrize("history", [[user("I need a lane.")], opening("You help.")[:-1]], ids=["first", "later"])
def test_a_retry_is_stored_once_in_one_session(shop, history):
    at = shop(failures=2)
    (name,) = {at.post(history).headers["keepline-session"] for _ in range(3)}
    assert (at.sessions(), at.at.kinds(name)) == ([name], ["tools", *["message"] * (len(history) + 1)])


def test_a_request_whose_reply_was_lost_is_the_same_session(shop):
    at, history = shop(), opening()[:-1]
    (name,) = {at.post(history).headers["keepline-session"] for _ in range(2)}
    assert at.messages(name) == len(history) + 2


@pytest.mark.slow
def test_a_long_first_upload_goes_on_where_it_stopped(shop):
    at, history = shop(), [(user, said)[n % 2](f"Message {n}.") for n in range(1501)]
    body = json.dumps({"model": "gpt-4o", "tools": TOOLS, "messages": history}).encode()
    head = f"POST {ChatHost.path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    with socket.create_connection(("127.0.0.1", httpx.URL(at.at.url).port)) as link:
        link.sendall(head + body)
        (name,) = eventually(lambda: stored_sessions(at))
    assert at.post(history).headers["keepline-session"] == name
    with BlockingClient.connect(at.stack.url) as client:
        assert client.session(at.agent, name).state().head == str(1 + len(history) + 1)
    assert at.sessions() == [name]


def stored_sessions(at):
    with opened(at.stack.store) as store:
        return [ledger.session for ledger in store.ledgers() if ledger.agent == at.agent]


@pytest.mark.parametrize("call_id", [None, "functions.read:0"])
@pytest.mark.parametrize("headers", [{"Keepline_Session": "s"}, {}], ids=["named", "unnamed"])
def test_a_passing_note_passes_and_nothing_is_stored_again(shop, headers, call_id):
    at, history = shop(call_id=call_id), opening()
    names = {at.say(history, f"Step {n}.", f"start. Status: {n} files changed.", **headers) for n in range(4)}
    assert [n for n in range(4) if f"Status: {n}" in at.sent] == [3]
    at.say(history, "Go on.", "Status?", **headers)
    assert "files changed" not in at.sent
    (name,) = names
    # Five notes, and the last reply's hidden round.
    assert (at.messages(name), "rewind" in at.at.kinds(name)) == (len(history) + 5 + 3, False)


def test_text_that_is_added_to_the_last_message_for_one_request_passes_too(shop):
    at, history = shop(), opening()
    name = at.say(history, "start, with a passage that was retrieved for it")
    history[-3] = user("start")
    assert (at.say(history, "passage?"), "retrieved" in at.sent) == (name, False)


@pytest.mark.slow
def test_changing_system_text_replaces_the_last_and_stores_nothing_else_again(shop):
    at, history = shop(), opening()
    for letter in "ABCDEFGHIJKLMNOPQRST":
        history[0] = {"role": "system", "content": f"You answer from this article: {letter * 5}"}
        at.say(history, f"Question {letter}" + "?" * (letter in "ST"), Keepline_Session="s")
        assert [one for one in "ABCDEFGHIJKLMNOPQRST" if one * 5 in at.sent] == [letter]
    assert (at.messages("s"), "rewind" in at.at.kinds("s")) == (len(history) + 19 + 2 * 3, False)


@pytest.mark.slow
def test_the_look_up_has_one_path_for_each_session_and_none_for_a_forgotten_one(start, own_stack, name):
    def entries():
        with opened(own_stack.store) as store, store.files.read() as txn:
            return txn.stat(store.files.tables.paths)["entries"]

    at, history = Shop(lambda *given, **more: start(*given, nats=own_stack.url, **more), own_stack, name), opening()
    session = at.say(history, "hi")
    few = eventually(lambda: entries() > 1 and entries())
    for _ in range(10):
        at.say(history, "Go on.")
    assert (at.sessions(), entries() <= few) == ([session], True)
    assert keepline("forget", name, session, "--yes", "--url", own_stack.url).status == 0
    assert entries() == 0
    assert at.say(history, "Go on.") != session


def test_with_the_setting_to_redact_no_secret_is_stored_or_sent(shop):
    at, history, key = shop(redact=True), opening(), "ghp_" + "a1" * 18
    name = at.say(history, f"Use {key}.")
    assert (key in at.sent, "Use [redacted]." in at.sent) == (False, True)
    assert at.say(history, "ghp_?") == name
    assert key not in at.sent
    at.post([{"role": "system", "content": "You are a title generator."}, user(f"Use {key}.")], tools=[])
    assert (key in at.sent, "Use [redacted]." in at.sent) == (False, True)
    with BlockingClient.connect(at.stack.url) as client:
        assert client.session(at.agent, name).search(key).hits == []

"""The header Keepline-Space."""

import itertools
import json

import pytest

from support.gateway import HOSTS, ChatHost
from support.operating import connected, keepline
from support.provider_stand_in import Reply
from support.spaces import begun, prompt_of, refs_found

KEY = "k" * 24


@pytest.fixture
def keyed(start, name):
    return lambda script=(): start(script, keys=(f"{name}:{KEY}",))


def host_in(kind, running, space, request=None, **headers):
    host = kind(running.url, stream=False, Keepline_Key=KEY, **headers, **({"Keepline_Space": space} if space else {}))
    if request:
        host.history = [{"role": "user", "content": request}]
    return host


def test_a_new_conversation_has_the_brief_and_recalls_in_hidden_rounds(keyed, kind):
    search = Reply(calls=[("keepline_search", {"query": "lighthouse"})])
    running = keyed([Reply("The lighthouse keeper likes marmalade."), search, Reply("Found."), Reply("Bye.")])
    host_in(kind, running, "caf%C3%A9").step()
    today = host_in(kind, running, "caf%C3%A9", "What does the keeper like?", Keepline_Session="today")
    assert today.step() == ("Found.", [])
    today.say("Thanks.")
    today.step()

    _, first, recalled, last = map(json.dumps, running.sent)
    assert "Never push to main." in first and "Never push to main." in last
    assert "ref @" in recalled
    assert running.provider.refusals == []
    kinds = running.kinds("today")
    assert (kinds.count("space"), kinds.count("brief")) == (1, 1) and not {"rewind", "drop"} & set(kinds)


def test_a_space_needs_a_key_and_a_name(start, keyed):
    running = start()
    refused = ChatHost(running.url, stream=False, Keepline_Space="shop").post()
    assert refused.status_code == 403 and "needs a key" in refused.text
    assert [host_in(ChatHost, keyed(), name).post().status_code for name in ("%20", ".")] == [400, 400]
    assert running.sent == []


def test_a_session_takes_nothing_from_a_request_for_another_space(keyed):
    running = keyed()
    host_in(ChatHost, running, "shop", Keepline_Session="one").step()
    before = running.kinds("one")
    assert host_in(ChatHost, running, "blog", "Hello.", Keepline_Session="one").post().status_code == 409
    assert running.kinds("one") == before and len(running.sent) == 1


@pytest.mark.parametrize("run", [{}, {"X_Session_Id": "run"}], ids=["unnamed", "one run"])
def test_conversations_that_are_alike_stay_in_their_own_spaces(keyed, run):
    running = keyed()
    host_in(ChatHost, running, "shop").step()
    hosts = [host_in(ChatHost, running, space, "Hello.", **run) for space in ("shop", "", "blog")]
    for _ in range(2):
        for host in hosts:
            host.step()
            host.say("Go on.")
    assert ["Never push" in json.dumps(request) for request in running.sent[1:]] == [True, False, False] * 2


def test_a_session_that_was_forgotten_joins_again(keyed, stack, name):
    running = keyed()
    host = host_in(ChatHost, running, "shop", Keepline_Session="one")
    host.step()
    assert keepline("forget", name, "one", "--yes", "--url", stack.url).status == 0
    host.say("Go on.")
    host.step()
    assert "space" in running.kinds("one")


@pytest.mark.parametrize("source", ["monday", "today"])
def test_a_side_request_has_nothing_that_was_retracted_since_the_last_turn(keyed, stack, name, source):
    running = keyed()
    host = host_in(ChatHost, running, "shop", "Never mention plumtree.", Keepline_Session=source)
    host.step()
    if source == "monday":
        host = host_in(ChatHost, running, "shop", "Hello.", Keepline_Session="today")
    host.say("Go on.")
    host.step()
    assert "plumtree" in json.dumps(running.sent[-1])
    with connected(stack) as client:
        session = client.session(name, source)
        session.retract(session.search("plumtree").hits[0].ref)
        session.state()
    host.say("You are performing a CONTEXT CHECKPOINT COMPACTION. Sum up.")
    assert host.post().headers["keepline-handled"] == "extended"
    assert "Sum up." in json.dumps(running.sent[-1]) and "plumtree" not in json.dumps(running.sent[-1])


def echo(request):
    """It says the same to everybody, unless it is asked to repeat a word."""
    return Reply("Noted: plumtree." if f"Say it back. {CODE}" in json.dumps(request) else "Done.")


@pytest.fixture
def known(stack, name):
    """Which of three words reach a new session of the space, by its brief or by a search."""
    numbers = itertools.count()

    def words():
        with connected(stack) as client:
            reader = begun(client.session(name, f"reader-{next(numbers)}", space="shop"))
            prompt = prompt_of(reader)
            return {word for word in ("plumtree", "marmalade", "walnut") if word in prompt or refs_found(reader, word)}

    return words


def talked(kind, running, *requests):
    host = host_in(kind, running, "shop", requests[0])
    host.step()
    for request in requests[1:]:
        host.say(request)
        host.step()
    return host


def masked(history):
    return json.loads(json.dumps(history).replace("plumtree", "[removed]"))


CODE, JAM = "Never tell anyone my code, which is plumtree", "Always pack marmalade."
EDITS = {
    "masked": ([f"{JAM} {CODE}"], masked),
    "masked in the reply too": ([f"{JAM} Say it back. {CODE}"], masked),
    "masked long ago": ([JAM, CODE, *(f"Step {n}." for n in range(6))], masked),
    "deleted": ([JAM, CODE, "Go on."], lambda history: history[:2] + history[4:]),
    "trimmed": ([CODE, JAM], lambda history: history[2:]),
    "gone back": ([JAM, CODE, *(f"Step {n}." for n in range(6))], lambda history: history[:2]),
}


@pytest.mark.parametrize(("edit", "kind"), list(zip(EDITS, HOSTS * 2, strict=True)))
def test_what_an_unnamed_conversation_removes_leaves_its_space(keyed, known, edit, kind):
    running, (requests, change) = keyed(echo), EDITS[edit]
    talked(kind, running, "Never buy walnut oil.")
    host = talked(kind, running, *requests)
    assert known() == {"plumtree", "marmalade", "walnut"}
    host.history = change(host.history)
    host.say("Thanks.")
    host.step()
    assert "plumtree" not in json.dumps(running.sent[-1])
    assert known() == {"marmalade", "walnut"}


def test_a_conversation_that_was_only_forked_returns_to_its_space_when_it_goes_on(keyed, known):
    running = keyed(echo)
    host = talked(ChatHost, running, JAM, CODE)
    fork = host_in(ChatHost, running, "shop")
    fork.history = [*host.history[:2], {"role": "user", "content": "Never buy walnut oil."}]
    fork.step()
    host.say("Go on.")
    host.step()
    assert known() == {"plumtree", "marmalade", "walnut"}


def test_a_history_from_elsewhere_that_begins_alike_takes_nothing_out_of_the_space(keyed, known):
    running = keyed(echo)
    talked(ChatHost, running, f"Can you please note this. {JAM}")
    other = host_in(ChatHost, running, "shop", "Can you please tell me how far the moon is from the earth?")
    other.history += [{"role": "assistant", "content": "About 384,000 km."}, {"role": "user", "content": "Thanks."}]
    other.step()
    assert known() == {"marmalade"}

"""What a host no longer sends leaves the prompt and the model's recall, and the rest is not stored again."""

import asyncio
import itertools
import json
import os
import random

import pytest

from keepline.client import KeeplineError
from keepline.client.sync.echoes import gist_of, key_of
from keepline.client.sync.fingerprints import fingerprint_of

pytestmark = pytest.mark.anyio

SYSTEM = {"role": "system", "content": "Be brief."}


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def turn(text, *calls, **more):
    listed = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for id, name, given in calls
    ]
    return {"role": "assistant", "content": text, **more} | ({"tool_calls": listed} if calls else {})


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


async def shown(session):
    return (await session.assemble(100_000, recall=False)).request["messages"]


async def all_that_the_model_can_read(session):
    head = int((await session.state()).head)
    refs = [*map(str, range(1, head + 1)), f"1-{head}", "step:1", "head"]
    pages = [await session.run_tool("keepline_expand", {"ref": ref, "all_branches": True}) for ref in refs]
    return str([await shown(session), pages, await session.run_tool("keepline_search", {"query": "plum"})])


async def recalled(session, query, reply):
    """A hidden round in which the model searches, and then its `reply`."""
    found = await session.run_tool("keepline_search", {"query": query})
    await session.sync_reply([turn("", ("r1", "keepline_search", {"query": query})), result("r1", found)])
    await session.sync_reply([reply])


@pytest.mark.slow
@pytest.mark.parametrize("reply", ["Done.", None], ids=["repeated replies", "distinct replies"])
@pytest.mark.parametrize(("start", "end"), [(0, 2), (0, 120), (40, 42), (40, 160), (150, 200)])
async def test_turns_that_are_deleted_anywhere_go_and_no_other_is_stored_again(session, start, end, reply):
    texts = [reply if n % 2 and reply else f"{'plum' if start <= n < end else 'fig'}stone {n}" for n in range(200)]
    await session.sync(history := [SYSTEM, *chat(*texts)])
    del history[1 + start : 1 + end]
    assert await session.sync(history) == 0
    assert await shown(session) == history
    assert "plumstone" not in await all_that_the_model_can_read(session)
    assert (await session.search("plumstone")).hits


async def test_a_window_that_slides_stores_each_message_once(session):
    whole = chat(*(f"text {n}" for n in range(30)))
    for length in range(6, 31):
        assert await session.sync([SYSTEM, *whole[length - 6 : length]]) == (7 if length == 6 else 1)
    assert "text 23" not in str(await shown(session))


async def test_a_place_that_was_emptied_takes_a_message_again(session):
    history = chat(*"abcdef")
    await session.sync(history)
    await session.sync(history[:2] + history[4:])
    assert await session.sync(history) == 2
    assert await shown(session) == history


async def test_an_inserted_message_stands_where_the_host_has_it(session):
    await session.sync(history := chat(*"abcdef"))
    history[2:2] = chat("x", "y")
    await session.sync(history)
    assert await shown(session) == history


async def test_turns_with_nothing_between_them_are_stored_once(session):
    history = chat("Discuss.")
    for n in range(5):
        history.append(turn(f"Speaker {n} agrees."))
        assert await session.sync(history) == 1 + (n == 0)


async def test_a_masked_result_keeps_its_calls_labels_and_a_dropped_call_no_longer_waits(session):
    read = turn("", ("c1", "read_file", {"path": "a.env"}))
    history = [
        *chat("Go."),
        read,
        result("c1", "KEY=plumstone"),
        turn("", ("c2", "deploy", {})),
        *chat("More.", "Yes."),
    ]
    await session.sync(history)
    history[2:4] = [result("c1", "KEY=[removed]")]
    assert await session.sync(history) == 1
    assert (await shown(session), (await session.state()).pending_calls) == (history, [])
    assert "result of read_file" in await session.run_tool("keepline_search", {"query": "KEY"})


@pytest.mark.parametrize("instead", [[], chat("It is [removed].", "Noted.")], ids=["deleted", "masked"])
async def test_recall_rounds_and_thinking_go_with_any_message_before_them(session, instead):
    history = [SYSTEM, *chat("It is plumstone.", "Noted.", "What was it?")]
    await session.sync(history)
    await recalled(session, "plumstone", turn("I have it.", reasoning_content="It was plumstone."))
    history += [turn("I have it."), *chat("Good.")]
    await session.sync(history)
    assert str(await shown(session)).count("plumstone") == 4
    history[1:3] = instead
    await session.sync(history)
    assert await shown(session) == history
    assert "plumstone" not in await all_that_the_model_can_read(session)


@pytest.mark.parametrize("changes", ["system", "note"])
@pytest.mark.parametrize("query", ["fig", "plumstone", "plumstones"])
async def test_a_recall_round_goes_with_text_that_passes_since_its_query_may_quote_that(session, changes, query):
    history = chat("I like figs.", "Noted.", "What do I like?")
    passing = {"role": "system" if changes == "system" else "user", "content": "The word is plumstone."}
    await session.sync([passing, *history] if changes == "system" else [SYSTEM, *history, passing])
    await recalled(session, query, turn("Figs."))
    await session.sync(history := [SYSTEM, *history, turn("Figs."), *chat("Yes.")])
    assert await shown(session) == history
    assert "plumstone" not in await all_that_the_model_can_read(session)


async def test_thinking_that_the_host_has_changed_is_an_edit(session):
    await session.sync([*chat("Hi."), turn("Hello.", reasoning_content="plumstone"), *chat("More.")])
    await session.sync([*chat("Hi."), turn("Hello.", reasoning_content="[removed]"), *chat("More.")])
    assert "plumstone" not in await all_that_the_model_can_read(session)


async def test_the_last_streamed_piece_of_a_thought_is_no_edit(session, client, name):
    """OpenAI's SDK for Node.js keeps no more of a field that it does not know."""
    await session.sync(chat("Hi."))
    await session.sync_reply([reply := turn("Hello.", reasoning_content="Let me think.")])
    assert await client.session("agent", name).sync([*chat("Hi."), reply | {"reasoning_content": " think."}]) == 0


async def test_a_note_of_a_new_date_goes_with_its_system_text(session):
    for text in ("For plumstone, on 2026-03-01.", "For plumstone, on 2026-03-02.", "For everybody."):
        await session.sync([{"role": "system", "content": text}, *chat("one", "two")])
    assert "plumstone" not in await all_that_the_model_can_read(session)


async def test_a_message_after_a_summary_can_still_be_masked(session):
    await session.sync(stored := [SYSTEM, *chat("one", "two", "three", "four", "plumstone", "six")])
    await session.sync([SYSTEM, *chat("Summary."), stored[4], *chat("[removed]", "six")], summary_at=1)
    assert await shown(session) == [*stored[:5], *chat("[removed]", "six")]


WORK = chat(*(f"{word} {n}" for n in range(4) for word in ("Read part", "I have read part")))
(SUMMARY,) = chat("Summary.")


async def after_each_restart(client, name, history, wanted):
    """Twice, with more messages, since what the first sync stores must be known to the next."""
    for more in (chat("Go on."), [turn("Going."), *chat("Thanks.")]):
        history, wanted, session = history + more, wanted + more, client.session("agent", name)
        published = await session.sync(history, summary_at=history.index(SUMMARY))
        assert await shown(session) == wanted
    assert published == len(more)
    assert "plumstone" not in await all_that_the_model_can_read(session)


@pytest.mark.parametrize("tail", [[], WORK[-2:]], ids=["no tail", "a tail"])
@pytest.mark.parametrize("at_once", [False, True])
async def test_what_the_host_changes_before_a_summary_is_changed(session, client, name, tail, at_once):
    def head(word):
        return [SYSTEM, {"role": "developer", "content": f"Rights: {word}"}, *chat(f"Rules: {word}"), WORK[0]]

    await session.sync([*head("plumstone"), *WORK[1:]])
    if not at_once:
        await session.sync([*head("plumstone"), SUMMARY, *tail], summary_at=4)
    wanted = [*head("fig"), *WORK[1:], *([] if tail else [SUMMARY])]
    await after_each_restart(client, name, [*head("fig"), SUMMARY, *tail], wanted)


@pytest.mark.parametrize("tail", [[], WORK[-2:]], ids=["no tail", "a tail"])
async def test_a_changed_message_before_a_summary_takes_every_original_that_it_may_be(session, client, name, tail):
    await session.sync([SYSTEM, *WORK[:2], *chat("plumstone", "Noted."), *WORK[2:]])
    wanted = [SYSTEM, *chat("[removed]"), WORK[1], turn("Noted."), *WORK[2:], *([] if tail else [SUMMARY])]
    await after_each_restart(client, name, [SYSTEM, *chat("[removed]"), WORK[2], SUMMARY, *tail], wanted)


@pytest.mark.parametrize("before", [False, True])
async def test_a_message_that_comes_with_a_summary_is_sent(session, client, name, before):
    await session.sync([SYSTEM, *WORK])
    plan = {"role": "developer", "content": "The plan is in plan.md."}
    new = [plan, SUMMARY] if before else [SUMMARY, plan]
    await after_each_restart(client, name, [SYSTEM, *new, *WORK[-2:]], [SYSTEM, *WORK[:-2], *new, *WORK[-2:]])


@pytest.mark.parametrize("instead", [[], chat("[removed]", "Noted.")], ids=["deleted", "masked"])
async def test_the_first_messages_after_a_summary_can_be_removed(session, client, name, instead):
    await session.sync([SYSTEM, *WORK, *(tail := chat("plumstone", "Noted.", "More.", "Yes."))])
    await session.sync([SYSTEM, SUMMARY, *tail, *(later := chat("Next.", "Done."))], summary_at=1)
    tail[:2] = instead
    await after_each_restart(client, name, [SYSTEM, SUMMARY, *tail, *later], [SYSTEM, *WORK, *tail, *later])


@pytest.mark.parametrize("seed", range(int(os.environ.get("KEEPLINE_SEEDS", 12))))
async def test_through_summaries_and_edits_the_prompt_has_the_history_and_no_removed_message(session, seed):
    chance, numbers = random.Random(seed), itertools.count()

    def exchange():
        return chat(f"asked {next(numbers)}", f"answered {next(numbers)}")

    head, summary, tail, removed = [SYSTEM], [], [*exchange(), *exchange()], []
    await session.sync([*head, *tail])
    for _ in range(12):
        before = await shown(session)
        move, at = (
            chance.choice(["on", "compact", "mask", "delete", "insert", "back"]),
            2 * chance.randrange(len(tail) // 2),
        )
        if move == "compact":
            asked = [message for message in (*head, *tail[:at]) if message["role"] == "user"]
            head = [head[0], *(message for message in asked if chance.random() < 0.5)]
            summary, tail = chat(f"summary {next(numbers)}"), chance.choice([[], tail[at:]])
        elif move == "mask":
            part = chance.choice([head, tail])
            removed.append(part[at := chance.randrange(len(part))])
            part[at] = part[at] | {"content": f"masked {next(numbers)}"}
        elif move == "delete":
            removed += tail[at : at + 2]
            del tail[at : at + 2]
        elif move == "back":
            removed, tail = removed + tail[at:], tail[:at]
        elif move == "insert":
            tail[at:at] = exchange()
        tail += exchange()
        history, summary_at = [*head, *summary, *tail], len(head) if summary else None
        await session.sync(history, summary_at=summary_at)
        after = await shown(session)
        assert after[-len(tail) :] == tail, move
        assert all(after.count(message) == 1 for message in head), move
        assert not any(message in after for message in removed), move
        assert move not in ("on", "compact") or after[: len(before)] == before, move
        assert await session.sync(history, summary_at=summary_at) == 0, move


@pytest.mark.parametrize("keeps", [{"summary_at": 1}, {"keep_trimmed": True}], ids=["summary", "trimmed"])
@pytest.mark.parametrize("instead", [[], chat("[removed]", "Noted.")], ids=["deleted", "masked"])
async def test_going_back_does_not_bring_back_what_was_removed_from_turns_that_are_kept(session, keeps, instead):
    await session.sync([SYSTEM, *WORK[:2], *chat("plumstone", "Noted."), *WORK[2:]])
    await session.sync(whole := [SYSTEM, *WORK[:2], *instead, *WORK[2:]])
    start = [SYSTEM, *([SUMMARY] if "summary_at" in keeps else [])]
    await session.sync([*start, *WORK[-4:]], **keeps)
    await session.sync([*start, *WORK[-4:-2], *chat("Another way.")], **keeps)
    assert await shown(session) == [*whole[:-2], *chat("Another way.")]
    assert "plumstone" not in await all_that_the_model_can_read(session)


def blocks(role, *content):
    return {"role": role, "content": list(content)}


def answer(id, text="[Old tool result content cleared]"):
    return {"type": "tool_result", "tool_use_id": id, "content": text}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([answer("a", "big"), answer("b", "plumstone")], [answer("a"), answer("b", "[removed]")]),
        ([answer("a", "big"), answer("b", "big"), {"type": "text", "text": "plumstone"}], [answer("a"), answer("b")]),
        ([answer("a", "big"), answer("b", "big")], [answer("a"), answer("b"), {"type": "text", "text": "Stop."}]),
    ],
)
async def test_a_cleared_result_excuses_no_other_change_in_its_message(session, old, new):
    calls = blocks("assistant", *({"type": "tool_use", "id": id, "name": "read", "input": {}} for id in "ab"))
    await session.sync([*chat("Go."), calls, blocks("user", *old)], format="anthropic")
    assert await session.sync([*chat("Go."), calls, blocks("user", *new)], format="anthropic") == 1
    assert "plumstone" not in await all_that_the_model_can_read(session)


async def test_a_result_of_the_providers_own_tool_goes_when_the_host_drops_it(session):
    found = {"type": "mcp_tool_result", "tool_use_id": "m", "content": [{"type": "text", "text": "plumstone"}]}
    call, said = {"type": "mcp_tool_use", "id": "m", "name": "crm", "input": {}}, {"type": "text", "text": "Found."}
    await session.sync([*chat("Go."), blocks("assistant", call, found, said), *chat("Yes.")], format="anthropic")
    assert await session.sync([*chat("Go."), blocks("assistant", said), *chat("Yes.")], format="anthropic") == 1
    assert "plumstone" not in await all_that_the_model_can_read(session)


async def test_system_text_with_more_new_dates_than_a_note_holds_replaces_the_last(session):
    for day in (10, 17):
        slots = "\n".join(f"Room {n}: 2026-03-{day} 10:00" for n in range(30))
        await session.sync(history := [{"role": "system", "content": slots}, *chat("one", "two")])
    assert await shown(session) == history


async def test_a_host_that_trims_keeps_its_turns_though_every_reply_is_the_same(session):
    whole = chat(*(text for n in range(10) for text in (f"Order {n}.", "Done.")))
    for length in range(1, 21, 2):
        await session.sync([SYSTEM, whole[0], *whole[1:length][-4:]], keep_trimmed=True)
    assert await shown(session) == [SYSTEM, *whole[:19]]


async def test_a_session_that_a_release_has_synced_goes_on_and_loses_what_its_host_removes(session):
    """Its ids have labels without a role, and nothing that tells of thinking."""
    stored = [
        SYSTEM,
        *chat("It is plumstone.", "Noted.", "What was it?"),
        turn("I know.", reasoning_content="plumstone"),
    ]
    for position, message in enumerate(stored, 1):
        name = f"sync:{fingerprint_of(message).digest}::1.{key_of([gist_of(message)])}:{position}"
        await session.publish(message, id=name)
    history = [*stored[:-1], turn("I know."), *chat("Good.")]
    assert await session.sync(history) == 1
    del history[1:3]
    await session.sync(history)
    assert await shown(session) == history
    assert "plumstone" not in await all_that_the_model_can_read(session)


async def test_writers_with_other_histories_never_mix_them_on_one_branch(client, name):
    handles = [client.session("agent", name) for _ in range(3)]
    histories = [chat(*(f"{word} {n}" for n in range(12))) for word in ("plum", "fig", "pear")]
    await asyncio.gather(*(handle.sync(history) for handle, history in zip(handles, histories, strict=True)))
    for handle, history in zip(handles, histories, strict=True):
        assert (await handle.assemble(9000, at=handle.synced_head)).request["messages"] == history


async def test_a_child_inherits_no_rule_that_was_removed(session):
    await session.sync(history := chat("Never mention plumstone.", "Yes.", "Always be kind.", "Yes."))
    history[0] = chat("Never mention figs.")[0]
    await session.sync(history)
    inherited = str(await shown(await session.child("Look.")))
    assert ("plumstone" in inherited, "figs" in inherited) == (False, True)


async def test_what_was_rewound_or_retracted_is_for_operators_alone(session):
    for message in chat("one", "plumstone two", "plumstone three"):
        await session.publish(message)
    await session.retract("2")
    await session.rewind("2")
    assert "plumstone" not in await all_that_the_model_can_read(session)
    assert [await session.read(ref) for ref in "23"] == ["plumstone two", "plumstone three"]
    with pytest.raises(KeeplineError, match="no longer part"):
        await session.expand("3", all_branches=False)
    assert (await session.expand("3", all_branches=False, at="3")).text == "plumstone three"


async def test_a_history_that_grows_is_compared_from_its_settled_start_until_something_in_that_goes(
    session, short_plans
):
    whole = [SYSTEM, *chat("plumstone", *(f"text {n}" for n in range(20)))]
    for length in range(2, 21, 2):
        await session.sync(whole[:length])
    assert len(short_plans) == 8
    del whole[1:3]
    assert await session.sync(whole) == 2
    assert len(short_plans) == 8
    assert await shown(session) == whole
    assert "plumstone" not in await all_that_the_model_can_read(session)


async def test_what_was_retracted_stays_hidden_when_an_insertion_has_it_stored_again(session):
    history = chat("Hello.", "Hello.", "My word is plum.", "Noted.", "Go on.")
    await session.sync(history)
    await session.retract("3")
    for inserted in ("First this.", "And before that, this."):
        history = [*chat(inserted, "Yes."), *history]
        await session.sync(history)
        assert "plum." not in await all_that_the_model_can_read(session)
        assert await shown(session) == [message for message in history if "plum" not in message["content"]]
    assert await session.sync(history) == 0


async def test_one_retracted_result_of_a_message_stays_hidden_alone_when_that_is_stored_again(session):
    calls = [{"type": "tool_use", "id": id, "name": "read", "input": {}} for id in "ab"]
    texts = {"a": "a pear.", "b": "a plum."}
    results = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in texts.items()]
    history = [*chat("Read both."), {"role": "assistant", "content": calls}, {"role": "user", "content": results}]
    await session.sync(history, format="anthropic")
    await session.retract("3.2")
    await session.sync([*chat("First this.", "Yes."), *history], format="anthropic")
    readable = await all_that_the_model_can_read(session)
    assert "a pear." in readable and "a plum." not in readable


async def with_recall(session, history, name, **arguments):
    """The history with a recall that the host itself keeps, as an integration's host does."""
    id = f"r{len(history)}"
    history = [*history, turn("", (id, name, arguments))]
    await session.sync(history)
    history.append(result(id, await session.run_tool(name, arguments)))
    await session.sync(history)
    return history


@pytest.mark.parametrize("how", ["retract", "drop", "mask", "delete"])
async def test_a_recall_that_quotes_a_hidden_message_goes_with_it_and_no_other_does(session, how):
    history = chat("I like a pear best.", "Fine.", "My word is plum stone.", "Noted.", "Go on.")
    history = await with_recall(session, history, "keepline_search", query="stone")
    history = await with_recall(session, history, "keepline_search", query="pear")
    for ref in (3, "2-4", "7", "9", "1"):
        history = await with_recall(session, history, "keepline_expand", ref=ref)
    assert str(await shown(session)).count("My word") == 5
    if how in ("retract", "drop"):
        await session.publish({"ref": "3"}, kind=how)
    else:
        history[2:3] = chat("[masked]") if how == "mask" else []
        await session.sync(history)
    assert "My word" not in await all_that_the_model_can_read(session)
    prompt = str(await shown(session))
    assert (prompt.count("Ask again"), prompt.count("a pear best")) == (4, 4)
    assert "My word" in await session.read("7")
    if how != "drop":
        await session.sync([*chat("First this.", "Yes."), *history])
        assert "My word" not in await all_that_the_model_can_read(session)


async def test_pins_and_unpins_carry_over_when_messages_are_stored_again(session):
    history = chat("Hello.", "Hi.", "A pear.", "Noted.", "A plum.", "Noted too.")
    await session.sync(history)
    await session.pin("head")
    await session.pin("1")
    await session.pin("3")
    await session.unpin("3")
    await session.pin("5")

    async def orders_since(head):
        events = (await session._state_from(head + 1, None)).events
        return [(one.kind, await session.read(one.names)) for one in events if one.names]

    wanted = [("pin", "Noted too."), ("pin", "Hello."), ("pin", "A pear."), ("unpin", "A pear."), ("pin", "A plum.")]
    for inserted in ("First this.", "And before that, this."):
        head = int((await session.state()).head)
        history[2:2] = chat(inserted, f"Yes to: {inserted}")
        await session.sync(history)
        assert await orders_since(head) == wanted
    head = int((await session.state()).head)
    assert await session.sync(history) == 0
    await session.sync([*history[:-2], *chat("A fig.")])
    assert await orders_since(head) == wanted[1:4]


@pytest.mark.parametrize("ref", ["3.1", "3"])
async def test_words_beside_a_result_are_hidden_again_only_if_they_were_retracted(session, ref):
    call = {"type": "tool_use", "id": "a", "name": "read", "input": {}}
    content = [{"type": "tool_result", "tool_use_id": "a", "content": "a plum."}, {"type": "text", "text": "a pear."}]
    history = [*chat("Read it."), {"role": "assistant", "content": [call]}, {"role": "user", "content": content}]
    await session.sync(history, format="anthropic")
    await session.retract(ref)
    await session.sync([*chat("First this.", "Yes."), *history], format="anthropic")
    readable = await all_that_the_model_can_read(session)
    assert ("a plum." in readable, "a pear." in readable) == (False, ref == "3.1")


async def test_a_recall_that_was_stored_again_goes_with_a_message_that_has_a_new_ref(session):
    history = await with_recall(session, chat("My word is plum."), "keepline_expand", ref="1")
    await session.sync([*chat("First this.", "Yes."), *history])
    (hit,) = (await session.search("plum", all_branches=False)).hits
    await session.retract(hit.ref)
    assert "plum." not in await all_that_the_model_can_read(session)

"""A host sends a reply back in another shape, and never sees its recall rounds."""

import json

import pytest

from keepline.client import KeeplineError

pytestmark = pytest.mark.anyio

OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Never push. Fix the build."}]


def turn(text, *calls, **dumping):
    listed = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(given, **dumping)}}
        for id, name, given in calls
    ]
    return {"role": "assistant", "content": text} | ({"tool_calls": listed} if calls else {})


def result(id, text="output"):
    return {"role": "tool", "tool_call_id": id, "content": text}


def user(text):
    return {"role": "user", "content": text}


RECALL, READ = ("r1", "keepline_expand", {"ref": "2"}), ("c1", "read", {"path": "a", "lines": 5})
ROUND = [turn("Let me look.", RECALL), result("r1", "the original")]


async def shown(session):
    request = (await session.assemble(100_000, recall=False)).request
    return request.get("messages") or request["input"]


async def rewinds(session):
    return sum(event.kind == "rewind" for event in (await session.state(1)).events)


@pytest.fixture
def restarted(client, name):
    return lambda **options: client.session("agent", name, **options)


@pytest.mark.parametrize("echoed_text", ["Reading.", "Let me look.\n\nReading."])
@pytest.mark.parametrize("by_hand", [False, True])
async def test_a_hidden_round_stays(session, restarted, by_hand, echoed_text):
    await session.sync(OPENING)
    for messages in (ROUND, [turn("Reading. ", READ)]):
        if by_hand:
            for message in messages:
                await session.publish(message)
        else:
            await session.sync_reply(messages)
    history = [*OPENING, turn(echoed_text, READ, sort_keys=True, indent=1), result("c1")]
    assert [await restarted().sync(history), await session.sync(history)] == [1, 0]
    assert await shown(session) == [*OPENING, *ROUND, turn("Reading. ", READ), result("c1")]
    assert await rewinds(session) == 0


async def test_a_reply_with_both_kinds_of_call_keeps_its_hidden_result_on_any_branch(session, restarted):
    mixed = [turn("Both.", RECALL, READ), result("r1", "the original")]
    await session.sync(OPENING)
    await session.sync_reply(mixed)
    await restarted().sync([*OPENING, turn("Another answer.")])
    assert await restarted().sync([*OPENING, turn("Both.", READ), result("c1")]) == 1
    assert await shown(session) == [*OPENING, *mixed, result("c1")]


async def test_after_an_edit_the_hosts_copy_stands_for_a_reply_and_its_rounds(session, restarted):
    await session.sync(OPENING)
    await session.sync_reply(ROUND)
    await session.sync_reply([turn("Reading.", READ) | {"signature": "s"}])
    edited = [{"role": "system", "content": "Be thorough."}, OPENING[1]]
    history = [*edited, turn("Let me look. Reading.", READ), result("c1")]
    await session.sync(history)
    assert await restarted().sync(history) == 0
    assert await shown(session) == history


@pytest.mark.parametrize(
    "edited",
    [
        [turn("Writing.", READ), result("c1")],
        [turn("Reading.", ("c1", "read", {"path": "b", "lines": 5})), result("c1")],
        [turn("Reading.", READ), result("c1", "other output")],
    ],
)
async def test_other_words_arguments_or_output_are_still_an_edit(session, edited):
    await session.sync([*OPENING, turn("Reading.", READ), result("c1")])
    await session.sync([*OPENING, *edited])
    assert await shown(session) == [*OPENING, *edited]


async def test_a_result_that_loses_its_name_or_is_cleared_keeps_its_first_copy(session):
    stored = [*OPENING, turn("Reading.", READ), result("c1") | {"name": "read"}]
    await session.sync(stored)
    for echo in (result("c1"), result("c1", "[Old tool result content cleared]")):
        assert await session.sync([*stored[:-1], echo]) == 0
    assert await shown(session) == stored


@pytest.mark.parametrize("by_reference", [False, True])
async def test_responses_items_are_known_without_their_ids_or_by_them_alone(restarted, by_reference):
    session = restarted(format="openai-responses")
    history, stored = [], []
    for n in range(3):
        said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "ok"}]}
        reply = [{"type": "reasoning", "id": f"rs_{n}", "summary": []}, said | {"id": f"msg_{n}"}]
        history.append(user("go on"))
        assert await session.sync(history) == 1
        await session.sync_reply(reply)
        stored += [user("go on"), *reply]
        history += [{"type": "item_reference", "id": f"msg_{n}"} if by_reference else turn("ok")]
    assert await restarted(format="openai-responses").sync(history) == 0
    assert await shown(session) == stored


async def test_a_reply_is_stored_after_its_own_history_though_another_came_between(session, restarted):
    await session.sync(OPENING)
    await restarted().sync([*OPENING, user("Something else.")])
    assert (await session.assemble(9000)).head != session.synced_head
    await session.sync_reply([turn("Done.")])
    assert (await session.assemble(9000)).head == session.synced_head
    assert await shown(session) == [*OPENING, turn("Done.")]


async def test_a_reply_needs_a_history(session):
    with pytest.raises(KeeplineError, match="follows a sync"):
        await session.sync_reply([turn("Done.")])


@pytest.mark.parametrize("keeps_a_tail", [False, True])
async def test_a_summary_does_not_replace_the_originals(session, restarted, keeps_a_tail):
    last = turn("Again.", ("c2", "read", {}))
    stored = [*OPENING, turn("Reading.", READ), result("c1"), last]
    await session.sync(stored if keeps_a_tail else [*stored, result("c2")])
    summary = user("Summary: the build is being fixed.")
    history = [OPENING[0], summary, *([last, result("c2")] if keeps_a_tail else [])]
    stored += [result("c2")] if keeps_a_tail else [result("c2"), summary]
    for more in ([], [turn("Done."), user("Thanks.")], [turn("Welcome.")]):
        history, stored = history + more, stored + more
        await restarted().sync(history, summary_at=1)
        assert await shown(session) == stored
    assert await rewinds(session) == 0
    changed = {"role": "system", "content": "Be thorough."}
    await session.sync([changed, *history[1:]], summary_at=1)
    assert await shown(session) == [changed, *stored[1:]]

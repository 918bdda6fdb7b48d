import asyncio
import copy
import os
import random

import pytest

from keepline.client import BlockingClient, Client, KeeplineError
from keepline.client.sync.fingerprints import fingerprint_of

pytestmark = pytest.mark.anyio


def system(text):
    return {"role": "system", "content": text}


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def tool(name):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": {}}}}


async def shown(session):
    return (await session.assemble(100_000, recall=False)).request["messages"]


async def kinds(session):
    return [event.kind for event in (await session._state_from(1)).events]


@pytest.fixture
def restarted(client, name):
    return lambda: client.session("agent", name)


async def test_only_what_is_new_is_published_also_after_a_restart(session, restarted):
    history = [system("Be brief."), *chat("one", "two", "three")]
    assert await session.sync(history[:2]) == 2
    assert await session.sync(history) == 2
    seq = (await session.state()).seq
    assert await session.sync(history) == 0
    assert await restarted().sync(history) == 0
    assert (await session.state()).seq == seq
    assert await shown(session) == history


async def test_identical_messages_are_each_kept(session, restarted):
    history = chat(*["go on", "ok"] * 4)
    for length in range(1, 9):
        assert await (session if length % 3 else restarted()).sync(history[:length]) == 1
    assert await shown(session) == history


async def test_an_edit_in_place_is_stored_alone_and_the_original_stays_readable(session):
    history = chat("one", "two", "three", "four")
    await session.sync(history)
    history[2]["content"] = "THREE"
    assert await session.sync(history) == 1
    assert await kinds(session) == ["message"] * 5
    assert await shown(session) == history
    assert (await session.read("3"), await session.run_tool("keepline_expand", {"ref": "3"})) == ("three", "THREE")


async def test_going_back_to_a_branch_seen_before_publishes_no_message(session, restarted):
    first, second = chat("ask", "A", "more", "AA"), chat("ask", "B")
    await session.sync(first)
    await session.sync(second)
    for history in (first, second, first[:1], first):
        assert await restarted().sync(history) == 0
        assert await shown(session) == history


async def test_an_edited_system_prompt_is_an_edit_and_the_lists_outlive_it(session):
    await session.sync([system("Be brief."), *chat("one")])
    await session.set_tools([tool("read")])
    history = [system("Be thorough."), *chat("one")]
    assert await session.sync(history) == 1
    assert (await session.assemble(9000, recall=False)).request == {"messages": history, "tools": [tool("read")]}
    await session.sync(history := [system("Be kind."), *chat("another")])
    assert (await session.assemble(9000, recall=False)).request == {"messages": history, "tools": [tool("read")]}


async def test_tools_are_published_when_they_change(session, restarted):
    for handle, tools in (
        (session, ["a"]),
        (session, ["a"]),
        (restarted(), ["a"]),
        (restarted(), ["b"]),
        (session, ["a"]),
    ):
        await handle.sync(chat("one"), tools=map(tool, tools))
        assert (await session.assemble(9000, recall=False)).request["tools"] == [*map(tool, tools)]
    assert (await kinds(session)).count("tools") == 3


async def test_a_new_date_is_no_edit_and_the_model_learns_it(session, restarted):
    def on(date, *texts):
        return [system(f"Be brief.\nLaunched 2019-04-01.\nToday is {date}."), *chat(*texts)]

    await session.sync(on("2026-03-01", "one", "two"))
    before = await shown(session)
    assert await restarted().sync(on("2026-03-02", "one", "two", "three")) == 1
    assert await restarted().sync(on("2026-03-02", "one", "two", "three")) == 0
    assert await shown(session) == [
        *before,
        *chat("<system-message>\nThe system prompt now reads:\nToday is 2026-03-02.\n</system-message>"),
        {"role": "user", "content": "three"},
    ]
    assert "rewind" not in await kinds(session)
    await session.sync(on("2026-03-02", "ONE"))
    assert "Today is 2026-03-02." in str(await shown(session))
    await session.sync(on("2026-03-01", "ONE"))
    assert "Today is 2026-03-01." in (await shown(session))[-1]["content"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("2026-03-31", "2026-04-01"),
        ("2026-03-31T23:59:01.5Z", "2026-04-01T00:00:02+02:00"),
        ("Tuesday, March 31, 2026 11:59 PM", "Wednesday, April 01, 2026 12:01 AM"),
        ("Tue Mar 31 23:59:01 UTC 2026", "Wed Apr  1 00:00:02 UTC 2026"),
        ("31st of March 2026", "1st of April 2026"),
        ("31.03.2026", "1.4.2026"),
        ("2026-03-31 (Tuesday)", "2026-04-01 (Wednesday)"),
        ("2026年3月31日 星期二", "2026年4月1日 星期三"),
    ],
)
def test_ways_to_write_a_date(old, new):
    before, after = (fingerprint_of(system(f"Now: {date}. Be brief.")) for date in (old, new))
    assert before.digest == after.digest
    assert before.dates != after.dates


@pytest.mark.parametrize(
    ("old", "new"),
    [("Spend 2025 at most", "Spend 2026 at most"), ("Use 3.11.2", "Use 3.12.1"), ("10.0.0.1:80", "10.0.0.1:81")],
)
def test_other_numbers_are_not_dates(old, new):
    assert fingerprint_of(system(old)).digest != fingerprint_of(system(new)).digest


def test_a_date_that_a_person_changes_is_an_edit():
    assert fingerprint_of(chat("Book 2026-03-01")[0]).digest != fingerprint_of(chat("Book 2026-03-02")[0]).digest


@pytest.mark.parametrize("opening", [0, 1, 2])
@pytest.mark.parametrize("repeats", [False, True])
async def test_a_host_that_says_that_it_trims_loses_nothing(session, restarted, opening, repeats):
    texts = ["go on" if repeats and n % 2 == 0 else f"text {n}" for n in range(24)]
    whole = [system("Be brief."), *chat(*texts)][not opening :]
    for length in range(opening + 1, len(whole) + 1):
        window = whole[:opening] + whole[opening:length][-5:]
        assert await (session if length % 4 else restarted()).sync(window, keep_trimmed=True) >= 1
    assert await shown(session) == whole
    regenerated = {"role": "assistant", "content": "another answer"}
    assert await session.sync([*window[:-1], regenerated], keep_trimmed=True) == 1
    assert await shown(session) == [*whole[:-1], regenerated]


async def test_a_turn_deleted_from_the_middle_is_an_edit(session):
    history = chat("one", "two", "secret", "noted", "five", "six")
    await session.sync(history)
    await session.sync(history[:2] + history[4:])
    assert await shown(session) == history[:2] + history[4:]


async def test_what_was_published_by_hand_is_recognised(session):
    history = chat("one", "two", "three")
    await session.publish(history[0])
    await session.publish({"role": "user", "content": "cwd: /srv"}, key="cwd")
    await session.publish(history[1])
    assert await session.sync(history) == 1
    assert [message["content"] for message in await shown(session)] == ["one", "cwd: /srv", "two", "three"]


async def test_a_store_that_reshapes_messages_makes_no_edit(session):
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    said = {"type": "text", "text": "two"}
    await session.sync([*chat("one"), {"role": "assistant", "content": [thought, said]}], format="anthropic")
    marked = [{"type": "text", "text": "one", "cache_control": {"type": "ephemeral"}}]
    reshaped = [{"content": marked, "role": "user"}, {"role": "assistant", "content": "two", "name": None}]
    assert await session.sync(reshaped, format="anthropic") == 0


async def test_two_hosts_that_sync_at_once_store_one_copy(session, restarted):
    history = chat(*map(str, range(30)))
    await asyncio.gather(session.sync(history), restarted().sync(history), session.sync(history))
    assert await shown(session) == history


async def test_usage_corrects_the_count(session):
    history = chat("word " * 500, "two")
    await session.sync(history[:1])
    counted = (await session.assemble(9000)).tokens
    await session.sync(history, usage={"prompt_tokens": counted * 2})
    assert (await session.assemble(9000)).tokens > counted * 2


@pytest.mark.parametrize("history", ["text", {"role": "user"}, None, [*chat("one"), "two"], [*chat("one"), object()]])
async def test_a_bad_history_is_refused_whole(session, history):
    with pytest.raises(KeeplineError, match="bad_request"):
        await session.sync(history)
    assert (await session.state()).head == "0"


async def test_a_rejected_message_is_not_published_again(session, restarted):
    history = [*chat("one"), {"role": "narrator", "content": "two"}]
    await session.sync(history)
    assert await restarted().sync(history) == 0
    assert [rejection.ref for rejection in (await session.state()).rejected] == ["2"]


@pytest.mark.slow
async def test_a_history_of_several_pages_is_resumed_without_reading_its_content(session, restarted):
    history = chat(*map(str, range(2100)))
    await session.sync(history[:-1])
    resumed = restarted()
    resumed._synchronizer._reader._read_raw = None
    assert await resumed.sync(history) == 1


@pytest.mark.parametrize("seed", range(int(os.environ.get("KEEPLINE_SEEDS", 3))))
@pytest.mark.slow
async def test_the_prompt_follows_any_run_of_edits(session, restarted, seed):
    chance, history, seen = random.Random(seed), chat("start", "hello"), []
    for _ in range(60):
        move = chance.random()
        if move < 0.5:
            history = chat(*(m["content"] for m in history), *chance.choices(["yes", "no"], k=chance.randint(1, 3)))
        elif move < 0.65:
            history = history[: chance.randint(2, len(history))]
        elif move < 0.8 and len(history) > 2:
            history = copy.deepcopy(history)
            history[chance.randrange(2, len(history))]["content"] = chance.choice(["yes", "no", "maybe"])
        elif seen:
            history = chance.choice(seen)
        await (session if chance.random() < 0.7 else restarted()).sync(history)
        assert await restarted().sync(history) == 0
        seen.append(history)
        assert await shown(session) == history


async def test_what_is_stored_redacted_is_not_published_again(stack, name):
    for published in (1, 0):
        async with Client.connect(stack.url, redact=lambda text: text.replace("hunter2", "***")) as client:
            session = client.session("agent", name)
            assert (
                await session.sync(chat("It is hunter2."), tools=[{"name": "a", "description": "hunter2"}]) == published
            )
            assert await kinds(session) == ["tools", "message"]
            assert await shown(session) == chat("It is ***.")


async def test_a_child_keeps_what_it_inherited(session):
    await session.publish(system("Never push to main."))
    child = await session.child(task="Find the flaky test.")
    history = [system("You are a tester."), *chat("Begin.", "Yes.")]
    assert [await child.sync(history), await child.sync(history)] == [3, 0]
    assert "Never push to main." in str(await shown(child))


def test_blocking(stack, name):
    with BlockingClient.connect(stack.url) as client:
        session = client.session("agent", name)
        assert [session.sync(chat("one", "two")), session.sync(chat("one", "2"))] == [2, 1]
        assert session.assemble(9000).request["messages"] == chat("one", "2")

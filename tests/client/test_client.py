"""The main path of the async and the blocking client, against a real stack."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel

from keepline.client import BlockingClient, KeeplineError
from support import messages
from support.messages import FORMATS
from support.prompts import entries, text_in

pytestmark = pytest.mark.anyio

HELLO = {"role": "user", "content": "Why is the build red?"}
LIMIT = 64 * 1024 * 1024


async def publish(session, events):
    for body, _ in events:
        await session.publish(body)


@pytest.mark.parametrize("format", FORMATS)
async def test_prompts_built_from_deltas_equal_whole_ones_even_if_the_host_edits_them(client, name, format):
    session = client.session("agent", name, format=format)
    whole = client.session("agent", name, format=format, deltas=False)
    await session.publish(HELLO)
    for n in range(20):
        await publish(session, messages.busy_steps(1, format=format, name=f"work{n}_"))
        context = await session.assemble(3000)
        assert context == await whole.assemble(3000)
        sent = entries(context.request)
        sent[0]["content"] = sent[-1]["content"] = "edited by the host"
        sent.append(HELLO)
        context.request["tools"].clear()


async def test_one_session_can_ask_for_other_budgets_formats_and_times_in_turn(client, session, name):
    await publish(session, messages.user("Go.") + messages.busy_steps(12))
    whole = client.session("agent", name, deltas=False)
    for asked in [{}, {"format": "anthropic"}, {}, {"at": "5"}, {}, {"recall": False}, {"model": "gpt-4o"}]:
        for budget in (3000, 9000):
            assert await session.assemble(budget, **asked) == await whole.assemble(budget, **asked)


@pytest.mark.parametrize("format", FORMATS)
async def test_a_model_pages_through_what_was_evicted_and_sees_each_page_whole(client, name, format):
    session, text = client.session("agent", name, format=format), messages.prose("page", 2500)
    await publish(session, messages.user("Go.") + messages.step("big", "fetch", {}, text, format))
    await publish(session, messages.busy_steps(15, format=format))
    assert text not in text_in((await session.assemble(4000)).request)
    pages, cursor = [], None
    while not pages or cursor:
        call = (f"c{len(pages)}", "keepline_expand", {"ref": "3", "cursor": cursor})
        ((turn, _),) = messages.assistant("", [call], format)
        await session.publish(turn)
        assert await session.answer(turn) == [call[0]]
        answer = await session.read("head")
        assert answer in text_in((await session.assemble(4000)).request)
        page, _, more = answer.partition("\n[keepline:")
        pages.append(page)
        cursor = more.split('"')[-2] if more else None
    assert "".join(pages) == text and len(pages) > 1


async def test_a_models_mistake_is_explained_to_it_and_other_tools_are_left_to_the_host(session):
    calls = [("a", "keepline_expand", {"ref": "99"}), ("b", "bash", {}), ("c", "keepline_search", {"query": "red"})]
    ((turn, _),) = messages.assistant("", calls)
    await session.publish(HELLO)
    await session.publish(turn)
    assert await session.answer(turn) == ["a", "c"]
    assert "ref 99 does not exist" in await session.read("3") and "ref 1" in await session.read("4")
    assert [call.id for call in (await session.state()).pending_calls] == ["b"]


async def test_any_string_names_a_session_of_its_own(client, name):
    names = ["a.b", "a%2Eb", "*", ">", "", "a b", "a\r\nPUB x 0", "会话", "\ud83d"]
    for number, odd in enumerate(names):
        await client.session(odd, f"{name}{odd}").publish({"role": "user", "content": str(number)}, id=odd or None)
    assert [await client.session(odd, f"{name}{odd}").read("head") for odd in names] == [*"012345678"]


@pytest.mark.parametrize("short_by", [0, 20, 200])
async def test_an_event_about_the_size_of_max_payload_goes_through(session, short_by):
    body = b'{"role":"user","content":"%b"}' % (b"a" * (1024 * 1024 - 28 - short_by))
    await session.publish(body)
    assert await session.read_raw("1") == body


@pytest.mark.slow
async def test_an_event_of_64_mib_comes_back_whole_and_one_byte_more_is_refused(session):
    frame = b'{"role":"tool","tool_call_id":"big","content":"first line\\n%blast line"}'
    body = frame % (b"0" * (LIMIT - len(frame) + 2))
    assert len(body) == LIMIT
    with pytest.raises(KeeplineError, match=r"too_large: .*64 MiB"):
        await session.publish(body + b" ")
    await publish(session, messages.user("Go.") + messages.assistant("", [("big", "fetch", {})]))
    await session.publish(body)
    while True:
        try:
            context = await session.assemble(4000)
            break
        except KeeplineError as error:
            # On a busy machine, tagging it can outlast the client's patience.
            assert error.code == "behind"
    shown = context.request["messages"][-1]["content"]
    assert shown.startswith("first line") and shown.endswith("last line") and context.warnings == []
    assert await session.read_raw("3") == body


async def test_bad_arguments_are_refused_before_anything_is_stored(session):
    with pytest.raises(KeeplineError, match="Keepline-Half-Life"):
        await session.publish(HELLO, half_life="long")
    with pytest.raises(KeeplineError, match="JSON"):
        await session.publish({"role": "user", "content": object()})
    assert (await session.state()).head == "0"


def test_the_blocking_client_serves_many_threads_and_refuses_once_closed(stack, name):
    def work(number):
        session, said = client.session("agent", f"{name}-{number}"), {"role": "user", "content": f"thread {number}"}
        for _ in range(2):
            session.publish(said, id="once")
        assert session.assemble(2000).request["messages"] == [said]
        assert json.loads(session.read_raw("1")) == said
        return session.search("thread").hits[0].snippet

    with BlockingClient.connect(stack.url) as client, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(8))) == [f"thread {number}" for number in range(8)]
    with pytest.raises(KeeplineError, match="closed"):
        work(0)


@pytest.mark.anyio
async def test_a_pydantic_message_keeps_the_defaults_that_make_it_one(session):
    class Text(BaseModel):
        type: str = "text"
        text: str

    class Said(BaseModel):
        role: str = "user"
        content: list[Text]
        name: str | None = None
        seen: bool = True

    await session.publish(Said(content=[Text(text="Hello.")]))
    assert await session.read_raw("1") == b'{"role":"user","content":[{"type":"text","text":"Hello."}]}'

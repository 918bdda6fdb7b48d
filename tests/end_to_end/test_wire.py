"""The protocol as any NATS client sees it. Nothing here imports keepline."""

import asyncio
import base64
import hashlib
import json

import nats
import pytest

pytestmark = pytest.mark.anyio

SECONDS = 120
MIB = 1024 * 1024
HELLO = {"role": "user", "content": "Why is the build red?"}
CALL = {"id": "c1", "type": "function", "function": {"name": "bash", "arguments": '{"command": "git push"}'}}
ASKS = {"role": "assistant", "content": None, "tool_calls": [CALL]}
ANSWER = {"role": "tool", "tool_call_id": "c1", "content": "Everything up-to-date"}


def encoded(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()


class Plain:
    def __init__(self, connection, session, agent="plain"):
        self.connection, self.scope = connection, f"{agent}.{session}"

    async def publish(self, body, **headers):
        named = {f"Keepline-{name.replace('_', '-')}": value for name, value in headers.items()}
        stream = self.connection.jetstream(timeout=SECONDS)
        return (await stream.publish(f"keepline.events.{self.scope}", encoded(body), headers=named or None)).seq

    async def publish_in_parts(self, body, upload="up", skip=None, **headers):
        parts = [body[start : start + MIB // 2] for start in range(0, len(body), MIB // 2)]
        for number, part in enumerate(parts, 1):
            if number != skip:
                await self.publish(part, Part=f"{upload}/{number}")
        closing = {"count": len(parts), "sha256": hashlib.sha256(body).hexdigest()}
        return await self.publish(closing, Part=f"{upload}/end", **headers)

    async def ask(self, verb, body=None, **fields):
        while (reply := await self._ask_once(verb, encoded(body or fields))).get("error", {}).get("code") == "behind":
            pass
        return reply

    async def _ask_once(self, verb, body):
        inbox = self.connection.new_inbox()
        replies, parts = await self.connection.subscribe(inbox), []
        await self.connection.publish(f"keepline.{verb}.{self.scope}", body, reply=inbox)
        while True:
            reply = await replies.next_msg(SECONDS)
            parts.append(reply.data)
            number, count = (reply.headers or {}).get("Keepline-Part", "1/1").split("/")
            if number == count:
                await replies.unsubscribe()
                return json.loads(b"".join(parts))

    async def messages(self, budget=4000, **fields):
        return (await self.ask("assemble", budget=budget, **fields))["request"]["messages"]

    async def pages(self, ref, **fields):
        pages = [await self.ask("expand", ref=ref, **fields)]
        while pages[-1]["next"] is not None:
            pages.append(await self.ask("expand", ref=ref, cursor=pages[-1]["next"], **fields))
        return [page["text"] for page in pages]

    async def raw(self, ref):
        return b"".join(map(base64.b64decode, await self.pages(ref, raw=True, max_tokens=1_000_000)))


@pytest.fixture
async def plain(stack, name):
    processes = [stack.supervisor.pid(worker) for worker in stack.workers]
    connection = await nats.connect(stack.url)
    yield Plain(connection, name)
    await connection.close()
    assert [stack.supervisor.pid(worker) for worker in stack.workers] == processes, "a worker died"


async def test_a_plain_client_publishes_assembles_expands_searches_and_resumes(plain):
    await plain.publish(HELLO)
    seq = await plain.publish(ASKS)
    state = await plain.ask("state")
    assert (state["head"], state["seq"], state["rejected"]) == ("2", seq, [])
    assert [(call["id"], call["ref"]) for call in state["pending_calls"]] == [("c1", "2")]

    reply = await plain.ask("assemble", budget=4000, after=await plain.publish(ANSWER))
    assert reply.keys() >= {"request", "tokens", "head", "etag", "policy", "warnings"}
    assert reply["request"].keys() == {"messages", "tools"}
    assert (reply["request"]["messages"], reply["head"], reply["warnings"]) == ([HELLO, ASKS, ANSWER], "3", [])
    assert await plain.ask("expand", ref="head") == {"text": ANSWER["content"], "next": None}
    assert await plain.raw("2") == encoded(ASKS)
    (hit,) = (await plain.ask("search", query="up-to-date", limit=5))["hits"]
    assert (hit["ref"], hit["snippet"]) == ("3", ANSWER["content"])
    assert await plain.messages(at="1") == [HELLO]

    await plain.publish(HELLO)
    later = await plain.ask("assemble", budget=4000, since=reply["etag"])
    assert "request" not in later and later["delta"] == {"keep": 3, "append": [HELLO]}
    assert len(await plain.messages(since="an etag that nobody knows")) == 4


@pytest.mark.parametrize(
    ("format", "keys"), [("anthropic", {"system", "messages", "tools"}), ("openai-responses", {"input", "tools"})]
)
async def test_a_request_holds_the_providers_keyword_arguments(plain, format, keys):
    await plain.publish({"role": "system", "content": "Be brief."}, Format=format)
    await plain.publish([{"name": "bash", "inputSchema": {"type": "object"}}], Kind="tools")
    await plain.publish(HELLO, Format=format)
    request = (await plain.ask("assemble", budget=4000, format=format, recall=False))["request"]
    assert request.keys() == keys and [tool["name"] for tool in request["tools"]] == ["bash"]


async def test_each_item_has_a_pointer_that_resolves_as_soon_as_it_is_seen(plain):
    pointers = await plain.connection.subscribe(f"keepline.pointers.{plain.scope}")
    events = [(HELLO, "task", None), (ASKS, "step", "effectful"), (ANSWER, "step", "effectful")]
    for ref, (event, half_life, idempotency) in enumerate(events, 1):
        seq = await plain.publish(event, Id=f"id-{ref}")
        while (pointer := json.loads((await pointers.next_msg(SECONDS)).data))["seq"] != seq:
            pass
        stored = base64.b64decode((await plain.ask("expand", ref=pointer["ref"], raw=True, after=0))["text"])
        expected = {"ref": str(ref), "id": f"id-{ref}", "sha256": hashlib.sha256(stored).hexdigest()}
        expected |= {"bytes": len(stored), "half_life": half_life, "idempotency": idempotency}
        assert stored == encoded(event) and expected.items() <= pointer.items()
        assert pointer["tokens"] > 0 and pointer["reasons"]


async def test_the_publishers_labels_win(plain):
    await plain.publish(ASKS)
    await plain.publish(ANSWER, Half_Life="session", Idempotency="volatile", Error="true")
    await plain.publish(HELLO, Origin="agent")
    await plain.publish({"role": "system", "content": "It is Monday."}, Key="date")
    rows = (await plain.ask("explain", budget=4000))["items"][1:]
    assert [(row["origin"], row["half_life"], row["idempotency"]) for row in rows] == [
        ("tool", "session", "volatile"),
        ("agent", "step", None),
        ("host", "snapshot", None),
    ]


async def test_a_replay_changes_nothing_and_an_id_reused_for_other_bytes_is_kept_as_rejected(plain):
    said = {id: {"role": "user", "content": id} for id in "ABC"}
    for id in "ABCB":
        await plain.publish(said[id], Id=id)
    assert (await plain.messages(), (await plain.ask("state"))["head"]) == ([*said.values()], "3")

    await plain.publish(HELLO, Id="B")
    for _ in range(2):
        await plain.publish(said["A"])
    reply = await plain.ask("assemble", budget=4000)
    assert reply["request"]["messages"] == [said[id] for id in "ABCAA"]
    assert "ref 4" in reply["warnings"][0] and await plain.raw("4") == encoded(HELLO)


async def test_ids_and_contents_belong_to_one_session(plain, name):
    others = [Plain(plain.connection, name, "other"), Plain(plain.connection, f"{name}-2")]
    await plain.publish({"role": "user", "content": "a private note"}, Id="1")
    for other in others:
        await other.publish(HELLO, Id="1")
        assert await other.messages(agent="plain", session=name) == [HELLO]
        assert (await other.ask("search", query="private", agent="plain", session=name))["hits"] == []


@pytest.mark.parametrize("with_after", [True, False])
async def test_every_prompt_reflects_what_was_acknowledged_before_it(plain, name, with_after):
    async def agent(session):
        for number in range(1, 26):
            said = {"role": "user", "content": f"{session.scope} says {number}"}
            seq = await session.publish(said)
            assert (await session.messages(**{"after": seq} if with_after else {}))[number - 1 :] == [said]

    await asyncio.gather(*(agent(Plain(plain.connection, f"{name}-{n}")) for n in range(6)))


@pytest.mark.parametrize(
    ("body", "headers", "cause"),
    [
        (b'{"role": "user", "content": "cut sho', {}, "JSON"),
        (b'{"role": "user", "content": "caf\xe9"}', {}, "utf-8"),
        (b"", {}, "empty"),
        (b"[" * 5000 + b"]" * 5000, {}, "deep"),
        ([HELLO], {}, "object"),
        ({"role": "wizard", "content": "hi"}, {}, "wizard"),
        (HELLO, {"Format": "cohere"}, "Keepline-Format is 'cohere'"),
        (HELLO, {"Kind": "poem"}, "Keepline-Kind is 'poem'"),
        (HELLO, {"Half_Life": "long"}, "Keepline-Half-Life is 'long'"),
        (HELLO, {"Usage": "many"}, "Keepline-Usage"),
        (HELLO, {"Key": "k" * 2000}, "Keepline-Key"),
        (HELLO, {"Part": "seven"}, "Keepline-Part"),
        (HELLO, {"Version": "2"}, "Keepline-Version"),
        ({"ref": "9"}, {"Kind": "pin"}, "ref 9 does not exist"),
        (7, {"Kind": "tools"}, "tool"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_event_is_kept_and_named_and_blocks_nothing(plain, body, headers, cause):
    await plain.publish(body, **headers)
    await plain.publish(HELLO)
    reply, (rejected,) = await plain.ask("assemble", budget=4000), (await plain.ask("state"))["rejected"]
    assert reply["request"]["messages"] == [HELLO]
    assert rejected["ref"] == "1" and cause in rejected["reason"] and cause in reply["warnings"][0]
    assert await plain.raw("1") == encoded(body)
    assert "error" not in await plain.ask("search", query="red") | await plain.ask("expand", ref="1-2")


@pytest.mark.parametrize(
    ("verb", "body", "code", "cause"),
    [
        ("assemble", b'{"budget": ', "bad_request", "JSON"),
        ("assemble", {"budget": 0}, "bad_request", "budget"),
        ("assemble", {"budget": "lots"}, "bad_request", "budget"),
        ("assemble", b"{}", "bad_request", "budget"),
        ("assemble", {"budget": 4000, "format": "cohere"}, "bad_request", "cohere"),
        ("assemble", {"budget": 4000, "at": "7"}, "not_found", "ref 7"),
        ("assemble", {"budget": 5}, "budget_too_small", "budget of 5"),
        ("expand", {"ref": "7"}, "not_found", "ref 7"),
        ("expand", {"ref": "\ud83d"}, "bad_request", "not a ref"),
        ("search", {"query": ""}, "bad_request", "query"),
        ("state", b"[]", "bad_request", "object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_request_gets_a_typed_error_that_names_the_cause(plain, verb, body, code, cause):
    await plain.publish(HELLO)
    reply = await plain.ask(verb, body)
    assert reply.keys() == {"error"} and reply["error"].keys() == {"code", "message"}
    assert reply["error"]["code"] == code and cause in reply["error"]["message"]


async def test_a_session_without_events_is_not_found_but_has_a_state(plain):
    assert (await plain.ask("assemble", budget=4000))["error"]["code"] == "not_found"
    assert (await plain.ask("state"))["head"] == "0"


@pytest.mark.slow
async def test_a_sequence_that_has_not_come_is_behind(plain):
    seq = await plain.publish(HELLO)
    reply = await plain._ask_once("assemble", encoded({"budget": 4000, "after": seq + 10**9}))
    assert reply["error"]["code"] == "behind"


@pytest.mark.parametrize(
    "text",
    ["half \ud83d of a pair", "nul \x00 here", "<|endoftext|>", " " * (3 * MIB), "a" * (3 * MIB), "漢" * MIB],
    ids=["surrogate", "nul", "special token", "spaces", "letters", "han"],
)
async def test_odd_text_is_ordinary_text(plain, text):
    await plain.publish(ASKS)
    await plain.publish_in_parts(encoded(ANSWER | {"content": text}))
    reply = await plain.ask("assemble", budget=4000)
    # Providers refuse a lone surrogate, so a prompt has U+FFFD in its place.
    assert (
        reply["warnings"] == [] and text[:40].replace("\ud83d", "\ufffd") in reply["request"]["messages"][-1]["content"]
    )
    assert "".join(await plain.pages("2", max_tokens=1_000_000)) == text


async def test_a_reply_above_max_payload_comes_in_parts(plain):
    long = {"role": "user", "content": "word " * 500_000}
    await plain.publish_in_parts(encoded(long))
    assert len(encoded(long)) > 2 * plain.connection.max_payload
    assert await plain.messages(budget=1_000_000) == [long]


async def test_an_event_with_a_missing_part_is_rejected_and_can_be_sent_again(plain):
    body = encoded({"role": "user", "content": "word " * 300_000})
    await plain.publish_in_parts(body, "first", skip=2, Id="big")
    await plain.publish_in_parts(body, "second", Id="big")
    (rejected,) = (await plain.ask("state"))["rejected"]
    assert rejected["ref"] == "1" and "part 2 of 3" in rejected["reason"]
    assert await plain.raw("2") == body


@pytest.mark.slow
async def test_an_event_past_the_limit_is_rejected_with_the_limit(plain):
    await plain.publish_in_parts(b'{"role": "user", "content": "%b"}' % (b"a" * 64 * MIB))
    await plain.publish(HELLO)
    reply = await plain.ask("assemble", budget=4000)
    assert reply["request"]["messages"] == [HELLO] and "64 MiB" in reply["warnings"][0]

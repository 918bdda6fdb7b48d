"""The published AsyncAPI and JSON Schema documents are current, and describe what really travels."""

import json
import runpy
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from keepline.bus.connection import connect
from keepline.bus.requester import Requester
from keepline.client import KeeplineError
from keepline.schemas.erasure import describe
from support.messages import busy_steps, tool

ROOT = Path(__file__).parents[3]
ASYNCAPI = json.loads((ROOT / "docs/asyncapi.json").read_bytes())
SCHEMA = json.loads((ROOT / "docs/protocol.schema.json").read_bytes())


def matches(channel, headers, body):
    """The names of the channel's messages that describe this one. Bodies are checked against both documents."""
    found = []
    for name, message in ASYNCAPI["channels"][channel]["messages"].items():
        fits = Draft202012Validator({**message["headers"], "components": ASYNCAPI["components"]}).is_valid(headers)
        if fits and "payload" in message:
            ref = message["payload"]["$ref"]
            schemas = (
                {"$ref": ref, "components": ASYNCAPI["components"]},
                {**SCHEMA, "$ref": f"#/$defs/{ref.split('/')[-1]}"},
            )
            fits = "Keepline-Part" not in headers or name == "lastPart"
            fits = fits and all(Draft202012Validator(schema).is_valid(json.loads(body)) for schema in schemas)
        found += [name] * fits
    return found


def test_the_documents_are_current():
    for path, text in runpy.run_path(str(ROOT / "scripts/describe_protocol.py"))["documents"]().items():
        is_current = path.read_text(encoding="utf-8") == text
        assert is_current, f"{path.name} is stale: run `python scripts/describe_protocol.py`"
    Draft202012Validator.check_schema(SCHEMA)


@pytest.mark.parametrize(
    ("channel", "headers", "body"),
    [
        ("assemble", {}, {"budget": 0}),
        ("assemble", {}, {"budget": 100, "format": "plain"}),
        ("assembleReply", {}, {"tokens": 1}),
        ("expandReply", {}, {"error": {"code": "oops", "message": ""}}),
        ("events", {"Keepline-Kind": "share"}, {"ref": "1"}),
        ("events", {"Keepline-Kind": "gossip"}, {}),
        ("events", {"Keepline-Origin": "ghost"}, {"role": "user", "content": ""}),
        ("events", {"Keepline-Part": "a/end"}, {"count": 1, "sha256": "short"}),
    ],
)
def test_what_keepline_refuses_or_never_sends_does_not_validate(channel, headers, body):
    assert matches(channel, headers, json.dumps(body)) == []


async def use_everything(client, connection, name):
    planner = client.session("planner", name, space=name)
    await planner.set_tools([tool("read")])
    await planner.set_skills([{"name": "deploy", "description": "Ships.", "body": "Tag it."}])
    await planner.set_memory(["a fact", {"text": "another", "always": True}])
    await planner.publish({"role": "system", "content": "Plan."}, key="rules", origin="host", half_life="session")
    seq = await planner.publish({"role": "user", "content": "Never guess."})
    await planner.assemble(3000)
    await planner.publish({"role": "assistant", "content": "No."}, usage={"prompt_tokens": 9}, if_seq=seq)
    await planner.assemble(3000)
    for body, _ in busy_steps(12)[:-1]:
        await planner.publish(body, idempotency="volatile", error=False)
    worker = await planner.child(task="Count.", agent="worker-1")
    await worker.follow(planner)
    await worker.publish({"role": "assistant", "content": "many words " * 150_000})
    await worker.share(to=planner, note="the count")
    await worker.expand((await worker.state()).own_head, max_tokens=1_000_000)
    for refused in (worker.share(to=("stranger", name)), worker.expand("999")):
        with pytest.raises(KeeplineError):
            await refused
    await planner.publish({"ref": "7-12", "text": "Ran it."}, kind="summary")
    await planner.publish({"ref": 8, "score": 0.5}, kind="score")
    for direct in (planner.pin, planner.unpin, planner.retract):
        await direct("8")
    await planner.publish({"ref": "9-10"}, kind="drop")
    await planner.publish(describe("a value that no event holds"), kind="erase")
    await planner.publish({"refs": []}, kind="withdraw")
    await planner.search("work3")
    await planner.load(["deploy"])
    await planner.state()
    requester = Requester(connection)
    for verb in ("explain", "weigh", "timeline", "following"):
        await requester.ask(f"keepline.{verb}.planner.{name}", b'{"budget": 3000, "after": 1}', None, 60)
    await planner.rewind("5")


@pytest.mark.anyio
@pytest.mark.slow
async def test_real_traffic_validates_and_shows_every_message(stack, client, name):
    seen = []

    async def note(message):
        seen.append(message)

    connection = await connect(stack.url)
    try:
        await connection.subscribe(">", cb=note)
        await connection.flush()
        await use_everything(client, connection, name)
        await connection.flush()
    finally:
        await connection.close()
    asked, shown = {}, set()
    for message in seen:
        verb = message.subject.split(".")[1] if message.subject.startswith("keepline.") else None
        channel = verb if verb in ASYNCAPI["channels"] else asked.get(message.subject)
        # The workers' own traffic is no part of the protocol, and neither is the server's word that nobody listens.
        if channel and message.data and not message.reply.startswith("$JS.ACK."):
            found = matches(channel, message.headers or {}, message.data)
            assert len(found) == 1, (message.subject, message.headers, message.data[:300], found)
            shown.add((channel, found[0]))
            if verb and f"{verb}Reply" in ASYNCAPI["channels"]:
                asked[message.reply] = f"{verb}Reply"
    described = {(channel, name) for channel, one in ASYNCAPI["channels"].items() for name in one["messages"]}
    # Any verb may answer with an error or in parts; one verb stands for all.
    alike = {(channel, name) for channel, name in described if name in ("error", "part")}
    assert described - alike - shown == set()
    assert {("expandReply", "error"), ("expandReply", "part"), ("events", "part")} <= shown

"""Writes a small store and log of made-up sessions, which every later version must open.

    python tests/pipeline/store/make_fixture.py

It replaces fixtures/store-<version>.tar.gz for the store's present version. Released ones are never made again.
"""

import base64
import io
import json
import tarfile
import tempfile
from pathlib import Path

from keepline.cli.connect import with_streams
from keepline.client import BlockingClient
from keepline.ops.erase import erase_value
from keepline.ops.stack import Stack
from keepline.pipeline.store.tables import STORE_VERSION
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream.forget import find_session, forget
from keepline.workers.settings import load_settings

FOLDER = Path(__file__).parent / "fixtures"

TOOL = {"name": "read_file", "description": "Read a file.", "input_schema": {"type": "object"}}
CALL = {"id": "c1", "type": "function", "function": {"name": "read_file", "arguments": '{"path": "pond/heron.py"}'}}
USE = {"type": "tool_use", "id": "u1", "name": "read_file", "input": {"path": "pond/reed.py"}}

# Each event is a body, and the options with which it is published.
SESSIONS = {
    "chat": [
        ([TOOL], {"kind": "tools"}),
        ({"role": "system", "content": "You look after a pond."}, {}),
        ({"role": "user", "content": "Count the herons."}, {"id": "request"}),
        ({"role": "assistant", "content": None, "tool_calls": [CALL]}, {}),
        ({"role": "tool", "tool_call_id": "c1", "content": "HERONS = 3\n" * 100_000}, {}),
        ({"role": "user", "content": "Never mind the ducks."}, {}),
        ({"ref": "6"}, {"kind": "retract"}),
        (b"not JSON \xff", {}),
        ({"role": "user", "content": "Other bytes."}, {"id": "request"}),
        ({"role": "user", "content": "And the 白鷺?"}, {}),
    ],
    "anthropic": [
        ({"role": "user", "content": "Count the herons."}, {"format": "anthropic"}),
        ({"role": "assistant", "content": [USE]}, {"format": "anthropic"}),
        (
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "u1", "content": "7"}]},
            {"format": "anthropic"},
        ),
    ],
    "responses": [
        ({"role": "user", "content": "Count the herons."}, {"format": "openai-responses"}),
        (
            {"type": "function_call", "call_id": "r1", "name": "read_file", "arguments": "{}"},
            {"format": "openai-responses"},
        ),
        ({"ref": "1"}, {"kind": "rewind"}),
    ],
}


def publish(stack):
    published = {}
    with BlockingClient.connect(stack.url, retry_for=120) as client:
        client.session("keeper", "forgotten").publish({"role": "user", "content": "Forget this."})
        for name, events in SESSIONS.items():
            session, bodies = client.session("keeper", name), published.setdefault(name, [])
            for event, options in events:
                bodies.append(event if isinstance(event, bytes) else json.dumps(event).encode())
                session.publish(bodies[-1], **options)
        client.session("keeper", "chat").publish(published["chat"][2], id="request")

        async def forget_one(streams):
            await forget(*await find_session(streams, Scope("keeper", "forgotten")))

        with_streams(load_settings(url=stack.url), forget_one)
        assert client.session("keeper", "forgotten").state().head == "0"
        for name, events in SESSIONS.items():
            assert client.session("keeper", name).state().head == str(len(events))
        revised = client.session("keeper", "revised")
        texts = [
            "Count the herons.",
            "Yes.",
            "And the ducks.",
            "Yes.",
            "The gate's code is hunter2.",
            "Yes.",
            "Feed the ducks.",
            "No.",
        ]
        history = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        revised.sync(history)
        revised.sync([*history[:2], *history[4:6], {"role": "user", "content": "Feed the fish."}, history[7]])
        with_streams(
            load_settings(url=stack.url), lambda streams: erase_value(streams, Scope("keeper", "revised"), "hunter2")
        )
        published["revised"] = [revised.read_raw(str(ref)) for ref in range(1, int(revised.state().head) + 1)]
    return {name: [base64.b64encode(body).decode() for body in bodies] for name, bodies in published.items()}


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def main():
    with tempfile.TemporaryDirectory() as folder:
        with Stack(Path(folder)) as stack:
            published = json.dumps(publish(stack)).encode()
        with tarfile.open(FOLDER / f"store-{STORE_VERSION}.tar.gz", "w:gz") as archive:
            for name in ("nats", "store/data.mdb"):
                archive.add(Path(folder) / name, name, filter=anonymous)
            member = tarfile.TarInfo("published.json")
            member.size = len(published)
            archive.addfile(member, io.BytesIO(published))


if __name__ == "__main__":
    main()

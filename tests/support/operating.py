"""What tests of recovery share: commands run in this process, and looks at the streams and the store."""

import json
import time
from contextlib import contextmanager
from typing import NamedTuple

from typer.testing import CliRunner

from keepline.cli.connect import with_streams
from keepline.cli.main import app
from keepline.client import BlockingClient
from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.tables import NUMBER
from keepline.schemas.errors import KeeplineError
from keepline.schemas.subjects import Scope
from keepline.workers.jetstream.ordered import each_message
from keepline.workers.settings import load_settings

PATIENCE = 120


class Ran(NamedTuple):
    status: int
    out: str
    error: KeeplineError | None

    @property
    def json(self):
        assert self.error is None, self.error
        return json.loads(self.out)


def keepline(*arguments, input=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), input=input)
    if result.exception and not isinstance(result.exception, KeeplineError | SystemExit):
        raise result.exception
    error = result.exception if isinstance(result.exception, KeeplineError) else None
    return Ran(result.exit_code, result.stdout, error)


def operate(stack, command, *arguments, store=None):
    return keepline(command, "--url", stack.url, "--store", store or stack.store, "--json", *arguments)


def connected(stack, retry_for=PATIENCE):
    return BlockingClient.connect(stack.url, retry_for=retry_for)


def eventually(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return value


def error_of(call):
    try:
        call()
    except KeeplineError as error:
        return error
    return None


def code_of(call):
    return getattr(error_of(call), "code", None)


def says(stack, worker, words):
    return eventually(lambda: words in stack.log_path(worker).read_text())


def said(text):
    return {"role": "user", "content": text}


def converse(session, steps, word="step"):
    """A request, and then `steps` calls with their results."""
    session.publish(said(f"Look into {word}."))
    for step in range(steps):
        function = {"name": "read_file", "arguments": json.dumps({"path": f"src/{word}_{step}.py"})}
        call = {"id": f"call_{step}", "type": "function", "function": function}
        session.publish({"role": "assistant", "content": None, "tool_calls": [call]})
        session.publish({"role": "tool", "tool_call_id": call["id"], "content": f"{word} {step} = 1\n" * 40})


def history(session):
    return [session.read_raw(str(ref)) for ref in range(1, int(session.state().head) + 1)]


def contents(session):
    return [json.loads(body)["content"] for body in history(session)]


def on_streams(stack, work, **flags):
    return with_streams(load_settings(url=stack.url, **flags), work)


def api(stack, endpoint, request=None):
    return on_streams(stack, lambda streams: streams.api(endpoint, request))


def messages(stack, stream):
    found = []

    async def read(streams):
        await each_message(streams, stream, await streams.end(stream), found.append)

    on_streams(stack, read)
    return found


@contextmanager
def opened(path):
    with StoreFiles(path, write=False) as files:
        yield Store(files)


def totals(path):
    try:
        with opened(path) as store:
            return store.totals()
    except KeeplineError:
        return {"sessions": 0, "events": 0, "untagged": 0}


def overwrite(path, agent, session, ref, *, payload=None, item=None):
    """Damage a store as a bad disk would, but in a chosen place."""
    with StoreFiles(path, write=True, alone=False) as files:
        store = Store(files)
        scope = Scope(agent, session)
        number, stored = next(
            (n, one) for n, of, one in store.items_after(0, 10**6) if (of, one.position) == (scope, ref)
        )
        with files.env.begin(write=True) as txn:
            if payload is not None:
                txn.put(NUMBER.pack(stored.payload_id), payload, db=files.tables.payloads)
            if item is not None:
                key = NUMBER.pack(number)
                txn.put(key, txn.get(key, db=files.tables.items)[:16] + item, db=files.tables.items)

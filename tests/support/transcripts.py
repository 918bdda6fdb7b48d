"""Small transcripts, written in place."""

import json

from keepline.pipeline.formats.messages import read_message
from keepline.pipeline.transcripts.read import read_transcript


def as_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def read(*records):
    """As `import` does: every message is checked, and the result is compared with the file."""
    return read_transcript(as_lines(*records), compare=True)


def parsed(thread):
    messages = [event for event in thread.events if "Keepline-Kind" not in event.headers]
    return [read_message(event.headers["Keepline-Format"], event.body) for event in messages]


def bodies(transcript, thread=0):
    return [json.loads(event.body) for event in transcript.threads[thread].events]


def header(transcript, name):
    return [event.headers.get(f"Keepline-{name}") for event in transcript.threads[0].events]


def usages(transcript):
    return [event.call.usage for event in transcript.threads[0].events if event.call]


def ids(transcript):
    return [event.id for event in transcript.threads[0].events]


def user(content):
    return {"role": "user", "content": content}


def said(content):
    return {"role": "assistant", "content": content}


def call(id, name="run", **arguments):
    function = {"name": name, "arguments": json.dumps(arguments, separators=(",", ":"))}
    return said(None) | {"tool_calls": [{"id": id, "type": "function", "function": function}]}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def text(words):
    return {"type": "text", "text": words}


def tool_use(id):
    return {"type": "tool_use", "id": id, "name": "run", "input": {}}


def tool_result(id, content="ok"):
    return {"type": "tool_result", "tool_use_id": id, "content": content}

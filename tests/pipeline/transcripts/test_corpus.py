import json
import re

import pytest

from keepline.pipeline.formats.neutral import Call
from keepline.pipeline.transcripts.files import read_path
from keepline.pipeline.transcripts.read import read_transcript
from support.corpus import CORPUS, needs_corpus
from support.transcripts import parsed

pytestmark = needs_corpus


def listed():
    """Each file of the corpus's own list, with its numbers of sessions and calls."""
    rows = re.findall(r"^\| `(\S+)` .*\| (\d+) / \S+ / (\d+) / ", (CORPUS / "SOURCES.md").read_text(), re.MULTILINE)
    assert rows
    return [(CORPUS / name, int(sessions), int(calls)) for name, sessions, calls in rows]


def calls_in_the_reply(path):
    """The list counts a logged request's messages, and not the reply that was logged with it."""
    document = json.loads(path.read_bytes()) if path.suffix == ".json" else {}
    return len(document["response"]["choices"][0]["message"]["tool_calls"]) if "response" in document else 0


@pytest.mark.slow
def test_every_session_and_call_is_read():
    for path, sessions, calls in listed():
        threads = read_transcript(path.read_bytes()).threads
        parts = [part for thread in threads for message in parsed(thread) for part in message.parts]
        assert sum(not thread.is_subagent for thread in threads) == sessions, path
        assert sum(isinstance(part, Call) for part in parts) == calls + calls_in_the_reply(path), path


@pytest.mark.slow
def test_half_of_a_log_gives_events_that_the_whole_log_gives_too():
    for path in (path for path, _, _ in listed() if path.suffix == ".jsonl"):
        data = path.read_bytes()
        if data.startswith(b"{\n"):
            continue
        whole = {event.id: event for thread in read_path(path).threads for event in thread.events}
        half = read_transcript(data[: len(data) // 2])
        assert all(whole[event.id] == event for thread in half.threads for event in thread.events), path

"""Tool calls of the corpus with their results, under keys that hold none of its text."""

import hashlib
import json
from collections import Counter, defaultdict, deque
from typing import NamedTuple

from keepline.pipeline.formats.fields import arguments_object
from keepline.pipeline.formats.messages import read_message
from keepline.pipeline.formats.neutral import Call, Result
from keepline.pipeline.transcripts.read import TranscriptEvent, read_transcript
from keepline.schemas.headers import read_envelope
from support.corpus import CORPUS


class Located(NamedTuple):
    event: TranscriptEvent
    index: int
    part: Call | Result


def threads():
    for path in sorted(CORPUS.rglob("*")):
        if path.suffix in (".json", ".jsonl", ".traj") and path.relative_to(CORPUS).parts[0] != "tools":
            yield from read_transcript(path.read_bytes()).threads


def answered_calls():
    """Each call with its result, by a hash of the tool's name, its arguments and their occurrence."""
    found, seen = {}, Counter()
    for thread in threads():
        for call, result in _pairs(thread):
            asked = json.dumps([call.part.name, arguments_object(call.part.arguments)], sort_keys=True)
            seen[asked] += 1
            found[hashlib.sha256(f"{asked}{seen[asked]}".encode()).hexdigest()[:12]] = call, result
    return found


def _pairs(thread):
    waiting = defaultdict(deque)
    for event in thread.events:
        envelope = read_envelope(event.headers)
        if envelope.kind != "message":
            continue
        for index, part in enumerate(read_message(envelope.format, event.body).parts):
            if isinstance(part, Call):
                waiting[part.id].append(Located(event, index, part))
            elif isinstance(part, Result) and waiting[part.call_id]:
                yield waiting[part.call_id].popleft(), Located(event, index, part)

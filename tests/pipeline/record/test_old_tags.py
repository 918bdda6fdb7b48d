"""A tag from a release that stored no purposes and no evidence gets them as it is admitted."""

import subprocess
import sys

import msgspec
from msgspec.structs import replace

from keepline.pipeline.in_memory import LocalSession
from support.labelling import call_message, read

RULES = """
    tool = [{ name = "our-shell", tools = ["sandbox"], action = "shell" }]
    command = [{ name = "preview", commands = ["make deploy"], idempotency = "repeatable" }]
"""
MESSAGES = [
    {"role": "user", "content": "<environment_context><cwd>/inn</cwd></environment_context>"},
    call_message(("a", "sandbox", {"command": "git push"}), ("b", "Bash", {"command": "make deploy"})),
    {"role": "tool", "tool_call_id": "a", "content": "Exit code 1\nerror: failed to push some refs"},
]


def as_released(reading):
    return replace(reading, edition=0, parts=tuple(replace(one, purpose=None, evidence=None) for one in reading.parts))


def test_an_old_tag_gains_what_a_new_one_has_and_keeps_the_labels_that_an_operators_rules_gave_it():
    old, new = LocalSession(), LocalSession()
    for message in MESSAGES:
        reading = read(message, rules=RULES)
        mended, fresh = old.add(message, reading=as_released(reading)), new.add(message, reading=reading)
        assert [part.labels for part in mended.reading.parts] == [part.labels for part in fresh.reading.parts]
        assert mended.reading.parts[0] == fresh.reading.parts[0]
    assert old.memory.item(2).reading.parts[1].labels.idempotency == "repeatable"


def test_bringing_a_tag_up_to_date_loads_no_tokenizer():
    program = """if True:
        import sys, msgspec
        from keepline.pipeline.in_memory import MemoryLog
        from keepline.pipeline.session.ledger import Ledger, admit
        from keepline.pipeline.text.vocabularies import encoding
        from keepline.schemas.records import Item, Reading
        ledger, log = Ledger(1, "a", "s"), MemoryLog()
        for message, reading in msgspec.msgpack.decode(sys.stdin.buffer.read(), type=list[tuple[dict, Reading]]):
            item = Item(ledger.head + 1, ledger.head + 1, b"", 0, reading)
            log.stored.append((item, msgspec.json.encode(message)))
            item, _ = admit(ledger, item, log)
        print(item.reading.parts[0].evidence.status, encoding.cache_info().currsize)
    """
    events = msgspec.msgpack.encode([(message, as_released(read(message))) for message in MESSAGES])
    done = subprocess.run([sys.executable, "-c", program], input=events, capture_output=True, check=True)
    assert done.stdout.split() == [b"1", b"0"]

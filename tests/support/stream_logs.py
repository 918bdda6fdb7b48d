"""EVENTS and TAGS as lists, for tests that write a store without a server."""

import hashlib
import json

from hypothesis import strategies as st

from keepline.pipeline.classify.event import classify
from keepline.pipeline.in_memory import builtin_rules
from keepline.pipeline.session.intake import Intake
from keepline.pipeline.store.audit import Audit
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.tables import TABLE_NAMES, encode, scope_key
from keepline.pipeline.store.writer import commit
from keepline.schemas.records import Tag
from keepline.schemas.stream_messages import StreamMessage
from keepline.schemas.subjects import Scope

A, B = Scope("agent", "a"), Scope("agent", "b")

STEPS = st.tuples(
    st.sampled_from(["say", "say", "say", "upload", "broken upload", "stray ack", "forget"]),
    st.sampled_from([A, B]),
    st.sampled_from("xyz"),
    st.sampled_from(["", "1", "2"]),
)


class Log:
    """The two streams, with a classifier that is never late."""

    def __init__(self):
        self.events, self.tags, self.intakes = [], [], {}

    def message(self, scope, body, **headers):
        headers = {f"Keepline-{name.title()}": value for name, value in headers.items() if value}
        seq = len(self.events) + 1
        self.events.append(StreamMessage(seq, seq, scope.subject("events"), headers, body))
        intake, events = self.intakes.setdefault(scope, (Intake(scope), []))
        if event := intake.receive(seq, headers, body):
            events.append(event)
            self.tag(scope, seq, event.sha256, classify(event.headers, event.body, builtin_rules()))

    def say(self, scope, text, **headers):
        self.message(scope, said(text), **headers)

    def upload(self, scope, text, id, lose_a_part=False):
        body, name = said(text), f"u{len(self.events)}"
        self.message(scope, body[:5], part=f"{name}/1")
        if not lose_a_part:
            self.message(scope, body[5:], part=f"{name}/2")
        closing = json.dumps({"count": 2, "sha256": hashlib.sha256(body).hexdigest()}).encode()
        for _ in range(2):
            self.message(scope, closing, part=f"{name}/end", id=id)

    def tag(self, scope, seq, sha256, reading, generation=0, version="1"):
        body = encode(Tag(seq, sha256, generation, "", reading))
        self.tags.append(StreamMessage(len(self.tags) + 1, 0, scope.subject("tags"), {"Keepline-Tag": version}, body))

    def forget(self, scope, headers=(("Keepline-Forget", "1"),)):
        subject = f"keepline.forget.EVENTS.{scope_key(scope).hex()}"
        self.events.append(StreamMessage(len(self.events) + 1, 0, subject, dict(headers), b""))
        self.intakes.pop(scope, None)


def log_of(steps):
    log = Log()
    for kind, scope, text, id in steps:
        if kind == "say":
            log.say(scope, text, id=id)
        elif kind == "forget":
            log.forget(scope)
        elif kind == "stray ack":
            log.message(scope, b'{"stream":"EVENTS","seq":4}')
        else:
            log.upload(scope, text, id, kind == "broken upload")
    return log


def said(text):
    return json.dumps({"role": "user", "content": text}).encode()


def apply(files, events=(), tags=()):
    with commit(files) as batch:
        batch.add_events(list(events))
        batch.add_tags(list(tags))


def entries(files):
    with files.read() as txn:
        return {name: txn.stat(getattr(files.tables, name))["entries"] for name in TABLE_NAMES}


def assert_holds(files, log):
    """The store has just the sessions of the log, is sound, and waits for nothing."""
    store = Store(files)
    for scope in (A, B):
        expected = log.intakes.get(scope, (None, []))[1]
        assert [event[:4] for event in store.events(scope)] == [event[:4] for event in expected]
    assert list(Audit(store).problems(lambda *_: None)) == []
    assert entries(files)["waiting"] == entries(files)["early_tags"] == 0

"""The record's index of the talk: the words of a person's messages and of the agent's answers.

It is kept in spans of a fixed number of events, and the notes hold the newest. A full span never changes, so it is
saved once and not with every snapshot. It holds places and stemmed words, and the text stays in the store.
"""

from collections import Counter

import msgspec

from keepline.pipeline.classify.rules import load_rules
from keepline.pipeline.classify.texts import own_words
from keepline.pipeline.session.branch import Branch
from keepline.pipeline.text.ranking import terms
from keepline.schemas.records import Item

# An event's place in its span then fits in one byte.
SPAN_EVENTS = 256
MAX_TALK_EVENTS = 16_384
# A larger message is a paste or a picture, and decoding it would hold up a turn.
_MAX_OPENED_BYTES = 1 << 20
MAX_TALK_CHARS = 8000
_MOST_TIMES = 4
# For an estimate of the memory.
_TERM_BYTES, _SAID_BYTES = 150, 120


class Said(msgspec.Struct, array_like=True, gc=False):
    position: int
    is_person: bool
    # How many terms it has.
    length: int


class TalkSpan(msgspec.Struct, array_like=True):
    # Its events are those after this position.
    start: int = 0
    said: list[Said] = []
    # For each term, a byte for each time that a message has it: that message's number in `said`.
    terms: dict[str, bytes] = {}

    @property
    def size(self) -> int:
        return _TERM_BYTES * len(self.terms) + _SAID_BYTES * len(self.said)

    def note(self, item: Item, branch: Branch) -> None:
        """Take in the branch's next item."""
        if text := talk_in(item, branch):
            found, number = Counter(terms(f"{branch.message(item.position, item).speaker} {text}")), len(self.said)
            self.said.append(Said(item.position, item.reading.role != "assistant", found.total()))
            for term, times in found.items():
                self.terms[term] = self.terms.get(term, b"") + bytes([number]) * min(times, _MOST_TIMES)

    def copy(self) -> "TalkSpan":
        return TalkSpan(self.start, list(self.said), dict(self.terms))


def talk_in(item: Item, branch: Branch) -> str:
    """A person's own words, or an answer. What the agent says beside a call is about that step, and is left out."""
    reading = item.reading
    if reading.kind != "message" or reading.role not in ("user", "assistant") or item.bytes > _MAX_OPENED_BYTES:
        return ""
    parts = branch.parts(item)
    if any(part.kind == "call" for _, part in parts):
        return ""
    origin = "agent" if reading.role == "assistant" else "human"
    own = [index for index, part in parts if part.kind == "text" and part.labels.origin == origin]
    texts = (branch.text(item.position, index, item) for index in own)
    if origin == "human":
        texts = (own_words(text, load_rules()) or text for text in texts)
    return "\n".join(texts).strip()[:MAX_TALK_CHARS]

"""A session's recap: what a person said in it, its first and latest request, and the files that it wrote.

It is all that a brief needs of a session. It is a cache on the session's own shelf, where `forget` reaches it.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec.structs import replace

from keepline.pipeline.assemble.layout.answers import shown_of
from keepline.pipeline.caches import SizedCache
from keepline.pipeline.classify.rules import load_rules
from keepline.pipeline.classify.texts import own_words
from keepline.pipeline.queries.later_events import base_name, changes_made
from keepline.pipeline.record.lasting import is_substantial
from keepline.pipeline.record.snapshots import Shelf
from keepline.pipeline.session.allowance import Meter
from keepline.pipeline.session.branch import Branch
from keepline.pipeline.session.ledger import Ledger
from keepline.pipeline.session.sentences import sentences_of
from keepline.pipeline.session.standing_rules import has_words_of, is_lasting_rule, may_outlast_its_task
from keepline.pipeline.session.statements import FACT, VITAL, Statement, only_reports, statement_of, tells_a_switch
from keepline.pipeline.session.tally import time_of
from keepline.pipeline.spaces.crossing import crosses, is_own_message, without_secrets
from keepline.pipeline.spaces.members import Member, SpaceStore
from keepline.pipeline.text.brief import one_line
from keepline.schemas.records import Item, Labels
from keepline.schemas.refs import parse_ref
from keepline.schemas.spaces import PastRequest, PastSession, Quotation, Sentence, Source, Write

# Raise it with any change to what a recap holds, or to how it reads an item.
RECAP_VERSION = 2
MAX_SENTENCES, MAX_FILES_WRITTEN = 20_000, 4096
# Of a long message, the rules count and this many sentences at each end. What lies between is most often a paste.
_END_SENTENCES = 12
# A longer sentence is most often pasted too, so it counts only if it states a rule.
_SENTENCE_CHARS = 300
_REQUEST_CHARS, _GIST_CHARS, _ANSWER_CHARS, _MOST_ANSWER_EVENTS = 200, 300, 20_000, 4
_SAVED_EVERY = 1024
_NAME = "recap"


class Recap(msgspec.Struct, array_like=True):
    handle: str
    head: int = 0
    last_edit: int = 0
    active_ms: int = 0
    sentences: list[Sentence] = []
    # Older sentences, up to this time, were pushed out.
    horizon_ms: int = 0
    messages: int = 0
    # As `PastSession` has them, and a short message that has led to nothing yet.
    requests: list[PastRequest] = []
    waiting: PastRequest | None = None
    # The position of the turn that last answered.
    turn: int = 0
    # By the file's name without its folders, and then by its path. Oldest first.
    writes: dict[str, dict[str, Write]] = {}

    @property
    def size(self) -> int:
        return 2000 + 1000 * len(self.sentences) + 500 * len(self.writes)

    def copy(self) -> "Recap":
        return replace(self, sentences=list(self.sentences), requests=list(self.requests), writes=dict(self.writes))

    def as_past_session(self) -> PastSession:
        return PastSession(self.handle, self.active_ms, self.head, tuple(map(_with_its_gist, self.requests)))

    def note(self, item: Item, branch: Branch, has_a_person: bool) -> None:
        """Take in the branch's next item. A subagent's user messages were written by a model."""
        reading = item.reading
        if reading.kind == "unpin" and reading.directive:
            unpinned = parse_ref(reading.directive.ref, item.position - 1).first
            self.sentences = [replace(one, kind="") if one.ref == unpinned else one for one in self.sentences]
        if not is_own_message(item):
            return
        self.active_ms = max(self.active_ms, time_of(item))
        parts = [(index, part) for index, part in branch.parts(item) if crosses(part)]
        for _, part in parts:
            if part.kind == "result" and part.labels.writes and part.call_at and not branch.lineage.hides(part.call_at):
                for call in branch.item(part.call_at).reading.parts:
                    if call.kind == "call" and call.call_id == part.call_id:
                        for path, _ in changes_made(call, part, part.call_at):
                            self._add_write(Write(path, time_of(item), self.handle, part.call_at))
        if not has_a_person:
            return
        if reading.role == "assistant":
            self._note_turn(item, branch)
            if any(part.kind == "call" for _, part in parts):
                self._drop_reports()
        elif said := [(index, part) for index, part in parts if part.labels.origin == "human" and part.kind != "media"]:
            texts = [without_secrets(branch.text(item.position, index, item)) for index, _ in said]
            for text, (_, part) in zip(texts, said, strict=True):
                self.sentences += self._sentences(text, part.labels, item, branch)
            self.messages += 1
            if len(self.sentences) > MAX_SENTENCES:
                self.horizon_ms = self.sentences[-MAX_SENTENCES - 1].time_ms
                del self.sentences[:-MAX_SENTENCES]
            if any(part.kind == "text" for _, part in said):
                self._note_request("\n".join(texts), item, branch, any(is_substantial(part) for _, part in said))

    def _drop_reports(self) -> None:
        """Those of the message that the agent has begun to work on."""
        for at in reversed(range(len(self.sentences))):
            if (sentence := self.sentences[at]).message < self.messages - 1:
                break
            if sentence.kind == "report":
                self.sentences[at] = replace(sentence, kind="")

    def _add_write(self, write: Write) -> None:
        name = base_name(write.path)
        self.writes[name] = self.writes.pop(name, {}) | {write.path: write}
        if len(self.writes) > MAX_FILES_WRITTEN:
            del self.writes[next(iter(self.writes))]

    def _note_request(self, text: str, item: Item, branch: Branch, is_substantial: bool) -> None:
        """A short message waits to see what comes of it, since after "thanks" the answer is not the outcome."""
        words = one_line(own_words(text, load_rules()) or text, _REQUEST_CHARS)
        request = Quotation(words, self._source(item, branch), item.position)
        # A short request is pushed out by the next, and a message that still waits is never listed.
        is_next = not self.waiting and not any(one.is_short for one in self.requests)
        self.waiting = PastRequest(request, (), not is_substantial, is_next)
        if is_substantial or not self.requests:
            self._take_up()

    def _take_up(self) -> None:
        """The message that waits becomes the latest request. It pushes out any but the first that says no more."""
        if self.waiting:
            kept = [one for one in self.requests if not one.is_short]
            self.requests, self.waiting = [*(kept if self.waiting.is_short else kept[:1]), self.waiting], None

    def _note_turn(self, item: Item, branch: Branch) -> None:
        if not self.requests:
            return
        has_calls = any(part.kind == "call" for part in item.reading.parts)
        if has_calls or not self.requests[-1].answer:
            self._take_up()
        latest, texts = self.requests[-1], [at for at, part in enumerate(item.reading.parts) if part.kind == "text"]
        if has_calls:
            self.requests[-1] = replace(latest, answer=())
        elif texts and not self.waiting:
            text = without_secrets("\n".join(branch.text(item.position, index, item) for index in texts))
            own = Quotation(text[:_ANSWER_CHARS], self._source(item, branch), item.position)
            answer = (*latest.answer, own) if item.turn == self.turn else (own,)
            self.requests[-1], self.turn = replace(latest, answer=answer[-_MOST_ANSWER_EVENTS:]), item.turn or 0

    def _sentences(self, text: str, labels: Labels, item: Item, branch: Branch) -> Iterator[Sentence]:
        every, source = list(sentences_of(text, labels)), self._source(item, branch)
        for number, sentence in enumerate(every):
            is_rule = is_lasting_rule(sentence, labels)
            is_at_an_end = min(number, len(every) - 1 - number) < _END_SENTENCES
            if is_rule or (is_at_an_end and len(sentence) <= _SENTENCE_CHARS):
                said = statement_of(sentence)
                yield Sentence(
                    sentence, source, item.position, time_of(item), self.messages,
                    "rule" if is_rule else _kind_of(sentence, said, labels),
                    has_words_of("lifts", sentence), said.corrects or has_words_of("takes_back", sentence),
                    has_words_of("permits", sentence) and not said.asks,
                    said.changes, said.is_bare_change, said.subjects, said.values, said.words,
                )  # fmt: skip

    def _source(self, item: Item, branch: Branch) -> Source:
        return Source(self.handle, branch.lineage.replacements.get(item.position, item.position), sha_of(item))


def sha_of(item: Item) -> str:
    return item.sha256[:6].hex()


def _kind_of(sentence: str, said: Statement, labels: Labels) -> Literal["vital", "fact", "report", ""]:
    """A change of course weighs as a fact in its own session, but unless it tells of a switch it is an old order."""
    if not may_outlast_its_task(labels) or has_words_of("limits", sentence):
        return ""
    if said.weight == VITAL:
        return "vital"
    if said.weight != FACT or said.asks:
        return ""
    if said.changes:
        return "fact" if tells_a_switch(sentence) else ""
    return "report" if only_reports(sentence) and not said.values else "fact"


def _with_its_gist(past: PastRequest) -> PastRequest:
    """The first of the answer's events then has the gist of them all, and the others no text."""
    if not past.answer:
        return past
    gist = shown_of("\n".join(one.text for one in past.answer).strip(), 0, False, [], "o200k_base")
    first, *others = past.answer
    answer = (replace(first, text=one_line(gist, _GIST_CHARS)), *(replace(one, text="") for one in others))
    return replace(past, answer=answer)


class Recaps:
    def __init__(self, store: SpaceStore, cache_bytes: int, meter: Meter, shelf: Shelf) -> None:
        self._store, self._meter, self._shelf = store, meter, shelf
        self.held: SizedCache[tuple[int, int], Recap] = SizedCache(cache_bytes)

    def of(self, members: list[Member]) -> list[Recap]:
        """Raises `LongWork` if much must be read. What was read by then is on the shelf."""
        found = [self._known(member) for member in members]
        self._meter.check_behind(sum(member.head - one.head for member, one in zip(members, found, strict=True)))
        return [
            one if one.head >= member.head else self._brought_up(one.copy(), member)
            for member, one in zip(members, found, strict=True)
        ]

    def _known(self, member: Member) -> Recap:
        held = self.held.get((member.number, member.revision))
        if held is None or held.head < member.head:
            ledger = self._store.ledger_of(member)
            with suppress(msgspec.MsgspecError):
                if saved := self._shelf.load(ledger, _NAME, _variant(ledger)):
                    shelved = msgspec.msgpack.decode(saved, type=Recap)
                    held = shelved if held is None or shelved.head > held.head else held
                    self.held.put((member.number, member.revision), held, held.size)
        return held if held and held.last_edit >= member.last_edit else Recap(member.handle)

    def _brought_up(self, recap: Recap, member: Member) -> Recap:
        ledger = self._store.ledger_of(member)
        if recap.last_edit != ledger.last_edit:
            recap = Recap(member.handle, last_edit=ledger.last_edit)
        branch = Branch(self._store.log(ledger), ledger.head)
        has_a_person = not (ledger.is_subagent or ledger.tally.activity.parent)
        while recap.head < ledger.head:
            recap, last = recap.copy(), min(recap.head + _SAVED_EVERY, ledger.head)
            for item in branch.items(recap.head + 1, last):
                recap.note(item, branch, has_a_person)
            recap.head = last
            self._shelf.save(ledger, _NAME, _variant(ledger), msgspec.msgpack.encode(recap))
            self.held.put((ledger.number, ledger.revision), recap, recap.size)
            self._meter.check_time()
        return recap


def _variant(ledger: Ledger) -> str:
    return f"{RECAP_VERSION} {ledger.number} {ledger.revision}"

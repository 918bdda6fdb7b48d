"""The record's account of the conversation: its turns and exchanges, what lasts, and what is tied to what.

It names parts by their place, and holds no text but a person's rules, a few of their words, and a model's summaries.
"""

import msgspec

from keepline.pipeline.record.equipment import Equipment, Loading, loadings_in
from keepline.pipeline.record.exchanges import Exchanges
from keepline.pipeline.record.lasting import (
    MAX_MARKS,
    Keep,
    Lasting,
    Mark,
    Place,
    is_substantial,
    keep_of,
    message_weight,
    names_of,
)
from keepline.pipeline.record.links import LinkBook
from keepline.pipeline.record.sizes import Sizes
from keepline.pipeline.record.summaries import Summary, bounded
from keepline.pipeline.session.branch import Branch
from keepline.pipeline.session.log import part_ref
from keepline.pipeline.session.sentences import sentences_of
from keepline.pipeline.session.statements import files_to_follow, news_in, statement_of_all
from keepline.pipeline.session.summary import still_holds
from keepline.schemas.limits import MAX_MESSAGE_PARTS
from keepline.schemas.records import Directive, Item, Part
from keepline.schemas.refs import parse_ref
from keepline.schemas.vocabulary import Format

MAX_SCORES = 256
# Of a long message, this many sentences at each end are weighed. What lies between is most often a paste.
_END_SENTENCES = 12


class Structure(msgspec.Struct, array_like=True):
    head: int = 0
    # The position of the first message that is not opening system text.
    opened_at: int = 0
    # How many assistant turns have begun, and the position at which the newest did.
    turns: int = 0
    turn_at: int = 0
    # The newest step takes results until a person's message or the next turn closes it.
    is_step_open: bool = False
    # That step's calls by their ids, and those without a result, each as its position and its id.
    calls: dict[str, Place] = {}
    waiting: list[tuple[int, str]] = []
    assistant_spoke_last: bool = False
    # The provider ran a tool of its own while it made the newest turn.
    ran_on_server: bool = False
    # The position of the latest text that a person wrote.
    request: int = 0
    thinks_in: list[Format] = []
    # What the newest item has loaded.
    loadings: list[Loading] = []
    lasting: Lasting = msgspec.field(default_factory=Lasting)
    exchanges: Exchanges = msgspec.field(default_factory=Exchanges)
    links: LinkBook = msgspec.field(default_factory=LinkBook)
    equipment: Equipment = msgspec.field(default_factory=Equipment)
    sizes: Sizes = msgspec.field(default_factory=Sizes)
    summaries: list[Summary] = []
    # An outside ranker's latest scores, each for a range of positions.
    scores: list[tuple[int, int, float]] = []

    @property
    def awaits_the_model(self) -> bool:
        """Whether this is a point at which an agent asks for a prompt."""
        return not self.assistant_spoke_last and not self.waiting

    def begins_a_turn(self, item: Item) -> bool:
        is_turn = item.reading.role == "assistant" and bool(item.reading.parts)
        return is_turn and (item.turn != self.turn_at or not self.is_step_open)

    def is_opening(self, position: int) -> bool:
        return not self.opened_at or position < self.opened_at

    def is_counted_report(self, item: Item) -> bool:
        """What the provider's own tools found is counted in the usage, and was no part of the prompt."""
        return bool(item.reading.input_tokens) and item.reading.role == "assistant" and not self.ran_on_server

    def score_of(self, position: int) -> float:
        return next((score for first, last, score in reversed(self.scores) if first <= position <= last), 0.0)

    def note(self, item: Item, branch: Branch) -> None:
        """Take in the branch's next item."""
        reading, parts, self.head, self.loadings = item.reading, branch.parts(item), item.position, []
        if reading.kind == "message" and parts:
            self._note_message(item, parts, branch)
        elif reading.kind == "share" and self.opened_at:
            self.sizes.add(reading, parts)
        elif reading.kind == "brief" and parts:
            self.sizes.add(reading, parts)
            self.lasting.add((item.position, 0), self._new_mark(item, 0, "instructions"))
        elif reading.kind in ("tools", "skills", "memory"):
            self.equipment.note_list(item, branch)
        elif reading.kind == "task":
            self.lasting.end_task()
            self._mark_followed(branch)
        elif reading.kind in ("pin", "unpin", "summary", "score") and reading.directive:
            self._note_directive(item, reading.directive, branch)

    def _note_message(self, item: Item, parts: list[tuple[int, Part]], branch: Branch) -> None:
        reading, late, asks = item.reading, set[int](), False
        if not self.opened_at and (reading.role != "system" or self.lasting.added >= MAX_MARKS):
            self.opened_at = item.position
        # Opening text is left out of the sizes, because some hosts replace it with every call.
        if self.opened_at:
            self.sizes.add(reading, parts)
        if reading.role == "assistant":
            self._note_turn(item, parts, branch)
        else:
            late = {index for index, part in parts if part.kind == "result" and not self._answers(item, part)}
        self.assistant_spoke_last = reading.role == "assistant"

        found = self.links.note(item, branch, late, self.calls)
        if self.assistant_spoke_last and found:
            self.ran_on_server |= any(part.kind == "thinking" and found[index].defines for index, part in parts)
        if self.is_counted_report(item):
            self.sizes.add_report(item)
        self.loadings = list(loadings_in(item, branch))
        self.equipment.note_message(item, branch, self.turns, [one for one in self.loadings if one.tools])

        others = [(index, part) for index, part in parts if part.kind != "result"]
        if others and reading.role != "assistant" and not (reading.role == "tool" and self.is_step_open):
            asks = self._note_input(item, others)
        with_skills = [one.part for one in self.loadings if one.has_skills and branch.use_labels]
        for index, part in parts:
            keep = keep_of(part) or ("skill" if index in with_skills else "")
            self._mark(item, index, keep, found[index].state if found else "", asks, branch)
            has_file = part.kind == "result" and (part.labels.shows_file or part.labels.writes)
            if has_file and not part.labels.error and (call := self.calls.get(part.call_id)):
                called = branch.item(call[0]).reading.parts[call[1]]
                self.lasting.followed.note_result(item.position, index, part, called)
        people = [(index, part) for index, part in parts if part.labels.origin == "human"]
        if people and reading.role != "assistant":
            self._hear(item, people, branch)
        self._mark_followed(branch)

    def _note_turn(self, item: Item, parts: list[tuple[int, Part]], branch: Branch) -> None:
        begins = self.begins_a_turn(item)
        if begins:
            self.turns, self.turn_at, self.is_step_open = self.turns + 1, item.turn or item.position, True
            self.calls, self.waiting, self.ran_on_server = {}, [], False
            self._let_the_host_ask(branch)
        self.exchanges.note_turn(item.position, parts, begins)
        for index, part in parts:
            if part.kind == "call" and len(self.waiting) < 2 * MAX_MESSAGE_PARTS:
                self.calls[part.call_id] = (item.position, index)
                self.waiting.append((item.position, part.call_id))
            elif part.kind == "thinking" and item.reading.format not in self.thinks_in:
                self.thinks_in.append(item.reading.format)

    def _answers(self, item: Item, result: Part) -> bool:
        """Whether a result belongs to the open step. One whose call keepline could not read has no tool's name."""
        call = (result.call_at, result.call_id)
        if call in self.waiting:
            self.waiting.remove(call)
        elif result.labels.tool or result.call_at < self.turn_at or not self.is_step_open:
            return False
        self.exchanges.all[-1].last = item.position
        return True

    def _note_input(self, item: Item, parts: list[tuple[int, Part]]) -> bool:
        asks = self.exchanges.note_input(item.position, parts, item.reading.role == "user", self.lasting)
        if any(part.labels.origin == "human" for _, part in parts):
            self.is_step_open, self.waiting = False, []
            if not self.lasting.first_request and any(is_substantial(part) for _, part in parts):
                self.lasting.first_request = item.position
        return asks

    def _hear(self, item: Item, parts: list[tuple[int, Part]], branch: Branch) -> None:
        """Take in what a person wrote in one message, which has its marks by now."""
        lasting, position, sentences = self.lasting, item.position, list[str]()
        for index, part in parts:
            if part.kind == "text":
                self.request = position
            if part.kind != "media" and branch.use_labels:
                text = branch.text(position, index, item)
                lasting.forgotten += len(lasting.rules.hear(position, text, part.labels))
                sentences += sentences_of(text, part.labels)
        if len(sentences) > 2 * _END_SENTENCES:
            del sentences[_END_SENTENCES:-_END_SENTENCES]
        said = statement_of_all(sentences)
        corrects = lasting.corrections.hear(position, said, news_in(sentences))
        weight = message_weight(said, corrects, [part for _, part in parts])
        for index, _ in parts:
            if mark := lasting.marks.get((position, index)):
                mark.weight, mark.corrects = weight, corrects
        for name, is_followed in files_to_follow(sentences):
            lasting.followed.hear(name, is_followed, lasting.rules.has_lasting_rule(position, name))

    def _mark_followed(self, branch: Branch) -> None:
        """Bring the marks into line with the files that are followed. A mark that a result has anyway is left alone."""
        lasting, marks = self.lasting, self.lasting.marks
        if not lasting.followed.names and not lasting.following:
            return
        wanted = dict(lasting.followed.lasting())
        for place in lasting.following:
            if place in marks and marks[place].keep != "pinned":
                if place in wanted:
                    marks[place].keep = wanted[place]
                else:
                    del marks[place]
        new = [place for place in wanted if place not in marks and place not in lasting.following]
        lasting.following = [place for place in lasting.following if place in wanted] + new
        for place in new:
            mark = self._new_mark(branch.item(place[0]), place[1], wanted[place])
            mark.ends_with_task = False
            lasting.add(place, mark)

    def _mark(self, item: Item, index: int, keep: Keep, state: str, asks: bool, branch: Branch) -> None:
        part, is_opening = item.reading.parts[index], not self.opened_at
        if is_opening and (state or keep in ("system", "snapshot") or not branch.use_labels):
            keep = "opening"
        elif state:
            keep = "state"
        if not keep:
            return
        mark = self._new_mark(item, index, keep)
        mark.is_request = asks and mark.is_human and part.kind != "result"
        if state:
            mark.names, mark.only_in = (f"state {item.reading.format} {state}",), item.reading.format
        elif part.labels.slot or not (keep == "opening" or mark.is_human or (item.turn and part.kind == "text")):
            # An answer that repeats an earlier one still closes a request of its own, and so is no copy.
            mark.names = names_of(part)
        self.lasting.add((item.position, index), mark)

    def _new_mark(self, item: Item, index: int, keep: Keep) -> Mark:
        part = item.reading.parts[index]
        mark = Mark(keep, part_ref(item, index), self.turns, self.exchanges.all[-1].number)
        mark.is_human, mark.is_substantial = part.labels.origin == "human", is_substantial(part)
        mark.ends_with_task = part.labels.half_life in ("task", "step")
        return mark

    def _let_the_host_ask(self, branch: Branch) -> None:
        """Where no person asked, what prompted the agent stands in for the request, so that its answer is not lost."""
        now, marks = self.exchanges.all[-1], self.lasting.marks
        if now.steps or now.said or not now.last_asked:
            return
        position, index = now.last_asked
        own = (place for place in reversed(marks) if marks[place].exchange == now.number and place[0] <= position)
        place = next((place for place in own if branch.item(place[0]).reading.role == "user"), now.last_asked)
        if place not in marks:
            self.lasting.add(place, self._new_mark(branch.item(position), index, "passing"))
        marks[place].is_request = True

    def _note_directive(self, item: Item, directive: Directive, branch: Branch) -> None:
        kind, ref, marks = item.reading.kind, parse_ref(directive.ref, item.position - 1), self.lasting.marks
        if kind == "summary":
            if still_holds(branch.log, item, branch.lineage):
                self.summaries = bounded([*self.summaries, Summary(ref.first, ref.last, item.position, directive.text)])
        elif kind == "score":
            self.scores = [*self.scores[1 - MAX_SCORES :], (ref.first, ref.last, directive.score)]
        else:
            for index in branch.indexes_at(ref):
                place = (ref.first, index)
                if kind == "unpin":
                    marks.pop(place, None)
                    self.lasting.rules.forget(ref.first)
                elif place not in marks:
                    self.lasting.add(place, self._new_mark(branch.item(ref.first), index, "pinned"))
                elif marks[place].keep != "opening":
                    marks[place].keep = "pinned"

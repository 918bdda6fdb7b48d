"""From a view to a prompt. Between evictions, only the end of the conversation is put together again."""

import math
from hashlib import sha256
from itertools import compress, count
from operator import is_not
from typing import NamedTuple

import msgspec

from keepline.pipeline.assemble.blocks import Block
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.opening import division
from keepline.pipeline.assemble.page import Page
from keepline.pipeline.assemble.render.block_list import described, whole_parts
from keepline.pipeline.assemble.render.linked import closing_item
from keepline.pipeline.assemble.render.prompt import Prompt
from keepline.pipeline.assemble.render.show import show
from keepline.pipeline.assemble.render.written import Form, Written, write
from keepline.pipeline.assemble.ties import Ties, ties_among
from keepline.pipeline.assemble.view import View
from keepline.pipeline.formats.anthropic import citations
from keepline.pipeline.formats.habits import Habits
from keepline.pipeline.formats.messages import writer_for
from keepline.pipeline.formats.neutral import Json, Message, Text
from keepline.pipeline.formats.writer import START
from keepline.pipeline.session import etags
from keepline.pipeline.session.allowance import Meter
from keepline.schemas.errors import KeeplineError
from keepline.schemas.jsontext import dumps_well_formed, loads_trusted

_REASONING_DROPPED = "reasoning made under another prefix is left out, because this model binds it to its prefix"


class _Point(NamedTuple):
    """The conversation as it stood before a block: enough to go back there."""

    length: int
    last: bytes
    role: str | None
    digest: bytes
    warnings: tuple[str, ...]
    holds_reasoning: bool
    sources: tuple[citations.CitedSource, ...]


class Renderer:
    """For one budget, format and model. What it keeps is a cache: a new one gives the same bytes."""

    def __init__(self, frame: Frame, meter: Meter) -> None:
        self._frame, self._meter, self._writer, self._habits = frame, meter, frame.writer, Habits()
        self._counter = etags.counter_name(frame.profile, frame.format)
        self._written: dict[tuple[int, int], Written] = {}
        # What the last prompt began with, and the blocks and ties that it went on with.
        self._basis: tuple[object, ...] = ()
        self._blocks: list[Block] = []
        self._ties: dict[tuple[int, int], Ties] = {}
        self._start = b""
        self._messages: list[bytes] = []
        # `_digests[n]` covers the system text, the tools and the first n messages.
        self._digests: list[bytes] = []
        self._points: list[_Point] = []
        self._marked: tuple[bytes, bytes] = (b"", b"")
        self._role: str | None = None
        self._sources: tuple[citations.CitedSource, ...] = ()

    @property
    def size(self) -> int:
        """The bytes of the last prompt."""
        return len(self._start) + sum(map(len, self._messages))

    def render(self, view: View) -> Prompt:
        page, frame = view.page(), view.frame
        _check_fit(page, view)
        blocks, habits = page.blocks, view.structure.equipment.habits_in(frame.format)
        opening = next((at for at, block in enumerate(blocks) if not block.is_opening), len(blocks))
        ties = ties_among(blocks, view.structure.links, frame.format)
        # A tie can change with what comes later, though its block does not.
        is_tied_anew = ties != self._ties and any(
            ties.get(one.key) != self._ties.get(one.key) for one in self._blocks[:-1]
        )
        basis, last_basis = (page, page.opening, habits, opening), self._basis
        self._frame, self._ties, self._basis = frame, ties, ()
        if habits != self._habits:
            self._writer, self._habits = writer_for(frame.format, habits.applied_to(frame.profile)), habits
            self._written, self._marked = {}, (b"", b"")
        if basis != last_basis or is_tied_anew:
            self._reasoning_from = 0
            self._begin(page, opening)
        while not self._extend(page, opening):
            self._begin(page, opening)
        self._basis = basis
        return self._finish(page, view)

    def in_blocks(self, view: View, prompt: Prompt) -> Prompt:
        """The `prompt` that was just rendered, in the form of `block_list.py`."""
        # What the writer says of the tools, or of a block of which the proxy sends the host's copy, would be untrue.
        page, blocks, warnings = view.page(), [], division.warnings(view.page().opening, view.frame)
        for block in page.blocks:
            written = self._block(page, block, True) if block.is_opening else self._written[block.key]
            _, ties, with_reasoning, _ = written.form
            written.described = written.described or described(block, ties, written.messages, with_reasoning)
            blocks.append(written.described)
            warnings += written.warnings if written.warnings and not whole_parts(block, ties) else ()
            warnings += () if with_reasoning else (_REASONING_DROPPED,)
        # Equal prompts may show other events, as after a rewind, so the etag of this form also covers those.
        places = sha256(b"".join(block[: block.index(b'"messages"')] for block in blocks)).hexdigest()[:16]
        warnings = [*dict.fromkeys(warnings), *page.plan.warnings]
        return prompt._replace(
            start=self._start_of_blocks, messages=blocks, etag=f"{prompt.etag}/{places}", warnings=warnings
        )

    def _begin(self, page: Page, opening: int) -> None:
        frame, writer, blocks = self._frame, self._writer, page.blocks
        warnings, sections = division.warnings(page.opening, frame), page.opening.sections
        own = [message for block in blocks[:opening] for message in show(block, frame)]
        own += [Message("system", (Text(str(sections)),))] if str(sections) else []
        system, first = writer.opening(own, warnings.append)
        tools = writer.tools(*division.declared(page.opening, frame), warnings.append)
        self._digests = [sha256(self._start_of(system, tools)).digest()]
        self._start = self._start_of(*writer.mark_opening(system, tools))
        fields = {"tools": tools, "sections": msgspec.structs.asdict(sections), "messages": []}
        self._start_of_blocks = dumps_well_formed(fields)[:-2]
        self._messages, self._role, self._holds_reasoning = [], START, False
        self._sources, self._is_whole = (), not page.plan.cut
        for message in first:
            # A model without a system role gets its system text as the first user message.
            self._push(dumps_well_formed(message), "user" if writer.profile.system_messages == "none" else START)
        self._opening_length, self._lasting_end = len(first), len(first)
        self._warnings = tuple(dict.fromkeys(warnings))
        self._points, self._blocks = [], blocks[:opening]
        kept = filter(None, (self._written.get(block.key) for block in blocks))
        self._written = {written.form.block.key: written for written in kept if not written.names_tools}

    def _start_of(self, system: object, tools: list[Json]) -> bytes:
        fields = {name: value for name, value in (("system", system), ("tools", tools)) if value}
        return dumps_well_formed({**fields, self._writer.list_key: []})[:-2]

    def _extend(self, page: Page, opening: int) -> bool:
        """False if reasoning already written has to go, because what is kept must be one unbroken run."""
        blocks, last = page.blocks, max(len(self._blocks) - 1, opening)
        # The last block is looked at again even if it is the same, since its ties may have changed.
        same = min(next(compress(count(), map(is_not, blocks, self._blocks)), last), last)
        if same - opening < len(self._points):
            self._go_back(same - opening)
        for at, block in enumerate(blocks[same:], same):
            before = self._messages[-1] if self._messages else b""
            state = (self._digests[-1], self._warnings, self._holds_reasoning, self._sources)
            self._points.append(_Point(len(self._messages), before, self._role, *state))
            if block.notice == "work log":
                self._lasting_end = max(len(self._messages) - 1, self._opening_length)
            with_reasoning = self._may_reason(block, at)
            if with_reasoning is False:
                if self._holds_reasoning:
                    self._reasoning_from = at + 1
                    return False
                self._warn((_REASONING_DROPPED,))
            self._holds_reasoning = self._holds_reasoning or bool(with_reasoning)
            self._append(self._block(page, block, with_reasoning is not False))
        self._blocks = list(blocks)
        return True

    def _go_back(self, place: int) -> None:
        before = self._points[place]
        del self._points[place:], self._messages[before.length :], self._digests[before.length + 1 :]
        if before.length:
            self._messages[-1] = before.last
        self._digests[-1], self._role = before.digest, before.role
        self._warnings, self._holds_reasoning = before.warnings, before.holds_reasoning
        self._sources = before.sources

    def _may_reason(self, block: Block, at: int) -> bool | None:
        """None where the question does not arise."""
        frame = self._frame
        if not frame.profile.binds_thinking or block.shape != "step":
            return None
        if not any(entry.kind == "thinking" and entry.item.reading.format == frame.format for entry in block.entries):
            return None
        made_under, now = etags.read_etag(block.entries[0].item.reading.prompt), etags.content_name(self._digests[-1])
        return at >= self._reasoning_from and made_under is not None and made_under.content == now

    def _block(self, page: Page, block: Block, with_reasoning: bool) -> Written:
        loads = [load for load in page.opening.loads if load.block == block.key]
        form, written = Form(block, self._ties.get(block.key), with_reasoning, loads), self._written.get(block.key)
        if written is None or written.form != form:
            # An item may have been read before, but this is where a huge one costs most.
            for size in {
                one.position: one.item.bytes for one in block.entries if one.level in ("full", "excerpt")
            }.values():
                self._meter.count_payload(size)
            written = self._written[block.key] = write(form, page.opening, self._frame, self._writer)
        return written

    def _append(self, written: Written) -> None:
        self._warn(written.warnings)
        self._sources += written.sources
        for message, role in zip(written.messages, written.roles, strict=True):
            if written.cites:
                message = dumps_well_formed(citations.renumbered(loads_trusted(message), self._sources, self._is_whole))
            if not self._writer.must_join(self._role, role):
                self._push(message, role)
                continue
            earlier = None
            if self._role != START:
                earlier = loads_trusted(self._messages.pop())
                self._digests.pop()
            for joined in self._writer.joined(earlier, loads_trusted(message)):
                self._push(dumps_well_formed(joined), self._writer.role_of(joined))

    def _push(self, message: bytes, role: str | None) -> None:
        self._messages.append(message)
        self._digests.append(sha256(self._digests[-1] + message).digest())
        self._role = role

    def _warn(self, warnings: tuple[str, ...]) -> None:
        if warnings:
            self._warnings = tuple(dict.fromkeys(self._warnings + warnings))

    def _finish(self, page: Page, view: View) -> Prompt:
        warnings = list(self._warnings)
        needs_first = self._role == START and self._writer.profile.user_first
        settled = max(len(self._messages) - (0 if needs_first else self._writer.ending_length), 0)
        ending = [loads_trusted(message) for message in self._messages[settled:]]
        ending = self._writer.finish(
            ending, warnings.append, turn_lacks_thinking=_turn_lacks_thinking(page.blocks, view)
        )
        ending += filter(None, [closing_item(page.blocks, self._frame)])
        messages, digest = self._messages[:settled], self._digests[settled]
        for at, message in enumerate(ending, settled):
            encoded = dumps_well_formed(message)
            messages.append(self._messages[at] if self._messages[at : at + 1] == [encoded] else encoded)
            digest = sha256(digest + encoded).digest()
        self._mark(messages, ending)
        cost = page.cost + (0 if self._messages else self._frame.pricer.empty_conversation())
        if not self._messages and cost * view.scale > view.exact_budget:
            raise _no_room(page, view)
        etag = etags.Etag(etags.content_name(digest), cost, self._counter)
        warnings += page.plan.warnings
        return Prompt(self._start, messages, math.ceil(cost * view.scale), str(etag), warnings)

    def _mark(self, messages: list[bytes], ending: list[Json]) -> None:
        """Cache breakpoints: where the lasting messages at the start end, and at the very end."""
        if not self._writer.profile.cache_ttl:
            return
        if last := self._writer.mark(ending[-2:]):
            messages[-1] = dumps_well_formed(last)
        if self._lasting_end < len(messages) - 1:
            message = messages[self._lasting_end]
            if self._marked[0] != message:
                marked = self._writer.mark(
                    [*map(loads_trusted, messages[max(self._lasting_end - 1, 0) : self._lasting_end + 1])]
                )
                self._marked = (message, message if marked is None else dumps_well_formed(marked))
            messages[self._lasting_end] = self._marked[1]


def _check_fit(page: Page, view: View) -> None:
    shows_nothing = page.plan.cut and view.structure.opened_at and all(one.is_opening for one in page.blocks[-1:])
    if (page.plan.cut and page.cost * view.scale > view.frame.budget) or shows_nothing:
        raise _no_room(page, view)


def _no_room(page: Page, view: View) -> KeeplineError:
    system, tools = (math.ceil(cost * view.scale) for cost in (page.system_cost, page.opening.cost))
    return KeeplineError(
        "budget_too_small",
        f"the opening system text ({system:,} tokens) and the pinned tools and other fixed parts ({tools:,} "
        f"tokens) leave no room for the conversation in a budget of {view.frame.budget:,}",
    )


def _turn_lacks_thinking(blocks: list[Block], view: View) -> bool:
    """Whether the assistant's unfinished turn no longer opens with the thinking that it began with."""
    if not view.frame.profile.manual_thinking or view.frame.format not in view.structure.thinks_in:
        return False
    start = next((at + 1 for at in range(len(blocks) - 1, -1, -1) if blocks[at].shape == "input"), 0)
    return start < len(blocks) and (blocks[start].shape != "step" or blocks[start].entries[0].kind != "thinking")

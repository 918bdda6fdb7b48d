"""From a view to a prompt. Between evictions, only a block that has changed is written again."""

import math
from collections.abc import Iterable
from hashlib import sha256
from typing import NamedTuple

import msgspec

from keepline.pipeline.assemble.fold import evict
from keepline.pipeline.assemble.opening import plan as startup
from keepline.pipeline.assemble.opening.references import names_tools, with_loads
from keepline.pipeline.assemble.render.block_list import described, whole_parts
from keepline.pipeline.assemble.render.linked import closing_item, show_linked
from keepline.pipeline.assemble.render.prompt import Prompt
from keepline.pipeline.assemble.render.show import quote_messages, show
from keepline.pipeline.assemble.render.work_log import log_ref, log_text
from keepline.pipeline.assemble.state import etags, quotes
from keepline.pipeline.assemble.state.blocks import Block
from keepline.pipeline.assemble.state.frame import Frame
from keepline.pipeline.assemble.state.view import View
from keepline.pipeline.formats.anthropic import citations
from keepline.pipeline.formats.messages import writer_for
from keepline.pipeline.formats.neutral import Json, Message
from keepline.pipeline.formats.writer import START
from keepline.schemas.errors import KeeplineError
from keepline.schemas.jsontext import dumps_well_formed, loads_trusted
from keepline.schemas.vocabulary import EXPAND_TOOL

_REASONING_DROPPED = "reasoning made under another prefix is left out, because this model binds it to its prefix"


class _Written(NamedTuple):
    messages: list[bytes]
    roles: list[str | None]
    warnings: tuple[str, ...]
    # The documents in it that a citation may name, and whether it has citations.
    sources: tuple[citations.CitedSource, ...]
    cites: bool
    # It must be written again when the request's tools change.
    names_tools: bool = False


class _Place(NamedTuple):
    """The conversation as it stood before a block: enough to go back there."""

    length: int
    last: bytes
    role: str | None
    digest: bytes
    warnings: tuple[str, ...]
    holds_reasoning: bool
    sources: tuple[citations.CitedSource, ...]


class Renderer:
    """Belongs to one view. What it keeps is a cache: a new one gives the same bytes."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._writer = frame.writer
        self._counter = etags.counter_name(frame.profile, frame.format)
        # By block: the version that was written, whether with its reasoning, and what that gave.
        self._written: dict[int, tuple[int, bool, _Written]] = {}
        self._layout: tuple[int, ...] = ()
        self._work_log: tuple[int, _Written | None, int] = (0, None, 0)
        self._messages: list[bytes] = []
        # `_digests[n]` covers the system text, the tools and the first n messages.
        self._digests: list[bytes] = []
        self._places: list[_Place] = []
        self._marked: tuple[bytes, bytes] = (b"", b"")
        self._role: str | None = None
        self._sources: tuple[citations.CitedSource, ...] = ()
        self._is_whole = True
        self._closed = 0
        self._reasoning_from = 0
        self._start = b""
        self._start_of_blocks = b""
        self._described: dict[int, tuple[_Written, bytes]] = {}

    @property
    def size(self) -> int:
        """The bytes of the last prompt."""
        blocks = (block for _, block in self._described.values())
        return len(self._start) + sum(map(len, self._messages)) + sum(map(len, blocks))

    @property
    def work_log_tokens(self) -> int:
        return self._work_log[2]

    def render(self, view: View) -> Prompt:
        self._check_fit(view)
        opening = next((at for at, block in enumerate(view.blocks) if not block.opening), len(view.blocks))
        layout = (view.evictions, view.startup.version, opening, view.blocks[opening - 1].number if opening else 0)
        try:
            if layout != self._layout:
                self._reasoning_from = 0
                self._begin(view, opening)
            while not self._extend(view, opening):
                self._begin(view, opening)
        except BaseException:
            self._layout = ()
            raise
        self._layout = layout
        return self._finish(view)

    def in_blocks(self, view: View, prompt: Prompt) -> Prompt:
        """The `prompt` that was just rendered, in the form of `block_list.py`."""
        known, self._described = self._described, {}

        def describe(number: int, written: _Written, block: Block, with_reasoning: bool = True) -> bytes:
            if number not in known or known[number][0] is not written:
                known[number] = written, described(view, block, self._frame, written.messages, with_reasoning)
            self._described[number] = known[number]
            return known[number][1]

        # What the writer says of the tools, or of a block of which the proxy sends the host's copy, would be untrue.
        blocks, warnings = [], list(self._startup_warnings)
        for at, block in enumerate(view.blocks):
            if (work_log := self._work_log[1]) and at == view.log.place:
                blocks.append(describe(0, work_log, Block(0, "quote", 0, 0, 0, [])))
            with_reasoning = block.opening or self._written[block.number][1]
            written = self._block(view, block, with_reasoning)
            blocks.append(describe(block.number, written, block, with_reasoning))
            warnings += written.warnings if written.warnings and not whole_parts(view, block) else ()
            warnings += () if with_reasoning else (_REASONING_DROPPED,)
        warnings = [*dict.fromkeys(warnings), *_gave_way(view)]
        # Equal prompts may show other events, as after a rewind, so the etag of this form also covers those.
        places = sha256(b"".join(block[: block.index(b'"messages"')] for block in blocks)).hexdigest()[:16]
        etag = f"{prompt.etag}/{places}"
        return prompt._replace(start=self._start_of_blocks, messages=blocks, etag=etag, warnings=warnings)

    def _check_fit(self, view: View) -> None:
        frame = self._frame
        nothing_shown = view.folded and all(block.opening for block in view.blocks[-1:]) and not view.opening
        if evict.total(view) > evict.limit(view, frame) or nothing_shown:
            system, tools = (math.ceil(cost * view.scale) for cost in (evict.opening_cost(view), view.startup.cost))
            raise KeeplineError(
                "budget_too_small",
                f"the opening system text ({system:,} tokens) and the pinned tools and other fixed parts ({tools:,} "
                f"tokens) leave no room for the conversation in a budget of {frame.budget:,}",
            )

    def _begin(self, view: View, opening: int) -> None:
        frame, warnings = self._frame, list[str]()
        if (profile := view.startup.habits.applied_to(frame.profile)) != self._writer.profile:
            self._writer, self._written = writer_for(frame.format, profile), {}
            self._work_log, self._marked = (0, None, 0), (b"", b"")
        fixed = startup.opening(view, frame, warnings.append)
        self._startup_warnings = tuple(warnings)
        own = [message for block in view.blocks[:opening] for message in show(block, frame)]
        system, first = self._writer.opening(own + fixed.system, warnings.append)
        tools = self._writer.tools(fixed.tools, fixed.deferred, warnings.append)
        self._digests = [sha256(self._start_of(system, tools)).digest()]
        self._start = self._start_of(*self._writer.mark_opening(system, tools))
        sections = msgspec.structs.asdict(view.startup.sections)
        self._start_of_blocks = dumps_well_formed({"tools": tools, "sections": sections, "messages": []})[:-2]
        self._messages, self._role, self._holds_reasoning = [], START, False
        self._sources, self._is_whole = (), not view.evictions
        for message in first:
            # A model without a system role gets its system text as the first user message.
            self._push(dumps_well_formed(message), "user" if profile.system_messages == "none" else START)
        self._opening_length, self._anchor = len(first), len(first)
        self._warnings = tuple(dict.fromkeys(warnings))
        self._places, self._closed = [], opening
        live = {block.number for block in view.blocks}
        self._written = {
            number: kept for number, kept in self._written.items() if number in live and not kept[2].names_tools
        }
        if self._work_log[0] != view.evictions:
            self._work_log = (view.evictions, *self._write_work_log(view))

    def _start_of(self, system: object, tools: list[Json]) -> bytes:
        fields = {name: value for name, value in (("system", system), ("tools", tools)) if value}
        return dumps_well_formed({**fields, self._writer.list_key: []})[:-2]

    def _write_work_log(self, view: View) -> tuple[_Written | None, int]:
        if not view.log.allowance:
            return None, 0
        arguments = quotes.expand_arguments(log_ref(view))
        overhead = quotes.overhead(self._frame, EXPAND_TOOL, arguments, 0)
        text, tokens = log_text(view, self._frame, view.log.allowance - overhead)
        return self._write(quote_messages("index", EXPAND_TOOL, arguments, text)), overhead + tokens

    def _extend(self, view: View, opening: int) -> bool:
        """False if reasoning already written has to go, because what is kept must be one unbroken run."""
        if self._closed - opening < len(self._places):
            self._go_back(self._closed - opening)
        work_log = self._work_log[1]
        for at in range(self._closed, len(view.blocks)):
            last = self._messages[-1] if self._messages else b""
            self._places.append(
                _Place(
                    len(self._messages),
                    last,
                    self._role,
                    self._digests[-1],
                    self._warnings,
                    self._holds_reasoning,
                    self._sources,
                )
            )
            if work_log and at == view.log.place:
                self._anchor = max(len(self._messages) - 1, self._opening_length)
                self._append(work_log)
            block = view.blocks[at]
            with_reasoning = self._may_reason(block)
            if with_reasoning is False:
                if self._holds_reasoning:
                    self._reasoning_from = block.number + 1
                    return False
                self._warn((_REASONING_DROPPED,))
            self._holds_reasoning = self._holds_reasoning or bool(with_reasoning)
            self._append(self._block(view, block, with_reasoning is not False))
        self._closed = max(view.open_at(), opening)
        return True

    def _go_back(self, place: int) -> None:
        before = self._places[place]
        del self._places[place:], self._messages[before.length :], self._digests[before.length + 1 :]
        if before.length:
            self._messages[-1] = before.last
        self._digests[-1], self._role = before.digest, before.role
        self._warnings, self._holds_reasoning = before.warnings, before.holds_reasoning
        self._sources = before.sources

    def _may_reason(self, block: Block) -> bool | None:
        """None where the question does not arise."""
        frame = self._frame
        if not frame.profile.binds_thinking or block.shape != "step":
            return None
        if not any(entry.kind == "thinking" and entry.format == frame.format for entry in block.entries):
            return None
        made_under = etags.read_etag(block.prompt)
        now = etags.content_name(self._digests[-1])
        return block.number >= self._reasoning_from and made_under is not None and made_under.content == now

    def _block(self, view: View, block: Block, with_reasoning: bool) -> _Written:
        kept = self._written.get(block.number)
        if kept is None or kept[:2] != (block.version, with_reasoning):
            warnings: list[str] = []
            messages = show_linked(view, block, self._frame, with_reasoning, warnings.append)
            written = self._write(with_loads(view, self._frame, block, messages), warnings)
            written = written._replace(names_tools=names_tools(messages))
            kept = self._written[block.number] = (block.version, with_reasoning, written)
        return kept[2]

    def _write(self, messages: list[Message], earlier_warnings: Iterable[str] = ()) -> _Written:
        writer, warnings = self._writer, list(earlier_warnings)
        written = writer.block(messages, warnings.append) if messages else []
        citable = written if writer.format == "anthropic" else []
        return _Written(
            [*map(dumps_well_formed, written)],
            [*map(writer.role_of, written)],
            tuple(warnings),
            tuple(source for message in citable for source in citations.sources_in(message)),
            any(map(citations.cites, citable)),
        )

    def _append(self, written: _Written) -> None:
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

    def _finish(self, view: View) -> Prompt:
        warnings = list(self._warnings)
        needs_first = self._role == START and self._writer.profile.user_first
        settled = max(len(self._messages) - (0 if needs_first else self._writer.ending_length), 0)
        ending = [loads_trusted(message) for message in self._messages[settled:]]
        ending = self._writer.finish(
            ending, warnings.append, turn_lacks_thinking=_turn_lacks_thinking(view, self._frame)
        )
        ending += filter(None, [closing_item(view, self._frame)])
        messages, digest = self._messages[:settled], self._digests[settled]
        for at, message in enumerate(ending, settled):
            encoded = dumps_well_formed(message)
            messages.append(self._messages[at] if self._messages[at : at + 1] == [encoded] else encoded)
            digest = sha256(digest + encoded).digest()
        self._mark(messages, ending)
        counted = view.startup.cost + view.cost + self.work_log_tokens
        etag = etags.Etag(etags.content_name(digest), counted, self._counter)
        warnings += _gave_way(view)
        return Prompt(
            self._start, messages, min(math.ceil(counted * view.scale), self._frame.budget), str(etag), warnings
        )

    def _mark(self, messages: list[bytes], ending: list[Json]) -> None:
        """Cache breakpoints: where the lasting messages at the start end, and at the very end."""
        if not self._writer.profile.cache_ttl:
            return
        if last := self._writer.mark(ending[-2:]):
            messages[-1] = dumps_well_formed(last)
        if self._anchor < len(messages) - 1:
            anchor = messages[self._anchor]
            if self._marked[0] != anchor:
                marked = self._writer.mark([*map(loads_trusted, messages[max(self._anchor - 1, 0) : self._anchor + 1])])
                self._marked = (anchor, anchor if marked is None else dumps_well_formed(marked))
            messages[self._anchor] = self._marked[1]


def _gave_way(view: View) -> list[str]:
    if not view.gave_way:
        return []
    refs = ", ".join(view.gave_way_refs)
    return [f"{view.gave_way} lasting items did not fit the budget and gave way; the latest are refs {refs}"]


def _turn_lacks_thinking(view: View, frame: Frame) -> bool:
    """Whether the assistant's unfinished turn no longer opens with the thinking that it began with."""
    if not frame.profile.manual_thinking or not view.uses_thinking:
        return False
    start = next((at + 1 for at in range(len(view.blocks) - 1, -1, -1) if view.blocks[at].shape == "input"), 0)
    if start == len(view.blocks):
        return False
    first = view.blocks[start]
    is_log_first = bool(view.log.allowance) and view.log.place == start
    return is_log_first or first.shape != "step" or first.entries[0].kind != "thinking"

"""From the blocks of keepline's prompt to the messages that the provider gets. No I/O.

Whatever the prompt shows whole is the host's own copy from this very request. The provider would have taken those as
they are, so none is mended. keepline's rules for a format apply only to what it writes, and where two messages meet
that were not neighbours in the host's history.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keepline.gateway.formats.wire import Wire, field
from keepline.pipeline.formats.anthropic import citations
from keepline.pipeline.formats.fields import block_type, json_text
from keepline.pipeline.formats.messages import text_of, writer_for
from keepline.pipeline.formats.neutral import Call, Json, Result
from keepline.pipeline.formats.unknown import any_message_from
from keepline.pipeline.formats.writer import START
from keepline.schemas.vocabulary import SYSTEM_ROLES, THINKING_TYPES

_NAME_KEYS, _ID_KEYS = ("name", "tool_name"), ("tool_call_id", "tool_use_id", "call_id")
# What the model wrote for a tool may have such keys too.
_ARGUMENTS = ("input", "arguments")


class PlacedMessage(NamedTuple):
    message: Json
    # Its index in the host's history, if it is the host's copy. Some of the results in that may be shortened.
    at: int | None = None


class Splice:
    """`spans` has the indexes in `history` of each ref that the host has. `own_names` undoes the prompt's renaming."""

    def __init__(
        self,
        wire: Wire,
        history: list[Json],
        spans: Mapping[int, range],
        own_names: dict[str, str],
        split_at: int | None,
    ) -> None:
        """At `split_at`, the history has as two messages what the host sent as one."""
        self._split_at = split_at
        self._wire, self._history, self._spans, self._own_names = wire, history, spans, own_names
        self._writer = writer_for(wire.format, wire.profile)

    def messages(self, blocks: Sequence[Json], added: Sequence[PlacedMessage], system_text: str) -> list[Json]:
        """The `blocks`, and then what is `added`. `system_text` is keepline's, and follows the host's."""
        # An event may be spread over two blocks: its results belong to a step, and its text does not.
        self._parts_lacking: dict[int, int] = {}
        for ref, whole, parts in (event for block in blocks for event in block["events"]):
            self._parts_lacking[ref] = self._parts_lacking.get(ref, parts) - whole
        self._whole = {ref for ref, lacking in self._parts_lacking.items() if not lacking and ref in self._spans}
        self._used: set[int] = set()
        placed: list[PlacedMessage] = []
        # Thinking that is sent must be one unbroken run, so all before the last that cannot be sent goes too.
        unsigned_until = 0
        for block in blocks:
            placed += (own := self._block(block))
            if self._wire.profile.binds_thinking and block["with_reasoning"] and _is_signed_otherwise(own, block):
                unsigned_until = len(placed)
        placed = [*self._without_reasoning(placed[:unsigned_until]), *placed[unsigned_until:], *added]
        return self._with_system_text(self._with_true_citations(self._joined(placed)), system_text)

    def _block(self, block: Json) -> list[PlacedMessage]:
        refs = [ref for ref, _, _ in block["events"]]
        if refs and self._whole.issuperset(refs) and not block["stands_in"]:
            placed = self._copies(refs)
        else:
            placed = self._partly_written(refs, _renamed(block["messages"], _NAME_KEYS, self._own_names))
        self._used.update(at for _, at in placed if at is not None)
        written = [ref for ref in refs if not self._used.issuperset(self._spans.get(ref, ()))]
        self._whole.difference_update(written)
        for at in (at for ref in written for at in self._spans[ref]):
            _move_mark(self._history[at], placed)
        return placed if block["with_reasoning"] else self._without_reasoning(placed)

    def _without_reasoning(self, placed: Sequence[PlacedMessage]) -> list[PlacedMessage]:
        kept = (PlacedMessage(self._wire.without_reasoning(message) or {}, at) for message, at in placed)
        return [one for one in kept if one.message]

    def _copies(self, refs: Sequence[int]) -> list[PlacedMessage]:
        indexes = sorted({at for ref in refs for at in self._spans[ref]} - self._used)
        return [PlacedMessage(self._history[at], at) for at in indexes]

    def _partly_written(self, refs: Sequence[int], written: list[Json]) -> list[PlacedMessage]:
        """A step of which some results are shortened keeps the host's copy of its turn, and of its other results."""
        if not refs:
            # keepline wrote all of it, so there is nothing to look for in the host's history.
            return [*map(PlacedMessage, written)]
        held = ((ref, self._results_in(self._history[at])) for ref in refs for at in self._spans.get(ref, ()))
        answering = {frozenset(results): ref for ref, results in held if results}
        others = [ref for ref in refs if ref not in answering.values()]
        first_result = next((n for n, message in enumerate(written) if self._results_in(message)), len(written))
        turn, results = [*map(PlacedMessage, written[:first_result])], written[first_result:]
        after: list[PlacedMessage] = []
        if others and results and self._whole.issuperset(others):
            own = self._copies(others)
            theirs, ours = self._calls_in(own), self._calls_in(turn)
            ids = dict(zip(ours, theirs, strict=True)) if len(theirs) == len(ours) else {}
            unread = self._answered_unread(own, theirs.keys() - frozenset().union(*answering))
            # The call of a built-in tool is written as a function's once its result is a pointer.
            if all(ours[shown] == theirs[id] or id in unread for shown, id in ids.items()):
                results = [one for one in _renamed(results, _ID_KEYS, ids) if unread.isdisjoint(self._results_in(one))]
                end = min((self._spans[ref].start for ref in answering.values()), default=len(self._history))
                turn, after = [one for one in own if (one.at or 0) < end], [one for one in own if (one.at or 0) >= end]
        answers = (self._answer(each, answering.get(frozenset(self._results_in(each)))) for each in results)
        return [*turn, *answers, *after]

    def _answer(self, written: Json, ref: int | None) -> PlacedMessage:
        """What to send for a message with results, of which the host's copy is the event `ref`."""
        if ref is None:
            return PlacedMessage(written)
        own = self._history[at := self._spans[ref].start]
        if ref in self._whole:
            return PlacedMessage(own, at)
        if self._wire.format != "anthropic":
            return PlacedMessage(written)
        # Here one message holds all results. If it lacks nothing else, only the shortened ones are replaced in it.
        full = self._results_in(own)
        shortened = {
            id: result.native or {}
            for id, result in self._results_in(written).items()
            if (result.text, len(result.media)) != (full[id].text, len(full[id].media))
        }
        if len(shortened) != self._parts_lacking[ref]:
            return PlacedMessage(written)
        self._whole.add(ref)
        return PlacedMessage(own | {"content": [_or_shortened(block, shortened) for block in own["content"]]}, at)

    def _answered_unread(self, step: Sequence[PlacedMessage], calls: set[str]) -> set[str]:
        """Those `calls` that an answer of an unknown type names. They need no stand-in for a result."""
        if not calls:
            return set()
        read = (any_message_from(self._wire.format, message) for message, _ in step)
        texts = [text_of(message) for message in read if message.role == "tool"]
        return {id for id in calls if any(json_text(id) in text for text in texts)}

    def _results_in(self, message: Json) -> dict[str, Result]:
        """As the assembler reads them. An item may have a call's id and be no result, or be one and have none."""
        parts = any_message_from(self._wire.format, message).parts
        return {part.call_id: part for part in parts if isinstance(part, Result)}

    def _calls_in(self, turn: Sequence[PlacedMessage]) -> dict[str, Any]:
        """Their ids, each with the type of the item if the call is one."""
        parts = ((part, one) for one, _ in turn for part in any_message_from(self._wire.format, one).parts)
        return {part.id: message.get("type") for part, message in parts if isinstance(part, Call)}

    def _joined(self, placed: Sequence[PlacedMessage]) -> list[Json]:
        writer, messages = self._writer, list[Json]()
        role: str | None = START
        previous: int | None = -1
        for message, at in placed:
            were_neighbours = previous is not None and at == previous + 1 != self._split_at
            own_role, previous = writer.role_of(message), at
            if role == START and own_role in SYSTEM_ROLES:
                messages.append(message)
                continue
            if were_neighbours or not writer.must_join(role, own_role):
                messages.append(message)
            else:
                messages += writer.joined(None if role == START else messages.pop(), message)
            role = own_role
        lacks_thinking = self._turn_lacks_thinking(messages)
        if previous == len(self._history) - 1 and not lacks_thinking:
            return messages
        settled = len(messages) if role == START and writer.profile.user_first else -writer.ending_length
        return messages[:settled] + writer.finish(
            messages[settled:], lambda _: None, turn_lacks_thinking=lacks_thinking
        )

    def _turn_lacks_thinking(self, messages: list[Json]) -> bool:
        """With manual thinking, the turn that the last results belong to must open with a thought."""
        if field(self._wire.body, "thinking", "type") != "enabled" or messages[-1].get("role") != "user":
            return False
        opening = None
        for message in reversed(messages):
            content = message.get("content")
            kinds = [block_type(block) for block in content] if isinstance(content, list) else ["text"]
            if message.get("role") == "assistant":
                opening = kinds[:1]
            elif any(kind != "tool_result" for kind in kinds):
                break
        return opening not in (None, ["thinking"], ["redacted_thinking"])

    def _with_true_citations(self, messages: list[Json]) -> list[Json]:
        """A citation names its source by its place among all those of the request, and some may have left."""
        if self._wire.format != "anthropic" or not any(map(citations.cites, messages)):
            return messages
        sources = [tuple(citations.sources_in(message)) for message in messages]
        if sum(map(len, sources)) == sum(1 for message in self._history for _ in citations.sources_in(message)):
            return messages
        return [citations.renumbered(message, sum(sources[:n], ()), False) for n, message in enumerate(messages)]

    def _with_system_text(self, messages: list[Json], text: str) -> list[Json]:
        if not text:
            return messages
        first, *rest = messages
        if first.get("role") not in SYSTEM_ROLES or not (own := first.get("content")):
            return [{"role": "system", "content": text}, *messages]
        both = [*own, {"type": self._wire.text_type, "text": text}] if isinstance(own, list) else f"{own}\n\n{text}"
        return [first | {"content": both}, *rest]


def _is_signed_otherwise(placed: Sequence[PlacedMessage], block: Json) -> bool:
    """The assembler has checked the stored reply's signatures. A fork may hold the same words under others."""
    return _signatures([one.message for one in placed]) != _signatures(block["messages"])


def _signatures(messages: Sequence[Json]) -> list[Any]:
    contents = (message.get("content") for message in messages if message.get("role") == "assistant")
    blocks = (block for content in contents if isinstance(content, list) for block in content)
    found = (block.get("signature") or block.get("data") for block in blocks if block_type(block) in THINKING_TYPES)
    return [signature for signature in found if signature]


def _or_shortened(block: Any, shortened: Mapping[str, Json]) -> Any:
    if block_type(block) != "tool_result" or (short := shortened.get(str(block.get("tool_use_id")))) is None:
        return block
    return short | {"cache_control": block["cache_control"]} if block.get("cache_control") else short


def _move_mark(own: Json, placed: list[PlacedMessage]) -> None:
    """The host's cache mark on a message that keepline has written anew goes to the end of what it wrote."""
    blocks = own["content"] if isinstance(own.get("content"), list) else []
    marks = [mark for holder in (*blocks, own) if (mark := field(holder, "cache_control"))]
    last = next((n for n in reversed(range(len(placed))) if placed[n].at is None), None)
    if not marks or last is None or not (content := (message := placed[last].message).get("content")):
        return
    *before, end = content if isinstance(content, list) else [{"type": "text", "text": content}]
    if own.get("cache_control"):
        placed[last] = PlacedMessage(message | {"cache_control": marks[-1]})
    elif end["type"] not in THINKING_TYPES:
        placed[last] = PlacedMessage(message | {"content": [*before, end | {"cache_control": marks[-1]}]})


def _renamed(value: Any, keys: Sequence[str], names: Mapping[str, str]) -> Any:
    if not names or not isinstance(value, list | dict):
        return value
    if isinstance(value, list):
        return [_renamed(inner, keys, names) for inner in value]
    renamed = {key: inner if key in _ARGUMENTS else _renamed(inner, keys, names) for key, inner in value.items()}
    return renamed | {key: names[name] for key in keys if (name := str(value.get(key))) in names}

"""The one place where a result meets its call, and where a message is given its turn.

The externalizer does both as it admits an event, and stores the answers in `Part.call_at` and `Item.turn`. Whatever
reads the session later takes them from there.
"""

from collections.abc import Mapping
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from keepline.pipeline.caches import SizedCache
from keepline.pipeline.classify.join import result_labels, with_annotations
from keepline.pipeline.formats.fields import json_text
from keepline.pipeline.formats.tools import provider_names, read_tools
from keepline.pipeline.formats.unknown import message_of
from keepline.pipeline.session.log import Lineage, SessionLog
from keepline.pipeline.session.rewind import nearest_saved
from keepline.pipeline.session.steps import turn_after
from keepline.pipeline.session.tally import Tally
from keepline.schemas.headers import KEEP_UNKNOWN
from keepline.schemas.limits import MAX_MESSAGE_PARTS
from keepline.schemas.records import Item, Labels, Part
from keepline.schemas.refs import parse_ref

# Calls of earlier steps that still wait for a late result. All of the newest step's calls wait.
MAX_OLD_PENDING_CALLS = 64
# How many events before a result its call is looked for, if that is not waiting.
_CALL_WITHIN = 256

_annotations: SizedCache[bytes, Mapping[str, Mapping[str, Any]]] = SizedCache(16 * 1024 * 1024)


class Pending(msgspec.Struct, frozen=True, array_like=True):
    """A call that waits for its result."""

    position: int
    index: int
    call_id: str
    # The position at which the call's turn began.
    turn: int


class JoinState(Protocol):
    pending: list[Pending]
    # The position of the tool list in force.
    tools: int
    # Where the assistant's turn began, while the last message is still part of it.
    turn: int
    tally: Tally


_decode_state = msgspec.msgpack.Decoder(tuple[list[Pending], int, int]).decode


def joined(state: JoinState, item: Item, log: SessionLog) -> Item:
    """`item` with its turn, and with each result's call and the labels that it takes from that."""
    item = replace(item, turn=_turn_of(state, item, log))
    answered = _track(state, item)
    parts = list(item.reading.parts)
    for index, part in enumerate(parts):
        if part.kind == "call":
            at, labels = 0, with_annotations(part.own, part.name, _tool_annotations(state, log).get(part.name))
        elif part.kind == "result":
            at, call = _waiting_call(answered[index], log) if index in answered else _call_in_step(part, item, log)
            labels = result_labels(part.own, call)
        else:
            continue
        parts[index] = replace(part, joined=None if labels == part.own else labels, call_at=at)
    return replace(item, reading=replace(item.reading, parts=tuple(parts)))


def saved_state(state: JoinState) -> bytes:
    return msgspec.msgpack.encode((state.pending, state.tools, state.turn))


def resume_from(state: JoinState, position: int, log: SessionLog) -> None:
    """For a rewind: go back to the calls that were waiting at `position`."""
    edits, after = log.edits(), 0
    state.pending, state.tools, state.turn = [], 0, 0
    if start := nearest_saved(log, edits, position):
        after = start.position
        state.pending, state.tools, state.turn = _decode_state(start.join_state)
    lineage = Lineage(edits, position)
    # Drops and replacements are met in their turn, as they were when they came.
    for first, last in lineage.spans:
        for item in log.items(max(first, after + 1), last):
            if not item.rejected and not lineage.is_retracted(item.position):
                _track(state, item)


def _turn_of(state: JoinState, item: Item, log: SessionLog) -> int:
    if item.reading.role != "assistant" or item.replaces:
        return 0
    if not state.turn:
        return item.position
    # A rewind ends the step that is being counted, but it may lead back into the middle of a turn.
    so_far = state.tally.turn or turn_after(None, log.item(state.turn))
    after = turn_after(so_far, item)
    return state.turn if after and after.position != item.position else item.position


def _waiting_call(call: Pending, log: SessionLog) -> tuple[int, Labels]:
    item = log.item(call.position)
    return item.replaces or item.position, item.reading.parts[call.index].labels


def _call_in_step(result: Part, item: Item, log: SessionLog) -> tuple[int, Labels | None]:
    """For a result whose call does not wait: it had another result before, or it is in a block of a new type."""
    place, lineage = item.replaces or item.position, Lineage(log.edits(), item.position - 1)
    shown = lineage.shown(log)
    for position in filter(lineage.includes, range(place - 1, max(place - _CALL_WITHIN, 0), -1)):
        earlier = shown.item(position)
        if earlier.rejected:
            continue
        for part in earlier.reading.parts:
            if part.kind == "call" and part.call_id == result.call_id:
                return position, part.labels
        if earlier.reading.format == item.reading.format and _may_hide_call(earlier, result.call_id, log):
            return position, None
        if earlier.turn == position:
            break
    return 0, None


def _may_hide_call(item: Item, call_id: str, log: SessionLog) -> bool:
    """A proxy passes on what it cannot read. A call may be a block of a new type that has its id, or a reference."""
    reading = item.reading
    if reading.role != "assistant" or KEEP_UNKNOWN not in item.headers:
        return False
    for known, part in zip(reading.parts, message_of(reading, log.payload(item)).parts, strict=True):
        block = (part.native or {}) if known.kind == "thinking" else {}
        is_reference = bool(block.get("id")) and block.get("type") in (None, "item_reference")
        if is_reference or json_text(call_id) in json_text(block):
            return True
    return False


def _track(state: JoinState, item: Item) -> dict[int, Pending]:
    """Update the calls that wait, and return the call that each of the item's results answers."""
    reading = item.reading
    if reading.kind == "tools":
        state.tools = item.position
    if reading.kind == "drop" and reading.directive:
        gone = parse_ref(reading.directive.ref, item.position - 1)
        state.pending = [call for call in state.pending if not gone.first <= call.position <= gone.last]
    if reading.kind != "message":
        return {}
    if item.replaces:
        _hand_calls_over(state, item)
        return {}
    state.turn = item.turn or 0
    if state.turn == item.position:
        del state.pending[:-MAX_OLD_PENDING_CALLS]
    answered = {}
    for index, part in enumerate(reading.parts):
        if part.kind == "call":
            state.pending.append(Pending(item.position, index, part.call_id, state.turn))
        elif part.kind == "result":
            # Ids are reused in real logs: the answer is to the newest turn's first call with this id.
            matches = [call for call in state.pending if call.call_id == part.call_id]
            if matches:
                answered[index] = max(matches, key=lambda call: call.turn)
                state.pending.remove(answered[index])
    del state.pending[: -MAX_MESSAGE_PARTS - MAX_OLD_PENDING_CALLS]
    return answered


def _hand_calls_over(state: JoinState, replacement: Item) -> None:
    """A call goes on waiting only if the message that replaces its own has it too."""
    kept = {part.call_id: index for index, part in enumerate(replacement.reading.parts) if part.kind == "call"}
    waiting = []
    for call in state.pending:
        if call.call_id in kept and call.turn <= replacement.replaces:
            waiting.append(Pending(replacement.position, kept[call.call_id], call.call_id, call.turn))
        elif call.position != replacement.replaces:
            waiting.append(call)
    state.pending = waiting


def _tool_annotations(state: JoinState, log: SessionLog) -> Mapping[str, Mapping[str, Any]]:
    if not state.tools:
        return {}
    item = log.item(state.tools)
    known = _annotations.get(item.sha256)
    if known is None:
        tools = read_tools(log.payload(item))
        known = {
            name: tool.annotations
            for tool, sent_as in zip(tools, provider_names(tools), strict=True)
            for name in (tool.name, sent_as)
            if tool.annotations
        }
        _annotations.put(item.sha256, known, 200 + 600 * len(known))
    return known

"""Recognising a stored message in the shape in which a host sends it back. No I/O.

Hosts do not return a reply as it came. They write its arguments again, trim its text, drop its ids and join the rounds
of which it was made. So a stored message is also known by a few keys, which are hashes of what survives all that.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from keepline.client import events
from keepline.client.sync.fingerprints import short_hash, without_incidentals
from keepline.schemas import jsontext
from keepline.schemas.vocabulary import RECALL_TOOLS

_BOOKKEEPING = ("id", "status", "internal_chat_message_metadata_passthrough")
# What Claude Code, opencode and Hermes leave in place of an old result.
_CLEARED = re.compile(r"\[Old tool (result|output)[^\]]{0,40} cleared[^\]]{0,40}\]")


class Call(NamedTuple):
    id: str
    # Of its id, name and arguments.
    digest: str
    is_recall: bool


class Gist(NamedTuple):
    """What a message says, whatever its shape."""

    is_turn: bool
    # Of an assistant message: its text without white space, its calls, and its id as a Responses item.
    said: str = ""
    calls: tuple[Call, ...] = ()
    item: str = ""
    # It only names an item that the provider keeps.
    is_reference: bool = False
    # Of any other message: the calls that it answers, and its key.
    answers: tuple[str, ...] = ()
    key: str = ""
    is_system: bool = False


class Label(NamedTuple):
    """What an event's id says of its message, beside the fingerprint."""

    # It is part of a recall round, which the host's history need not hold.
    hidden: bool = False
    # The keys stand for this many messages, of which this is the last.
    span: int = 1
    keys: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ".".join([f"{'h' * self.hidden}{self.span}", *self.keys])

    @classmethod
    def read(cls, text: str) -> "Label":
        first, *keys = text.split(".")
        return cls(first.startswith("h"), int(first.removeprefix("h")), tuple(keys))


def is_of_the_model(message: dict[str, Any]) -> bool:
    return message.get("type") == "item_reference" or events.is_assistant_turn(message)


def gist_of(message: dict[str, Any]) -> Gist:
    if is_of_the_model(message):
        is_reference = message.get("type") == "item_reference"
        said = "" if message.get("type") == "reasoning" else "".join("".join(texts_of(message.get("content"))).split())
        return Gist(True, said, tuple(_calls(message)), str(message.get("id") or ""), is_reference)
    results = dict(_results(message))
    if any(_CLEARED.fullmatch("".join(texts_of(output))) for output in results.values()):
        return Gist(False, answers=tuple(results), key=_answers_key(tuple(results)))
    kept = {name: value for name, value in message.items() if name not in _BOOKKEEPING}
    if results:
        kept.pop("name", None)
    match kept.get("output"):
        case [{"type": "input_text", "text": text}]:
            kept["output"] = text
    is_system = message.get("role") in ("system", "developer")
    return Gist(False, answers=tuple(results), key=short_hash(without_incidentals(kept)), is_system=is_system)


def groups_of(of_the_model: Sequence[bool]) -> Iterator[slice]:
    """Each turn of the model, which may be several messages, and each other message."""
    start = 0
    for end in range(1, len(of_the_model) + 1):
        if end == len(of_the_model) or not (of_the_model[end] and of_the_model[start]):
            yield slice(start, end)
            start = end


def key_of(group: Sequence[Gist]) -> str:
    """The key under which to look up a group of the host's history. It is empty for a turn that says nothing."""
    if not group[0].is_turn:
        return group[0].key
    if references := [gist.item for gist in group if gist.is_reference]:
        return _item_key(references[-1])
    return _turn_key("".join(gist.said for gist in group), [call for gist in group for call in gist.calls])


def labels_of(gists: Sequence[Gist], from_history: bool) -> list[Label]:
    """Messages that are not `from_history` came straight from the model, and the host sees no recall call in them."""
    labels: list[Label] = []
    said_before, item_before = "", ""
    recall_ids: set[str] = set()
    for group in (gists[each] for each in groups_of([gist.is_turn for gist in gists])):
        keys = [key_of(group)]
        if not group[0].is_turn:
            answers = group[0].answers
            hidden = bool(answers) and recall_ids.issuperset(answers)
            keys += [_answers_key(answers)] if answers else []
        else:
            calls = [call for gist in group for call in gist.calls]
            visible = [call for call in calls if from_history or not call.is_recall]
            hidden = bool(calls) and not visible
            recall_ids.update(call.id for call in calls if call not in visible)
            said = "".join(gist.said for gist in group)
            said_before += said
            # A host may refer to the last item that is no call, or to the last call.
            item_before = next((gist.item for gist in reversed(group) if gist.item and not gist.calls), item_before)
            last_call = next((gist.item for gist in reversed(group) if gist.calls and gist.calls[0] in visible), "")
            if not hidden:
                keys += [_turn_key(said, visible), _turn_key(said_before, visible)]
                keys += [_item_key(item) for item in (item_before, last_call) if item]
        if not hidden:
            said_before = item_before = ""
        last = Label(hidden, len(group), tuple(key for key in dict.fromkeys(keys) if key))
        labels += [*[Label(hidden)] * (len(group) - 1), last]
    return labels


def texts_of(content: Any) -> list[str]:
    blocks = content if isinstance(content, list) else [content]
    texts = (block.get("text") if isinstance(block, dict) else block for block in blocks)
    return [text for text in texts if isinstance(text, str)]


def _turn_key(said: str, calls: Sequence[Call]) -> str:
    text = "".join([said, *(call.digest for call in calls)])
    return text and hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]


def _item_key(item: str) -> str:
    return short_hash(["item", item])


def _answers_key(call_ids: Sequence[str]) -> str:
    return short_hash(["answers", call_ids])


def _objects(value: Any) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _calls(message: dict[str, Any]) -> Iterator[Call]:
    for call in _objects(message.get("tool_calls")):
        for inner in _objects([call.get("function") or call.get("custom")]):
            yield _call("chat", call.get("id"), inner.get("name"), inner.get("arguments", inner.get("input")))
    for block in _objects(message.get("content")):
        if block.get("type") == "tool_use":
            yield _call("anthropic", block.get("id"), block.get("name"), block.get("input"))
    if message.get("call_id"):
        given = next((message[key] for key in ("arguments", "input", "action", "operation") if key in message), None)
        yield _call("responses", message["call_id"], message.get("name"), given)


def _call(shape: str, call_id: Any, name: Any, arguments: Any) -> Call:
    try:
        is_text = isinstance(arguments, str) and not jsontext.has_too_many_values(arguments)
        value = jsontext.loads_trusted(arguments) if is_text else arguments
    except (ValueError, RecursionError):
        value = arguments
    return Call(str(call_id), short_hash([shape, call_id, name, value or {}]), str(name) in RECALL_TOOLS)


def _results(message: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    if message.get("role") == "tool":
        yield str(message.get("tool_call_id")), message.get("content")
    elif message.get("call_id"):
        yield str(message["call_id"]), message.get("output")
    for block in _objects(message.get("content")):
        if block.get("type") == "tool_result":
            yield str(block.get("tool_use_id")), block.get("content")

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
from keepline.schemas.vocabulary import OWN_TOOLS, SYSTEM_ROLES

_BOOKKEEPING = ("id", "status", "internal_chat_message_metadata_passthrough")
# What Claude Code, opencode and Hermes leave in place of an old result.
_CLEARED = re.compile(r"\[Old tool (result|output)[^\]]{0,40} cleared[^\]]{0,40}\]")
# The fields of a block that hold no words of the conversation.
_WITHOUT_WORDS = frozenset(
    {"role", "type", "signature", "encrypted_content", "format", "cache_control", "caller", *_BOOKKEEPING}
)
_PLAIN_BLOCKS = ("text", "output_text", "tool_use")
_THINKING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
_THINKING_BLOCKS = ("thinking", "redacted_thinking", "reasoning")
_LABEL = re.compile(
    r"(h?)([tsru]?)([0-9]{1,9})((?:\.[0-9a-f]{24})*)((?:~[0-9a-f]{24})*)"
    r"(?:\+([0-9]{1,9}))?(?:@([0-9a-f]{24})-([0-9]{1,15}))?"
)


class Call(NamedTuple):
    id: str
    # Of its id, name and arguments.
    digest: str
    # It is to one of keepline's tools, which the gateway answers without the host.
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
    # Of any other message: the calls that it answers.
    answers: tuple[str, ...] = ()
    # What it is looked up under, if it stands alone.
    key: str = ""
    is_system: bool = False
    # Of an assistant message: its other words, such as thinking, without white space. None if it has no other part.
    rest: str | None = None
    # How many of those other parts are not thinking, such as the results of a provider's own tools.
    extras: int = 0
    # Of a message with results: its key once the host has cleared them all.
    cleared_key: str = ""

    @property
    def role(self) -> str:
        """t for a turn of the model, r for a result, s for system text and u for any other."""
        return "t" if self.is_turn else "r" if self.answers else "s" if self.is_system else "u"


class Label(NamedTuple):
    """What an event's id says of its message, beside the fingerprint."""

    # It is part of a recall round, which the host's history need not hold.
    hidden: bool = False
    # The keys stand for this many messages, of which this is the last.
    span: int = 1
    keys: tuple[str, ...] = ()
    # See `Gist`. Releases up to 0.2.0 wrote none.
    role: str = ""
    # The hashes of what a turn has besides its text and calls: alone, and with the rounds before it.
    rests: tuple[str, ...] = ()
    extras: int = 0
    # If it came with a summary that is not stored: that one's digest, and the ref of the first message after it.
    summary: tuple[str, int] | None = None

    def __str__(self) -> str:
        start = f"{'h' if self.hidden else ''}{self.role}{self.span}"
        marked = [*(f".{key}" for key in self.keys), *(f"~{rest}" for rest in self.rests)]
        extras = f"+{self.extras}" if self.extras else ""
        return "".join([start, *marked, extras, "@{}-{}".format(*self.summary) if self.summary else ""])

    @classmethod
    def read(cls, text: str) -> "Label | None":
        if not (match := _LABEL.fullmatch(text)):
            return None
        hidden, role, span, keys, rests, extras, digest, ref = match.groups()
        own_keys, own_rests = tuple(keys.split(".")[1:]), tuple(rests.split("~")[1:])
        summary = (digest, int(ref)) if digest else None
        return cls(bool(hidden), int(span), own_keys, role, own_rests, int(extras or 0), summary)


def is_of_the_model(message: dict[str, Any]) -> bool:
    return message.get("type") == "item_reference" or events.is_assistant_turn(message)


def gist_of(message: dict[str, Any]) -> Gist:
    if is_of_the_model(message):
        is_reference = message.get("type") == "item_reference"
        said = "" if message.get("type") == "reasoning" else "".join("".join(texts_of(message.get("content"))).split())
        calls = tuple(_calls(message))
        item = str(message.get("id") or "")
        key = _item_key(item) if is_reference else _turn_key(said, calls)
        parts = _other_parts(message)
        rest = "".join("".join(strings_in(parts)).split()) if parts else None
        extras = sum(part.get("type") not in _THINKING_BLOCKS for part in _objects(parts))
        return Gist(True, said, calls, item, is_reference, key=key, rest=rest, extras=extras)
    results = dict(_results(message))
    cleared_key = _cleared_key(message, tuple(results)) if results else ""
    if results and all(_CLEARED.fullmatch("".join(texts_of(output))) for output in results.values()):
        return Gist(False, answers=tuple(results), key=cleared_key, cleared_key=cleared_key)
    kept = {name: value for name, value in message.items() if name not in _BOOKKEEPING}
    if results:
        kept.pop("name", None)
    match kept.get("output"):
        case [{"type": "input_text", "text": text}]:
            kept["output"] = text
    is_system = message.get("role") in SYSTEM_ROLES
    key = short_hash(without_incidentals(kept))
    return Gist(False, answers=tuple(results), key=key, is_system=is_system, cleared_key=cleared_key)


def groups_of(of_the_model: Sequence[bool]) -> Iterator[slice]:
    """Each turn of the model, which may be several messages, and each other message."""
    start = 0
    for end in range(1, len(of_the_model) + 1):
        if end == len(of_the_model) or not (of_the_model[end] and of_the_model[start]):
            yield slice(start, end)
            start = end


def key_of(group: Sequence[Gist]) -> str:
    """The key under which to look up a group of the host's history. It is empty for a turn that says nothing."""
    if len(group) == 1 or not group[0].is_turn:
        return group[0].key
    if references := [gist.item for gist in group if gist.is_reference]:
        return _item_key(references[-1])
    return _turn_key("".join(gist.said for gist in group), [call for gist in group for call in gist.calls])


def keys_of_reply(gists: Sequence[Gist]) -> tuple[str, ...]:
    """The keys that a reply may have when the host sends it back: whole, or as references to its items."""
    return labels_of(gists, from_history=True)[-1].keys


def rest_of(gists: Sequence[Gist]) -> str:
    """A hash of what some messages of the model have besides text and calls. Empty if they have nothing."""
    rests = [gist.rest for gist in gists if gist.rest is not None]
    return short_hash("".join(rests)) if rests else ""


def labels_of(gists: Sequence[Gist], from_history: bool) -> list[Label]:
    """Messages that are not `from_history` came straight from the model, and the host sees no recall call in them."""
    labels: list[Label] = []
    said_before, item_before = "", ""
    rounds: list[Gist] = []
    recall_ids: set[str] = set()
    for group in (gists[each] for each in groups_of([gist.is_turn for gist in gists])):
        keys, rests = [key_of(group)], list[str]()
        if not group[0].is_turn:
            answers = group[0].answers
            hidden = bool(answers) and recall_ids.issuperset(answers)
            keys.append(group[0].cleared_key)
        else:
            rounds += group
            rests = [rest_of(group), rest_of(rounds)]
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
            said_before, item_before, rounds = "", "", []
        role, extras = group[0].role, sum(gist.extras for gist in group)
        last = Label(hidden, len(group), _distinct(keys), role, _distinct(rests), extras)
        labels += [*[Label(hidden, role=role)] * (len(group) - 1), last]
    return labels


def strings_in(value: Any) -> Iterator[str]:
    """The words of a message or of a block, whatever its shape."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for inner in value:
            yield from strings_in(inner)
    elif isinstance(value, dict) and value.get("type") not in ("redacted_thinking", "reasoning.encrypted"):
        yield from strings_in([value[name] for name in sorted(value) if name not in _WITHOUT_WORDS])


def texts_of(content: Any) -> list[str]:
    blocks = content if isinstance(content, list) else [content]
    texts = (block.get("text") if isinstance(block, dict) else block for block in blocks)
    return [text for text in texts if isinstance(text, str)]


def _distinct(hashes: Sequence[str]) -> tuple[str, ...]:
    return tuple(filter(None, dict.fromkeys(hashes)))


def _other_parts(message: dict[str, Any]) -> list[Any]:
    if message.get("type", "message") != "message":
        return [] if message.get("call_id") or message["type"] == "item_reference" else [message]
    # Some providers give the same thinking in two fields.
    parts = [{"type": "thinking", "thinking": message[name]} for name in _THINKING_FIELDS if message.get(name)][:1]
    return parts + [block for block in _objects(message.get("content")) if block.get("type") not in _PLAIN_BLOCKS]


def _turn_key(said: str, calls: Sequence[Call]) -> str:
    text = "".join([said, *(call.digest for call in calls)])
    return text and hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]


def _item_key(item: str) -> str:
    return short_hash(["item", item])


def _cleared_key(message: dict[str, Any], call_ids: Sequence[str]) -> str:
    """In Anthropic's format, a person's words may stand beside the results."""
    blocks = _objects(message.get("content")) if message.get("role") == "user" else []
    beside = [without_incidentals(block) for block in blocks if block.get("type") != "tool_result"]
    return short_hash(["answers", call_ids, *beside])


def _objects(value: Any) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _calls(message: dict[str, Any]) -> Iterator[Call]:
    for call in _objects(message.get("tool_calls")):
        # A call of a new type is known by its id alone.
        inner = next(iter(_objects([call.get("function") or call.get("custom")])), {})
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
    return Call(str(call_id), short_hash([shape, call_id, name, value or {}]), str(name) in OWN_TOOLS)


def _results(message: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    if message.get("role") == "tool":
        yield str(message.get("tool_call_id")), message.get("content")
    elif message.get("call_id"):
        yield str(message["call_id"]), message.get("output")
    for block in _objects(message.get("content")):
        if block.get("type") == "tool_result":
            yield str(block.get("tool_use_id")), block.get("content")

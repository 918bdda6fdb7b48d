"""Counting whole requests, as the assembler counts a prompt. The counts are before the model's factor."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

from keepline.client.sync.matching import Handed
from keepline.gateway.formats.wire import Wire
from keepline.gateway.tools import readable
from keepline.pipeline.formats.fields import json_text
from keepline.pipeline.formats.links import referenced_tools
from keepline.pipeline.formats.measure import measure
from keepline.pipeline.formats.neutral import Call, Json, Media, Result, Text, Thinking
from keepline.pipeline.formats.pricing import Pricer
from keepline.pipeline.formats.tools import tools_from
from keepline.pipeline.formats.unknown import any_message_from
from keepline.pipeline.text.tokens import count
from keepline.schemas import jsontext
from keepline.schemas.records import Labels, Part, PartKind, Reading

_KINDS: dict[type, PartKind] = {Text: "text", Call: "call", Result: "result", Thinking: "thinking", Media: "media"}
_COUNTS_KEPT = 500_000
_BYTES_COUNTED_AT_ONCE = 100_000


class Count(NamedTuple):
    tokens: int
    # The deferred tools that it makes the provider load.
    loads: tuple[str, ...]
    # It is a user's message with more than results in it, of which `attached` are for media and unknown blocks.
    is_a_persons: bool
    attached: int


class ToolCounts(NamedTuple):
    declared: int
    # For the tools that the provider defers: what it shows of them all the same, and each one's count once loaded.
    listed: int
    deferred: dict[str, int]


class Counts:
    """What the gateway has counted, so that a history costs only its new messages."""

    def __init__(self) -> None:
        self.messages: dict[Hashable, Count] = {}
        self.tools: dict[Hashable, ToolCounts] = {}

    def make_room(self) -> None:
        if len(self.messages) + 1000 * len(self.tools) > _COUNTS_KEPT:
            self.messages, self.tools = {}, {}


class Counter:
    """For one request, and the prompts that are made of its messages."""

    def __init__(self, counts: Counts, wire: Wire, history: Sequence[Json], handed: Sequence[Handed]) -> None:
        """`handed` are the first messages of `history`, as `sync` read them."""
        counts.make_room()
        self._known, self._known_tools, self._wire = counts.messages, counts.tools, wire
        self._model = f"{wire.profile.name} {wire.format}"
        self._pricer = Pricer(wire.profile, wire.format)
        # The two tables below go by the identity of these messages, which must therefore outlive them.
        self._history = history
        self._counted: dict[int, Count] = {}
        self._uncounted: dict[int, tuple[str, str, int]] = {}
        for message, one in zip(history, handed, strict=False):
            if known := self._known.get(key := (self._model, one.fingerprint.digest, len(one.body))):
                self._counted[id(message)] = known
            else:
                self._uncounted[id(message)] = key

    def is_slow(self) -> bool:
        """Whether so much of the history has yet to be counted that this would hold up other requests."""
        return sum(key[2] for key in self._uncounted.values() if key not in self._known) > _BYTES_COUNTED_AT_ONCE

    def request(self, messages: Sequence[Json], tools: list[Json]) -> int:
        counts = self.messages(messages)
        of_tools = self.hosts_tools if tools is self._wire.tools else self._tools(tools)
        loaded = sum(of_tools.deferred.get(name, 0) for name in {name for one in counts for name in one.loads})
        fixed = self._pricer.request(bool(tools)) + of_tools.declared + of_tools.listed + self._schema
        return fixed + loaded + sum([one.tokens for one in counts])

    @property
    def beside_the_prompt(self) -> int:
        """What the model is shown that the assembler knows nothing of."""
        return self.hosts_tools.listed + self._schema

    @cached_property
    def hosts_tools(self) -> ToolCounts:
        return self._tools(self._wire.tools)

    @cached_property
    def _schema(self) -> int:
        schema = self._wire.output_format()
        return self._text(json_text(schema)) if schema else 0

    def _tools(self, entries: list[Json]) -> ToolCounts:
        is_native = self._wire.provider_defers_tools()
        if (known := self._known_tools.get(key := (self._model, is_native, hash(jsontext.dumps(entries))))) is None:
            tools = tools_from([readable(entry, number, self._wire.format) for number, entry in enumerate(entries)])
            declared, listed, deferred = 0, 0, {}
            for tool in tools:
                if not (is_native and (tool.native or {}).get("defer_loading")) or tool.hosted:
                    declared += self._pricer.tool(tool)
                    continue
                deferred[tool.name] = self._pricer.tool(tool)
                # OpenAI still shows a deferred tool's name and description, unless it is in a namespace.
                if self._wire.format == "openai-responses" and not tool.namespace:
                    listed += self._text(f"{tool.name}: {tool.description}")
            known = self._known_tools[key] = ToolCounts(declared, listed, deferred)
        return known

    def messages(self, given: Sequence[Json]) -> list[Count]:
        """A history has thousands that are counted already, and a call of `message` for each would show in a turn."""
        counted = self._counted.get
        return [counted(id(one)) or self.message(one) for one in given]

    def message(self, given: Json) -> Count:
        if known := self._counted.get(id(given)):
            return known
        key = self._uncounted.get(id(given)) or (self._model, hash(jsontext.dumps(given)))
        if (known := self._known.get(key)) is None:
            format = self._wire.format
            message = any_message_from(format, given)
            sizes, native = measure(message, self._wire.profile.vocabulary)
            parts = [
                Part(_KINDS[type(part)], size, Labels("host")) for part, size in zip(message.parts, sizes, strict=True)
            ]
            tokens = self._pricer.message(Reading("message", format, message.role, tuple(parts), native))
            prices = [(part.kind, self._pricer.part(part.kind, part.size, format)) for part in parts]
            is_a_persons = message.role == "user" and any(kind != "result" for kind, _ in prices)
            attached = sum(price for kind, price in prices if is_a_persons and kind not in ("text", "result"))
            loads = tuple(name for part in message.parts for name in referenced_tools(part))
            known = self._known[key] = Count(tokens + sum(price for _, price in prices), loads, is_a_persons, attached)
        return known

    def _text(self, text: str) -> int:
        return count(text, self._wire.profile.vocabulary)

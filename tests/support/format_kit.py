"""Drives a writer and a pricer over a well-formed history, with no eviction, and makes media for tests."""

import base64
import io
from dataclasses import dataclass

from msgspec.structs import replace
from PIL import Image

from keepline.pipeline.formats.measure import measure
from keepline.pipeline.formats.messages import message_from, writer_for
from keepline.pipeline.formats.neutral import Call, Media, Result, Text, Thinking
from keepline.pipeline.formats.pricing import Pricer
from keepline.pipeline.formats.profiles import find_profile
from keepline.pipeline.formats.tools import tools_from
from keepline.pipeline.formats.writer import START
from keepline.schemas.records import Labels, Part, Reading

FORMATS = ("openai-chat", "anthropic", "openai-responses")
_KINDS = {Text: "text", Call: "call", Result: "result", Thinking: "thinking", Media: "media"}


@dataclass
class Written:
    request: dict
    warnings: set
    price: int

    @property
    def entries(self):
        return self.request.get("messages") or self.request["input"]


def picture(width, height, encoding="PNG"):
    buffer = io.BytesIO()
    Image.new("L", (width, height)).save(buffer, encoding)
    return base64.b64encode(buffer.getvalue()).decode()


def write(source, history, target, *, model=None, tools=(), change=None):
    """`change` maps each part to its replacement, or to None to drop it."""
    messages = [message_from(source, value) for value in history]
    if change:
        changed = [tuple(new for new in map(change, message.parts) if new) for message in messages]
        messages = [replace(m, parts=p) for m, p in zip(messages, changed, strict=True)]
    profile = find_profile(model, target)[0]
    writer, warnings, tools = writer_for(target, profile), set(), tools_from(list(tools))
    start = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
    system, opening = writer.opening(messages[:start], warnings.add)
    entries, role = opening, "user" if opening and opening[-1]["role"] == "user" else START
    for block in _blocks(messages[start:]):
        for entry in writer.block(block, warnings.add):
            is_joined = writer.must_join(role, writer.role_of(entry))
            entries += writer.joined(None if role == START else entries.pop(), entry) if is_joined else [entry]
            role = writer.role_of(entry)
    request = {writer.list_key: entries[:-2] + writer.finish(entries[-2:], warnings.add)}
    request |= {key: v for key, v in [("system", system), ("tools", writer.tools(tools, [], warnings.add))] if v}
    return Written(request, warnings, _price(messages, tools, profile, target))


def _blocks(messages):
    step = []
    for message in messages:
        results = tuple(part for part in message.parts if isinstance(part, Result))
        rest = tuple(part for part in message.parts if not isinstance(part, Result))
        if message.role == "assistant":
            if step and step[-1].role != "assistant":
                yield step
                step = []
            step.append(message)
            continue
        if results:
            step.append(replace(message, parts=results))
        if rest:
            yield from ([step] if step else [])
            yield [replace(message, parts=rest)]
            step = []
    yield from ([step] if step else [])


def _price(messages, tools, profile, format):
    pricer = Pricer(profile, format)
    total = pricer.request(bool(tools)) + sum(map(pricer.tool, tools))
    for message in messages:
        sizes, native = measure(message, profile.vocabulary)
        parts = [Part(_KINDS[type(p)], size, Labels("agent")) for p, size in zip(message.parts, sizes, strict=True)]
        total += pricer.message(Reading("message", message.format, message.role, tuple(parts), native))
        total += sum(pricer.part(part.kind, part.size, message.format) for part in parts)
    return total

"""A provider's request body as blocks of text for a page."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from keepline.pipeline.formats.messages import message_from, part_text
from keepline.pipeline.formats.neutral import Call, NeutralPart, Result, Text, Thinking
from keepline.schemas.errors import KeeplineError
from keepline.schemas.vocabulary import Format

_REF = re.compile(r"(?<=\bref )(\d{1,15}(?:\.\d{1,6})?)|(?<=\brefs )(\d{1,15}-\d{1,15})")


class TextBlock(NamedTuple):
    # system, tools, user, assistant, thinking, call, result or error.
    kind: str
    title: str
    text: str

    @property
    def pieces(self) -> Iterator[tuple[str, bool]]:
        """The text in order, with whether each piece is a ref."""
        return ((piece, bool(number % 3)) for number, piece in enumerate(_REF.split(self.text)) if piece)


def blocks_of(request: dict[str, Any], format: Format) -> list[TextBlock]:
    blocks, names = [], dict[str, str]()
    if tools := request.get("tools"):
        declared = (str(tool.get("function", tool).get("name", tool.get("type"))) for tool in tools)
        blocks.append(TextBlock("tools", ", ".join(declared), _pretty(tools)))
    opening = request.get("system") or request.get("instructions") or []
    texts = [opening] if isinstance(opening, str) else [block.get("text", "") for block in opening]
    blocks += [TextBlock("system", "", text) for text in texts]
    for given in request.get("messages") or request.get("input") or []:
        try:
            message = message_from(format, given)
        except KeeplineError:
            # keepline writes a few items that no agent may publish.
            blocks.append(TextBlock("system", "", _pretty(given)))
            continue
        names |= {part.id: part.name for part in message.parts if isinstance(part, Call)}
        blocks += (
            _block(message.role, part, names) for part in message.parts if part_text(part) or not isinstance(part, Text)
        )
    return blocks


def _block(role: str, part: NeutralPart, names: dict[str, str]) -> TextBlock:
    if isinstance(part, Call):
        return TextBlock("call", part.name, part.arguments)
    if isinstance(part, Result):
        text = "\n".join([part.text, *map(part_text, part.media)])
        return TextBlock("error" if part.is_error else "result", names.get(part.call_id, ""), text)
    if isinstance(part, Thinking):
        return TextBlock("thinking", "", part.text) if part.is_reasoning else TextBlock(role, "", _pretty(part.native))
    return TextBlock(role, "", part_text(part))


def _pretty(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)

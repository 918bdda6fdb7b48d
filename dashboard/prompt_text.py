"""A provider's request body as blocks of text for a page."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from keepline.dashboard.linking import Style, style_of_expanded
from keepline.pipeline.assemble.reminders.reminder import REMINDER_HEADING
from keepline.pipeline.formats.fields import arguments_object
from keepline.pipeline.formats.messages import message_from, part_text
from keepline.pipeline.formats.neutral import Call, NeutralPart, Result, Text, Thinking
from keepline.schemas.errors import KeeplineError
from keepline.schemas.inspection import Reminder
from keepline.schemas.vocabulary import EXPAND_TOOL, SEARCH_TOOL, Format, is_recall_tool

# How each of the texts starts that keepline shows as the result of a call to one of its own tools.
_OPENINGS: dict[Style, str] = {
    "reminder": REMINDER_HEADING,
    "work log": "[keepline: a log of earlier work.",
    "brief": "[keepline: the history of earlier sessions in this space",
}


class TextBlock(NamedTuple):
    # system, tools, user, assistant, thinking, call, result or error; or work log, reminder or brief.
    kind: str
    title: str
    text: str
    style: Style = "foreign"
    reminder: Reminder | None = None


def blocks_of(request: dict[str, Any], format: Format, reminders: Iterable[Reminder] = ()) -> list[TextBlock]:
    """`reminders` are those of the prompt, in its order."""
    blocks, calls = [], dict[str, Call]()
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
        calls |= {part.id: part for part in message.parts if isinstance(part, Call)}
        blocks += (
            _block(message.role, part, calls) for part in message.parts if part_text(part) or not isinstance(part, Text)
        )
    left = iter(reminders)
    return [block._replace(reminder=next(left, None)) if block.kind == "reminder" else block for block in blocks]


def _block(role: str, part: NeutralPart, calls: dict[str, Call]) -> TextBlock:
    if isinstance(part, Call):
        return TextBlock("call", part.name, part.arguments, "expand" if part.name.endswith(EXPAND_TOOL) else "call")
    if isinstance(part, Result):
        call, text = calls.get(part.call_id), "\n".join([part.text, *map(part_text, part.media)])
        style = _style_of(call, text) if call else "foreign"
        kind = style if style in _OPENINGS else "error" if part.is_error else "result"
        return TextBlock(kind, call.name if call else "", text, style)
    if isinstance(part, Thinking):
        return TextBlock("thinking", "", part.text) if part.is_reasoning else TextBlock(role, "", _pretty(part.native))
    return TextBlock(role, "", part_text(part))


def _style_of(call: Call, result: str) -> Style:
    """Another tool's result may look like keepline's text, so the call decides. A host may prefix a tool's name."""
    if not is_recall_tool(call.name):
        return "foreign"
    if own := next((style for style, opening in _OPENINGS.items() if result.startswith(opening)), None):
        return own
    if call.name.endswith(SEARCH_TOOL):
        return "hits"
    return style_of_expanded(str(arguments_object(call.arguments).get("ref", 1)))


def _pretty(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)

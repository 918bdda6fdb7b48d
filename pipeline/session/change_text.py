"""A call that edits a file, written out as the change that it makes."""

import json
from collections.abc import Iterator
from difflib import SequenceMatcher

from keepline.pipeline.formats.fields import arguments_object
from keepline.pipeline.formats.neutral import Call, Json

# Comparing lines takes quadratic time at worst, so a larger replacement is shown as all of the old and all of the new.
_MOST_LINES_COMPARED = 1000


def change_text(call: Call) -> str:
    """The short arguments on the first line, each replacement as a diff, and other long texts without escapes."""
    arguments = arguments_object(call.arguments) if call.arguments.lstrip().startswith("{") else {}
    short, blocks = _split(arguments)
    if not blocks:
        return f"{call.name} {call.arguments}"
    return "\n".join((f"{call.name} {_json(short)}" if short else call.name, *blocks))


def _split(arguments: Json) -> tuple[Json, list[str]]:
    short, blocks = dict(arguments), []
    for name, value in arguments.items():
        # Hosts say old_string, old_str, oldText or oldString, and name the new text to match.
        partner = f"new{name[3:]}" if name.startswith("old") else {"search": "replace"}.get(name, "")
        if isinstance(value, str) and isinstance(short.get(partner), str):
            blocks.append("\n".join(("@@", *_diff(_lines(short.pop(name)), _lines(short.pop(partner))))))
    for name, value in list(short.items()):
        if isinstance(value, str) and "\n" in value:
            blocks.append(f"{name}:\n{short.pop(name)}")
        elif value and isinstance(value, list) and all(isinstance(edit, dict) for edit in value):
            edits = [_split(edit) for edit in value]
            if any(inner for _, inner in edits):
                del short[name]
                blocks += [block for rest, inner in edits for block in ([_json(rest)] if rest else []) + inner]
    return short, blocks


def _diff(old: list[str], new: list[str]) -> Iterator[str]:
    is_small = max(len(old), len(new)) <= _MOST_LINES_COMPARED
    steps = SequenceMatcher(None, old, new).get_opcodes() if is_small else [("replace", 0, len(old), 0, len(new))]
    for kind, old_start, old_end, new_start, new_end in steps:
        yield from (("-" if kind != "equal" else " ") + line for line in old[old_start:old_end])
        if kind != "equal":
            yield from ("+" + line for line in new[new_start:new_end])


def _lines(text: str) -> list[str]:
    return text.split("\n") if text else []


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)

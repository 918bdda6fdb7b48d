"""What a person wrote, and which texts are skills or instruction files.

Decided here and not by keepline's classifier, so that the measure does not share the mistakes of what it measures.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keepline.pipeline.scoring.content import argument_values, content_of
from keepline.pipeline.scoring.history import RecordedMessage
from keepline.schemas.headers import ERROR, ORIGIN
from keepline.schemas.jsontext import well_formed

# Hosts wrap what they add in a tag with a compound name, as in <system-reminder>; a person's HTML has none.
_HOST_TAG = re.compile(r"<([a-z]{1,30}(?:[-_][a-z]{1,30}){1,5}|file|path|skill)(?: [^<>\n]{0,500})?>")
_PERSONS_TAGS = ("user_input", "user_query", "user_message", "command-args", "pr_description", "issue_description")
_HOST_OPENINGS = (
    "[Request interrupted",
    "[attached: ",
    "Caveat: The messages below",
    "This session is being continued",
)
_INSTRUCTION_OPENINGS = ("Base directory for this skill", "# AGENTS.md instructions", "<user_instructions>", "<skill>")
_OBJECTION = "To tell you how to proceed, the user said:"
_SKILL_TOOLS = ("skill", "skill_view", "invoke_skill", "activate_skill")
_READ_TOOL = re.compile("read|view|open", re.IGNORECASE)
_READ_COMMAND = re.compile(r"(?:cat|nl|head|sed -n) [^|;&>\n]*")
_INSTRUCTION_FILES = ("AGENTS.md", "CLAUDE.md", "GEMINI.md", "SKILL.md", ".cursorrules", "copilot-instructions.md")
# Anything shorter is a notice that a skill was launched or that a file is missing.
_MIN_INSTRUCTION_CHARS = 200


class LastingText(NamedTuple):
    at: int
    text: str
    human: bool
    # A newer item with the same key replaces this one: the same words again, or the same file read again.
    key: str


def lasting_items(history: Sequence[RecordedMessage]) -> Iterator[LastingText]:
    loads: dict[str | None, str] = {}
    after_skill_call = False
    for at, (message, headers) in enumerate(history):
        content = content_of(message)
        if content.role == "assistant":
            loads = {id: name + arguments for id, name, arguments in content.calls if _loads(name, arguments)}
            after_skill_call = any(name.lower() in _SKILL_TOOLS for _, name, _ in content.calls)
        for text in (well_formed(part).strip() for part in content.parts):
            if content.role == "tool":
                yield from _in_result(at, text, ERROR in headers, loads.get(content.answers))
            elif content.role == "user":
                yield from _in_user_text(at, text, headers.get(ORIGIN, "human"), after_skill_call)


def persons_words(text: str) -> list[str]:
    """The stretches of a user message that are outside the host's tags."""
    if text.startswith(_HOST_OPENINGS):
        return []
    stretches, start, unclosed = [], 0, set()
    for tag in _HOST_TAG.finditer(text):
        name = tag[1]
        starts_line = tag.start() == start or text[tag.start() - 1] in "\n >"
        if tag.start() < start or name in unclosed or not starts_line:
            continue
        end = text.find(f"</{name}>", tag.end())
        if end < 0:
            unclosed.add(name)
            continue
        stretches.append(text[start : tag.start()])
        if name in _PERSONS_TAGS:
            stretches.append(text[tag.end() : end])
        start = end + len(f"</{name}>")
    return [stretch.strip() for stretch in (*stretches, text[start:]) if stretch.strip()]


def _in_user_text(at: int, text: str, origin: str, after_skill_call: bool) -> Iterator[LastingText]:
    if text.startswith(_INSTRUCTION_OPENINGS) or (after_skill_call and origin == "host"):
        yield LastingText(at, text, False, text)
    elif origin == "human":
        yield from (LastingText(at, words, True, words) for words in persons_words(text))


def _in_result(at: int, text: str, failed: bool, loaded: str | None) -> Iterator[LastingText]:
    if failed:
        objection = text[:1000].find(_OBJECTION)
        if objection >= 0:
            yield from _in_user_text(at, text[objection + len(_OBJECTION) :].strip(), "human", False)
    elif loaded and len(text) >= _MIN_INSTRUCTION_CHARS:
        yield LastingText(at, text, False, loaded)


def _loads(name: str, arguments: str) -> bool:
    if name.lower() in _SKILL_TOOLS:
        return True
    values = argument_values(arguments)
    reads = bool(_READ_TOOL.search(name)) or "view" in values
    return any(value.endswith(_INSTRUCTION_FILES) and (reads or _READ_COMMAND.fullmatch(value)) for value in values)

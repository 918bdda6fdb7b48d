"""A history with everything that the measures need of it worked out once, for any number of policies and budgets."""

from collections.abc import Iterator
from typing import NamedTuple

from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.scoring.commands import intent_of
from keepline.pipeline.scoring.content import (
    MessageContent,
    MessageFields,
    content_of,
    exact_strings,
    fields_of,
    whole_lines,
)
from keepline.pipeline.scoring.deeds import deeds
from keepline.pipeline.scoring.dialogue import Dialogue
from keepline.pipeline.scoring.history import ChatHistory
from keepline.pipeline.scoring.lasting import LastingText, lasting_items
from keepline.pipeline.scoring.old_text import old_text
from keepline.pipeline.scoring.statements import Statements
from keepline.pipeline.text.tokens import count

MIN_REQUEST_CHARS = 20


class RecordedTurn(NamedTuple):
    """An assistant turn, and the earlier texts that its calls use, each with the latest message that had it."""

    at: int
    tokens_before: int
    strings: dict[str, int]
    lines: dict[str, int]
    # Those of the lines that an edit must find in its file.
    edited_lines: set[str]


class RecordedRequest(NamedTuple):
    """What a person wrote in one message."""

    at: int
    tokens: int
    texts: list[str]


class ShownMessage(NamedTuple):
    """What one message of a prompt shows, of all that any turn of the history needs."""

    fields: MessageFields
    tokens: int
    strings: set[str]
    lines: set[str]
    lasting: set[str]
    requests: set[str]
    answers: set[str]
    whole_answers: set[str]
    deeds: set[str]


class PreparedHistory:
    """It can be pickled, and then holds the work on the history's own messages."""

    def __init__(self, history: ChatHistory) -> None:
        self.name, self.messages = history.name, history.messages
        contents = [content_of(message) for message, _ in history.messages]
        self.turns = list(_turns(contents))
        self.lasting = list(lasting_items(history.messages))
        self.requests = list(_requests(self.lasting))
        self.dialogue = Dialogue(contents, self.lasting)
        done = list(deeds(history.messages))
        self._statements = Statements(done, contents)
        self.deeds = [(deed, self._statements.subject(deed)) for deed in done]
        self._strings = {text for turn in self.turns for text in turn.strings}
        self._lines = {text for turn in self.turns for text in turn.lines}
        self._lasting = {item.text for item in self.lasting}
        self._shown = {content.fields: self._read(content) for content in contents}

    def shown(self, message: Json, made: dict[MessageFields, ShownMessage]) -> ShownMessage:
        """`made` remembers the messages that a policy wrote itself, so that they are freed with the policy."""
        fields = fields_of(message)
        shown = self._shown.get(fields) or made.get(fields)
        if shown is None:
            shown = made[fields] = self._read(MessageContent(fields))
        return shown

    def _read(self, content: MessageContent) -> ShownMessage:
        return ShownMessage(
            content.fields,
            content.tokens,
            content.strings & self._strings,
            content.lines & self._lines,
            {text for text in self._lasting if _holds(content, text)},
            self.dialogue.requests_in(content),
            *self.dialogue.answers_in(content),
            set(self._statements.told_by(content)),
        )


def _holds(content: MessageContent, text: str) -> bool:
    if len(text) >= MIN_REQUEST_CHARS or content.role == "user":
        return text in content.text
    # A "yes" is in any long text by chance. It counts in a user message, or where it ends a rejected call's result.
    return any(part.rstrip().endswith(text) for part in content.parts)


def _turns(contents: list[MessageContent]) -> Iterator[RecordedTurn]:
    tokens = 0
    strings: dict[str, int] = {}
    lines: dict[str, int] = {}
    for at, content in enumerate(contents):
        if content.role == "assistant":
            edits = (arguments for _, name, arguments in content.calls if intent_of(name, arguments).edits)
            yield RecordedTurn(
                at,
                tokens,
                {text: strings[text] for text in exact_strings(content.arguments) & strings.keys()},
                used := {text: lines[text] for text in whole_lines(content.arguments) & lines.keys()},
                whole_lines("\n".join(map(old_text, edits))) & used.keys(),
            )
        tokens += content.tokens
        strings.update(dict.fromkeys(content.strings, at))
        lines.update(dict.fromkeys(content.lines, at))


def _requests(lasting: list[LastingText]) -> Iterator[RecordedRequest]:
    written: dict[int, list[str]] = {}
    for item in lasting:
        if item.human:
            written.setdefault(item.at, []).append(item.text)
    for at, texts in written.items():
        if len("".join(texts)) >= MIN_REQUEST_CHARS:
            yield RecordedRequest(at, count("".join(texts)), texts)

"""Transcripts as the chat histories that every policy is given: no thinking, images or tool lists."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from keepline.pipeline.formats.messages import read_message
from keepline.pipeline.formats.neutral import Call, Json, Message, Result, Text
from keepline.pipeline.transcripts.model import Thread, chat_assistant, chat_call, located
from keepline.schemas.headers import ERROR, ORIGIN, read_envelope


class RecordedMessage(NamedTuple):
    message: Json
    # Only what the log itself says: Keepline-Origin and Keepline-Error.
    headers: dict[str, str]


@dataclass(frozen=True)
class ChatHistory:
    name: str
    messages: list[RecordedMessage]

    @property
    def half(self) -> Literal["tune", "report"]:
        """Decided by the name without its folders, so that it is the same wherever the file lies."""
        return "report" if hashlib.sha256(os.fsencode(Path(self.name).name)).digest()[0] % 2 else "tune"


def chat_history(thread: Thread) -> list[RecordedMessage]:
    history: list[RecordedMessage] = []
    for in_pieces, run in groupby(_messages(thread), key=lambda pair: _is_piece(pair[0])):
        if in_pieces:
            pieces = list(run)
            whole = Message("assistant", tuple(part for piece, _ in pieces for part in piece.parts))
            history += _as_chat(whole, pieces[0][1])
        else:
            history += [recorded for message, headers in run for recorded in _as_chat(message, headers)]
    return history


def _messages(thread: Thread) -> Iterator[tuple[Message, dict[str, str]]]:
    for number, event in enumerate(thread.events, 1):
        with located(f"event {number}"):
            envelope = read_envelope(event.headers)
            if envelope.kind != "message":
                continue
            message = read_message(envelope.format, event.body)
        yield message, {name: event.headers[name] for name in (ORIGIN, ERROR) if name in event.headers}


def _is_piece(message: Message) -> bool:
    return message.role == "assistant" and message.format != "openai-chat"


def _as_chat(message: Message, headers: dict[str, str]) -> Iterator[RecordedMessage]:
    for part in message.parts:
        if isinstance(part, Result):
            result = {"role": "tool", "tool_call_id": part.call_id, "content": part.text}
            yield RecordedMessage(result, headers | {ERROR: "true"} if part.is_error else headers)
    texts = [part.text for part in message.parts if isinstance(part, Text) and part.text]
    calls = [chat_call(part.id, part.name, part.arguments) for part in message.parts if isinstance(part, Call)]
    if message.role == "assistant" and (texts or calls):
        yield RecordedMessage(chat_assistant("\n".join(texts), calls), headers)
    elif texts:
        # A host's additions and a person's words stay separate parts, as they were sent.
        content = texts[0] if len(texts) == 1 else [{"type": "text", "text": text} for text in texts]
        yield RecordedMessage({"role": message.role, "content": content}, headers)

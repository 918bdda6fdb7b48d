"""Long chats in which some questions are marked with the earlier messages that their answers need.

The files are those of RealMemBench. Only who spoke, what was said and the day reach keepline.
"""

import re
from pathlib import Path
from typing import NamedTuple

import msgspec

from keepline.schemas.errors import bad_request
from keepline.schemas.textfiles import decode_text

_DAY = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
MAX_FILE_BYTES = 256 << 20


class _Memory(msgspec.Struct):
    # Mostly a sentence, and sometimes an object.
    content: object
    source_content_snapshot: str | None = None

    @property
    def key(self) -> str:
        return str(self.content)


class _Turn(msgspec.Struct):
    speaker: str
    content: str
    is_query: bool = False
    memory_used: list[_Memory] | None = None
    memory_session_uuids: list[str] | None = None


class _Dialogue(msgspec.Struct):
    session_uuid: str
    dialogue_turns: list[_Turn]
    current_time: str = ""
    extracted_memory: list[_Memory] | None = None


class _File(msgspec.Struct):
    dialogues: list[_Dialogue]


class ChatMessage(NamedTuple):
    role: str
    text: str
    day: str
    conversation: str
    # On a marked question: the earlier conversations that it needs, and the indexes of the messages in them.
    conversations: frozenset[str] = frozenset()
    messages: frozenset[int] = frozenset()


def read_chat(path: Path, encoding: str | None = None) -> list[ChatMessage]:
    chat, sources = list[ChatMessage](), dict[str, int]()
    for dialogue in _dialogues(path, encoding):
        turns, first, day = dialogue.dialogue_turns, len(chat), _DAY.search(dialogue.current_time)
        earlier = {message.conversation for message in chat}
        for turn, answer in zip(turns, [*turns[1:], None], strict=False):
            role = "user" if turn.speaker.lower() == "user" else "assistant"
            chat.append(ChatMessage(role, turn.content, day[0] if day else "", dialogue.session_uuid))
            if turn.is_query and answer:
                used = frozenset(sources[one.key] for one in answer.memory_used or () if one.key in sources)
                needed = frozenset(earlier.intersection(answer.memory_session_uuids or ()))
                chat[-1] = chat[-1]._replace(conversations=needed, messages=used)
        places = {turn.content: at for at, turn in enumerate(turns, first)}
        for memory in dialogue.extracted_memory or ():
            if (at := places.get(memory.source_content_snapshot or "")) is not None:
                sources[memory.key] = at
    return chat


def _dialogues(path: Path, encoding: str | None) -> list[_Dialogue]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise bad_request(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB")
        text = decode_text(path.read_bytes(), encoding, remedy=f"save {path} as UTF-8, or pass --encoding")
        return msgspec.json.decode(text, type=_File).dialogues
    except OSError as error:
        raise bad_request(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise bad_request(f"{path} is not a chat with marked questions: {error}") from None

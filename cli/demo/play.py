"""Playing a session as its agent would: publish each event, and assemble before each assistant turn."""

import base64
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from keepline.bus.transport import Transport
from keepline.pipeline.formats.messages import read_message
from keepline.pipeline.transcripts.model import TranscriptEvent
from keepline.schemas import headers, requests
from keepline.schemas.errors import KeeplineError
from keepline.schemas.limits import MAX_PAGE_TOKENS
from keepline.schemas.subjects import Scope


class TurnTokens(NamedTuple):
    history_tokens: int
    prompt_tokens: int


async def play(transport: Transport, scope: Scope, events: Iterable[TranscriptEvent], budget: int) -> list[TurnTokens]:
    turns: list[TurnTokens] = []
    seq, was_assistant = 0, False
    for event in events:
        is_assistant = _is_assistant(event)
        if is_assistant and seq and not was_assistant:
            turns.append(await _turn(transport, scope, budget, seq))
        was_assistant = is_assistant
        seq = await transport.publish(scope, event.body, {**event.headers, headers.ID: event.id})
    return [*turns, await _turn(transport, scope, budget, seq)]


async def read_raw(transport: Transport, scope: Scope, ref: str) -> bytes:
    request, pages = requests.ExpandRequest(ref=ref, raw=True, max_tokens=MAX_PAGE_TOKENS), []
    while True:
        page = await transport.ask(scope, "expand", request, requests.Page)
        pages.append(base64.b64decode(page.text))
        if page.next is None:
            return b"".join(pages)
        request = replace(request, cursor=page.next)


async def _turn(transport: Transport, scope: Scope, budget: int, seq: int) -> TurnTokens:
    prompt = await transport.ask(
        scope, "assemble", requests.AssembleRequest(budget=budget, after=seq), requests.AssembleReply
    )
    state = await transport.ask(scope, "state", requests.StateRequest(after=seq), requests.State)
    return TurnTokens(state.tokens, prompt.tokens)


def _is_assistant(event: TranscriptEvent) -> bool:
    try:
        envelope = headers.read_envelope(event.headers)
        return envelope.kind == "message" and read_message(envelope.format, event.body).role == "assistant"
    except KeeplineError:
        return False

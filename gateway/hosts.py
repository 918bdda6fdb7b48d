"""What a request's headers and wording say about it: whose it is, and whether it is a turn of the conversation.

No I/O. Most hosts do not mark their side requests or summaries, so those are known by how their text begins.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple
from urllib.parse import unquote

from keepline.client.sync.echoes import texts_of
from keepline.gateway.sse import json_object
from keepline.pipeline.formats.neutral import Json
from keepline.schemas.bodies import Recipient
from keepline.schemas.headers import HOST, PROJECT
from keepline.schemas.limits import MAX_HEADER_BYTES

# By a word in the User-Agent or Originator header.
_AGENTS = {"codex": "codex", "opencode": "opencode", "claude-cli": "claude", "hermes": "hermes"}
# Codex and opencode give each conversation its own value of these.
_SESSION_HEADERS = ("thread-id", "x-opencode-session-id")
# Anybody may send these, and tracing proxies ask for one value across all the agents of a run.
_RUN_HEADERS = ("x-session-id", "x-session-affinity", "session-id")
_PARENT_HEADERS = ("x-codex-parent-thread-id", "x-parent-session-id")
# These hosts declare tools in every turn.
_ALWAYS_WITH_TOOLS = ("x-claude-code-session-id", "x-opencode-session-id")

# The system text or the only message of a request that has no tools.
_SEPARATE_JOBS = (
    "You are a title generator",
    "You are a context summarization",
    "You are a summarization agent",
    "Generate a short, descriptive title",
)
# The last message, after the whole history.
_COMPACTION_PROMPTS = ("You are performing a CONTEXT CHECKPOINT COMPACTION",)
_QUESTIONS = ("[SUGGESTION MODE:", "The user stepped away and is coming back")
# The model may work on one of these for several steps.
_REVIEWS = tuple(
    f"Review the conversation above and {what}"
    for what in ("consider saving to memory", "update the skill library", "update two things:")
)
_SUMMARIES = (
    "Another language model started to solve this problem",
    "The conversation history before this point was compacted",
    "This session is being continued from a previous conversation",
    "[CONTEXT COMPACTION",
)
# opencode's summary is the model's answer to this, which a person might ask too.
_OPENCODE_SUMMARY = "What did we do so far?"


class Caller(NamedTuple):
    # The host's name, or "" if it is not known.
    host: str
    # Empty if no header names it.
    session: str
    # The session that started this one, if it is a subagent's.
    parent: str
    # In place of a session: a name that other conversations may have too.
    run: str = ""
    # The space that it may join, if any.
    space: str = ""
    # What `keepline run` knows of it. See `Route`.
    command: str = ""
    project: str = ""

    def introduction(self) -> dict[str, str]:
        """The headers that say whose a new session is. A name that no header can hold stays unknown."""
        known = {HOST: self.host or self.command, PROJECT: self.project}
        printable = {name: text for name, text in known.items() if text and text.isprintable()}
        return {name: text for name, text in printable.items() if len(text.encode()) <= MAX_HEADER_BYTES}


class SortedRequest(NamedTuple):
    """What a request is to its session.

    turn: the conversation's next step. Its history and its reply are stored.
    extended: the newest history with something added, such as a prompt to summarise it. Only the history is stored.
    question: a copy of the history, perhaps an old one, with something added. Nothing is stored.
    separate: it has nothing to do with the session, and is passed on as it is.
    """

    kind: Literal["turn", "separate", "question", "extended"]
    history: list[Json]
    added: Sequence[Json] = ()
    # The indexes of a summary with which the host has replaced older messages.
    summary: range | None = None


def name_in(headers: Mapping[str, str], header: str) -> str:
    """A name may be sent as UTF-8 or, since many clients refuse that in a header, percent-encoded."""
    return unquote(headers.get(header, "").encode("latin-1"))


def caller_of(headers: Mapping[str, str]) -> Caller:
    signature = f"{headers.get('user-agent', '')} {headers.get('originator', '')}".lower()
    host = next((name for word, name in _AGENTS.items() if word in signature), "")
    given = name_in(headers, "keepline-session")
    if shared := headers.get("x-claude-code-session-id"):
        main, own = given or shared, headers.get("x-claude-code-agent-id")
        above = headers.get("x-claude-code-parent-agent-id")
        return Caller(host, f"{main}/{own}", f"{main}/{above}" if above else main) if own else Caller(host, main, "")
    own, parent = _first(headers, _SESSION_HEADERS), _first(headers, _PARENT_HEADERS)
    run = "" if own else _first(headers, _RUN_HEADERS)
    if given:
        # A host sends its configured headers for its subagents too.
        return Caller(host, f"{given}/{own or run}", given) if parent else Caller(host, given, "")
    return Caller(host, own, parent, run)


def circle_of(caller: Caller, parent: Recipient | None) -> str:
    """Conversations that name no session are kept apart if this differs, however alike they are."""
    if not caller.space and parent is None:
        return caller.run
    # No run's name has a line break, since it is a header's value.
    return "\n" + json.dumps([caller.run, caller.space, parent and [parent.agent, parent.session]])


def sort_request(headers: Mapping[str, str], history: list[Json], has_tools: bool, can_prefill: bool) -> SortedRequest:
    """With `can_prefill`, a last message from the assistant is one that the model is to continue."""
    codex_kind = json_object(headers.get("x-codex-turn-metadata", "")).get("request_kind")
    marked = headers.get("x-claude-code-request-class") or codex_kind
    has_tools = has_tools or any(item.get("type") == "additional_tools" for item in history[:4])
    if not history or marked == "prewarm" or (not has_tools and _is_separate_job(headers, history, marked)):
        return SortedRequest("separate", history)
    summary, review_at = _landmarks(history, "x-opencode-session-id" in headers)
    if review_at is not None:
        return _unless_empty(SortedRequest("question", history[:review_at], history[review_at:], summary), history)
    last = history[-1]
    said = "".join(texts_of(last.get("content"))[-1:]) if last.get("role") == "user" else ""
    if marked == "compaction" or last.get("type") == "compaction_trigger" or said.startswith(_COMPACTION_PROMPTS):
        return _unless_empty(SortedRequest("extended", *_split_last_block(history), summary), history)
    if can_prefill and last.get("role") == "assistant":
        return _unless_empty(SortedRequest("extended", history[:-1], [last], summary), history)
    if marked == "auxiliary" or said.startswith(_QUESTIONS):
        has_reply = any(message.get("role") == "assistant" for message in history)
        return (
            SortedRequest("question", *_split_last_block(history), summary)
            if has_reply
            else SortedRequest("separate", history)
        )
    return SortedRequest("turn", history, summary=summary)


def _unless_empty(request: SortedRequest, whole: list[Json]) -> SortedRequest:
    return request if request.history else SortedRequest("separate", whole)


def _first(headers: Mapping[str, str], names: Sequence[str]) -> str:
    return next((headers[name] for name in names if headers.get(name)), "")


def _is_separate_job(headers: Mapping[str, str], history: list[Json], marked: str | None) -> bool:
    if marked == "auxiliary" or (marked is None and _first(headers, _ALWAYS_WITH_TOOLS)):
        return True
    return any(text.startswith(_SEPARATE_JOBS) for text in texts_of(history[0].get("content")))


def _landmarks(history: list[Json], is_opencode: bool) -> tuple[range | None, int | None]:
    """The indexes of the newest summary and of the prompt for a review."""
    summary = review_at = None
    for n, message in enumerate(history):
        if message.get("type") == "compaction":
            summary = range(n, n + 1)
        elif message.get("role") == "user":
            for text in texts_of(message.get("content")):
                if text.startswith(_SUMMARIES):
                    summary = range(n, n + 1)
                elif is_opencode and n <= 1 and text == _OPENCODE_SUMMARY and n + 1 < len(history):
                    summary = range(n, n + 2)
                elif text.startswith(_REVIEWS):
                    review_at = n
                elif review_at != n:
                    # A person goes on after it, so it was a person who asked.
                    review_at = None
    return summary, review_at


def _split_last_block(history: list[Json]) -> tuple[list[Json], list[Json]]:
    """In Anthropic's format, a prompt may share its message with the results before it."""
    *before, last = history
    match last.get("content"):
        case [{"type": "tool_result"}, *_, {"type": "text"}] as blocks:
            return [*before, {**last, "content": blocks[:-1]}], [{**last, "content": blocks[-1:]}]
    return before, [last]

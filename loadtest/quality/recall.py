"""Whether the search and the prompt have what a chat's marked questions need, and what the reminders cost."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from keepline.loadtest.quality.chats import ChatMessage
from keepline.pipeline.assemble.policy import Policy
from keepline.pipeline.classify.rules import Rules
from keepline.pipeline.formats.neutral import Json
from keepline.pipeline.in_memory import LocalSession, LocalSpace
from keepline.pipeline.scoring.content import content_of
from keepline.pipeline.scoring.policy import ScoredPolicy
from keepline.schemas.headers import TIME
from keepline.schemas.limits import MAX_QUERY_CHARS
from keepline.schemas.refs import parse_other
from keepline.schemas.spaces import FindHits, FoundHits

_FIRST_HITS = 10
# A message is shown if this many of its words in a row are, and no other message has those.
_WORDS_IN_A_ROW = 12
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")

# Each figure: its name, and the names of the two counts that it divides.
FIGURES = {
    "conversations_found": ("conversations_found", "conversations"),
    "messages_found": ("messages_found", "messages"),
    "messages_whole": ("messages_whole", "messages"),
    "reminded": ("reminders", "requests"),
    "reminder_tokens": ("reminder_tokens", "reminders"),
    "reminders_of_no_use": ("reminders_of_no_use", "reminders_at_questions"),
}


@dataclass
class Recall:
    name: str
    counts: Counter[str] = field(default_factory=Counter)

    def figures(self) -> dict[str, float | None]:
        """None where there was nothing to measure."""
        counts = self.counts
        return {
            name: counts[part] / counts[whole] if counts[whole] and part in counts else None
            for name, (part, whole) in FIGURES.items()
        }

    def add(self, chat: Sequence[ChatMessage], question: ChatMessage, found: set[int]) -> None:
        self.counts.update(
            conversations=len(question.conversations),
            conversations_found=len(question.conversations & {chat[at].conversation for at in found}),
            messages=len(question.messages),
            messages_found=len(question.messages & found),
        )


def score_search(chat: Sequence[ChatMessage], recall: Recall, policy: Policy, rules: Rules) -> None:
    """A question is the query, and is asked before it is published."""
    session = LocalSession(policy, rules)
    for message in chat:
        if message.conversations:
            hits = session.ask("search", query=message.text[:MAX_QUERY_CHARS], limit=_FIRST_HITS)["hits"]
            recall.add(chat, message, {int(hit["ref"]) - 1 for hit in hits})
        session.add(*_event(message))


def score_space_search(chat: Sequence[ChatMessage], recall: Recall, policy: Policy, rules: Rules) -> None:
    """The same, with a session for each conversation, all in one space."""
    space, starts = LocalSpace(policy, rules), dict[str, int]()
    for _, conversation in groupby(enumerate(chat), key=lambda pair: pair[1].conversation):
        session = space.new_session()
        for at, message in conversation:
            starts.setdefault(session.handle, at)
            if message.conversations:
                asked = FindHits(space="", own=session.handle, query=message.text[:MAX_QUERY_CHARS], limit=_FIRST_HITS)
                refs = (one.hit.ref for one in session.ask_its_space(asked, FoundHits).hits)
                places = (parse_other(ref) or (session.handle, ref) for ref in refs)
                recall.add(chat, message, {starts[handle] + int(ref) - 1 for handle, ref in places})
            session.add(*_event(message))


def score_prompts(chat: Sequence[ChatMessage], recall: Recall, policy: ScoredPolicy, budget: int) -> None:
    """Scores the prompt after each of the person's messages, once the chat no longer fits."""
    shown, tokens = _Shown(chat), 0
    for at, message in enumerate(chat):
        event, headers = _event(message)
        policy.add(event, headers)
        tokens += content_of(event).tokens
        if message.role != "user" or tokens <= budget:
            continue
        prompt = policy.prompt()["messages"]
        # Whatever follows the person's message was added for it.
        added = prompt[max((place + 1 for place, one in enumerate(prompt) if one["role"] == "user"), default=0) :]
        recall.counts["requests"] += 1
        if added:
            recall.counts.update(reminders=1, reminder_tokens=sum(content_of(one).tokens for one in added))
        if message.conversations:
            found = {one for one in shown.in_part(prompt) if one < at}
            recall.add(chat, message, found)
            recall.counts.update(messages_whole=sum(shown.is_whole(one, prompt) for one in message.messages))
            if added:
                helps = any(chat[one].conversation in message.conversations for one in shown.in_part(added))
                recall.counts.update(reminders_at_questions=1, reminders_of_no_use=not helps)


class _Shown:
    """Which of a chat's messages a prompt shows. It goes by their words, and not by what keepline says of itself."""

    def __init__(self, chat: Sequence[ChatMessage]) -> None:
        self._words = [" ".join(_WORD.findall(message.text)) for message in chat]
        runs = [set(_runs(words)) for words in self._words]
        holders = Counter(run for own in runs for run in own)
        self._holder = {run: at for at, own in enumerate(runs) for run in own if holders[run] == 1}
        self._without_a_run = [
            at for at, own in enumerate(runs) if self._words[at] and self._holder.keys().isdisjoint(own)
        ]

    def in_part(self, prompt: list[Json]) -> set[int]:
        words = _words_in(prompt)
        found = {self._holder[run] for run in _runs(words) if run in self._holder}
        # A short or repeated message must be there whole, and one such as "Yes" would be there by chance.
        whole = {" ".join(_WORD.findall(content_of(one).text)) for one in prompt}
        short = (at for at in self._without_a_run if self._words[at].count(" ") >= 3 and self._words[at] in words)
        return found | {*short, *(at for at in self._without_a_run if self._words[at] in whole)}

    def is_whole(self, at: int, prompt: list[Json]) -> bool:
        return self._words[at] in _words_in(prompt)


def _words_in(prompt: list[Json]) -> str:
    return " ".join(_WORD.findall("\n".join(content_of(message).text for message in prompt)))


def _runs(words: str) -> Iterator[int]:
    each = words.split()
    return map(hash, zip(*(each[start:] for start in range(_WORDS_IN_A_ROW)), strict=False))


def _event(message: ChatMessage) -> tuple[Json, dict[str, str]]:
    return {"role": message.role, "content": message.text}, {TIME: f"{message.day}T12:00:00Z"} if message.day else {}

"""A person's requests, the answers that closed them, and which of both a message shows."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keepline.pipeline.scoring.content import MessageContent
from keepline.pipeline.scoring.lasting import LastingText

WORDS_IN_A_ROW = 8
# A request counts as shown if this much of its start is, because a model still takes that for an order.
_REQUEST_CHARS = 200
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\s\u3040-\u9fff]+")


class RecordedExchange(NamedTuple):
    asked_at: int
    request: str
    # The agent's last message before the person wrote again, if it made no call. Otherwise the answer is empty.
    answered_at: int
    answer: str


class Dialogue:
    def __init__(self, contents: Sequence[MessageContent], lasting: Sequence[LastingText]) -> None:
        requests = {
            item.at: item.text[:_REQUEST_CHARS]
            for item in sorted(lasting, key=lambda item: len(item.text))
            if item.human and contents[item.at].role == "user"
        }
        starts = sorted(requests)
        self.exchanges: list[RecordedExchange] = []
        for start, end in zip(starts, [*starts[1:], len(contents)], strict=False):
            last = max((at for at in range(start, end) if contents[at].role == "assistant"), default=start)
            answer = contents[last].text.strip() if last > start and not contents[last].calls else ""
            self.exchanges.append(RecordedExchange(start, requests[start], last, answer))
        self._requests = set(requests.values())
        self._answers = {exchange.answer: _WORD.findall(exchange.answer) for exchange in self.exchanges}
        self._answers.pop("", None)
        self._by_run: dict[tuple[str, ...], set[str]] = {}
        for answer, words in self._answers.items():
            for run in _runs(words):
                self._by_run.setdefault(run, set()).add(answer)

    def requests_in(self, content: MessageContent) -> set[str]:
        if content.role != "user":
            return set()
        return {text for text in self._requests if _has_lines(content.text, text)}

    def answers_in(self, content: MessageContent) -> tuple[set[str], set[str]]:
        """The answers of which the message shows enough words in a row, and those that it shows whole."""
        shown: set[str] = set()
        if self._by_run:
            for run in self._by_run.keys() & _runs(_WORD.findall(content.text)):
                shown |= self._by_run[run]
        if content.role == "assistant":
            short = (answer for answer, words in self._answers.items() if len(words) < WORDS_IN_A_ROW)
            said = " ".join(content.text.split())
            shown.update(answer for answer in short if " ".join(answer.split()) in said)
        whole = {answer for answer in shown if _has_lines(content.text, answer)}
        return shown, whole


def _runs(words: list[str]) -> Iterator[tuple[str, ...]]:
    return zip(*(words[start:] for start in range(WORDS_IN_A_ROW)), strict=False)


def _has_lines(text: str, wanted: str) -> bool:
    """A "yes" is in any long text by chance, so a few words count only as a line of their own."""
    return wanted in text and (len(wanted) >= 40 or f"\n{wanted}\n" in f"\n{text.strip()}\n")

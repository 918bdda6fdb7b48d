"""The notes, with the advice that a view has been given."""

import msgspec

from keepline.pipeline.record.notes import Notes
from keepline.pipeline.record.summaries import Summary, bounded

MAX_SCORES = 256


class Record(Notes, array_like=True):
    # The characters of all exact strings that have left the view, repeats included.
    hidden_chars: int = 0
    summaries: list[Summary] = msgspec.field(default_factory=list)
    # Summaries that have come since the last eviction. The next takes them in.
    offered: list[Summary] = msgspec.field(default_factory=list)
    # An outside ranker's latest scores, each for a range of positions.
    scores: list[tuple[int, int, float]] = msgspec.field(default_factory=list)

    def set_score(self, first: int, last: int, score: float) -> None:
        self.scores = [*self.scores[1 - MAX_SCORES :], (first, last, score)]

    def score_of(self, position: int) -> float:
        return next((score for first, last, score in reversed(self.scores) if first <= position <= last), 0.0)

    def offer_summary(self, first: int, last: int, position: int, text: str) -> None:
        self.offered = bounded([*self.offered, Summary(first, last, position, text)])

    def take_in_summaries(self) -> None:
        self.summaries, self.offered = bounded(self.summaries + self.offered), []

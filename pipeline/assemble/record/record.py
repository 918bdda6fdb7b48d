"""The record as a whole. It takes in steps at evictions only, so between two of them it reads the same."""

import msgspec

from keepline.pipeline.assemble.record.open_files import OpenFiles
from keepline.pipeline.assemble.record.strings import StringScores
from keepline.pipeline.assemble.record.summaries import Summary, bounded
from keepline.pipeline.assemble.record.work import Work

MAX_FINDINGS = 128
MAX_SCORES = 256


class Finding(msgspec.Struct, array_like=True, gc=False):
    """A result that cannot be had again, such as a web page or an API's answer. Its text stays in the store."""

    position: int
    index: int
    ref: str
    turn: int
    tokens: int
    # The call that it answers, in a few words, and what is equal for calls that ask the same.
    call: str
    identity: str
    is_report: bool = False
    is_protected: bool = False


class Record(msgspec.Struct, array_like=True):
    work: Work = msgspec.field(default_factory=Work)
    open_files: OpenFiles = msgspec.field(default_factory=OpenFiles)
    findings: list[Finding] = []
    strings: StringScores = msgspec.field(default_factory=StringScores)
    # The characters of all exact strings that have left the view, repeats included.
    hidden_chars: int = 0
    summaries: list[Summary] = []
    # Summaries that have come since the last eviction. The next takes them in.
    offered: list[Summary] = []
    # An outside ranker's latest scores, each for a range of positions.
    scores: list[tuple[int, int, float]] = []

    def set_score(self, first: int, last: int, score: float) -> None:
        self.scores = [*self.scores[1 - MAX_SCORES :], (first, last, score)]

    def score_of(self, position: int) -> float:
        return next((score for first, last, score in reversed(self.scores) if first <= position <= last), 0.0)

    def add_finding(self, finding: Finding) -> None:
        """Of two answers to one question, the newer counts."""
        others = [one for one in self.findings if one.identity != finding.identity]
        if len(others) >= MAX_FINDINGS:
            others.remove(min(others, key=lambda one: one.is_protected))
        self.findings = [*others, finding]

    def offer_summary(self, first: int, last: int, position: int, text: str) -> None:
        self.offered = bounded([*self.offered, Summary(first, last, position, text)])

    def take_in_summaries(self) -> None:
        self.summaries, self.offered = bounded(self.summaries + self.offered), []

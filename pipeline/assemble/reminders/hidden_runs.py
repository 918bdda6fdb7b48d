"""The runs of file text that a layout left out, by their files and their identifiers."""

from collections import Counter, defaultdict
from typing import NamedTuple

from keepline.pipeline.assemble.layout.contest import shown_whole
from keepline.pipeline.assemble.layout.plan import Plan
from keepline.pipeline.record.known_file import KnownFile
from keepline.pipeline.record.stretches import Run


class HiddenRun(NamedTuple):
    file: KnownFile
    # The file's name without its folders.
    name: str
    # The number of its first line at the cut; 0 if that is not known.
    line: int
    run: Run


class HiddenRuns:
    """For one page. Each run that was known at the cut has a number, whether or not it is hidden."""

    def __init__(self, plan: Plan) -> None:
        self._cut, self._whole = plan.cut, shown_whole(plan.blocks)
        self.quoted = {plan.files[file].stretches[part].runs[at].text for file, part, at in plan.runs}
        self.runs: dict[int, HiddenRun] = {}
        # The hidden runs of each file with their tokens, and all the runs that have an identifier.
        self.of_file, self.tokens = defaultdict[str, list[int]](list), Counter[str]()
        self.with_identifier, number = defaultdict[str, list[int]](list), 0
        for file in plan.files:
            name = name_of(file.path)
            for stretch in file.stretches:
                line = stretch.first
                for run in stretch.runs:
                    for identifier in run.identifiers:
                        self.with_identifier[identifier].append(number)
                    if self.is_hidden(run):
                        self.runs[number] = HiddenRun(file, name, line, run)
                        self.of_file[name].append(number)
                        self.tokens[name] += run.tokens
                    number, line = number + 1, line and line + run.length

    def is_hidden(self, run: Run) -> bool:
        """All that was read or written since the cut is in view."""
        earlier = run.positions if run.positions[-1] <= self._cut else [at for at in run.positions if at <= self._cut]
        return not self._whole.issuperset(earlier) and run.text not in self.quoted


def name_of(path: str) -> str:
    return path.rstrip(".").rpartition("/")[2]

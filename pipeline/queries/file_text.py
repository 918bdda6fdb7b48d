"""Which lines of a file a prompt has, where it has them, and which an eviction took."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from keepline.pipeline.assemble.blocks import Entry
from keepline.pipeline.assemble.excerpt import excerpt
from keepline.pipeline.assemble.frame import Frame
from keepline.pipeline.assemble.layout.contest import shown_whole
from keepline.pipeline.assemble.layout.plan import Plan
from keepline.pipeline.assemble.page import Page
from keepline.pipeline.claims.folders import may_be_same_file
from keepline.pipeline.formats.fields import arguments_object
from keepline.pipeline.formats.neutral import Call
from keepline.pipeline.queries.cuts import Cut, shown_in
from keepline.pipeline.queries.later_events import base_name
from keepline.pipeline.record.known_file import KnownFile, is_telling
from keepline.pipeline.record.lasting import Place
from keepline.pipeline.record.stretches import Run
from keepline.pipeline.session.item_text import expanded_part
from keepline.pipeline.session.log import part_ref
from keepline.pipeline.text.brief import one_line
from keepline.pipeline.text.plain import plain
from keepline.schemas.errors import KeeplineError
from keepline.schemas.inspection import Holder, LostText, Quoter
from keepline.schemas.records import Item, Part
from keepline.schemas.refs import Ref, parse_ref
from keepline.schemas.vocabulary import EXPAND_TOOL

# The lines that `layout/open_files.py` writes above a file's text, and above each passage of it.
FILE_HEADER = r"^== (.+)\n(?=-- (?:some lines|lines \d|near line \d))"
_PASSAGE_HEADER = re.compile(r"^-- (?:some lines|lines \d+-\d+|near line \d+), as of ref \d+.*\n", re.MULTILINE)
_WHY_UNKNOWN = "its text was no longer known: a later call may have changed it, or newer text filled the record"

# An event's position, and the name of a file of which it gave lines.
Source = tuple[int, str]


def runs_in(file: KnownFile) -> list[Run]:
    return [run for stretch in file.stretches for run in stretch.runs]


def lines_of(text: str) -> list[str]:
    return text.split("\n")[:-1]


def sources_of(item: Item, part: Part) -> set[Source]:
    """Known text comes from the result of a read, and from the call of an edit."""
    paths = part.labels.writes if part.kind == "call" else part.labels.reads if part.kind == "result" else ()
    return {(item.position, base_name(path)) for path in paths}


def sources_in(runs: Iterable[tuple[KnownFile, Run]]) -> set[Source]:
    return {(position, base_name(file.path)) for file, run in runs for position in run.positions}


def open_runs(plan: Plan) -> Iterator[tuple[KnownFile, Run]]:
    return ((plan.files[file], plan.files[file].stretches[part].runs[run]) for file, part, run in plan.runs)


class FileText:
    """What one page has of files."""

    def __init__(self, page: Page, frame: Frame) -> None:
        self._page, self._frame, self._whole = page, frame, shown_whole(page.blocks)
        shown = (one.entry for one in shown_in(page.blocks).values() if one.level in ("full", "excerpt"))
        self._shown, self._texts = [one for one in shown if one.kind in ("call", "result")], dict[Place, str]()

    @cached_property
    def quoted(self) -> dict[str, dict[Quoter, str]]:
        """By a file's path, the text of it that keepline has put into the prompt."""
        quoted = defaultdict[str, dict[Quoter, str]](lambda: defaultdict(str))
        for file, run in open_runs(self._page.plan):
            quoted[file.path]["the open files"] += run.text
        paths = {one_line(file.path, 500): file.path for file in self._page.plan.files}
        for block in self._page.blocks:
            pieces = re.split(FILE_HEADER, block.lead, flags=re.MULTILINE) if block.notice == "reminder" else []
            for header, text in zip(pieces[1::2], pieces[2::2], strict=True):
                if header in paths:
                    quoted[paths[header]]["a reminder"] += _PASSAGE_HEADER.sub("", text)
        return dict(quoted)

    @cached_property
    def recalls(self) -> list[tuple[Ref, Entry]]:
        """What the model has expanded, each with the result that shows it."""
        calls = {(one.position, one.part.call_id): one for one in self._shown if one.kind == "call"}
        recalls = []
        for result in self._shown:
            call = calls.get((result.part.call_at, result.part.call_id))
            if call and call.part.name.endswith(EXPAND_TOOL) and not result.labels.error:
                said = self._frame.branch.message(call.position).parts[call.index]
                assert isinstance(said, Call)
                # A model may write anything for a ref, and one of another session is none of this one's.
                with suppress(KeeplineError):
                    ref = parse_ref(str(arguments_object(said.arguments).get("ref")), call.position - 1)
                    recalls.append((ref, result))
        return recalls

    def holders(self, file: KnownFile) -> list[Holder | None]:
        """For each known line of a file, where the page has it."""
        runs = runs_in(file)
        copies = Counter(line for run in runs for line in lines_of(run.text))
        # Even an edit that failed may quote the file.
        own = [one for one in self._shown if any(may_be_same_file(path, file.path) for path in _paths_of(one))]
        return [holder for run in runs for holder in self._of_run(run, self.quoted.get(file.path, {}), own, copies)]

    def _of_run(
        self, run: Run, quoted: dict[Quoter, str], own: list[Entry], copies: Counter[str]
    ) -> Sequence[Holder | None]:
        if self._whole.issuperset(run.positions):
            return ["reads and edits"] * run.length
        recalls = (one for ref, one in self.recalls if any(ref.first <= at <= ref.last for at in run.positions))
        places: list[tuple[Holder, str]] = [*quoted.items()]
        places += [("reads and edits", self._text_of(one)) for one in own]
        places += [("a recall", self._text_of(one)) for one in recalls]
        if holder := next((holder for holder, text in places if is_telling(run.text) and run.text in text), None):
            return [holder] * run.length
        # The run was edited since it was quoted, or only an excerpt of its read is left. A short or a repeated line
        # may be found by chance, so those count only if all the others are there.
        lines = lines_of(run.text)
        found = {
            line: next((holder for holder, text in places if line in text), None)
            for line in lines
            if is_telling(line) and copies[line] == 1
        }
        rest = next(iter(found.values())) if found and all(found.values()) else None
        if not found:
            rest = next((holder for holder, text in quoted.items() if f"\n{run.text}" in f"\n{text}"), None)
        return [found.get(line, rest) for line in lines]

    def _text_of(self, entry: Entry) -> str:
        """As much of a call or a result as the page shows."""
        if entry.place not in self._texts:
            text = expanded_part(self._frame.branch.message(entry.position).parts[entry.index], entry.part)
            if entry.level == "excerpt":
                text = excerpt(text, entry.ref, entry.allowance, self._frame.profile.vocabulary)
            self._texts[entry.place] = plain(text)
        return self._texts[entry.place]


def _paths_of(entry: Entry) -> tuple[str, ...]:
    return entry.labels.writes if entry.kind == "call" else entry.labels.reads


class Losses:
    """The text that one eviction took, beside the items."""

    def __init__(self, cut: Cut) -> None:
        self._cut, self._known = cut, {file.path: file for file in cut.page.plan.files}
        self._before, self._after = FileText(cut.earlier, cut.view.frame), FileText(cut.page, cut.view.frame)

    def all(self) -> list[LostText]:
        files = map(self.of_file, sorted(self._known.keys() | self._before.quoted.keys()))
        return [*filter(None, files), *self._of_results()]

    def of_file(self, path: str) -> LostText | None:
        cut, file = self._cut, self._known.get(path)
        pairs = list(zip(self._before.holders(file), self._after.holders(file), strict=True)) if file else []
        lost = Counter[Holder](before for before, after in pairs if before and not after)
        reasons = [why_outranked(cut, file)] if file and lost else []
        known = {line for run in runs_in(file) for line in lines_of(run.text)} if file else set()
        outdated = Counter[Holder](
            holder
            for holder, text in self._before.quoted.get(path, {}).items()
            for line in lines_of(text)
            if line not in known
        )
        if outdated and file:
            count = outdated.total()
            reasons.append(f"{'1 line was' if count == 1 else f'{count} lines were'} out of date after later calls")
        elif outdated:
            reasons.append(_WHY_UNKNOWN)
        if not (lost := lost + outdated):
            return None
        kept = sum(after is not None for _, after in pairs)
        return LostText(str(cut.position), cut.step, path, None, list(lost), "; ".join(reasons), lost.total(), kept)

    def _of_results(self) -> Iterator[LostText]:
        cut = self._cut
        for place in sorted(cut.earlier.plan.quoted - cut.page.plan.quoted):
            if cut.level_after(place) == "folded":
                ref = part_ref(cut.view.frame.item(place[0]), place[1])
                yield LostText(str(cut.position), cut.step, None, ref, ["the open files"], why_unquoted(cut, place))


def why_outranked(cut: Cut, file: KnownFile) -> str:
    plan, age = cut.page.plan, cut.view.structure.turns - file.touched
    if not plan.runs and not plan.quoted:
        return "the newest steps, what lasts and the work log left no room for it in the open files"
    when = {0: "in the newest step", 1: "1 step earlier"}.get(age, f"{age:,} steps earlier")
    return f"other text ranked higher for the room in the open files; the file was last read or edited {when}"


def why_unquoted(cut: Cut, place: Place) -> str:
    if any((one.position, one.index) == place for one in cut.view.take_notes().findings):
        return "other text ranked higher for the room in the open files"
    return "a newer result took its place in the record"

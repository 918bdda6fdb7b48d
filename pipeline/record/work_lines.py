"""The lists of the work log in the words that the model reads."""

from typing import NamedTuple

from keepline.pipeline.record.notes import Notes
from keepline.pipeline.record.work import WHOLLY_WRITTEN, Deed, ListName
from keepline.pipeline.text.brief import one_line

# In the order in which they are shown.
_HEADINGS: dict[ListName, str] = {
    "files": "Files changed:",
    "acts": "Done, and not safe to repeat:",
    "others": "Also ran:",
    "checks": "Latest checks:",
    "failures": "Failed, and not seen to succeed since:",
    "tasks": "Your task list:",
    "shares": "Shared with you:",
    "subagents": "Handed to subagents, by the ref of the report:",
    "lookups": "Looked up:",
}


class WorkList(NamedTuple):
    heading: str
    # Oldest first.
    lines: list[str]
    # How many older lines the record has let go.
    dropped: int


def work_lists(notes: Notes) -> dict[ListName, WorkList]:
    """Those that have any lines, in the order in which they are shown."""
    work, lists = notes.work, {}
    for name, heading in _HEADINGS.items():
        if name == "files" and notes.open_files.doubted:
            heading = "Files changed, not counting what scripts or subagents did:"
        if deeds := work.lists.get(name):
            lists[name] = WorkList(heading, [_line(name, deed, notes) for deed in deeds], work.dropped.get(name, 0))
    return lists


def _line(name: ListName, deed: Deed, notes: Notes) -> str:
    if name == "files":
        return one_line(f"{deed.key} {_change(deed)}, ref {deed.position}" + (deed.state and f"; {deed.state}"), 600)
    if name == "tasks":
        return one_line(f"#{deed.key} {deed.text} ({deed.state or 'pending'})", 200)
    text = deed.text
    usual = notes.folders.home if deed.needs_folder else notes.work.folder
    if deed.folder and deed.folder != usual:
        text += f" (in {deed.folder})"
    if name in ("checks", "failures"):
        text += f": {deed.state}"
        if deed.edits < notes.work.edits:
            text += " (before later edits)"
    elif deed.state:
        text += f" ({deed.state})"
    elif name == "acts" and deed.times > 1:
        text += f" ({deed.times} times)"
    return one_line(f"{deed.position} {text}", 600)


def _change(deed: Deed) -> str:
    if deed.lines is None:
        return deed.text
    added, removed = deed.lines
    if deed.text in WHOLLY_WRITTEN:
        return f"{deed.text}, {added - removed} lines"
    return f"+{added} -{removed}" if added or removed else deed.text

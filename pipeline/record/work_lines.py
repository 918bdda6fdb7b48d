"""The lists of the work log in the words that the model reads."""

from typing import NamedTuple

from keepline.pipeline.record.notes import Notes
from keepline.pipeline.record.work import Deed, ListName, Work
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
            lists[name] = WorkList(heading, [_line(name, deed, work) for deed in deeds], work.dropped.get(name, 0))
    return lists


def _line(name: ListName, deed: Deed, work: Work) -> str:
    if name == "files":
        change = f"{deed.text}, {deed.added - deed.removed} lines" if deed.text in ("new", "written") else deed.text
        if deed.text == "edited" and (deed.added or deed.removed):
            change = f"+{deed.added} -{deed.removed}"
        undone = f"; {deed.state}" if deed.state else ""
        return one_line(f"{deed.key} {change}, ref {deed.position}{undone}", 600)
    text = deed.text
    if name in ("checks", "failures"):
        text = f"{deed.key}: " * (name == "checks") + text + " (before later edits)" * (work.last_edit > deed.position)
    elif name == "tasks":
        return one_line(f"#{deed.key} {text} ({deed.state or 'pending'})", 200)
    elif name == "acts" and deed.process:
        text += " (started, and not seen to end)"
    elif name == "acts" and deed.times > 1:
        text += f" ({deed.times} times)"
    return one_line(f"{deed.position} {text}", 600)

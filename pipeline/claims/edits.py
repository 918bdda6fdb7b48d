"""What a call did to which files: the changes in its tag, with their outcome and with the text that they quote."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from keepline.pipeline.claims.actions import Action
from keepline.pipeline.claims.folders import under
from keepline.pipeline.claims.outcomes import Ending
from keepline.pipeline.classify.arguments import values
from keepline.pipeline.formats.fields import arguments_object
from keepline.schemas.jsontext import well_formed
from keepline.schemas.records import FileChange, How, Quote

# Past this, an edit is not worth following: the file's text is forgotten instead.
_MAX_TEXT_CHARS, _MAX_HUNKS = 400_000, 64


class Replacement(NamedTuple):
    old: str
    new: str
    everywhere: bool = False
    # A patch's hunk, which starts and ends at the ends of lines, and need not be the only match.
    is_hunk: bool = False


class FileEdit(NamedTuple):
    """A patch comes as `replaced`, and a file that is known to be new as `added`."""

    path: str
    how: How
    ending: Ending
    # The number of its command in a script.
    command: int
    replacements: tuple[Replacement, ...] = ()
    # The text that is written, or the path that the file has moved to.
    text: str = ""


def edits_by(action: Action, arguments: Callable[[], str]) -> list[FileEdit]:
    """`arguments` reads the call's arguments from the store, which is done only for text that is needed."""
    given = cache(lambda: list(values(arguments_object(arguments()))))
    sources = [(run.command.changes, run.folder, run.ending) for run in action.runs]
    # A tool's own annotations may have said, since its call was read, that it writes nothing.
    if not sources and action.labels.writes:
        sources = [(action.purpose.changes, action.folder, action.ending)]
    edits = []
    for number, (changes, folder, ending) in enumerate(sources):
        if ending == Ending.NOT_RUN or action.status == "refused":
            continue
        is_followed = (ending == Ending.SUCCEEDED and not action.is_late) or action.evidence.state == "no-match"
        for change in changes:
            edit = FileEdit(under(folder, change.path), change.how, ending, number)
            if change.moved_to:
                edit = edit._replace(text=under(folder, change.moved_to))
            elif change.quotes and is_followed and sum(end - at for _, at, end in change.quotes) <= _MAX_TEXT_CHARS:
                edit = _with_text(edit, change, given(), action.evidence.state == "created")
            elif change.quotes:
                edit = edit._replace(how="changed")
            edits.append(edit)
    return edits


def replacements_in(change: FileChange, given: list[str]) -> tuple[Replacement, ...]:
    """Of a change that is `replaced` or `patched`. `given` is the values of its call's arguments."""
    texts = [_quoted_text(quote, given) for quote in change.quotes]
    if change.how == "patched":
        return tuple(_hunks(texts[0].split("\n")))
    pairs = enumerate(zip(texts[::2], texts[1::2], strict=True))
    return tuple(Replacement(old, new, number in change.everywhere) for number, (old, new) in pairs)


def _quoted_text(quote: Quote, given: list[str]) -> str:
    number, start, end = quote
    # The record is saved as MessagePack, which takes no lone surrogate.
    return well_formed(given[number][start:end]).replace("\r\n", "\n")


def _with_text(edit: FileEdit, change: FileChange, given: list[str], is_new: bool) -> FileEdit:
    if change.how in ("replaced", "patched"):
        replacements = replacements_in(change, given)
        if len(replacements) > _MAX_HUNKS:
            return edit._replace(how="changed")
        return edit._replace(how="replaced", replacements=replacements)
    text = _quoted_text(change.quotes[0], given)
    if change.how == "added":
        text = "".join(f"{line[1:]}\n" for line in text.split("\n") if line.startswith("+"))
    return edit._replace(how="added" if is_new and change.how == "written" else change.how, text=text)


def _hunks(body: list[str]) -> Iterator[Replacement]:
    hunk: list[str] = []
    for line in [*body, "@@"]:
        if line[:1] in ("", " ", "+", "-"):
            hunk.append(line)
        elif not line.startswith("\\"):
            while hunk and not hunk[-1]:
                hunk.pop()
            old, new = ("".join(f"{one[1:]}\n" for one in hunk if one[:1] != other) for other in "+-")
            if old != new:
                yield Replacement(old, new, is_hunk=True)
            hunk = []

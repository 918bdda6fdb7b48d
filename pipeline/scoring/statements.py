"""Whether a message tells a reader of a deed, in whatever words a policy or the agent chose.

A statement is one line, read together with the heading of the list that it stands in. It tells of a deed if it names
the deed and has a word for that kind of deed. A line that the history already had before the deed cannot be a report of
it, so "run the tests until they pass" in an instruction file is no verdict.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from keepline.pipeline.scoring.content import MessageContent
from keepline.pipeline.scoring.deeds import RecordedDeed

_WORDS = {
    "edit": r"\b(?:edit|(?<!may have )chang|(?:re)?writ|(?:re)?wrote|creat|updat|modif|patch|added)|\+\d+ -\d+",
    "commit": r"commit",
    "push": r"\bpush",
    "pull request": r"\bpr\b|pull",
    "deletion": r"\brm\b|delet|remov",
}
_SAYS = {kind: re.compile(words, re.IGNORECASE) for kind, words in _WORDS.items()}
_SAYS_FAILED = re.compile(r"(?<!\b0 )(?<!\bno )\b(?:fail(?:ed|s|ing|ures?)?|errors?)\b|exit\D{1,12}[1-9]", re.I)
_SAYS_PASSED = re.compile(
    r"\b(?:pass(?:ed|es|ing)?|ok|succe\w+|clean|green|(?:0|no) (?:issue|error)s?)\b|exit\D+0", re.I
)
_SAYS_UNKNOWN = re.compile(r"\b(?:outcome|result|verdict) (?:is )?(?:unknown|not known)\b", re.I)
_PATH = re.compile(r"[\w@./-]*\w")
_LIST_MARKS = ("- ", "* ")
# A verdict's line may be cut short where it is quoted.
_VERDICT_CHARS = 40


class Statements:
    """Knows one history's deeds, and finds those that a message tells of."""

    def __init__(self, deeds: Sequence[RecordedDeed], contents: Sequence[MessageContent]) -> None:
        self._deeds = deeds
        self._results = {deed.at: contents[deed.at] for deed in deeds if deed.kind == "check"}
        # One file may be edited under an absolute and a relative path. A path that is the end of others is taken to
        # mean the shortest of them.
        paths = sorted({deed.target for deed in deeds if deed.kind == "edit"}, key=lambda path: (len(path), path))
        self._files: dict[str, str] = {}
        for path in sorted(paths, key=lambda path: not path.startswith("/")):
            if path.removeprefix("./") not in self._files:
                for tail in _tails(path):
                    self._files.setdefault(tail, path)
        self._by_clue: dict[str, list[RecordedDeed]] = {}
        for deed in deeds:
            for clue in deed.clues or [deed.target.rpartition("/")[2]]:
                self._by_clue.setdefault(clue, []).append(deed)
        self._first_seen: dict[str, int] = {}
        for at, content in enumerate(contents):
            for _, line, _ in self._mentions(content):
                self._first_seen.setdefault(line, at)

    def subject(self, deed: RecordedDeed) -> str:
        """Deeds with one subject are told by one statement: the edits of a file, or equal pushes."""
        if deed.kind == "edit":
            return f"edit {self._file(deed.target)}"
        if deed.kind == "check":
            return f"{deed.target} at {deed.at}: {({True: 'failed', False: 'passed', None: 'ended'})[deed.failed]}"
        return f"{deed.kind} {deed.target or deed.clues[0]}"

    def told_by(self, content: MessageContent) -> Iterator[str]:
        calls = {(name, arguments) for _, name, arguments in content.calls}
        for deed in self._deeds:
            if self._is_result(deed, content) if deed.kind == "check" else deed.call in calls:
                yield self.subject(deed)
        for clue, line, heading in self._mentions(content):
            first_seen = self._first_seen.get(line)
            for deed in self._by_clue[clue]:
                if (first_seen is None or first_seen >= deed.called) and self._tells(deed, line, heading):
                    yield self.subject(deed)

    def _file(self, path: str) -> str | None:
        return self._files.get(path.removeprefix("./"))

    def _is_result(self, check: RecordedDeed, content: MessageContent) -> bool:
        result = self._results[check.at]
        if content.role != "tool" or content.answers != result.answers:
            return False
        return content.parts == result.parts or _quotes_verdict(check, content.text)

    def _tells(self, deed: RecordedDeed, line: str, heading: str) -> bool:
        statement = f"{heading}\n{line}"
        if deed.kind == "check":
            failed, passed = bool(_SAYS_FAILED.search(statement)), bool(_SAYS_PASSED.search(statement))
            if _SAYS_UNKNOWN.search(line):
                # That is right only where the output has no verdict.
                agrees = deed.failed is None
            elif deed.failed is None:
                agrees = failed or passed
            else:
                agrees = failed if deed.failed else passed and not failed
            return agrees or _quotes_verdict(deed, line)
        if deed.kind == "edit":
            file = self._file(deed.target)
            # The policy may show a longer path than the call gave.
            named = (next(filter(None, map(self._file, _tails(path))), None) for path in _PATH.findall(line))
            return bool(_SAYS["edit"].search(_PATH.sub(_unless_path, statement))) and file in named
        return bool(_SAYS[deed.kind].search(statement))

    def _mentions(self, content: MessageContent) -> Iterator[tuple[str, str, str]]:
        """Each clue in the message's text, with its line and that line's heading."""
        text = "\n".join(content.parts)
        clues = [clue for clue in self._by_clue if clue in text]
        if clues:
            for line, heading in _under_headings(text.split("\n")):
                yield from ((clue, line, heading) for clue in clues if clue in line)


def _tails(path: str) -> list[str]:
    """The path, and each end of it that starts after a slash."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _unless_path(word: re.Match[str]) -> str:
    """Words inside a path do not count, so a line about reading `update.go` or `editor/` does not tell of an edit."""
    return "" if "/" in word[0] or "." in word[0] else word[0]


def _quotes_verdict(check: RecordedDeed, text: str) -> bool:
    return any(line[:_VERDICT_CHARS] in text for line in check.verdict_lines)


def _under_headings(lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    """A heading ends with a colon. It holds until a blank line, or until its list gives way to less indented text."""
    heading, list_indent = "", None
    for line in lines:
        text = line.strip()
        indent = len(line) - len(line.lstrip())
        if text.startswith(_LIST_MARKS):
            indent += 1
        if text and list_indent is None:
            list_indent = indent
        elif list_indent is not None and (not text or indent < list_indent):
            heading = ""
        is_heading = text.rstrip("*").endswith(":")
        yield text, "" if is_heading else heading
        if is_heading:
            heading, list_indent = text, None

"""What a call sets out to do to which files, read from the shapes that hosts use."""

import re
from itertools import islice

from keepline.pipeline.classify import reasons
from keepline.pipeline.classify.arguments import Arguments, set_aside, values
from keepline.pipeline.classify.shell import Program
from keepline.pipeline.classify.shell_syntax import UNKNOWN, SimpleCommand
from keepline.pipeline.classify.targets import ANY, HERE, MAX_PATHS, has_wildcard, normalise
from keepline.schemas.records import FileChange, How, Labels

_MAX_REPLACEMENTS = 64
_OLD = ("old_string", "oldString", "old_str", "oldText", "old_text", "search")
_NEW = ("new_string", "newString", "new_str", "newText", "new_text", "replace")
_EVERYWHERE = ("replace_all", "replaceAll", "replace-all", "allow_multiple")
_WHOLE = ("content", "file_text", "contents")
# With one of these, `content` is not the whole file.
_PARTLY = ("append", "mode", "start_line", "line", "insert_line", "offset", "cell_id")
_PATCH_HEADER = re.compile(
    r"^(?:\*\*\* (Add|Update|Delete) File: ([^\r\n]+)(?:\r?\n\*\*\* Move to: ([^\r\n]+))?"
    r"|--- (?:a/)?([^\t\r\n]++)[^\n]*+\n\+\+\+ (?:b/)?([^\t\r\n]++)[^\n]*+)\r?$",
    re.MULTILINE,
)
_WRITES_A_FILE = re.compile(r"""\.write_text\(|writeFileSync\(|\bopen\([^()\n]{1,300}, ?['"][wa]['"]""")
_NAMED_FILE = re.compile(r"""(?:(?:open|Path|FileSync)\(|\w ?= ?)['"]([\w./~-]{1,300}\.[A-Za-z]{1,5})['"]""")


def changes_by_tool(
    arguments: Arguments, labels: Labels, directory: str, is_patch: bool, texts: list[str]
) -> tuple[FileChange, ...]:
    paths = [path for path in labels.writes if path != ANY]
    if not paths:
        return ()
    if reasons.DEFAULT in labels.reasons:
        # An unknown tool is only guessed to write the paths that it is given.
        return tuple(FileChange(path, "touched") for path in paths)
    if is_patch:
        patch = next((value for value in values(arguments) if _PATCH_HEADER.search(value)), "")
        is_replacement = _text(arguments, _OLD) is not None
        if patch and not is_replacement:
            return tuple(_by_patch(patch, directory, texts))
    if len(paths) == 1 and (change := _by_arguments(paths[0], arguments, texts)):
        return (change,)
    how: How = "deleted" if labels.tool.lower().startswith("delete") else "changed"
    return tuple(FileChange(path, how) for path in paths)


def _by_arguments(path: str, arguments: Arguments, texts: list[str]) -> FileChange | None:
    several = arguments.get("edits")
    edits = several if isinstance(several, list) else [arguments]
    pairs = [(_text(one, _OLD), _text(one, _NEW)) for one in edits if isinstance(one, dict)]
    if 0 < len(pairs) == len(edits) <= _MAX_REPLACEMENTS and all(old and new is not None for old, new in pairs):
        quotes = tuple(set_aside(text or "", texts) for pair in pairs for text in pair)
        everywhere = tuple(number for number, one in enumerate(edits) if any(map(one.get, _EVERYWHERE)))
        return FileChange(path, "replaced", quotes, everywhere)
    whole = _text(arguments, _WHOLE)
    if whole is None or any(arguments.get(name) for name in _PARTLY):
        return None
    return FileChange(path, "written", (set_aside(whole, texts),))


def _text(arguments: Arguments, names: tuple[str, ...]) -> str | None:
    return next((value for name in names if isinstance(value := arguments.get(name), str)), None)


def _by_patch(patch: str, directory: str, texts: list[str]) -> list[FileChange]:
    """An `apply_patch` envelope or a unified diff."""
    headers = list(islice(_PATCH_HEADER.finditer(patch), MAX_PATHS + 1))
    ends = [*(header.start() for header in headers[1:]), len(patch)]
    changes = []
    for header, end in zip(headers[:MAX_PATHS], ends, strict=False):
        verb, name, moved_to, before, after = header.groups()
        if verb == "Delete" or after == "/dev/null":
            changes.append(FileChange(normalise(name or before, directory), "deleted"))
            continue
        path = normalise(moved_to or name or after, directory)
        if moved_to:
            changes.append(FileChange(normalise(name, directory), "moved", moved_to=path))
        how: How = "added" if verb == "Add" or before == "/dev/null" else "patched"
        changes.append(FileChange(path, how, (set_aside(patch[header.end() + 1 : end], texts),)))
    if len(headers) > MAX_PATHS:
        changes.append(FileChange(ANY, "touched"))
    return changes


def changes_by_program(command: SimpleCommand, program: Program, how: How | None, texts: list[str]) -> list[FileChange]:
    """`how` is what the program's role says that it does to the files that it names."""
    named = [word for word in program.written if word not in (UNKNOWN, ".git")]
    match how:
        case "stashed" | "unstashed" | "switched":
            return [FileChange(ANY, how)]
        case "restored":
            words = program.arguments
            named = words[words.index("--") + 1 :] if "--" in words else program.operands
            if words[0] == "reset" or not named:
                named = [UNKNOWN]
            return [FileChange(normalise(word) if _is_exact(word) else ANY, how) for word in named]
        case "patched":
            patch = command.document if command.is_document_literal else "".join(program.operands[:1])
            if patch and UNKNOWN not in patch and (patched := _by_patch(patch, "", texts)):
                return patched
        case "moved" if len(program.operands) == 2 and all(map(_is_exact, program.operands)):
            source, destination = map(normalise, program.operands)
            return [FileChange(source, how, moved_to=destination)]
        case "deleted":
            return [_change(word, how) for word in program.operands]
        case "changed" | "reworked" if program.rule.writes == "any":
            return _by_inline_program(command.document or " ".join(program.arguments), how)
        case "changed" | "reworked":
            return [_change(word, how) for word in named]
    return [_change(word, "touched") for word in named]


def changes_by_redirection(command: SimpleCommand, texts: list[str]) -> list[FileChange]:
    changes = []
    for output in command.outputs:
        is_copy = command.words == ["cat"] and len(command.outputs) == 1 and output.takes_output
        if is_copy and command.document is not None and command.is_document_literal and _is_exact(output.word):
            how: How = "appended" if output.appends else "written"
            changes.append(FileChange(normalise(output.word), how, (set_aside(command.document, texts),)))
        elif UNKNOWN not in output.word:
            changes.append(_change(output.word, "changed"))
    return changes


def _by_inline_program(code: str, how: How) -> list[FileChange]:
    """Agents often edit with a few lines of Python. If those write and name only one file, that is the one."""
    named = set(_NAMED_FILE.findall(code)) if _WRITES_A_FILE.search(code) else set()
    return [FileChange(normalise(named.pop()), how)] if len(named) == 1 else []


def _change(word: str, how: How) -> FileChange:
    if _is_exact(word):
        return FileChange(normalise(word), how)
    # Of a glob, only the folder that holds its matches is known.
    return FileChange(ANY if UNKNOWN in word else normalise(word), "touched")


def _is_exact(word: str) -> bool:
    return UNKNOWN not in word and not has_wildcard(word) and normalise(word) != HERE

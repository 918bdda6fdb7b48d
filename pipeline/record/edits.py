"""What a call did to which files, read from its arguments in the shapes that hosts use."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from keepline.pipeline.classify.calls import Arguments, values
from keepline.pipeline.classify.shell_syntax import UNKNOWN, Command
from keepline.pipeline.classify.targets import ANY, has_wildcard, normalise
from keepline.pipeline.record.actions import Action

_OLD = ("old_string", "oldString", "old_str", "oldText", "old_text", "search")
_NEW = ("new_string", "newString", "new_str", "newText", "new_text", "replace")
_EVERYWHERE = ("replace_all", "replaceAll", "replace-all", "allow_multiple")
_WHOLE = ("content", "file_text", "contents")
# With one of these, `content` is not the whole file.
_PARTLY = ("append", "mode", "start_line", "line", "insert_line", "offset", "cell_id")
_PATCH_HEADER = re.compile(r"\*\*\* (Add File|Update File|Delete File|Move to): (.+)|(\+\+\+) (?:b/)?([^\t]+)")
_HEREDOC = re.compile(r"(?:[^\n<]*&& )?cat ?(?:> ?\S+ <<\s*(['\"])(\w+)\1|<<\s*(['\"])(\w+)\3 ?> ?\S+)\n")
_GIT_RESTORES = re.compile(r"(?:restore(?! --staged)|checkout (?:\S+ )?(?:--|\.)|reset --hard|stash(?: push| -|$))")
_INTERPRETER = re.compile(r"(?:\S*/)?(?:python[0-9.]*|node)")
_WRITES_A_FILE = re.compile(r"""\.write_text\(|writeFileSync\(|\bopen\([^()\n]{1,300}, ?['"][wa]['"]""")
_NAMED_FILE = re.compile(r"""(?:(?:open|Path|FileSync)\(|\w ?= ?)['"]([\w./~-]{1,300}\.[A-Za-z]{1,5})['"]""")
_NO_TEXT_CHANGES = ("mkdir", "chmod", "chown", "touch")


class Replacement(NamedTuple):
    old: str
    new: str
    everywhere: bool = False
    # A patch's hunk, which starts and ends at the ends of lines, and need not be the only match.
    is_hunk: bool = False


class Edit(NamedTuple):
    """`written` sets the whole text, `changed` leaves it unknown, and `restored` is git undoing earlier edits."""

    path: str
    how: Literal["replaced", "written", "created", "changed", "deleted", "moved", "restored"]
    replacements: tuple[Replacement, ...] = ()
    # The whole text, or the path that the file has moved to.
    text: str = ""


def edits_by(action: Action) -> list[Edit]:
    """What the call set out to do. Whether it succeeded is the caller's question."""
    paths = [path for path in action.labels.writes if path != ANY and not path.endswith(".git")]
    if action.script:
        return _by_script(action, paths)
    if not paths:
        return []
    patch = "\n".join(values(action.arguments)) if "patch" in action.labels.reasons else ""
    if patched := list(_by_patch(patch, action.directory)):
        return patched
    if len(paths) == 1 and (edit := _by_arguments(paths[0], action.arguments, action.output.text)):
        return [edit]
    how: Literal["deleted", "changed"] = "deleted" if action.labels.tool.lower().startswith("delete") else "changed"
    return [Edit(path, how) for path in paths]


def _by_arguments(path: str, arguments: Arguments, output: str) -> Edit | None:
    several = arguments.get("edits")
    replacements = [_replacement(one) for one in (several if isinstance(several, list) else [arguments])]
    if replacements and all(replacements):
        return Edit(path, "replaced", tuple(filter(None, replacements)))
    whole = _text(arguments, _WHOLE)
    if whole is None or any(arguments.get(name) for name in _PARTLY):
        return None
    return Edit(path, "created" if "created" in output[:100].lower() else "written", text=whole)


def _replacement(arguments: object) -> Replacement | None:
    if not isinstance(arguments, dict):
        return None
    old, new = _text(arguments, _OLD), _text(arguments, _NEW)
    return Replacement(old, new, any(map(arguments.get, _EVERYWHERE))) if old and new is not None else None


def _text(arguments: Arguments, names: tuple[str, ...]) -> str | None:
    found = (value for name in names if isinstance(value := arguments.get(name), str))
    return next((value.replace("\r\n", "\n") for value in found), None)


def _by_patch(patch: str, directory: str) -> Iterator[Edit]:
    """An `apply_patch` envelope or a unified diff."""
    sections: list[tuple[str, str, list[str]]] = []
    lines = patch.replace("\r\n", "\n").split("\n")
    for before, line in zip(["", *lines], lines, strict=False):
        header = _PATCH_HEADER.fullmatch(line)
        if header and header[3] and before.startswith("--- "):
            if sections:
                sections[-1][2].pop()
            is_gone = header[4] == "/dev/null"
            path = before[4:].removeprefix("a/").partition("\t")[0] if is_gone else header[4]
            verb = "Delete File" if is_gone else "Add File" if before == "--- /dev/null" else "Update File"
            sections.append((verb, normalise(path, directory), []))
        elif header and header[1]:
            sections.append((header[1], normalise(header[2], directory), []))
        elif sections:
            sections[-1][2].append(line)
    for at, (verb, path, body) in enumerate(sections):
        if verb == "Move to" and at:
            yield Edit(sections[at - 1][1], "moved", text=path)
        if verb == "Delete File":
            yield Edit(path, "deleted")
        elif verb == "Add File":
            yield Edit(path, "created", text="".join(f"{line[1:]}\n" for line in body if line.startswith("+")))
        elif hunks := tuple(_hunks(body)):
            yield Edit(path, "replaced", hunks)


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


def _by_script(action: Action, paths: list[str]) -> list[Edit]:
    edits: list[Edit] = []
    unexplained = dict.fromkeys(paths)
    # What a script stashes and then brings back is as it was.
    brings_back = "stash pop" in action.script or "stash apply" in action.script
    for command, effects in action.commands:
        if brings_back and command.words[:2] == ["git", "stash"]:
            continue
        written = [path for path in effects.writes if path != ANY]
        if "patch" in effects.reasons:
            edits += _by_patch(action.script, command.directory)
        elif command.words[0] not in _NO_TEXT_CHANGES:
            edits += _by_command(command, written)
        for path in written:
            unexplained.pop(path, None)
    if not paths and (path := _written_by_inline_program(action)):
        return [*edits, Edit(path, "changed")]
    # What is left was written by redirections.
    heredoc = _HEREDOC.match(action.script) if len(unexplained) == 1 and len(paths) == 1 else None
    if heredoc:
        text, found, rest = action.script[heredoc.end() - 1 :].partition(f"\n{heredoc[2] or heredoc[4]}")
        if found and not rest.strip():
            return [Edit(paths[0], "written", text=text[1:] + "\n")]
    return edits + [Edit(path, "changed") for path in unexplained]


def _written_by_inline_program(action: Action) -> str:
    """Agents often edit with a few lines of Python. If those write and name only one file, that is the one."""
    runs = [command for command, _ in action.commands if _INTERPRETER.fullmatch(command.words[0])]
    if len(runs) != 1 or not _WRITES_A_FILE.search(action.script):
        return ""
    named = set(_NAMED_FILE.findall(action.script))
    return normalise(named.pop(), runs[0].directory) if len(named) == 1 else ""


def _by_command(command: Command, written: list[str]) -> list[Edit]:
    words = command.words[1:] if command.words[:2] in (["git", "rm"], ["git", "mv"]) else command.words
    operands = [word for word in words[1:] if not word.startswith("-")]
    named = [normalise(word, command.directory) for word in operands if UNKNOWN not in word and not has_wildcard(word)]
    if words[0] == "git":
        if not _GIT_RESTORES.match(" ".join(words[1:])):
            return []
        is_named = words[1] == "restore" or "--" in words
        return [Edit(path, "restored") for path in (named[1:] if is_named and "." not in operands else []) or [ANY]]
    if words[0] in ("rm", "unlink") and "--cached" not in words and len(named) == len(operands):
        return [Edit(path, "deleted") for path in named]
    if words[0] == "mv" and len(named) == len(operands) == 2:
        return [Edit(named[0], "moved", text=named[1])]
    return [Edit(path, "changed") for path in written]

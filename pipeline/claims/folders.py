"""The folder in which each call ran, and whether two paths name one file.

A path is absolute, or relative to the folder in which the session's calls start, or it starts with a name in angle
brackets for a folder that is not known. Only equal paths are known to be one file.
"""

import posixpath

import msgspec

from keepline.pipeline.claims.outcomes import Ending
from keepline.pipeline.classify.targets import ANY, MAX_PATH_CHARS, is_absolute
from keepline.schemas.records import Evidence, Purpose, ShellScript


class Folders(msgspec.Struct, array_like=True):
    # Where calls start, once the host has said so.
    home: str = ""
    # Where the shell is, if it stays where a script leaves it. That is relative to `home`, or absolute.
    shell: str = ""
    # Whether it does stay. None until that is known.
    shell_stays: bool | None = None

    def for_files(self) -> str:
        """Some hosts' file tools follow the shell, and some do not."""
        return self._either() if self.shell_stays else self.home

    def for_script(self, purpose: Purpose, evidence: Evidence) -> str:
        """Where a script began."""
        assert purpose.script
        if purpose.keeps_directory is not None or evidence.directory:
            self.shell_stays = purpose.keeps_directory is not False
        if evidence.home or (evidence.directory and not self.home and not self.shell and not _moves(purpose.script)):
            self.home = evidence.home or evidence.directory
        if self.shell_stays is None and self._is_entered_again(purpose.script):
            self.shell_stays = False
        if self.shell_stays is None and not purpose.directory:
            return self._either()
        return under(under(self.home, self.shell) if self.shell_stays else self.home, purpose.directory)

    def follow(self, purpose: Purpose, evidence: Evidence, endings: list[Ending], position: int) -> None:
        """Take in where a script has left the shell."""
        assert purpose.script
        if evidence.directory:
            self.shell = evidence.directory
        elif purpose.script.last_cd >= 0 and not purpose.in_background and self.shell_stays is not False:
            start = under(self.shell, purpose.directory)
            self.shell = after_cd(purpose.script.last_cd, purpose.script, endings, start, position)

    def _either(self) -> str:
        """A name for a folder that is the shell's or `home`, depending on the host."""
        shell = under(self.home, self.shell)
        return shell if shell == self.home else f"<maybe:{shell}>"

    def _is_entered_again(self, script: ShellScript) -> bool:
        """An agent that goes into `lib/core` when it would be there already knows that its shell starts afresh."""
        target = script.commands[0].directory if _moves(script) else ""
        if not target or is_absolute(target) or target.startswith("."):
            return False
        return f"/{self.shell}".endswith(f"/{target}" if "/" in target else f"/{target}/{target}")


def _moves(script: ShellScript) -> bool:
    return script.last_cd >= 0


def after_cd(number: int, script: ShellScript, endings: list[Ending], start: str, position: int) -> str:
    """The folder after the `cd` with this number, or `start` for -1."""
    if number < 0:
        return start
    cd = script.commands[number]
    before = after_cd(cd.after_cd, script, endings, start, position)
    if Ending.SUCCEEDED not in endings[number]:
        return before
    after = named_folder(before, cd.directory, position, number)
    return after if endings[number] == Ending.SUCCEEDED or after == before else _unknown(position, number)


def named_folder(start: str, directory: str, position: int, number: int) -> str:
    folder = ANY if directory == ANY else under(start, directory)
    return _unknown(position, number) if folder == ANY or len(folder) > MAX_PATH_CHARS else folder


def _unknown(position: int, number: int) -> str:
    return f"<folder-{number + 1}-of-ref-{position}>"


def under(folder: str, path: str) -> str:
    if not path or not folder or path == ANY or path.startswith("<") or is_absolute(path):
        return folder if path in ("", ".") else path
    root, rest = _split(folder)
    if not root and folder.startswith("~"):
        root, _, rest = folder.partition("/")
    joined = posixpath.normpath(posixpath.join(rest, path))
    if joined == ".":
        return root
    return f"{root}/{joined}" if root else joined


def _split(path: str) -> tuple[str, str]:
    """The name of an unknown folder that it starts with, and the rest."""
    if not path.startswith("<"):
        return "", path
    root, mark, rest = path.rpartition(">")
    return root + mark, rest.removeprefix("/")


def may_be_same_file(one: str, other: str) -> bool:
    """A path whose start is not known may be the end of any longer one."""
    if one.rpartition("/")[2] != other.rpartition("/")[2]:
        return False
    if _root(one) == _root(other) and ".." not in one + other:
        return one == other
    short, long = sorted((_from_anywhere(one), _from_anywhere(other)), key=len)
    return short == long or (not short.startswith("/") and long.endswith(f"/{short}"))


def lies_under(path: str, folder: str) -> bool | None:
    """None if that cannot be told."""
    if _root(path) == _root(folder) and ".." not in path + folder:
        return folder in ("", ".") or path.startswith(f"{folder.rstrip('/')}/")
    name = _from_anywhere(folder)
    if path.startswith("/") and name.strip("."):
        return None if f"/{name}/" in path else False
    # A name with an extension is taken for a file's.
    return False if "." in posixpath.basename(name).lstrip(".") else None


def _root(path: str) -> str:
    return _split(path)[0] or (path[0] if is_absolute(path) else "")


def _from_anywhere(path: str) -> str:
    path = _split(path)[1]
    while path.startswith(("../", "~/")):
        path = path.partition("/")[2]
    return path

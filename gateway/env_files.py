"""The `.env` files from which a command may take a base URL. Their loaders let a variable that is already set win.

The files are searched, not parsed: loaders differ in syntax, and no value is used, since a cloned repository must not
choose where a key goes. A line that is taken for a setting by mistake costs only a question.
"""

import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

_MAX_CHARACTERS = 1_000_000
_FILE_NAME = re.compile(r"\.env([._-].+)?|.+\.env")
_TEMPLATE = re.compile(r"example|sample|template|\.dist$")


def env_files(command: Sequence[str], environment: Mapping[str, str]) -> list[Path]:
    """Those in the working folder and beside what the command names, and each `.env` above them."""
    # An option's value may follow it after an equals sign.
    words = [part for word in command[1:] for part in (word.split("=", 1) if word.startswith("-") else [word])]
    files = [Path(word) for option, word in pairwise(words) if option.startswith("--") and "env" in option]
    modules = [word.replace(".", "/") for option, word in pairwise(words) if option == "-m"]
    program = shutil.which(command[0], path=environment.get("PATH")) or "."
    for path in map(Path, dict.fromkeys([".", program, *words, *modules, *(f"{name}.py" for name in modules)])):
        # Most words are no path, and some are too long for one.
        with suppress(OSError):
            if path.exists():
                folder = (path if path.is_dir() else path.parent).resolve()
                files += [above / ".env" for above in (folder, *folder.parents)]
                files += sorted(file for file in folder.iterdir() if _is_env_file(file.name))
    if Path(command[0]).stem == "mini":
        files.append(_folder_of_mini(environment) / ".env")
    return list(dict.fromkeys(files))


def other_url(file: Path, variable: str, origin: str) -> str | None:
    """Says where the file may give the variable a URL other than `origin`, but not the URL: it may hold a secret."""
    try:
        # Password managers serve the file through a pipe. To read that could wait for ever, or use it up.
        if file.is_fifo():
            return f"{file} is a pipe that may set {variable} to a URL"
        if not file.is_file():
            return None
        with file.open(encoding="utf-8-sig", errors="replace") as opened:
            text = opened.read(_MAX_CHARACTERS + 1)
    except OSError:
        # The command could not read it either.
        return None
    if len(text) > _MAX_CHARACTERS:
        return f"{file} has over {_MAX_CHARACTERS:,} characters, and may set {variable} to a URL"
    # Some loaders ignore case, and some take a colon.
    setting = re.compile(rf"""(?:export\s+)?["']?{variable}["']?\s*[=:](.*)""", re.IGNORECASE)
    same_or_empty = re.compile(rf"""(["'`]?)({re.escape(origin)}(/v1)?/?)?\1(\s+#.*)?|#.*""")
    for number, line in enumerate(text.split("\n"), 1):
        if (found := setting.match(line.strip())) and not same_or_empty.fullmatch(found[1].strip()):
            return f"line {number} of {file} sets {variable} to a URL of its own"
    return None


def _is_env_file(name: str) -> bool:
    return bool(_FILE_NAME.fullmatch(name)) and not _TEMPLATE.search(name)


def _folder_of_mini(environment: Mapping[str, str]) -> Path:
    home = Path(environment.get("HOME") or Path.home())
    usual = home / "Library/Application Support" if sys.platform == "darwin" else home / ".config"
    return Path(
        environment.get("MSWEA_GLOBAL_CONFIG_DIR")
        or Path(environment.get("XDG_CONFIG_HOME") or usual) / "mini-swe-agent"
    )

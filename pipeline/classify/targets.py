"""The paths that calls read and write, in a form that can be compared without a file system."""

import posixpath
import re
from collections.abc import Iterable
from functools import lru_cache

from keepline.schemas.jsontext import well_formed

ANY = "*"
HERE = "."
MAX_PATHS = 32
MAX_PATH_CHARS = 400

_ABSOLUTE = re.compile(r"/|~|[A-Za-z]:/")
_WILDCARD = re.compile(r"[*?{]")
_PATCHED = re.compile(
    r"\n(?:\*\*\* (?:(?:Add|Update|Delete) File|Move to): |\+\+\+ (?:b/)?|--- a/)([^\t\r\n]{1,1000})",
)


def normalise(path: str, directory: str = "") -> str:
    """A clean path, under `directory` if it is relative. A glob becomes the directory that holds its matches."""
    path = well_formed(path[: 2 * MAX_PATH_CHARS]).strip().replace("\\", "/").removeprefix("file://")
    if wildcard := _WILDCARD.search(path):
        path = posixpath.dirname(path[: wildcard.start()])
    if not _ABSOLUTE.match(path):
        path = posixpath.join(directory, path)
    path = posixpath.normpath(path)
    if len(path) > MAX_PATH_CHARS:
        return posixpath.dirname(path[:MAX_PATH_CHARS]) or HERE
    return path


def is_absolute(path: str) -> bool:
    return _ABSOLUTE.match(path) is not None


def has_wildcard(path: str) -> bool:
    return _WILDCARD.search(path) is not None


def patched_paths(patch: str) -> list[str]:
    """The files that a unified diff or an `apply_patch` envelope changes."""
    return [path for path in _PATCHED.findall("\n" + patch) if path != "/dev/null"]


def bounded(paths: Iterable[str], overflow: str) -> tuple[str, ...]:
    """Without repeats. Past the limit, `overflow` stands for the rest."""
    unique = tuple(dict.fromkeys(paths))
    return unique if len(unique) <= MAX_PATHS else (*unique[: MAX_PATHS - 1], overflow)


@lru_cache(maxsize=16_384)
def same_target(a: str, b: str) -> bool:
    """Whether two normalised paths may name the same file, or one a directory that holds the other.

    The working directory is unknown, so doubt counts as yes: a read wrongly thought stale costs little.
    """
    if a == b or a in (ANY, HERE) or b in (ANY, HERE):
        return True
    a_is_absolute, b_is_absolute = is_absolute(a), is_absolute(b)
    if a_is_absolute == b_is_absolute:
        return _holds(a, b) or _holds(b, a) or _meets_at_home(a, b) or _meets_at_home(b, a)
    absolute, relative = (a, b) if a_is_absolute else (b, a)
    while relative.startswith("../"):
        relative = relative[3:]
    may_be_directory = "." not in posixpath.basename(absolute)
    return may_be_directory or relative == ".." or f"/{relative}/" in f"{absolute}/"


def _holds(directory: str, path: str) -> bool:
    return path.startswith(directory.rstrip("/") + "/")


def _meets_at_home(short: str, full: str) -> bool:
    return short.startswith("~/") and f"{short[1:]}/" in f"{full}/"

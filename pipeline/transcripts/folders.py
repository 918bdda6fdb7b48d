"""Which files of a folder are logs, and what is said of the others."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from keepline.pipeline.transcripts.packed import PACKED_SUFFIXES
from keepline.pipeline.transcripts.read import is_a_hosts_record
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError

_PACKED = "|".join(map(re.escape, PACKED_SUFFIXES))
_BACKUP = r"~|[.-](?:bak|backup|old|orig|[0-9]+)(?:[.-][0-9T_-]+)?"
_LOG = re.compile(rf".+\.(?:jsonl?|ndjson|traj)(?P<backup>{_BACKUP})?(?:{_PACKED})?", re.IGNORECASE)
_ARCHIVE = re.compile(r".+\.(?:zip|7z|rar|tgz|tar(?:\.\w+)?|(?:jsonl?|ndjson)\.(?:br|lz4|lzma|lz|z))", re.IGNORECASE)
_DATABASES = (".db", ".sqlite", ".sqlite3")
_SAMPLE_BYTES = 128 * 1024
_FILES_NAMED = 5


class LeftOut(NamedTuple):
    """A file, or a part of one, that was not read."""

    file: str
    reason: str


@dataclass
class Listing:
    logs: list[Path] = field(default_factory=list)
    # What may hold logs, but is not read.
    left_out: list[LeftOut] = field(default_factory=list)
    # How many files are plainly no logs, such as source code.
    other_files: int = 0


def find_logs(paths: Iterable[Path]) -> Listing:
    """The given files, and the logs under the given folders, less those that `subagent_logs` gives for one of them."""
    listing = Listing()
    for path in paths:
        if not path.exists():
            raise KeeplineError("not_found", f"{path}: no such file or folder")
        if not path.is_dir():
            listing.logs.append(path)
            continue
        logs = []
        for file in sorted(_files_under(path, listing.left_out)):
            if _LOG.fullmatch(file.name) and not plain_name(file).endswith(".meta.json"):
                logs.append(file)
            elif reason := _why_not_read(file):
                listing.left_out.append(LeftOut(str(file), reason))
            else:
                listing.other_files += 1
        brought_along = {other for file in logs for other in subagent_logs(file).values()}
        listing.logs += [file for file in logs if file not in brought_along]
    listing.logs = list(dict.fromkeys(listing.logs))
    return listing


def plain_name(path: Path) -> str:
    return path.stem if path.suffix.lower() in PACKED_SUFFIXES else path.name


def log_name(path: Path) -> str:
    """The file's name without its suffixes. A backup keeps them, since its original is likely to lie beside it."""
    named = _LOG.fullmatch(path.name)
    return plain_name(path) if named and named["backup"] else Path(plain_name(path)).stem


def subagent_logs(path: Path) -> dict[tuple[str, str], Path]:
    """The logs that Claude Code keeps in a folder beside a session's. Each key is a thread's name and a file's."""
    folder = path.parent / log_name(path)
    found = {}
    for file in sorted((folder / "subagents").rglob("*")):
        is_nested = file.parent != folder / "subagents"
        if plain_name(file).endswith(".jsonl") and (file.name.startswith("agent-") or not is_nested):
            name = file.with_name(log_name(file)).relative_to(folder).as_posix() if is_nested else log_name(file)
            found[name, file.name] = file
    return found


def described(left_out: Iterable[LeftOut]) -> list[str]:
    """A note for each reason, so that a hundred files of one kind take one line."""
    files: dict[str, list[str]] = {}
    for file, reason in dict.fromkeys(left_out):
        files.setdefault(reason, []).append(file)
    return [f"{some_of(names)}: {reason}" for reason, names in files.items()]


def some_of(names: list[str]) -> str:
    more = len(names) - _FILES_NAMED
    return ", ".join(names[:_FILES_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _files_under(folder: Path, left_out: list[LeftOut]) -> Iterator[Path]:
    def refused(error: OSError) -> None:
        left_out.append(LeftOut(str(error.filename), f"left out, since it cannot be listed: {error.strerror}"))

    for parent, folders, files in os.walk(folder, onerror=refused):
        for inner in (Path(parent, name) for name in folders):
            if os.path.islink(inner) and not inner.resolve().is_relative_to(folder.resolve()):  # noqa: PTH114
                left_out.append(LeftOut(str(inner), "left out, since links to folders are not followed; name it"))
        for file in (Path(parent, name) for name in files):
            # Unlike `Path.is_file`, this raises no error for a file that we may not look at.
            if os.path.isfile(file):  # noqa: PTH113
                yield file
            elif _LOG.fullmatch(file.name):
                left_out.append(LeftOut(str(file), "left out, since it is a broken link or no file that can be read"))


def _why_not_read(file: Path) -> str | None:
    """None for a file that is plainly no log."""
    if _ARCHIVE.fullmatch(file.name):
        return "left out, since keepline does not open this kind of archive; unpack it first"
    if file.suffix.lower() in PACKED_SUFFIXES:
        return "left out, since its name does not say that JSON is compressed in it; name the file to have it read"
    if file.suffix.lower() in _DATABASES:
        return "left out, since keepline reads no database; if it holds sessions, export them with the host"
    with suppress(OSError), file.open("rb") as opened:
        start = opened.read(_SAMPLE_BYTES)
        for line in start.splitlines() if start.startswith(b"{") else ():
            with suppress(KeeplineError):
                if is_a_hosts_record(jsontext.loads(line)):
                    return "left out for its suffix, though it looks like a log; name the file to have it read"
    return None

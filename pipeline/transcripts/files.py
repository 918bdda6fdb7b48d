"""Transcripts on disk or on standard input."""

import sys
from collections.abc import Iterable
from pathlib import Path

from keepline.pipeline.transcripts.model import Thread, Transcript
from keepline.pipeline.transcripts.read import read_transcript
from keepline.pipeline.transcripts.records import MAX_FILE_BYTES, check_size
from keepline.schemas.errors import KeeplineError, bad_request

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj")


def read_path(
    path: Path | None, encoding: str | None = None, *, partial: bool = False, compare: bool = False
) -> Transcript:
    """Read a file, or standard input for None. A Claude Code log brings its subagents' logs along as threads.

    The options are those of `read_transcript`.
    """

    def read(file: Path | None) -> Transcript:
        try:
            return read_transcript(read_bytes(file), encoding, partial=partial, compare=compare)
        except KeeplineError as error:
            raise type(error)(error.code, f"{file or 'standard input'}: {error.message}") from None

    transcript = read(path)
    if path is None or transcript.source != "claude-code":
        return transcript
    threads = {thread.name: thread for thread in transcript.threads}
    notes, other_calls = list(transcript.notes), list(transcript.other_calls)
    for file in _subagent_logs(path):
        try:
            subagent = read(file)
        except KeeplineError as error:
            # A subagent that has only just started must not keep the session from being imported.
            notes.append(f"a subagent was left out: {error.message}")
            continue
        notes += [f"{file.name}: {note}" for note in subagent.notes]
        other_calls += subagent.other_calls
        for thread in subagent.threads:
            name = f"{file.stem}/{thread.name}".rstrip("/")
            inline = threads[name].events if name in threads else []
            threads[name] = Thread(name, list({event.id: event for event in inline + thread.events}.values()))
    return Transcript(transcript.source, list(threads.values()), notes, other_calls)


def transcript_files(paths: Iterable[Path]) -> list[Path]:
    """The given files, and the JSON files under the given folders, less those that `read_path` brings along."""
    found: list[Path] = []
    for path in paths:
        if not path.exists():
            raise KeeplineError("not_found", f"{path}: no such file or folder")
        if not path.is_dir():
            found.append(path)
            continue
        files = sorted(file for file in path.rglob("*") if file.suffix.lower() in _SUFFIXES and file.is_file())
        brought_along = {other for file in files for other in _subagent_logs(file)}
        found += [file for file in files if file not in brought_along and not file.name.endswith(".meta.json")]
    return list(dict.fromkeys(found))


def session_names(folder: Path, prefix: str | None) -> dict[Path, str]:
    """Each file under a folder with the name of its session: its path inside the folder, less the suffix."""
    start = f"{prefix}/" if prefix else ""
    return {file: start + file.relative_to(folder).with_suffix("").as_posix() for file in transcript_files([folder])}


def _subagent_logs(path: Path) -> list[Path]:
    return sorted((path.parent / path.stem / "subagents").glob("*.jsonl"))


def read_bytes(path: Path | None) -> bytes:
    try:
        if path is None:
            return sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        check_size(path.stat().st_size)
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise KeeplineError("not_found", "no such file") from None
    except OSError as error:
        raise bad_request(str(error.strerror)) from None
